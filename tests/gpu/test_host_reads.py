"""The code around the kernels reads no tensor's value. This needs no GPU."""

import types

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import shardloss as sl
from shardloss import _private
from shardloss.kernels import matmul
from shardloss.sharding import collectives
from tests.gpu.steps import LOSSES, make_batch, step


@pytest.mark.parametrize("name", LOSSES)
def test_a_step_runs_on_tensors_that_hold_no_values(name):
    # Like a GPU, the meta device takes the paths that are not for the CPU.
    loss, *gradients = step(name, make_batch("meta"))
    assert all(tensor.is_meta for tensor in (loss, *gradients))
    with pytest.raises(RuntimeError, match="meta"):
        loss.item()


def test_targets_may_be_counted_on_the_host():
    target, logits = torch.arange(4), torch.empty(4, 5, device="meta", requires_grad=True)
    mean = sl.GlobalMean(target, device="meta")
    sl.cross_entropy(logits, target.to("meta"), normalizer=mean).backward()
    assert mean.value().is_meta


def test_a_compiled_loss_has_no_tensor_on_the_host():
    devices = set()

    def backend(graph, inputs):
        values = [node.meta.get("example_value") for node in graph.graph.nodes]
        devices.update(x.device.type for x in values if isinstance(x, torch.Tensor))
        return graph

    batch = make_batch("meta")
    torch.compile(sl.cross_entropy, backend=backend, fullgraph=True)(batch.logits, batch.target)
    assert devices == {"meta"}


def test_a_float_that_changes_reaches_the_kernels_on_the_host_and_outside_cuda_graphs():
    def backend(graph, inputs):
        nodes[:] = graph.graph.nodes
        return graph

    batch, nodes = make_batch("meta"), []
    torch.compiler.reset()
    loss = torch.compile(sl.cross_entropy, backend=backend, fullgraph=True)
    for softcap in (30.0, 20.0):
        assert loss(batch.logits, batch.target, softcap=softcap).is_meta
    (call,) = [node for node in nodes if "row_stats" in str(node.target)]
    assert torch.Tag.cudagraph_unsafe in call.target.tags
    assert [x.meta["example_value"].device.type for x in call.args[0]].count("cpu") == 1


def test_a_fused_teacher_on_another_device():
    teacher = sl.LinearLogits(torch.zeros(4, 3), torch.zeros(5, 3))
    with pytest.raises(ValueError, match="teacher is on cpu; move it to input's device, meta"):
        sl.distillation_loss(torch.empty(4, 5, device="meta"), teacher)


@pytest.mark.parametrize(
    ("capability", "fp16_sums", "expected"),
    [((9, 0), False, "bfloat16 float16"), ((7, 5), True, "float32 float32")],
)
def test_half_operands_only_where_torch_widens_them(monkeypatch, capability, fp16_sums, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert torch.backends.cuda.matmul.allow_fp16_accumulation is False
    settings = types.SimpleNamespace(allow_fp16_accumulation=fp16_sums)
    monkeypatch.setattr(torch.backends.cuda, "matmul", settings)
    found = [matmul.operand_dtype(torch.device("cuda"), x) for x in (torch.bfloat16, torch.float16)]
    assert found == [getattr(torch, name) for name in expected.split()]


def test_class_shards_off_the_host_compile_as_one_graph(ranks):
    def run():
        batch, group = make_batch("meta"), dist.group.WORLD
        vocab = sl.Vocab(4 * batch.logits.shape[1], group)
        loss = torch.compile(sl.cross_entropy, backend="eager", fullgraph=True)
        assert loss(batch.logits, batch.target, vocab=vocab).is_meta

    ranks.run(run)


def test_counts_move_to_where_the_group_can_send_them(monkeypatch):
    cpu, gpu, axes = torch.device("cpu"), torch.device("cuda"), [collectives.Axis("data", 2)]
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: gpu)
    for backends, expected in (({"cuda": "nccl"}, gpu), ({"cpu": "gloo", "cuda": "nccl"}, cpu)):
        monkeypatch.setattr(
            _private.collectives, "backend_of", lambda _, kind, b=backends: b.get(kind)
        )
        assert collectives.usable_device(axes, cpu) == expected


def test_a_normalizer_on_the_host_is_copied_without_a_wait():
    class Copies(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if function is torch.ops.aten._to_copy.default and args[0].is_cpu and result.is_meta:
                blocking.append(not kwargs.get("non_blocking"))
            return result

    logits, target = torch.empty(4, 5, device="meta"), torch.arange(4).to("meta")
    for normalizer, expected_copies in ((7, []), (torch.tensor(7), [False])):
        blocking = []
        with Copies():
            sl.cross_entropy(logits, target, normalizer=normalizer)
        assert blocking == expected_copies


@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_a_class_weight_on_the_host_is_copied_once_a_step(where):
    class Copies(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if function is torch.ops.aten._to_copy.default and args[0].is_cpu and result.is_meta:
                shapes.append(result.shape)
            return result

    logits, weight = torch.empty(4, 7, device="meta", requires_grad=True), torch.ones(7)
    targets, on_device, shapes = [torch.arange(4).to(where)] * 3, weight.to("meta"), []
    with Copies():
        mean = sl.GlobalMean(targets, weight=weight, device="meta")
        for target in targets:
            sl.cross_entropy(logits, target.to("meta"), on_device, normalizer=mean).backward()
    assert shapes.count(weight.shape) == 1
