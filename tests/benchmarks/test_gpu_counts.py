"""The counter, on work that can be counted by eye."""

import pytest
import torch

import shardloss as sl

pytest.importorskip("triton")
from gpu_counts import CLASSES, FEATURES, Call, count, count_call


def leaf(*shape):
    return torch.empty(shape, device="meta", requires_grad=True)


def test_launches_flops_and_bytes():
    hidden, weight = leaf(10, 20), leaf(20, 30)
    work = count(lambda: (hidden @ weight).exp().view(-1).sum())
    assert work.launches == ["mm", "exp", "sum", "ones_like", "mul", "mm", "mm"]
    assert work.flops == 3 * 2 * 10 * 20 * 30
    assert work.held_bytes == 4 * (300 + 1)  # exp's result and the loss, but not the product
    # The product's gradient, the two leaves', the loss and its gradient.
    assert work.peak_bytes == 4 * (300 + 200 + 600 + 2)


def test_it_sees_inside_the_ops():
    logits, target = leaf(8, 1000), torch.empty(8, dtype=torch.int64, device="meta")
    work = count(lambda: sl.cross_entropy(logits, target))
    assert sum(name.startswith("triton ") for name in work.launches) >= 2
    assert logits.nbytes <= work.peak_bytes < 1.1 * logits.nbytes


@pytest.mark.parametrize(("frozen_head", "matmuls"), [(False, 3), (True, 2)])
def test_a_sharded_call_at_full_size(frozen_head, matmuls):
    call = Call("unfused in place", 2048, shards=8, frozen_head=frozen_head)
    work, width = count_call(call), CLASSES // 8
    logits, gradients = 2 * 2048 * width, 2 * FEATURES * (2048 + (0 if frozen_head else width))
    assert work.flops == matmuls * call.matmul_flops
    assert work.held_bytes == pytest.approx(logits, rel=0.01)
    assert work.peak_bytes == pytest.approx(logits + gradients, rel=0.01)
    assert any("all_" in name for name in work.launches)
