"""Fails, by name, when a private PyTorch name that shardloss uses moves or changes its meaning."""

import pathlib
import re
import sys

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._local_tensor import LocalTensor, LocalTensorMode
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.placement_types import _StridedShard

from shardloss import _private as private
from tests.support.problems import distribute
from tests.support.ranks import mesh


def test_no_other_module_uses_a_private_name():
    pattern = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]|from torch\S* import .*\b_[a-zA-Z]")
    home = pathlib.Path(private.__file__)
    users = [path for path in home.parent.rglob("*.py") if pattern.search(path.read_text())]
    assert users == [home]


def test_collectives(ranks):
    def run():
        name, mine = dist.group.WORLD.group_name, torch.tensor([dist.get_rank()])
        assert private.all_gather(mine, 4, name).tolist() == [0, 1, 2, 3]
        assert private.all_reduce(mine, "max", name).tolist() == [3]
        private.wait(private.start_all_reduce_(mine, "sum", name))
        assert mine.tolist() == [6]

    ranks.run(run)


def test_assert_on_device():
    private.assert_on_device(torch.tensor(True), "fine")
    with pytest.raises(RuntimeError, match="not fine"):
        private.assert_on_device(torch.tensor(False), "not fine")


def test_autograd_state():
    seen = []
    x = torch.ones((), requires_grad=True)
    x.register_hook(lambda _: seen.append((private.in_backward(), private.backward_keeps_graph())))
    (x * 2).backward(retain_graph=True)
    (x * 2).backward()
    assert seen == [(True, True), (True, False)]
    assert not private.in_backward()
    assert not private.saved_tensors_are_hooked()
    with torch.autograd.graph.save_on_cpu():
        assert private.saved_tensors_are_hooked()


def test_direct_apply():
    class Double(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: 2 * x)

    x = torch.ones((), requires_grad=True)
    assert torch.autograd.grad(private.direct_apply(Double)(x), x) == (2,)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_is_eager_and_is_on_host():
    x, seen = torch.ones(2), []

    def look(value):
        seen.append((private.is_eager(), private.is_on_host(x)))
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
    assert seen[:2] == [(True, True), (True, False)]
    assert set(seen[2:]) == {(False, False)}
    assert not private.is_on_host(x.to("meta"))


def test_a_dtensor_from_its_parts(ranks):
    def run():
        stock = distribute(torch.randn(5, 3), mesh(4), [Shard(0)])
        local = private.local_tensor(stock)
        assert torch.equal(local, stock.to_local())
        spec = private.dtensor_spec(mesh(4), (Shard(0),), stock.shape, (3, 1), local.dtype)
        rebuilt = type(stock)(local, spec, requires_grad=False)
        assert torch.equal(rebuilt.full_tensor(), stock.full_tensor())

    ranks.run(run)


def test_ctc_losses_and_gradient():
    log_probs = torch.randn(3, 2, 4).log_softmax(-1).requires_grad_()
    call = (torch.tensor([[1, 2], [3, 3]]), [3, 2], [2, 2])  # the second cannot be aligned
    expected = torch.nn.functional.ctc_loss(log_probs, *call, 0, "none", zero_infinity=True)
    expected.sum().backward()
    found = private.ctc_losses_and_gradient(log_probs.detach(), *call, 0, True)
    torch.testing.assert_close(found, (expected, log_probs.grad))


def test_is_traced():
    assert not private.is_traced(torch.ones(1))
    with FakeTensorMode():
        assert private.is_traced(torch.ones(1))


def test_simulation(ranks):
    def run():
        plain, group = torch.ones(1), mesh(2, 2).get_group(0)
        assert not private.is_simulated()
        with LocalTensorMode(4):
            assert private.is_simulated()
            assert isinstance(private.one_for_each_rank(plain), LocalTensor)
            assert private.rank_in(group).node._local_ints == {0: 0, 1: 0, 2: 1, 3: 1}

    ranks.run(run)


def test_strided_shards():
    strided = _StridedShard(0, split_factor=3)
    assert private.is_strided_shard(strided)
    assert not private.is_strided_shard(Shard(0))
    assert private.moved_shard(strided, 1) == _StridedShard(1, split_factor=3)


def test_shard_order(ranks):
    def run():
        tensor = distribute(torch.ones(4), mesh(2, 2), [Shard(0), Shard(0)])
        assert private.shards_in_mesh_order(tensor)
        (entry,) = tensor._spec.shard_order
        tensor._spec = type(tensor._spec)(
            tensor.device_mesh,
            tensor.placements,
            tensor._spec.tensor_meta,
            shard_order=(entry._replace(mesh_dims=(1, 0)),),
        )
        assert not private.shards_in_mesh_order(tensor)

    ranks.run(run)


def test_backend_of(ranks):
    def run():
        both, one = dist.group.WORLD, dist.new_group(backend="cpu:gloo")
        assert private.backend_of(both.group_name, "cuda") == "gloo"
        assert [private.backend_of(one.group_name, x) for x in ("cpu", "cuda")] == ["gloo", None]

    ranks.run(run)


def test_is_batched():
    x, seen = torch.ones(2, requires_grad=True), []
    y = x * 2
    y.register_hook(lambda gradient: seen.append(private.is_batched(gradient)))
    torch.autograd.grad(y, x, torch.eye(2), retain_graph=True, is_grads_batched=True)
    torch.autograd.grad(y, x, torch.ones(2))
    assert seen == [True, False]


def test_fsdp_state(ranks):
    def run():
        layer, grid = torch.nn.Linear(4, 4), mesh(2, 2, names=("flattened", "here"))
        assert private.fsdp_reductions(layer) == []
        fully_shard(layer, mesh=grid)
        assert private.fsdp_reductions(layer) == [(grid, 4)]
        layer.set_gradient_divide_factor(3)
        assert private.fsdp_reductions(layer) == [(grid, 3)]
        assert private.flattened_group(grid).size() == 4

    ranks.run(run)


def test_override_steps():
    assert set(private.OVERRIDE_STEPS) <= set(torch.nn.functional.mse_loss.__code__.co_names)


def test_legacy_reduction():
    with pytest.warns(UserWarning, match="deprecated"):
        found = [private.legacy_reduction(*old) for old in [(None, False), (False, None), (1, 1)]]
    assert found == ["none", "sum", "mean"]


def test_compilation_state():
    events = []

    @torch.compiler.allow_in_graph
    def opaque(x):
        events.append(private.dynamo_is_capturing())
        return x + 1

    def backend(graph, inputs):
        events.append("backend")
        return graph

    def finished(_):
        events.append("end")

    private.after_each_compilation(finished)
    private.after_each_compilation(finished)
    torch.compile(lambda x: opaque(x), backend=backend, fullgraph=True)(torch.ones(1))
    torch.compiler.reset()
    assert events == [True, "backend", "end", False]


def test_watch_collectives(ranks):
    def run():
        seen, tensor = [], distribute(torch.ones(8), mesh(4), [Shard(0)])
        with private.watch_collectives(lambda kind, sent: seen.append((kind, sent.numel()))):
            tensor.full_tensor()
        assert seen == [("allgather", 2)]

    ranks.run(run)


def test_import_compiler():
    private.import_compiler()
    assert "torch._dynamo" in sys.modules


def test_what_the_deferred_head_reads_of_autograd():
    seen = []

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append(private.in_function_forward())
            return x

    Probe.apply(x := torch.ones(2))
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            seen.append(private.in_function_forward())
            assert private.version_of(torch.ones(1)) == 0
    assert seen == [True, False, False, False]
    assert private.version_of(x.add_(1)) == 1
    assert private.saved_tensor_hooks() is None
    with torch.autograd.graph.saved_tensors_hooks(abs, repr):
        assert private.saved_tensor_hooks() == (abs, repr)
    assert not private.is_transforming()
    assert torch.vmap(lambda y: y * private.is_transforming())(x).all()


def test_tensor_without_values():
    class Empty(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_, **__):
            return "overridden"

        @classmethod
        def __torch_dispatch__(cls, *_, **__):
            raise NotImplementedError

    like = torch.empty(2, 3, device="meta").T
    tensor = private.tensor_without_values(Empty, like, torch.device("cpu"))
    assert tensor.stride() == "overridden"
    with private.without_subclass_overrides():
        assert (tensor.shape, tensor.stride(), tensor.is_cpu) == ((3, 2), (1, 3), True)
    assert private.map_instances(int, str, {"a": (1, 2.0)}) == {"a": ("1", 2.0)}


def test_is_fsdp_hook(ranks):
    def run():
        output = fully_shard(torch.nn.Linear(4, 4), mesh=mesh(4))(torch.ones(1, 4))
        assert [private.is_fsdp_hook(hook) for hook in output._backward_hooks.values()] == [True]
        assert not private.is_fsdp_hook(print)

    ranks.run(run)


def test_runs_while_tracing():
    ours, theirs = private.runs_while_tracing(lambda: None), lambda: None
    assert vars(ours) == vars(torch.compiler.assume_constant_result(theirs))
