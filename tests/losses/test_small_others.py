"""The short paths of the other losses, and of `cross_entropy` with options."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import shardloss as sl
from tests.support.problems import linear_problem, problem
from tests.support.reference import assert_near, double

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
SHAPES = [(1, 1), (32, 10), (3, 5, 17), (200, 255)]


def nodes(tensor):
    """The names of the autograd nodes behind `tensor`."""
    found, waiting = set(), [tensor.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None:
            found.add(node.name())
            waiting += [earlier for earlier, _ in node.next_functions]
    return found


def outcome(loss, logits, node):
    results = loss(logits)
    results = [x for x in results if x is not None] if isinstance(results, tuple) else [results]
    outputs = [x for x in results if x.requires_grad]
    assert node in nodes(outputs[0])
    upstream = [torch.linspace(-1.3, 2, x.numel(), dtype=x.dtype).view(x.shape) for x in outputs]
    return results, torch.autograd.grad(outputs, logits, upstream)


def assert_same_bits(loss, logits):
    short = outcome(loss, logits, "_SmallRowsBackward")
    with sl.use_backend("torch"):
        general = outcome(loss, logits, "_AttachBackward")
    torch.testing.assert_close(short, general, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_statistics_have_the_bits_of_the_kernels(dtype, shape):
    call = problem(shape, ("ignored", "weight"), dtype=dtype)
    logits, target, weight = call["input"], call["target"], call["weight"]
    target.view(-1)[0] = 0
    logits.data.view(-1, shape[-1])[0, 0] = 40  # a confident token
    heat, weights = torch.rand(shape[:-1]) + 0.5, torch.rand(shape[:-1]).round() + (target == 0)
    options = {"class_dim": -1, "label_smoothing": 0.1, "z_loss": 0.01, "token_weight": weights}
    for loss in (
        lambda x: sl.token_stats(x),
        lambda x: sl.token_stats(x, target).logprob,
        lambda x: sl.token_stats(x, target, entropy=True).entropy,
        lambda x: sl.token_stats(x, target, entropy=True, argmax=True, temperature=heat),
        lambda x: sl.token_loss(x, target, lambda s: s.logprob.exp() - s.entropy, entropy=True),
        lambda x: sl.cross_entropy(x, target, **options),
        lambda x: sl.cross_entropy(x, target, weight, temperature=0.7, **options),
    ):
        assert_same_bits(loss, logits)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_rows_that_are_not_finite_go_to_the_kernels(value):
    logits = torch.randn(4, 6)
    logits[1, 2] = value
    logits.requires_grad_()
    assert "_AttachBackward" in nodes(sl.token_stats(logits, entropy=True).entropy)
    assert "_StoredBackward" in nodes(sl.distillation_loss(logits, torch.randn(4, 6)))


def test_the_caller_may_change_statistics_before_backward():
    logits = torch.randn(4, 6, requires_grad=True)

    def doubled(x):
        stats = sl.token_stats(x, torch.arange(4), entropy=True)
        return tuple(field.mul_(2) for field in stats[:3])

    assert_same_bits(doubled, logits)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("shape", [*SHAPES, (2, 2048)], ids=str)
def test_forward_kl(dtype, shape):
    student, teacher = ((3 * torch.randn(shape, dtype=dtype)).requires_grad_() for _ in range(2))
    exact = double(student)
    logs = exact.log_softmax(-1), teacher.detach().double().log_softmax(-1)
    losses = F.kl_div(*logs, log_target=True, reduction="none").sum(-1)
    for reduction, answer in (("none", losses), ("sum", losses.sum()), ("mean", losses.mean())):
        loss = sl.distillation_loss(student, teacher, reduction=reduction)
        assert "_SmallKLBackward" in nodes(loss)
        assert loss.dtype == dtype
        assert_near(loss, answer, floor=1.0)
        upstream = torch.randn(answer.shape, dtype=dtype)
        ours = torch.autograd.grad(loss, (student, teacher), upstream, allow_unused=True)
        (theirs,) = torch.autograd.grad(answer, exact, upstream.double(), retain_graph=True)
        assert_near(ours[0], theirs, floor=1.0)
        assert ours[1] is None


def stored(loss):
    return "_CarrierBackward" not in nodes(loss)


def small_layer(shape=(12, 30), options=()):
    return linear_problem(shape, options) | {"workspace_bytes": None}


@pytest.mark.parametrize("shape", [(12, 30), (3, 4, 7)], ids=str)
def test_a_small_output_layer(shape):
    for options, reduction in itertools.product(
        [(), ("ignored", "weight", "bias"), ("label_smoothing", "bias")], ["mean", "sum"]
    ):
        call = small_layer(shape, options) | {"reduction": reduction}
        leaves = [call[key] for key in ("input", "linear_weight", "linear_bias") if key in call]
        short, fused = (sl.linear_cross_entropy(**call | {"skip_ignored": x}) for x in (None, True))
        assert (stored(short), stored(fused)) == (True, False)
        outcomes = [(loss, *torch.autograd.grad(loss, leaves)) for loss in (short, fused)]
        for ours, theirs in zip(*outcomes, strict=True):
            assert_near(ours, theirs.double())


def test_a_small_output_layer_stays_fused_where_storing_would_differ():
    call = small_layer()
    with torch.autocast("cpu", torch.bfloat16):
        assert not stored(sl.linear_cross_entropy(**call))
    call["input"].data[3], call["target"][3] = math.nan, -100
    sl.linear_cross_entropy(**call).backward()
    assert call["linear_weight"].grad.isfinite().all()
