"""Numeric options take NumPy's scalars, and change without a recompile. None is ignored."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import shardloss as sl
from tests.support.ranks import mesh

TARGET, TEACHER = torch.tensor([0, 5, -100, 2]), torch.linspace(-3, 3, 24).view(6, 4).T
TOP = sl.TopK(torch.tensor([[0, 3]] * 4), TEACHER[:, :2])


def distil(student, teacher=TEACHER, **options):
    return sl.distillation_loss(student, teacher, **options)


FLOATS = {
    **{
        name: lambda z, x, name=name: sl.cross_entropy(z, TARGET, **{name: x})
        for name in ("temperature", "softcap", "label_smoothing", "z_loss", "normalizer")
    },
    "smoothed probabilities": lambda z, x: sl.cross_entropy(z, TEACHER.exp(), label_smoothing=x),
    "beta": lambda z, x: distil(z, divergence="jsd", beta=x),
    "teacher_softcap": lambda z, x: distil(z, teacher_softcap=x),
    "a TopK's temperature": lambda z, x: distil(z, TOP, temperature=x),
    "a support's softcap": lambda z, x: sl.token_stats(
        z, TARGET, support=TOP.indices, softcap=x
    ).logprob.sum(),
}


def loss_and_gradient(loss, value, fused=False):
    torch.manual_seed(0)
    hidden, weight = torch.randn(4, 3, requires_grad=True), torch.randn(6, 3)
    result = loss(sl.LinearLogits(hidden, weight) if fused else hidden @ weight.T, value)
    return result, *torch.autograd.grad(result, hidden)


@pytest.mark.parametrize("value", [np.float16(0.7), np.float16(1e-4), np.float32(0.3)], ids=repr)
@pytest.mark.parametrize("name", FLOATS)
def test_a_numpy_float_is_its_value(name, value):
    results = [loss_and_gradient(FLOATS[name], x) for x in (value, float(value))]
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_numpy_temperature_beside_a_fused_heads_scale():
    model = sl.fuse_head(nn.Sequential(nn.Linear(3, 6)), "0", strict=True)
    hidden, value = torch.randn(4, 3), np.float16(0.7)
    first, second = (
        model(hidden, loss_fn=lambda z, x=x: sl.cross_entropy(z * 0.3, TARGET, temperature=x))
        for x in (value, float(value))
    )
    assert torch.equal(first, second)


def test_narrow_numpy_integers_do_not_overflow(ranks):
    def run():
        def results(integer):
            torch.manual_seed(0)
            hidden, weight = torch.randn(4, 3, requires_grad=True), torch.randn(60, 3)
            vocab = sl.Vocab(integer(120), mesh(2), integer(60 * mesh(2).get_local_rank()))
            layer = sl.LinearLogits(hidden, weight, workspace_bytes=integer(127))
            options = {"ignore_index": integer(-100), "class_dim": integer(-1), "vocab": vocab}
            loss = sl.cross_entropy(layer, TARGET, **options)
            top = sl.top_k(layer, integer(100), vocab=vocab)
            sums = sl.reduce_sequences(hidden[:, 0], TARGET, integer(127))
            return loss, *torch.autograd.grad(loss, hidden), *top, sums

        torch.testing.assert_close(results(np.int8), results(int), rtol=0, atol=0)

    ranks.run(run)


def check_graphs(loss, values, most, fused=False, backend="aot_eager", fullgraph=True):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(loss, backend=counter, fullgraph=fullgraph)
    for value in values:
        results = [loss_and_gradient(each, value, fused) for each in (compiled, loss)]
        torch.testing.assert_close(*results)
    assert counter.frame_count <= most


def every_float(logits, x, **options):
    options |= {"temperature": x, "softcap": x}
    smoothed = sl.cross_entropy(
        logits, TARGET, label_smoothing=x, z_loss=x, normalizer=x, **options
    )
    return smoothed + distil(logits, divergence="jsd", beta=x, teacher_softcap=x, **options)


@pytest.mark.parametrize("fused", [False, True])
def test_a_float_that_changes_takes_two_graphs(fused):
    check_graphs(every_float, [0.9, 0.7, 0.5, 0.3], 2, fused)


@pytest.mark.slow
def test_floats_that_change_on_class_shards(ranks):
    def run():
        vocab = sl.Vocab(12, mesh(2))
        if mesh(2).get_rank() < 2:
            check_graphs(lambda z, x: every_float(z, x, vocab=vocab), [0.9, 0.7, 0.5], 2)

    ranks.run(run)


def test_a_schedule_from_numpy_under_inductor():
    check_graphs(FLOATS["beta"], np.linspace(0.1, 0.9, 4), 2, backend="inductor")


def test_a_narrow_numpy_float_breaks_the_graph_and_still_serves():
    values = np.linspace(0.1, 0.9, 12, dtype=np.float32)
    check_graphs(FLOATS["temperature"], values, 6, fullgraph=False)


def test_a_temperature_may_pass_through_one():
    check_graphs(FLOATS["temperature"], [0.5, 0.75, 1.0, 1.25], 2)


def test_a_compiled_loss_checks_a_later_value():
    loss = torch.compile(FLOATS["softcap"], backend="aot_eager")
    for value in (3.0, 2.0):
        loss(TEACHER, value)
    with pytest.raises(ValueError, match="softcap must be positive"):
        loss(TEACHER, -1.0)
    torch.compiler.reset()  # Dynamo has given up on the frames that raised, for the whole process


@pytest.mark.parametrize("name", ["temperature", "softcap", "teacher_softcap", "normalizer"])
@pytest.mark.parametrize("value", [1e39, 1e-39, math.inf, math.nan])
def test_a_number_beyond_float32_raises(name, value):
    with pytest.raises(ValueError, match=f"{name} must be positive and finite"):
        FLOATS[name](TEACHER, value)


def test_other_numbers_beyond_float32_raise():
    with pytest.raises(ValueError, match="z_loss must be"):
        FLOATS["z_loss"](TEACHER, 1e39)
    with pytest.raises(ValueError, match="beta is 1e-50"):
        FLOATS["beta"](TEACHER, 1e-50)
    with pytest.raises(ValueError, match="temperature must be"):
        FLOATS["temperature"](TEACHER, torch.tensor(1e-39))


def test_the_largest_softcap_changes_nothing(device):
    logits, target = TEACHER.to(device).requires_grad_(), TARGET.to(device)
    losses = [sl.cross_entropy(logits, target, softcap=cap) for cap in (1e30, None)]
    torch.testing.assert_close(*[(x, torch.autograd.grad(x, logits)) for x in losses])


@pytest.mark.parametrize(("divergence", "limit"), [("forward_kl", 0), ("reverse_kl", 1)])
def test_beta_without_the_jsd_raises_unless_it_is_that_limit(divergence, limit):
    student = torch.randn(4, 6)
    for beta in (0.9, 1 - limit):
        with pytest.raises(ValueError, match=r"has no effect on .* pass divergence='jsd'"):
            distil(student, divergence=divergence, beta=beta)
    expected = distil(student, divergence=divergence)
    assert torch.equal(distil(student, divergence=divergence, beta=limit), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("k", [2, 6])
def test_a_top_k_of_probabilities_raises(dtype, renormalize, k):
    probs, indices = TEACHER.softmax(1).to(dtype).topk(k)
    options = {"renormalize_teacher": renormalize}
    with pytest.raises(ValueError, match=r"TopK logprobs .* log"):
        distil(TEACHER, sl.TopK(indices, probs, **options))
    assert distil(TEACHER, sl.TopK(indices, probs.log(), **options)).isfinite()


def test_a_top_k_of_logits_must_be_renormalised():
    logits, indices = TEACHER.topk(6)
    assert distil(TEACHER, sl.TopK(indices, logits)).abs() < 1e-6
    assert distil(TEACHER * 0, sl.TopK(indices, logits * 0)).abs() < 1e-6
    with pytest.raises(ValueError, match="they must be log-probabilities"):
        distil(TEACHER, sl.TopK(indices, logits, renormalize_teacher=False))
