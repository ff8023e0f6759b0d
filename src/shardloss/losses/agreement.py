"""What the ranks of a vocab group compare in a call's first message.

Each thing is compared by its effect, so ranks may differ where the result stays right: in the
temperature of an ignored token, say, or in which shards are frozen.
"""

from typing import Any

import torch
from torch import Tensor

from shardloss._checks import is_dtensor, may_change, wants_gradient
from shardloss.kernels.token_contract import ALIKE, Alike
from shardloss.linear.logits import LinearLogits
from shardloss.losses.arguments import Call, Tokens
from shardloss.means.step_mean import StepMean
from shardloss.softmax.statistics import VISIBLE, Request


def to_compare(call: Call, tokens: Tokens, temperature: float | Tensor, request: Request) -> Alike:
    factors = call.maths if isinstance(call.maths, dict) else {}
    values: dict[str, Any] = {
        "targets": _targets(tokens),
        "temperature": temperature,
        "label_smoothing": call.label_smoothing,
        "z_loss": factors.get("squared_logsumexp", 0),
        "softcap": call.softcap or 0,
        "teacher_softcap": call.teacher_softcap or 0,
        "divergence": call.beta if call.teacher is not None else _renormalized(call.target),
        "reduction": ("mean", "sum", "none").index(call.reduction),
        "normalizer": _normalizer(call.normalizer),
        "weight": 1 if tokens.class_weight is None else tokens.class_weight,
        "statistics": _statistics(call, request),
        "hidden_grad": _sums_hidden_gradient(call.input),
        "token_weight": 1 if call.token_weight is None else tokens.weight,
    }
    ordered = [_on_device(values[name], tokens.targets) for name in ALIKE]
    return Alike(
        [0.0 if isinstance(x, Tensor) else float(x) for x in ordered],
        [x.detach() if isinstance(x, Tensor) else None for x in ordered],
    )


def _on_device(number: float | Tensor, like: Tensor) -> float | Tensor:
    """As a number that changes between steps, it would keep the message out of a CUDA graph."""
    changes = not isinstance(number, Tensor) and may_change(number)
    return like.new_ones((), dtype=torch.float32) * number if changes else number


def _renormalized(target: Any) -> int:
    """The two flags of a `TopK`."""
    student = getattr(target, "renormalize_student", False)
    return 2 * student + getattr(target, "renormalize_teacher", False)


def _normalizer(normalizer: Any) -> float | Tensor:
    if normalizer is None or isinstance(normalizer, StepMean):
        return 0 if normalizer is None else -1
    if is_dtensor(normalizer):  # its parts may differ, and its whole could cost a collective
        split = [x for x in normalizer.placements if not x.is_replicate()]
        return 0 if split else normalizer.to_local()
    return normalizer  # type: ignore[no-any-return]


def _statistics(call: Call, request: Request) -> int:
    """A bit for each thing that decides what a message's values mean."""
    flags = [name in request.needs for name in VISIBLE]
    flags += [call.support is not None, call.skip_ignored, call.read_stats is not None]
    return sum([2**place for place, flag in enumerate(flags) if flag])


def _sums_hidden_gradient(input: Any) -> bool:
    """No other gradient takes a collective between class shards."""
    if not isinstance(input, LinearLogits):
        return False
    reduces = input.hidden_grad == "reduce" or is_dtensor(input.hidden)
    return reduces and wants_gradient(input.hidden)


def _targets(tokens: Tokens) -> Tensor:
    if tokens.support is None:
        return tokens.targets
    # A set has no order. A plain sum would take {1, 4} for {2, 3}.
    scrambled = (tokens.support * 48271 % (2**31 - 1)).square() % (2**31 - 19)
    return tokens.targets + scrambled.sum(-1)
