"""Losses from hidden states."""

import torch
import torch.nn.functional as F
from measure import median_seconds, peak_mib, step

import shardloss as sl

TOKENS, FEATURES, CLASSES = 1024, 768, 50257
SHAPE = f"{TOKENS} x {FEATURES} x {CLASSES}, float32"


def inputs(tokens=TOKENS, features=FEATURES):
    hidden, weight = (
        torch.randn(tokens, features),
        torch.randn(CLASSES, features) * 3 / features**0.5,
    )
    return hidden.requires_grad_(), weight.requires_grad_(), torch.randint(CLASSES, (tokens,))


def stock(hidden, weight, target):
    return F.cross_entropy(F.linear(hidden, weight).float(), target)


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
    hidden, weight, target = inputs()
    half, compiled = target.masked_fill(torch.arange(TOKENS) % 2 == 0, -100), torch.compile(stock)

    def case(loss, target=target, **options):
        return step(lambda: loss(hidden, weight, target, **options), hidden, weight)

    cases = {
        "three bare matmuls": bare_matmuls(hidden, weight),
        "shardloss": case(sl.linear_cross_entropy),
        "shardloss, half ignored": case(sl.linear_cross_entropy, half),
        "eager": case(stock),
        "torch.compile": case(compiled),
    }
    if hasattr(F, "linear_cross_entropy"):
        cases["torch, chunked"] = case(
            F.linear_cross_entropy, options=torch.nn.LinearCrossEntropyOptions()
        )
    times = report.times(f"linear_cross_entropy, {SHAPE}", median_seconds(cases, rounds=5))
    ours = times["shardloss"]
    report.target("over the matmuls", ours / times["three bare matmuls"], most=1.1)
    report.target("speed-up over torch.compile", times["torch.compile"] / ours, least=1.15)
    if "torch, chunked" in times:
        report.target("speed-up over torch's chunked loss", times["torch, chunked"] / ours, least=3)
    report.target("speed-up with half ignored", ours / times["shardloss, half ignored"], least=1.7)


def _policy(stats, old_logprob, advantage):
    ratio = (stats.logprob - old_logprob).exp()
    return (
        -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage) - 0.01 * stats.entropy
    )


def _post_training_cases(hidden, weight, target):
    student, teacher = sl.LinearLogits(hidden, weight), sl.LinearLogits(*inputs(*hidden.shape)[:2])
    with torch.no_grad():
        extras = sl.token_stats(student, target).logprob, torch.randn(len(hidden))
    losses = {
        "token_loss": lambda: sl.token_loss(student, target, _policy, *extras, entropy=True),
        "forward KL": lambda: sl.distillation_loss(student, teacher),
    }
    return {name: step(loss, hidden, weight) for name, loss in losses.items()}


def post_training(report):
    hidden, weight, target = inputs()
    cases = {f"{n + 2} bare matmuls": bare_matmuls(hidden, weight, n) for n in (1, 2)}
    cases |= _post_training_cases(hidden, weight, target)
    times = report.times(f"fused post-training, {SHAPE}", median_seconds(cases, rounds=5))
    three, four, policy, kl = times.values()
    report.target("token_loss, over its matmuls", policy / three, most=1.15)
    report.target("forward KL, over its matmuls", kl / four, most=1.2)


def memory_and_error(report):
    for tokens in (2048, 20480):
        print(f"\npeak memory, {tokens} x 64 x {CLASSES}, float32")
        _memory(report, *inputs(tokens, 64))

    print(f"\nbfloat16 error against float64, over eager's, 128 x 256 x {CLASSES}")
    *operands, target = inputs(128, 256)
    results = []
    for loss, dtype in [
        (stock, None),
        (stock, torch.bfloat16),
        (sl.linear_cross_entropy, torch.bfloat16),
    ]:
        cast = [x.detach().bfloat16().to(dtype or torch.float64).requires_grad_() for x in operands]
        value = loss(*cast, target) if dtype else F.cross_entropy(F.linear(*cast), target)
        results.append([value.detach(), *torch.autograd.grad(value, cast)])
    for name, exact, eager, ours in zip(
        ("loss", "hidden gradient", "weight gradient"), *results, strict=True
    ):
        report.target(name, ((ours - exact).norm() / (eager - exact).norm()).item(), most=1)


def _memory(report, hidden, weight, target):
    cases = {
        "cross_entropy": step(
            lambda: sl.linear_cross_entropy(hidden, weight, target), hidden, weight
        )
    }
    for name, case in (cases | _post_training_cases(hidden, weight, target)).items():
        report.target(name, peak_mib(case), most=300, unit="MiB")
