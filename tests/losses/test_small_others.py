"""The short paths of the other losses, and of `cross_entropy` with options."""

import functools
import itertools
import math

import pytest
import torch
from torch.autograd.functional import jacobian

import shardloss as sl
from tests.support.problems import linear_problem, problem
from tests.support.reference import assert_near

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


def assert_same_bits(loss, logits, names=("_SmallRowsBackward", "_AttachBackward")):
    short = outcome(loss, logits, names[0])
    with sl.use_backend("torch"):
        general = outcome(loss, logits, names[1])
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


def test_an_ignored_row_of_huge_logits_gets_no_gradient():
    logits = torch.randn(4, 8)
    logits[1] = torch.finfo().min
    target = torch.tensor([1, -100, 2, 3])
    assert_same_bits(lambda x: sl.cross_entropy(x, target, z_loss=1e-4), logits.requires_grad_())


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("shape", [*SHAPES, (2, 20000)], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_the_forward_kl_has_the_bits_of_the_kernels(dtype, shape, reduction):
    student, teacher = (3 * torch.randn(shape, dtype=dtype) for _ in range(2))
    student.view(-1)[0], teacher.view(-1)[0] = 30, 35  # a confident token
    loss = functools.partial(sl.distillation_loss, teacher=teacher, reduction=reduction)
    assert_same_bits(loss, student.requires_grad_(), ("_SmallKLBackward", "_StoredBackward"))


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, t: sl.cross_entropy(x, t),
        lambda x, t: sl.cross_entropy(x, t, torch.arange(1.0, 6), reduction="none"),
        lambda x, t: sl.cross_entropy(x, t, label_smoothing=0.1),
        lambda x, t: sl.nll_loss(x, t),
        lambda x, t: sl.nll_loss(x, t.clamp(min=0), reduction="sum"),
        lambda x, t: sl.token_stats(x, entropy=True).entropy,
        lambda x, t: sl.distillation_loss(x, torch.eye(3, 5)),
    ],
)
def test_a_vectorised_jacobian(loss):
    logits, loss = torch.randn(3, 5), functools.partial(loss, t=torch.tensor([1, -100, 4]))
    at_once, in_turn = (jacobian(loss, logits, vectorize=x) for x in (True, False))
    assert torch.equal(at_once, in_turn)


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


def test_a_small_output_layer_needs_its_operands_no_longer_than_a_fused_one():
    call = small_layer()
    (expected,) = torch.autograd.grad(sl.linear_cross_entropy(**call), call["linear_weight"])
    with torch.inference_mode():
        call["input"] = call["input"].clone()
    loss = sl.linear_cross_entropy(**call)
    with torch.inference_mode():
        call["input"].zero_()
    assert stored(loss)
    assert torch.equal(*torch.autograd.grad(loss, call["linear_weight"]), expected)
