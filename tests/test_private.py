"""Fails, by name, when another package's private name that we use moves or changes its meaning."""

import ast
import pathlib
import subprocess
import sys
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed import pipelining
from torch.distributed._local_tensor import LocalTensor, LocalTensorMode
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.fsdp import ShardingStrategy, fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.placement_types import _StridedShard
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import checkpoint

from shardloss import _frames
from shardloss import _private as private
from tests.support import fsdp1
from tests.support.launching import a_trainer, an_accelerator
from tests.support.placing import distribute
from tests.support.ranks import mesh
from tests.support.traffic import Traffic

HOME = pathlib.Path(private.__file__).parent
HOMES = (*HOME.glob("*.py"), HOME.with_name("_frames.py"))
OTHERS = [ast.parse(path.read_text()) for path in HOME.parent.rglob("*.py") if path not in HOMES]


def test_no_other_module_uses_a_private_name():
    """Each name with an underscore that we read or import is one that we define."""
    # Python documents the first seven, and the last is the end of a module's name.
    ours = {
        "_asdict",
        "_fields",
        "_make",
        "_replace",
        "_exit",
        "_getframe",
        "_current_frames",
        "_backend",
    }
    ours |= {path.stem for path in HOME.parent.rglob("*")}
    used = set()
    for node in (node for tree in OTHERS for node in ast.walk(tree)):
        match node:
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                ours.add(name)
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                ours.add(name)
            case ast.Attribute(_, name) | ast.alias(name) | ast.ImportFrom(str(name)):
                used.update(name.split("."))
            case ast.JoinedStr(parts):  # the end of a name, as in f"{name}_slope"
                ours.update(x.value for x in parts[1:] if isinstance(x, ast.Constant))
            case ast.Constant(str(name)) if name.isidentifier() and "shardloss" not in name:
                used.add(name)
    assert {name for name in used - ours if name[0] == "_" and name.strip("_") == name[1:]} == set()


def test_collectives(ranks):
    def run():
        name, mine = dist.group.WORLD.group_name, torch.tensor([dist.get_rank()])
        assert private.collectives.all_gather(mine, 4, name).tolist() == [0, 1, 2, 3]
        assert private.collectives.all_reduce(mine, "max", name).tolist() == [3]
        private.collectives.wait(private.collectives.start_all_reduce_(mine, "sum", name))
        assert mine.tolist() == [6]

    ranks.run(run)


def test_version_counter(ranks):
    def run():
        tensor = distribute(torch.ones(4), mesh(2), [Shard(0)])
        read, memory = private.dtensor.version_counter(tensor), tensor.to_local().untyped_storage()
        before, memory = read(), StorageWeakRef(memory)
        tensor.mul_(2)
        del tensor
        assert (read(), memory.expired()) == (before + 1, True)

    ranks.run(run)


def test_a_backward_pass_and_its_end():
    def hook(_):
        seen.append(private.autograd.backward_id())
        private.autograd.after_backward(lambda: seen.append("ours"))
        torch.autograd.Variable._execution_engine.queue_callback(lambda: seen.append("DDP's"))

    leaf, seen = torch.ones((), requires_grad=True), []
    leaf.register_hook(hook)
    for _ in range(2):
        leaf.backward()
    assert seen[0] != seen[3]
    assert seen[1:3] == ["DDP's", "ours"]


def test_what_the_nodes_of_means_hold():
    x, y = torch.ones(3, 2, requires_grad=True), torch.tensor([0, -100, 1])
    losses = [x.mean(), F.mse_loss(x, x), F.cross_entropy(x, y), F.nll_loss(x, y, reduction="sum")]
    assert [private.autograd.count_of_mean(loss.grad_fn) for loss in losses] == [6, 6, 2, None]
    assert [private.autograd.has_reduction(loss.grad_fn) for loss in losses] == [
        False,
        True,
        True,
        True,
    ]
    assert [*map(tuple, private.autograd.output_shapes(x.split(2)[0].grad_fn))] == [(2, 2), (1, 2)]
    assert [private.autograd.saved_operand(each.grad_fn) for each in (x / 7, 0 * x)] == [7, 0]


def test_what_unscaling_does_to_a_version():
    weight, scaler = torch.ones(2, requires_grad=True), torch.amp.GradScaler("cpu")
    scaler.scale(weight.sum()).backward()
    before = private.autograd.version_of(weight.grad)
    scaler.unscale_(torch.optim.SGD([weight]))
    assert private.autograd.version_of(
        weight.grad
    ) - before == private.autograd.versions_of_unscaling(weight.device)


def test_the_hooks_and_divisors_of_wrappers(ranks):
    def run():
        for wrap in (torch.nn.parallel.DistributedDataParallel, fsdp1.wrap):
            model = wrap(torch.nn.Linear(2, 2))
            assert private.wrappers.communication_hooks(model) == []
            model.register_comm_hook(None, default_hooks.allreduce_hook)
            assert private.wrappers.communication_hooks(model) == [default_hooks.allreduce_hook]
        model = fully_shard(torch.nn.Linear(1, 1), mesh=mesh(4, 1)["axis1"])
        model.set_gradient_divide_factor(4)
        model.set_force_sum_reduction_for_comms(True)
        private.wrappers.undo_double_division(model, 4)
        model(torch.ones(1)).sum().backward()
        assert model.bias.grad.to_local() == 0.25

    ranks.run(run)


def test_the_state_of_accelerate():
    accelerate = pytest.importorskip("accelerate")
    with an_accelerator() as accelerator:
        model, loader = torch.nn.Linear(1, 1), mock.Mock()
        assert not private.accelerate.is_prepared(model)
        assert private.accelerate.is_prepared(accelerator.prepare(model))
        state = accelerate.state.GradientState()
        private.accelerate.add_loader(state, loader)
        assert state.active_dataloader is loader
        private.accelerate.remove_loader(state, loader)
        assert not state.in_dataloader


def test_the_trainer_of_lightning():
    module = pytest.importorskip("lightning.pytorch").LightningModule()
    assert private.lightning.trainer_of(module) is None
    module.trainer = trainer = a_trainer()
    assert private.lightning.trainer_of(module) is trainer


def test_where_deepspeed_keeps_gradients():
    def kept(**held):
        read = private.deepspeed.zero_gradients(
            types.SimpleNamespace(optimizer=types.SimpleNamespace(**held))
        )
        return read and read()

    assert (kept(), kept(averaged_gradients={0: [1, 2], 1: None})) == (None, [1, 2])
    bf16 = pytest.importorskip("deepspeed.runtime.bf16_optimizer").BF16_Optimizer
    assert "fp32_groups_gradients_flat" in bf16.__init__.__code__.co_names


def test_assert_on_device():
    private.tensors.assert_on_device(torch.tensor(True), "fine")
    with pytest.raises(RuntimeError, match="not fine"):
        private.tensors.assert_on_device(torch.tensor(False), "not fine")


def test_autograd_state():
    seen = []
    x = torch.ones((), requires_grad=True)
    x.register_hook(
        lambda _: seen.append(
            (private.autograd.in_backward(), private.autograd.backward_keeps_graph())
        )
    )
    (x * 2).backward(retain_graph=True)
    (x * 2).backward()
    assert seen == [(True, True), (True, False)]
    assert not private.autograd.in_backward()
    assert not private.autograd.saved_tensors_are_hooked()
    with torch.autograd.graph.save_on_cpu():
        assert private.autograd.saved_tensors_are_hooked()


def test_which_tensors_are_plain():
    x, are_plain = torch.ones(2), private.tensors.are_plain
    assert are_plain([x, (None, 1, "a", [torch.nn.Parameter(x)])])
    with torch.inference_mode():
        assert are_plain([torch.ones(2)])
    batched = private.functorch.with_legacy_batch(x)
    for other in (x.to("meta"), x.to_sparse(), x.cfloat().conj(), batched):
        assert not are_plain([x, (1, (other,))])
    with private.tensors.as_inside_an_op():
        assert (torch.ones(2, requires_grad=True) * 2).grad_fn is None


def test_only_a_plain_backward_accumulates_into_a_leaf():
    x, seen = torch.ones((), requires_grad=True), []

    def watched():
        y = x * 2
        y.register_hook(lambda _: seen.append(private.autograd.accumulates_into(x)))
        return y * 2

    watched().backward()
    torch.autograd.grad(watched(), x)
    watched().backward(inputs=[x])
    x.register_hook(lambda _: None)
    watched().backward()
    assert seen == [True, False, False, False]


def test_a_batch_of_gradients_can_be_opened_and_closed():
    def look(grad):
        seen.append(
            (
                private.functorch.is_legacy_batched(grad),
                private.functorch.without_legacy_batch(grad),
            )
        )
        return private.functorch.with_legacy_batch(seen[0][1] * 2)

    x, seen = torch.ones(2, requires_grad=True), []
    y = x * 1
    y.register_hook(look)
    (found,) = torch.autograd.grad(y, x, torch.eye(3, 2), is_grads_batched=True)
    assert seen[0][0]
    assert torch.equal(seen[0][1], torch.eye(3, 2))
    assert torch.equal(found, 2 * torch.eye(3, 2))


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_is_eager():
    x, seen = torch.ones(2), []

    def look(value):
        seen.append(private.compiler.is_eager())
        return value + 1

    look(x)
    with torch.autograd.graph.save_on_cpu():
        look(x)
    for mode in (FakeTensorMode(allow_non_fake_inputs=True), torch.device("cpu")):
        with mode:
            look(x)
    torch.vmap(look)(x)
    if hasattr(torch.jit, "trace"):  # torch 2.16 has none
        torch.jit.trace(look, x, check_trace=False)
    assert seen[:2] == [True, True]
    assert set(seen[2:]) == {False}


def test_the_parts_of_a_dtensor(ranks):
    def run():
        stock = distribute(torch.randn(5, 3), mesh(4), [Shard(0)])
        assert torch.equal(private.dtensor.local_tensor(stock), stock.to_local())
        assert private.dtensor.is_slot("_local_tensor")
        assert private.dtensor.is_slot("_spec")
        assert not private.dtensor.is_slot("placements")
        assert not vars(stock), "a DTensor has state outside its slots"

    ranks.run(run)


def test_ctc_losses_and_gradient():
    log_probs = torch.randn(3, 2, 4).log_softmax(-1).requires_grad_()
    call = (torch.tensor([[1, 2], [3, 3]]), [3, 2], [2, 2])  # the second cannot be aligned
    expected = torch.nn.functional.ctc_loss(log_probs, *call, 0, "none", zero_infinity=True)
    expected.sum().backward()
    found = private.tensors.ctc_losses_and_gradient(log_probs.detach(), *call, 0, True)
    torch.testing.assert_close(found, (expected, log_probs.grad))


def test_is_traced():
    assert not private.compiler.is_traced(torch.ones(1))
    with FakeTensorMode():
        assert private.compiler.is_traced(torch.ones(1))


def test_simulation(ranks):
    def run():
        plain, group = torch.ones(1), mesh(2, 2).get_group(0)
        assert not private.simulation.is_simulated()
        with LocalTensorMode(4):
            assert private.simulation.is_simulated()
            assert isinstance(private.simulation.one_for_each_rank(plain), LocalTensor)
            assert private.simulation.rank_in(group).node._local_ints == {0: 0, 1: 0, 2: 1, 3: 1}

    ranks.run(run)


def test_strided_shards():
    strided = _StridedShard(0, split_factor=3)
    assert private.dtensor.is_strided_shard(strided)
    assert not private.dtensor.is_strided_shard(Shard(0))
    assert private.dtensor.moved_shard(strided, 1) == _StridedShard(1, split_factor=3)


def test_shard_order(ranks):
    def run():
        tensor = distribute(torch.ones(4), mesh(2, 2), [Shard(0), Shard(0)])
        assert private.dtensor.shards_in_mesh_order(tensor)
        (entry,) = tensor._spec.shard_order
        tensor._spec = type(tensor._spec)(
            tensor.device_mesh,
            tensor.placements,
            tensor._spec.tensor_meta,
            shard_order=(entry._replace(mesh_dims=(1, 0)),),
        )
        assert not private.dtensor.shards_in_mesh_order(tensor)

    ranks.run(run)


def test_backend_of(ranks):
    def run():
        both, one = dist.group.WORLD, dist.new_group(backend="cpu:gloo")
        assert private.collectives.backend_of(both.group_name, "cuda") == "gloo"
        assert [private.collectives.backend_of(one.group_name, x) for x in ("cpu", "cuda")] == [
            "gloo",
            None,
        ]

    ranks.run(run)


def test_is_batched():
    x, seen = torch.ones(2, requires_grad=True), []
    y = x * 2
    y.register_hook(lambda gradient: seen.append(private.functorch.is_batched(gradient)))
    torch.autograd.grad(y, x, torch.eye(2), retain_graph=True, is_grads_batched=True)
    torch.autograd.grad(y, x, torch.ones(2))
    assert seen == [True, False]


def test_fsdp_state(ranks):
    def run():
        layer, grid = torch.nn.Linear(4, 4), mesh(2, 2, names=("flattened", "here"))
        assert private.wrappers.fsdp_reductions(layer) == []
        fully_shard(layer, mesh=grid)
        assert private.wrappers.fsdp_reductions(layer) == [(grid, 4)]
        layer.set_gradient_divide_factor(3)
        assert private.wrappers.fsdp_reductions(layer) == [(grid, 3)]
        assert private.dtensor.flattened_group(grid).size() == 4

    ranks.run(run)


def test_fsdp1_state(ranks):
    def run():
        assert private.wrappers.fsdp1_replicas(fsdp1.wrap(torch.nn.Linear(4, 4))) == []
        groups = mesh(2, 2).get_group(1), mesh(2, 2).get_group(0)
        options = {"process_group": groups, "sharding_strategy": ShardingStrategy.HYBRID_SHARD}
        assert private.wrappers.fsdp1_replicas(fsdp1.wrap(torch.nn.Linear(4, 4), **options)) == [
            groups[1]
        ]

    ranks.run(run)


def test_a_pipelines_state(ranks):
    def run():
        layer, seen = torch.nn.Linear(2, 2), []
        stage = pipelining.PipelineStage(layer, 0, 1, "cpu", group=mesh(4, 1).get_group(1))
        schedule = pipelining.ScheduleGPipe(stage, 3, lambda x, _: x.sum())
        assert (private.pipelining.stages(schedule), private.pipelining.stages(stage)) == (
            [stage],
            None,
        )
        assert private.pipelining.micro_batches(schedule) == 3

        def note(*_):
            seen.append(
                _frames.pipeline_is_inferring_shapes() or private.pipelining.progress(schedule)
            )

        layer.register_forward_hook(note)
        for _ in range(2):
            schedule.step(torch.ones(3, 2), target=torch.ones(3))
        assert str(seen) == "[True, 0, 1, 2, 0, 1, 2]"

    ranks.run(run)


def test_a_call_outside_a_selective_checkpoint():
    seen, ones = [], torch.ones(2, 2)
    contexts = checkpoint.create_selective_checkpoint_contexts(
        lambda _, op, *x, **y: seen.append(op)
    )
    with Traffic() as traffic, contexts[0]:
        private.autograd.outside_selective_checkpoint(torch.mm, ones, ones)
        assert (seen, traffic.multiplications) == ([], 8)
        ones.mm(ones)
    assert seen == [torch.ops.aten.mm.default]


def test_pausing_the_compiler():
    graphs, seen = [], []

    def double(x):
        return x * 2

    def pause():
        seen.append(bool(private.compiler.swap_compiler(None)))

    def outer(x):
        x = double(x) + 1
        pause()
        return torch.nn.functional.relu(halve(x))

    def halve(x):
        return x / 2

    private.compiler.breaks_graph(pause)
    private.compiler.starts_no_graph(outer)
    compiled = torch.compile(outer, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    assert compiled(torch.ones(())) == 1.5
    assert (seen, [len(x.graph.nodes) for x in graphs]) == ([True], [3])


@pytest.mark.parametrize("fullgraph", [False, True])
def test_whether_a_graph_may_break(fullgraph):
    torch.compiler.reset()
    add = torch.compile(
        lambda x: x + private.compiler.can_break_graph(), backend="eager", fullgraph=fullgraph
    )
    assert add(torch.zeros(())) == (not fullgraph)
    assert not private.compiler.can_break_graph()


def test_a_block_outside_transforms():
    def inner(x):
        with private.functorch.outside_transforms():
            assert not private.compiler.is_transforming()
        assert private.compiler.is_transforming()
        return x

    torch.vmap(inner)(torch.ones(2))


def test_hooks_on_a_modules_output():
    layer = torch.nn.Linear(1, 1)
    layer.register_forward_pre_hook(print)
    assert not private.tensors.output_hooks(layer)
    for register in (layer.register_forward_hook, layer.register_full_backward_hook):
        with register(print):
            assert private.tensors.output_hooks(layer)


def test_a_custom_functions_backward_outside_autograd():
    seen = []

    class Noting(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.detach())
        backward = staticmethod(lambda ctx, gradient: seen.append(gradient.shape))

    private.autograd.run_backward_of(Noting.apply(torch.empty(0, requires_grad=True)))
    assert seen == [(0,)]


def test_the_names_of_deepspeed(monkeypatch):
    assert private.deepspeed.linear_before_zero() is None
    assert not private.deepspeed.is_output_hook(print)
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    runtime = pytest.importorskip("deepspeed.runtime")
    linear = torch.nn.functional.linear
    monkeypatch.setattr(torch.nn.functional, "linear", runtime.zero.linear.zero3_linear_wrap)
    assert private.deepspeed.linear_before_zero() is linear
    output = torch.ones(1, requires_grad=True) * 2
    runtime.utils.register_output_backward_hooks(output, print)
    assert [private.deepspeed.is_output_hook(x) for x in output._backward_hooks.values()] == [True]


@pytest.mark.parametrize("count", [(), (torch.tensor(3),)])
def test_the_schedules_of_megatron(count):
    assert _frames.megatron_micro_batch() is None
    schedules = pytest.importorskip("megatron.core.pipeline_parallel.schedules")
    config = pytest.importorskip("megatron.core").ModelParallelConfig()
    config.calculate_per_token_loss, seen = False, []

    def forward_step(data, model):
        seen.append(_frames.megatron_micro_batch())
        return torch.ones(()), lambda output: (output, *count, _frames.megatron_micro_batch())

    model = types.SimpleNamespace(set_input_tensor=print)
    schedules.forward_step(
        forward_step, None, model, 6, None, seen, config, 2, current_microbatch=4
    )
    found = [(x.index, x.in_step, x.loss_divisor, x.has_a_token_count()) for x in seen]
    assert found == [(4, 6, 3, bool(count)), (None, 6, 3, bool(count))]


def test_override_steps():
    assert set(private.tensors.OVERRIDE_STEPS) <= set(
        torch.nn.functional.mse_loss.__code__.co_names
    )


def test_legacy_reduction():
    with pytest.warns(UserWarning, match="deprecated"):
        found = [
            private.tensors.legacy_reduction(*old) for old in [(None, False), (False, None), (1, 1)]
        ]
    assert found == ["none", "sum", "mean"]


def test_compilation_state():
    events = []

    @torch.compiler.allow_in_graph
    def opaque(x):
        events.append(private.compiler.dynamo_is_capturing())
        return x + 1

    def backend(graph, inputs):
        events.append("backend")
        return graph

    def finished(_):
        events.append("end")

    private.compiler.after_each_compilation(finished)
    private.compiler.after_each_compilation(finished)
    torch.compile(lambda x: opaque(x), backend=backend, fullgraph=True)(torch.ones(1))
    torch.compiler.reset()
    assert events == [True, "backend", "end", False]


def test_watch_collectives(ranks):
    def run():
        seen, tensor = [], distribute(torch.ones(8), mesh(4), [Shard(0)])
        with private.collectives.watch_collectives(
            lambda kind, sent: seen.append((kind, sent.numel()))
        ):
            tensor.full_tensor()
        assert seen == [("allgather", 2)]

    ranks.run(run)


def test_import_compiler():
    script = """if True:
        import sys
        from shardloss import _private as private
        assert "torch._dynamo" not in sys.modules
        private.compiler.load()
        assert "torch._dynamo" in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_what_a_fused_head_reads_of_autograd():
    seen = []

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append(private.autograd.in_function_forward())
            return x

    Probe.apply(x := torch.ones(2))
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            seen.append(private.autograd.in_function_forward())
            assert private.autograd.version_of(torch.ones(1)) == 0
    assert seen == [True, False, False, False]
    assert private.autograd.version_of(x.add_(1)) == 1
    assert private.autograd.saved_tensor_hooks() is None
    with torch.autograd.graph.saved_tensors_hooks(abs, repr):
        assert private.autograd.saved_tensor_hooks() == (abs, repr)
    assert not private.compiler.is_transforming()
    assert torch.vmap(lambda y: y * private.compiler.is_transforming())(x).all()


def test_tensor_without_values():
    class Empty(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_, **__):
            return "overridden"

        @classmethod
        def __torch_dispatch__(cls, *_, **__):
            raise NotImplementedError

    like = torch.empty(2, 3, device="meta").T
    tensor = private.tensors.tensor_without_values(Empty, like, torch.device("cpu"))
    assert tensor.stride() == "overridden"
    with private.tensors.without_subclass_overrides():
        assert (tensor.shape, tensor.stride(), tensor.is_cpu) == ((3, 2), (1, 3), True)
    assert private.tensors.map_instances(int, str, {"a": (1, 2.0)}) == {"a": ("1", 2.0)}
    assert private.tensors.instances_in(int, {"a": (1, 2.0), "b": [3]}) == [1, 3]


def test_is_fsdp_hook(ranks):
    def run():
        output = fully_shard(torch.nn.Linear(4, 4), mesh=mesh(4))(torch.ones(1, 4))
        assert [
            private.wrappers.is_fsdp_hook(hook) for hook in output._backward_hooks.values()
        ] == [True]
        assert not private.wrappers.is_fsdp_hook(print)

    ranks.run(run)


def test_runs_while_tracing():
    ours, theirs = private.compiler.runs_while_tracing(lambda: None), lambda: None
    assert vars(ours) == vars(torch.compiler.assume_constant_result(theirs))


@pytest.mark.filterwarnings("ignore")
def test_wrapper_attributes(ranks):
    def run():
        from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

        layer = checkpoint_wrapper(torch.nn.Linear(1, 1, bias=False))
        compiled = torch.compile(torch.nn.Sequential(layer), backend="eager")
        model = torch.nn.parallel.DistributedDataParallel(compiled)
        ((name, _),) = model.named_parameters()
        assert [x for x in name.split(".") if x not in private.wrappers.WRAPPER_ATTRIBUTES] == [
            "0",
            "weight",
        ]
        assert set(private.wrappers.WRAPPER_ATTRIBUTES) < set(name.split("."))

    ranks.run(run)


def test_the_state_of_the_spmd_checker():
    spmd = pytest.importorskip("spmd_types")
    from spmd_types.checker import typecheck

    assert private.spmd_types.checker() is None
    for local, strict in [(True, "strict"), (False, "permissive")]:
        with typecheck(local=local, strict_mode=strict):
            assert private.spmd_types.checker() is spmd
            assert private.spmd_types.checks_globally() != local
            assert private.spmd_types.is_strict() == (strict == "strict")


def test_the_matmul_method_of_torchtitan(monkeypatch):
    """Its models import its trainer's dependencies, so the two methods come from their source."""
    folder = pathlib.Path(pytest.importorskip("torchtitan").__file__).parent
    source = ast.parse((folder / "models/common/linear/linear.py").read_text())
    (linear,) = (x for x in source.body if getattr(x, "name", None) == "Linear")
    methods = {x.name: ast.unparse(x) for x in linear.body if isinstance(x, ast.FunctionDef)}
    assert "self.num_linears = " in methods["__init__"]
    kind = type("Linear", (), methods | {"__init__": object.__init__, "num_linears": 1})
    module = types.SimpleNamespace(Linear=kind)
    monkeypatch.setitem(sys.modules, "torchtitan.models.common.linear", module)
    method = private.torchtitan.matmul_method(kind())
    assert f"self.{method}" in methods["forward"]
    assert f"def {method}(self, input: torch.Tensor, weight: torch.Tensor, bias" in methods[method]
    assert private.torchtitan.matmul_method(type("LoRA", (kind,), {method: None})()) is None
    assert "import HiMidLoLinear" in (folder / "models/common/__init__.py").read_text()
    common = types.SimpleNamespace(HiMidLoLinear=type("Wide", (kind,), {method: "its own"}))
    monkeypatch.setitem(sys.modules, "torchtitan.models.common", common)
    assert private.torchtitan.matmul_method(common.HiMidLoLinear()) == method


def test_is_inside_fsdp(ranks):
    def run():
        model = torch.nn.Sequential(torch.nn.Linear(4, 4))
        assert not private.wrappers.is_inside_fsdp(model[0])
        assert private.wrappers.is_inside_fsdp(fully_shard(model, mesh=mesh(4))[0])

    ranks.run(run)


def test_accelerate_prepares_again():
    accelerate = pytest.importorskip("accelerate")
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    try:
        model = accelerator.prepare(torch.nn.Linear(1, 1))
        wrapped_once = model.forward
        assert accelerator.prepare(model).forward is wrapped_once
        private.accelerate.let_prepare_again(model)
        assert accelerator.prepare(model).forward is not wrapped_once
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def test_innermost_function_mode():
    assert private.tensors.innermost_function_mode() is None
    with torch.overrides.BaseTorchFunctionMode(), torch.overrides.BaseTorchFunctionMode() as inner:
        assert private.tensors.innermost_function_mode() is inner


def test_is_compiled():
    module = torch.nn.Linear(1, 1)
    assert not private.compiler.is_compiled(module)
    assert private.compiler.is_compiled(torch.compile(module))
    module.compile()
    assert private.compiler.is_compiled(module)


def test_was_a_number():
    x = torch.ones((), requires_grad=True)
    for number in (3, 2.5):
        assert private.autograd.was_a_number(private.autograd.saved_operand((x / number).grad_fn))
        for tensor in (torch.tensor(number), torch.tensor(number).double()):
            assert not private.autograd.was_a_number(
                private.autograd.saved_operand((x / tensor).grad_fn)
            )
    assert private.autograd.saved_operand((torch.tensor(2.0) * x).grad_fn, first=True) == 2


def test_a_half_precision_cross_entropy_is_counted_exactly():
    logits, target = torch.zeros(1003, 2, dtype=torch.bfloat16), torch.zeros(1003).long()
    target[:2] = -100
    assert (
        private.autograd.count_of_mean(F.cross_entropy(logits.requires_grad_(), target).grad_fn)
        == 1001
    )


def test_the_kernel_of_trl():
    utils = pytest.importorskip("trl.trainer.utils")
    assert callable(
        getattr(pytest.importorskip("trl.trainer.distillation_trainer"), private.trl.DIVERGENCE)
    )
    assert issubclass(getattr(utils, private.trl.KERNEL), torch.autograd.Function)


@pytest.mark.filterwarnings("ignore")
def test_transforms_and_forward_mode():
    seen, x = [], torch.ones(2)

    def look(x):
        seen.append((private.functorch.transforms(), private.autograd.in_dual_level()))
        return x.sum()

    look(x)
    torch.vmap(torch.func.grad(look))(x)
    torch.func.jvp(torch.func.functionalize(look), (x,), (x,))
    assert seen == [((), False), (("vmap", "grad"), False), (("jvp", "functionalize"), True)]


def test_a_jitted_function_uses_the_cache_that_it_is_given():
    import numba

    compiled, cache = numba.njit(lambda x: x + 1), mock.Mock(**{"load_overload.return_value": None})
    private.numba.set_cache(compiled, cache)
    assert compiled(1) == 2
    assert [call[0] for call in cache.mock_calls] == ["load_overload", "save_overload"]
