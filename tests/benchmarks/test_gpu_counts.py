"""The counter, on work that can be counted by eye; and the counts that must hold."""

import pytest
import torch

import shardloss as sl

pytest.importorskip("triton")
from benchmarks.gpu_counts import CLASSES, FEATURES, GIB, Call, count, count_call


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


@pytest.mark.parametrize(
    ("loss", "goals"),
    [
        ("stored cross_entropy", (14, 18)),
        ("stored KL", (16, 22)),
        ("fused cross_entropy", (32, 40)),
        ("fused token_loss", (50, 60)),
    ],
)
def test_launches(loss, goals):
    for shards, most in zip((1, 8), goals, strict=True):
        launches = count_call(Call(loss, shards=shards)).launches
        assert len(launches) <= most, launches
        if "KL" not in loss:
            assert launches.count("all_gather_into_tensor") == (shards > 1)


@pytest.mark.parametrize("tokens", [2048, 4096, 8192, 10240, 11264, 16384])
def test_fusing_takes_no_more_memory_than_not_fusing(tokens):
    call = Call("fused cross_entropy", tokens)
    fused, unfused = count_call(call), count_call(Call("unfused in place", tokens))
    assert fused.flops <= 3 * call.matmul_flops
    assert fused.peak_bytes <= 1.05 * unfused.peak_bytes


@pytest.mark.parametrize("shards", [1, 8])
@pytest.mark.parametrize("loss", ["fused token_stats", "fused reduction=none"])
def test_per_token_outputs_cost_what_a_mean_does(loss, shards):
    call = Call(loss, shards=shards)
    work, mean = count_call(call), count_call(call._replace(loss="fused cross_entropy"))
    assert work.flops <= 3 * call.matmul_flops
    assert work.peak_bytes <= 1.05 * mean.peak_bytes


def test_on_eight_shards_fusing_takes_little_more_memory_than_not_fusing():
    fused, unfused = (
        count_call(Call(x, shards=8)) for x in ("fused token_loss", "unfused in place")
    )
    assert fused.peak_bytes <= 1.15 * unfused.peak_bytes


def test_a_buffer_or_a_float32_head_brings_no_further_tensor_of_the_heads_size():
    half_head, logits = 2 * FEATURES * CLASSES, 2 * 8192 * CLASSES
    buffered = count_call(Call("fused token_stats", grad_buffer=True))
    assert buffered.peak_bytes < logits + half_head * 0.6
    call = Call("fused cross_entropy", float32_head=True, workspace_bytes=2**28)
    assert count_call(call).peak_bytes < 2 * half_head + half_head * 0.6  # its gradient


@pytest.mark.parametrize(
    ("call", "matmuls", "peak", "held"),
    [
        (Call("fused cross_entropy", 65536), 3, 5.99, 3.0),
        (Call("fused cross_entropy", workspace_bytes=256 * 2**20), 4, 1.7, 0.01),
        (Call("fused cross_entropy", 2048), 3, 1.55, 0.6),
        (Call("fused cross_entropy", 2048, frozen_head=True), 2, 0.55, 0.04),
        (Call("fused cross_entropy", frozen_head=True), 2, 1.6, 0.13),
        (Call("fused token_stats", workspace_bytes=256 * 2**20), 4, 1.7, 0.01),
        (Call("fused token_stats", frozen_head=True), 2, 1.6, 0.13),
        (Call("fused token_stats", frozen_head=True, shards=8), 2, 0.5, 0.26),
        (Call("fused support of 64"), 0, 1.2, 0.02),
    ],
    ids=str,
)
def test_memory(call, matmuls, peak, held):
    work = count_call(call)
    assert work.flops <= matmuls * call.matmul_flops
    assert work.peak_bytes <= peak * GIB
    assert work.held_bytes <= held * GIB


@pytest.mark.parametrize("loss", ["fused cross_entropy", "fused token_stats"])
@pytest.mark.parametrize("tokens", [8192, 16384])
def test_a_bias_moves_next_to_no_bytes(loss, tokens):
    plain, biased = (count_call(Call(loss, tokens, bias=bias)) for bias in (False, True))
    assert biased.moved_bytes - plain.moved_bytes < 0.26 * tokens * CLASSES


def test_bytes_a_logit_outside_the_matmuls():
    for backend, most in (("triton", 10.7), ("triton_matmul", 4.7)):
        work = count_call(Call("fused cross_entropy", backend=backend))
        assert work.moved_bytes / (8192 * CLASSES) < most
