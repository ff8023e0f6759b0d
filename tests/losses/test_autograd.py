"""What a caller may do around a loss: scale it, change its arguments, checkpoint it, trace it."""

import functools
import math
import threading

import pytest
import torch
from torch.autograd.functional import jacobian
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import shardloss as sl
from shardloss.kernels import backends
from tests.support.problems import check_loss, linear_problem, problem

NAMES = ["cross_entropy", "nll_loss"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("upstream", [math.inf, math.nan, 0])
def test_an_ignored_token_gets_no_gradient_under_any_loss_scale(name, upstream):
    for options in (("ignored",), ("ignored", "weight")):
        call = problem((9, 8), options)
        getattr(sl, name)(**call).backward(torch.tensor(float(upstream)))
        assert not call["input"].grad[call["target"] == -100].any()


@pytest.mark.parametrize("name", NAMES)
def test_a_row_that_is_not_finite_and_gets_no_gradient_spoils_nothing(name):
    call = problem((4, 8), reduction="none")
    logits = call["input"].detach()
    logits[1, 2], logits[2], logits[3, 1] = math.nan, -math.inf, math.inf
    getattr(sl, name)(**call).backward(torch.tensor([1.0, 0, 0, 0]))
    assert call["input"].grad[0].any()
    assert not call["input"].grad[1:].any()


def test_an_ignored_row_of_huge_logits_gets_no_gradient():
    call = problem((4, 8), ("z_loss",))
    call["input"].detach()[1], call["target"][1] = torch.finfo().min, -100
    check_loss("cross_entropy", call)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_the_caller_may_change_the_targets_and_the_result_before_backward(name, reduction):
    call = problem((6, 5), reduction=reduction)
    (exact,) = torch.autograd.grad(2 * getattr(sl, name)(**call).sum(), call["input"])
    loss = getattr(sl, name)(**call).mul_(2)
    call["target"].zero_()
    assert torch.equal(*torch.autograd.grad(loss.sum(), call["input"]), exact)


def test_the_caller_may_change_statistics_before_backward():
    logits = torch.randn(4, 6, requires_grad=True)

    def gradient(double):
        *stats, argmax = sl.token_stats(logits, torch.arange(4), entropy=True, argmax=True)[:4]
        argmax.zero_()
        return torch.autograd.grad(sum(double(field, 2).sum() for field in stats), logits)[0]

    assert torch.equal(gradient(torch.Tensor.mul_), gradient(torch.Tensor.mul))


def test_a_fused_mean_does_not_need_its_operands_after_forward():
    call = linear_problem((12, 30))
    (expected,) = torch.autograd.grad(sl.linear_cross_entropy(**call), call["linear_weight"])
    with torch.inference_mode():
        call["input"] = call["input"].clone()
    loss = sl.linear_cross_entropy(**call)
    with torch.inference_mode():
        call["input"].zero_()
    assert torch.equal(*torch.autograd.grad(loss, call["linear_weight"]), expected)


def test_a_call_in_inference_mode_leaves_later_ones_differentiable():
    call = problem((23, 5))
    with torch.inference_mode():
        sl.cross_entropy(**call)
    check_loss("cross_entropy", call)


def test_a_traced_graph_serves_other_targets():
    logits, target = torch.randn(4, 6), torch.arange(4)
    graph = make_fx(lambda x, y: sl.cross_entropy(x, y))(logits, target)
    target[1] = -100
    assert torch.equal(graph(logits, target), sl.cross_entropy(logits, target))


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
        lambda x, t: sl.linear_cross_entropy(x, torch.eye(6, 5), t),
        lambda x, t: sl.linear_cross_entropy(x, torch.eye(6, 5), t, reduction="none"),
    ],
)
def test_a_vectorised_jacobian(loss):
    logits, loss = torch.randn(3, 5), functools.partial(loss, t=torch.tensor([1, -100, 4]))
    at_once, in_turn = (jacobian(loss, logits, vectorize=x) for x in (True, False))
    assert torch.equal(at_once, in_turn)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("on_another_thread", [False, True])  # as a GPU's backward runs
def test_a_checkpoint_runs_again_on_the_backend_of_the_block(
    monkeypatch, reentrant, on_another_thread
):
    requested = []

    def resolve(name, *tensors):
        requested.append(name)
        return "torch"

    def in_a_thread(work):
        (thread := threading.Thread(target=work)).start()
        thread.join()

    monkeypatch.setattr(backends, "resolve", resolve)
    logits, target = torch.randn(4, 6, requires_grad=True), torch.arange(4)
    with sl.use_backend("torch"), sl.use_backend("numba"):
        loss = checkpoint(sl.cross_entropy, logits, target, use_reentrant=reentrant)
        with sl.use_backend("torch"):  # one that has ended
            pass
        in_a_thread(loss.backward) if on_another_thread else loss.backward()
        in_a_thread(lambda: sl.cross_entropy(logits, target))
    assert requested == ["numba"] * 3 + ["auto"]  # both forwards, the gradient, and the last loss


def test_the_entropy_that_a_learned_temperature_needs_is_not_shown():
    def fn(stats):
        return -stats.logprob if stats.entropy is None else -stats.logprob - stats.entropy

    def loss(input, linear_weight, target, temperature, **_):
        logits = sl.LinearLogits(input, linear_weight, workspace_bytes=600)
        return sl.token_loss(logits, target, fn, temperature=temperature)

    call = linear_problem((9, 8), ("temperature", "learned"))
    check_loss("linear_cross_entropy", call, function=loss)


LOSSES = {
    "cross_entropy": lambda x: sl.cross_entropy(x, torch.arange(3)),
    "entropy": lambda x: sl.token_stats(x, entropy=True).entropy,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["cross_entropy", "entropy"])
def test_a_forward_pass_can_be_mapped_and_traced(name):
    loss, batches = LOSSES[name], torch.randn(2, 3, 5)
    expected = torch.stack([loss(logits) for logits in batches])
    torch.testing.assert_close(torch.vmap(loss)(batches), expected)
    if hasattr(torch.jit, "trace"):  # torch 2.16 has none
        assert torch.equal(torch.jit.trace(loss, batches[0])(batches[1]), expected[1])


@pytest.mark.parametrize("compiled", [False, True])
def test_a_fused_teacher_from_inference_mode(compiled):
    def loss(student, hidden):
        return sl.distillation_loss(student, sl.LinearLogits(hidden, weight))

    student, (hidden, weight) = torch.randn(4, 4, requires_grad=True), torch.randn(2, 4, 3)
    exact = torch.autograd.grad(loss(student, hidden), student)
    with torch.inference_mode():
        hidden = hidden.clone()
    run = torch.compile(loss, backend="aot_eager") if compiled else loss
    torch.testing.assert_close(torch.autograd.grad(run(student, hidden), student), exact)


def test_a_spatial_layer_ignores_inplace_backward():
    hidden, weight = torch.randn(3, 4, requires_grad=True), torch.randn(5, 2, 4)
    loss = sl.linear_cross_entropy(hidden, weight, torch.ones(3, 2).long(), inplace_backward=True)
    first, second = (torch.autograd.grad(loss, hidden, retain_graph=True) for _ in range(2))
    assert torch.equal(*first, *second)
