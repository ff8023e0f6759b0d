"""Losses from hidden states, in one process."""

import torch
import torch.nn.functional as F

import shardloss as sl
from benchmarks import peers
from benchmarks.cpu.measure import step, with_peak_memory
from benchmarks.cpu.stored import policy_extras, policy_loss


def shape(report):
    return (64, 32, 8209) if report.quick else (1024, 768, 50257)


def inputs(tokens, features, classes):
    hidden = torch.randn(tokens, features)
    weight = torch.randn(classes, features) * 3 / features**0.5
    return hidden.requires_grad_(), weight.requires_grad_(), torch.randint(classes, (tokens,))


def describe(*sizes):
    return " x ".join(map(str, sizes)) + ", float32"


def bare_matmuls(hidden, weight, forwards=1):
    """Into buffers that exist already, so that no page is faulted in."""
    hidden, weight = hidden.detach(), weight.detach()
    logits, for_hidden, for_weight = hidden @ weight.T, hidden.clone(), weight.clone()

    def run():
        for _ in range(forwards):
            torch.mm(hidden, weight.T, out=logits)
        torch.mm(logits, weight, out=for_hidden)
        torch.mm(logits.T, hidden, out=for_weight)

    return run


def cross_entropy(report):
    hidden, weight, target = inputs(*shape(report))
    half = target.masked_fill(torch.arange(len(target)) % 2 == 0, -100)

    def case(loss, target=target):
        return step(lambda: loss(hidden, weight, target), hidden, weight)

    cases = {
        "torch, chunked": peers.chunked_linear_cross_entropy(hidden, weight, target),
        "torchtitan, chunked": peers.torchtitan_chunked(hidden, weight, target),
        "eager": case(peers.linear_cross_entropy),
        "torch.compile": case(torch.compile(peers.linear_cross_entropy)),
        "shardloss": case(sl.linear_cross_entropy),
        "floor: three matmuls": bare_matmuls(hidden, weight),
        "shardloss, half ignored": case(sl.linear_cross_entropy, half),
    }
    title = f"linear_cross_entropy, {describe(*shape(report))}"
    times = report.table(title, cases, plot=True, rounds=5)
    ours = times["shardloss"]
    report.target("over the matmuls", ours / times["floor: three matmuls"], most=1.1)
    report.target("speed-up over torch.compile", times["torch.compile"] / ours, least=1.15)
    if "torch, chunked" in times:
        report.target("speed-up over torch's chunked loss", times["torch, chunked"] / ours, least=3)
    report.target("speed-up with half ignored", ours / times["shardloss, half ignored"], least=1.7)


def _post_training_losses(hidden, weight, target):
    """Each loss by name, as shardloss and as eager PyTorch compute it."""
    other = [x.detach() for x in inputs(*hidden.shape, len(weight))[:2]]
    student, teacher = sl.LinearLogits(hidden, weight), sl.LinearLogits(*other)
    extras = policy_extras(student, target)
    return {
        "token_loss": (
            lambda: policy_loss(student, target, *extras),
            lambda: peers.policy_loss(F.linear(hidden, weight), target, *extras),
        ),
        "distillation_loss": (
            lambda: sl.distillation_loss(student, teacher),
            lambda: peers.forward_kl(F.linear(hidden, weight), F.linear(*other)),
        ),
    }


def post_training(report):
    hidden, weight, target = inputs(*shape(report))
    losses = _post_training_losses(hidden, weight, target)
    for name, matmuls, forwards, most in (
        ("token_loss", "three", 1, 1.15),
        ("distillation_loss", "four", 2, 1.2),
    ):
        ours, eager = (step(loss, hidden, weight) for loss in losses[name])
        floor = f"floor: {matmuls} matmuls"
        cases = {"eager": eager, "shardloss": ours, floor: bare_matmuls(hidden, weight, forwards)}
        times = report.table(f"{name}, fused, {describe(*shape(report))}", cases, rounds=5)
        report.target("over the matmuls", times["shardloss"] / times[floor], most=most)


def memory(report):
    tokens, _, classes = shape(report)
    _peaks(*inputs(2 * tokens, 64, classes))  # to warm up
    for rows in (2 * tokens, 20 * tokens):
        report.heading(f"peak memory, fused, {describe(rows, 64, classes)}")
        for name, peak in _peaks(*inputs(rows, 64, classes)).items():
            report.target(name, peak, most=300, unit="MiB")


def _peaks(hidden, weight, target):
    losses = {"cross_entropy": [lambda: sl.linear_cross_entropy(hidden, weight, target)]}
    losses |= _post_training_losses(hidden, weight, target)
    return {
        name: with_peak_memory(step(ways[0], hidden, weight))[1] for name, ways in losses.items()
    }


def error(report):
    classes = shape(report)[2]
    report.heading(f"bfloat16 error against float64, over eager's, 128 x 256 x {classes}")
    *operands, target = inputs(128, 256, classes)
    results = []
    for loss, dtype in [
        (lambda x, w, target: F.cross_entropy(F.linear(x, w), target), torch.float64),
        (peers.linear_cross_entropy, torch.bfloat16),
        (sl.linear_cross_entropy, torch.bfloat16),
    ]:
        cast = [x.detach().bfloat16().to(dtype).requires_grad_() for x in operands]
        value = loss(*cast, target)
        results.append([value.detach(), *torch.autograd.grad(value, cast)])
    for name, exact, eager, ours in zip(
        ("loss", "hidden gradient", "weight gradient"), *results, strict=True
    ):
        report.target(name, ((ours - exact).norm() / (eager - exact).norm()).item(), most=1)
