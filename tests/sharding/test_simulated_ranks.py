"""LocalTensorMode: all ranks in this process, on the fake process group."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed._local_tensor import LocalTensor, LocalTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardloss as sl
from tests.support import reference
from tests.support.harness import expected
from tests.support.problems import OPTIONS, linear_problem, problem
from tests.support.reference import assert_near


@pytest.fixture(scope="module")
def meshes():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)
    yield {shape: init_device_mesh("cpu", shape) for shape in [(4,), (2, 2)]}
    dist.destroy_process_group()


def on_each_rank(tensor):
    local = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    local = local.wait() if hasattr(local, "wait") else local
    return [part.detach() for _, part in sorted(local._local_tensors.items())]


def test_patched_nll_loss_gives_the_weighted_mean(meshes):
    torch.manual_seed(0)
    logprobs = F.log_softmax(torch.randn(8, 4), 1)
    target, weight = torch.tensor([0, 3, 3, 3, 0, 1, 3, 2]), torch.tensor([0.62, 2.0, 1.6, 1.39])
    with LocalTensorMode(4), sl.patch():
        input = distribute_tensor(logprobs, meshes[4,], [Shard(0)])
        others = [distribute_tensor(t, meshes[4,], [Replicate()]) for t in (target, weight)]
        losses = on_each_rank(F.nll_loss(input, *others))
    assert [loss.item() for loss in losses] == pytest.approx([2.400442] * 4, abs=1e-6)


@pytest.mark.parametrize("shape", [(4, 4, 8), (5, 3, 7), (1, 2, 2)], ids=str)
@pytest.mark.parametrize(
    "placements",
    [[Shard(0)], [Shard(2)], [Shard(1), Shard(2)], [Shard(2), Shard(2)], [Shard(0), Shard(1)]],
    ids=str,
)
@pytest.mark.parametrize(
    ("name", "options", "reduction"),
    [
        ("cross_entropy", set(OPTIONS) - {"probabilities", "normalizer", "learned"}, "mean"),
        ("cross_entropy", ("probabilities", "weight", "temperature"), "sum"),
        ("cross_entropy", ("ignored",), "none"),
        ("nll_loss", ("weight", "ignored"), "mean"),
    ],
    ids=["indices", "probabilities", "none", "nll"],
)
def test_dtensors(meshes, shape, placements, name, options, reduction):
    call = problem(shape, options, reduction=reduction)
    answer, (upstream,), gradients = expected(getattr(reference, name), call)
    mesh, upstream = meshes[(4,) if len(placements) == 1 else (2, 2)], upstream.float()
    with LocalTensorMode(4), sl.use_backend("numba"):
        logits = distribute_tensor(call["input"].detach(), mesh, placements).requires_grad_()
        loss = getattr(sl, name)(**call | {"input": logits})
        placed = [Replicate() if p == Partial() else p for p in loss.placements]
        loss.backward(distribute_tensor(upstream + torch.zeros(()), mesh, placed))
        losses, grads = on_each_rank(loss.detach()), on_each_rank(logits.grad)
    for loss, grad in zip(losses, grads, strict=True):
        assert_near(loss, answer, floor=0.1)
        assert_near(grad, gradients["input"], floor=0.01)


@pytest.mark.parametrize("kind", ["mesh", "group"])
def test_plain_class_shards(meshes, kind):
    call = problem((5, 7), ("weight", "label_smoothing"))
    answer, (upstream,), gradients = expected(reference.cross_entropy, call)
    shards = {rank: part.clone() for rank, part in enumerate(call["input"].detach().chunk(4, 1))}
    upstream = upstream.float()
    with LocalTensorMode(4):
        logits = LocalTensor(shards).requires_grad_()
        vocab = sl.Vocab(7, meshes[4,] if kind == "mesh" else dist.group.WORLD)
        loss = sl.cross_entropy(**call | {"input": logits, "vocab": vocab})
        (loss * upstream).backward()
        losses, grads = on_each_rank(loss), on_each_rank(logits.grad)
    for loss in losses:
        assert_near(loss, answer)
    assert_near(torch.cat(grads, 1), gradients["input"])


@pytest.mark.parametrize("shape", [(4, 8), (5, 7)], ids=str)
def test_linear_logits(meshes, shape):
    call = linear_problem(shape, ("ignored", "weight"))
    answer, (upstream,), gradients = expected(reference.linear_cross_entropy, call)
    placements = {"input": [Shard(0), Replicate()], "linear_weight": [Replicate(), Shard(0)]}
    with LocalTensorMode(4):
        placed = {
            key: distribute_tensor(call[key].detach(), meshes[2, 2], p).requires_grad_()
            for key, p in placements.items()
        }
        loss = sl.linear_cross_entropy(**call | placed)
        loss.backward()
        losses = on_each_rank(loss.detach())
        grads = {key: on_each_rank(tensor.grad) for key, tensor in placed.items()}
    for rank in range(4):
        assert_near(losses[rank], answer)
        for key, gradient in gradients.items():
            assert_near(grads[key][rank], gradient / upstream)


def test_a_bad_target_raises(meshes):
    logits, target = torch.randn(4, 8), torch.tensor([0, 1, 2, 8])
    with LocalTensorMode(4), pytest.raises(ValueError, match="target 8 is out of range"):
        sl.cross_entropy(distribute_tensor(logits, meshes[2, 2], [Shard(0), Shard(1)]), target)
