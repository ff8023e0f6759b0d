"""What the GPU benchmark times: for each case, a floor and the ways to compute one loss."""

import functools
import inspect
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

import shardloss as sl

DTYPE = torch.bfloat16


class Case(NamedTuple):
    leaves: list  # get gradients
    constants: list
    floor_name: str
    floor: Callable  # the floor is `floor_repeats` times this call
    floor_repeats: float
    goal: float | None  # for shardloss, as a multiple of the floor
    ours: Callable  # like the next, takes the leaves and then the constants
    eager: Callable
    peers: dict  # each imports a library and returns such a function


def _logits(tokens, classes, device):
    return torch.randn(tokens, classes, dtype=DTYPE, device=device).mul_(3)


def _layer(tokens, features, classes, device):
    hidden = torch.randn(tokens, features, dtype=DTYPE, device=device)
    weight = torch.randn(classes, features, dtype=DTYPE, device=device).mul_(3 * features**-0.5)
    return hidden, weight


def _targets(tokens, classes, device):
    return torch.randint(classes, (tokens,), device=device)


def _passes(logits, reads):
    """A copy is one read and one write."""
    copy = functools.partial(torch.empty_like(logits).copy_, logits.detach())
    return f"{reads} reads, 1 write", copy, (reads + 1) / 2


def _matmuls(hidden, weight, teacher=None):
    hidden, weight = hidden.detach(), weight.detach()
    logits = hidden.new_empty(len(hidden), len(weight))
    for_hidden, for_weight = torch.empty_like(hidden), torch.empty_like(weight)

    def run():
        if teacher is not None:
            torch.mm(teacher[0], teacher[1].T, out=logits)
        torch.mm(hidden, weight.T, out=logits)
        torch.mm(logits, weight, out=for_hidden)
        torch.mm(logits.T, hidden, out=for_weight)

    return f"{3 if teacher is None else 4} matmuls", run, 1


def _eager_cross_entropy(logits, target):
    return F.cross_entropy(logits.float(), target)


def _policy(logprob, entropy, advantage):
    ratio = (logprob + 10).exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage) - 0.01 * entropy


def _our_policy(stats, advantage):
    return _policy(stats.logprob, stats.entropy, advantage)


def _eager_policy(logits, target, advantage):
    logp = logits.float().log_softmax(-1)
    logprob = logp.gather(-1, target[:, None])[:, 0]
    return _policy(logprob, -(logp.exp() * logp).sum(-1), advantage).mean()


def _eager_kl(student, teacher):
    logs = (side.float().log_softmax(-1) for side in (student, teacher))
    return F.kl_div(*logs, reduction="batchmean", log_target=True)


def _liger():
    from liger_kernel.transformers import LigerCrossEntropyLoss

    return LigerCrossEntropyLoss()


def _liger_fused():
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    # Like shardloss, it then sums the weight's gradient in float32.
    known = "accum_dtype" in inspect.signature(LigerFusedLinearCrossEntropyLoss).parameters
    loss = LigerFusedLinearCrossEntropyLoss(**({"accum_dtype": torch.float32} if known else {}))
    return lambda hidden, weight, target: loss(weight, hidden, target)


def _cut_cross_entropy():
    from cut_cross_entropy import LinearCrossEntropyImpl, linear_cross_entropy

    named = hasattr(LinearCrossEntropyImpl, "CCE_EXACT")
    exact = {"impl": "cce_exact"} if named else {"filter_eps": None}
    return functools.partial(linear_cross_entropy, **exact)


def cross_entropy(tokens, classes, device):
    logits, target = _logits(tokens, classes, device), _targets(tokens, classes, device)
    functions = (sl.cross_entropy, _eager_cross_entropy, {"Liger-Kernel": _liger})
    return Case([logits], [target], *_passes(logits, 2), 1.15, *functions)


def logprob_with_entropy(tokens, classes, device):
    def ours(logits, target, advantage):
        return _our_policy(sl.token_stats(logits, target, entropy=True), advantage).mean()

    logits = _logits(tokens, classes, device)
    constants = [_targets(tokens, classes, device), torch.randn(tokens, device=device)]
    return Case([logits], constants, *_passes(logits, 2), None, ours, _eager_policy, {})


def forward_kl(tokens, classes, device):
    student, teacher = (_logits(tokens, classes, device) for _ in range(2))
    functions = (sl.distillation_loss, _eager_kl, {})
    return Case([student], [teacher], *_passes(student, 4), None, *functions)


def fused_cross_entropy(tokens, features, classes, device):
    def eager(hidden, weight, target):
        return _eager_cross_entropy(hidden @ weight.T, target)

    layer, target = _layer(tokens, features, classes, device), _targets(tokens, classes, device)
    peers = {"Liger-Kernel": _liger_fused, "cut-cross-entropy, exact": _cut_cross_entropy}
    return Case([*layer], [target], *_matmuls(*layer), 1.12, sl.linear_cross_entropy, eager, peers)


def fused_token_loss(tokens, features, classes, device):
    def ours(hidden, weight, target, advantage):
        logits = sl.LinearLogits(hidden, weight)
        return sl.token_loss(logits, target, _our_policy, advantage, entropy=True)

    def eager(hidden, weight, *rest):
        return _eager_policy(hidden @ weight.T, *rest)

    layer = _layer(tokens, features, classes, device)
    constants = [_targets(tokens, classes, device), torch.randn(tokens, device=device)]
    return Case([*layer], constants, *_matmuls(*layer), None, ours, eager, {})


def fused_forward_kl(tokens, features, classes, device):
    def ours(hidden, weight, *teacher):
        return sl.distillation_loss(sl.LinearLogits(hidden, weight), sl.LinearLogits(*teacher))

    def eager(hidden, weight, teacher_hidden, teacher_weight):
        return _eager_kl(hidden @ weight.T, teacher_hidden @ teacher_weight.T)

    layer, teacher = (_layer(tokens, features, classes, device) for _ in range(2))
    return Case([*layer], [*teacher], *_matmuls(*layer, teacher), None, ours, eager, {})


# Each case with its shape, those that have a goal first.
CASES = [
    (cross_entropy, (8192, 131072)),
    (cross_entropy, (8192, 50257)),
    (fused_cross_entropy, (8192, 4096, 128256)),
    (logprob_with_entropy, (8192, 131072)),
    (forward_kl, (8192, 131072)),
    (fused_token_loss, (8192, 4096, 128256)),
    (fused_forward_kl, (8192, 4096, 128256)),
]
