"""The patch under LocalTensorMode."""

import pytest
import torch
from torch.distributed._local_tensor import LocalTensorMode
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import shardloss as sl
from tests.patching.calls import CALLS, function_of
from tests.sharding.test_simulated_ranks import meshes, on_each_rank  # noqa: F401
from tests.support.harness import expected
from tests.support.reference import assert_near

NO_BROADCAST = pytest.mark.xfail(
    torch.__version__ >= "2.14",
    raises=RuntimeError,
    reason="torch.broadcast_tensors raises on uneven simulated shards in torch 2.16",
)


@pytest.mark.parametrize(
    "form",
    ["mse_loss", "l1_loss weight", "multilabel_soft_margin_loss", "multi_margin_loss"],
)
@pytest.mark.parametrize("placements", [[Shard(0)], [Shard(0), Shard(1)]], ids=str)
@pytest.mark.parametrize("sizes", [(8, 4), pytest.param((5, 3), marks=NO_BROADCAST)], ids=str)
def test_simulated_shards(meshes, form, placements, sizes):  # noqa: F811
    call = CALLS[form](*sizes)
    call |= {key: call[key].detach() for key in ("target", "weight") if key in call}
    answer, (upstream,), gradients = expected(function_of(form), call)
    mesh = meshes[(4,) if len(placements) == 1 else (2, 2)]
    with LocalTensorMode(4), sl.patch():
        input = distribute_tensor(call["input"].detach(), mesh, placements).requires_grad_()
        loss = function_of(form)(**call | {"input": input})
        replicated = [Replicate()] * mesh.ndim
        loss.backward(distribute_tensor(upstream + torch.zeros(()), mesh, replicated))
        losses, grads = on_each_rank(loss.detach()), on_each_rank(input.grad)
    for loss, grad in zip(losses, grads, strict=True):
        assert_near(loss, answer)
        assert_near(grad, gradients["input"])
