"""What RL and distillation trainers ask of a head: supports, log-probabilities and the top k."""

import torch

import shardloss as sl
from benchmarks import peers
from benchmarks.cpu import fused as cpu_fused
from benchmarks.cpu.measure import step, with_peak_memory

SUPPORT = 64


def _objective(logprob):
    """Of whole sequences, so that no token's gradient is known inside the loop."""
    return logprob.view(8, -1).mean(1).exp().sum()


def _ours(hidden, weight, target, **options):
    def loss():
        return _objective(
            sl.token_stats(sl.LinearLogits(hidden, weight), target, **options).logprob
        )

    return step(loss, *[x for x in (hidden, weight) if x.requires_grad])


def _trl(hidden, weight, target, **options):
    if (logprob := peers.trl_logprob()) is None:
        return None
    leaves = [x for x in (hidden, weight) if x.requires_grad]
    return step(lambda: _objective(logprob(hidden, weight, target, **options)), *leaves)


def log_probabilities(report):
    sizes = cpu_fused.shape(report)
    hidden, weight, target = trained = cpu_fused.inputs(*sizes)
    frozen = hidden, weight.detach(), target
    support = sl.top_k(sl.LinearLogits(hidden, weight), SUPPORT).indices
    kept = hidden, weight, support[:, 1].clone()
    cases = {
        "shardloss, all classes": _ours(*trained),
        "shardloss, support": _ours(*kept, support=support),
    }
    pairs = {
        "support, entropy logged": (kept, {"support": support}, 2.5),
        "frozen head, entropy logged": (frozen, {}, 1.3),
        "trained head, entropy logged": (trained, {}, 1),
    }
    for name, (operands, options, _) in pairs.items():
        cases[f"shardloss, {name}"] = _ours(*operands, entropy=True, **options)
        cases[f"TRL, {name}"] = _trl(*operands, **options)
    times = report.table(f"token_stats, fused, {cpu_fused.describe(*sizes)}", cases, rounds=5)
    ratio = times["shardloss, all classes"] / times["shardloss, support"]
    report.target(f"a support of {SUPPORT}, speed-up over all classes", ratio, least=10)
    for name, (*_, least) in pairs.items():
        if f"TRL, {name}" in times:
            ratio = times[f"TRL, {name}"] / times[f"shardloss, {name}"]
            report.target(f"{name}, speed-up over TRL", ratio, least=least)


def top_k(report):
    tokens, features, classes = cpu_fused.shape(report)
    hidden, weight = (x.detach() for x in cpu_fused.inputs(tokens, features, classes)[:2])
    logits = hidden @ weight.T
    cases = {
        "floor: one matmul": lambda: torch.mm(hidden, weight.T, out=logits),
        "shardloss, fused": lambda: sl.top_k(sl.LinearLogits(hidden, weight), SUPPORT),
        "log_softmax and topk, stored": lambda: logits.log_softmax(-1).topk(SUPPORT),
        "shardloss, stored": lambda: sl.top_k(logits, SUPPORT),
    }
    title = f"top_k, k = {SUPPORT}, {cpu_fused.describe(tokens, features, classes)}"
    floor, fused, eager, stored = report.table(title, cases).values()
    report.target("fused, over the matmul", fused / floor, most=1.25)
    report.target("stored, speed-up over eager", eager / stored, least=2)
    many = sl.LinearLogits(*cpu_fused.inputs(20 * tokens, 64, classes)[:2])
    peak = with_peak_memory(lambda: sl.top_k(many, SUPPORT))[1]
    report.target(f"memory, fused, at {20 * tokens} tokens", peak, most=300, unit="MiB")
