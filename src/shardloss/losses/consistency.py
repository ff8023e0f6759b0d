"""What the ranks of a vocab group compare in a call's first message. A layer adds its plan.

Each thing is compared by its effect, so ranks may differ where the result stays right: in the
temperature of an ignored token, say, or in which shards are frozen.
"""

import torch
from torch import Tensor

from shardloss._checks import FLOATS, is_dtensor, may_change, wants_gradient
from shardloss.kernels.statistics import Stats
from shardloss.kernels.token_contract import Consistency
from shardloss.linear.layer import Linear, Source
from shardloss.linear.logits import LinearLogits
from shardloss.losses.call import Call, Normalizer
from shardloss.losses.sparse_teacher import TopK
from shardloss.losses.tokens import Tokens
from shardloss.means.step_mean import StepMean
from shardloss.softmax.statistics import Request

_PRIME = 524269  # whole numbers below it differ by more than the rounding that is allowed


def of_call(
    call: Call,
    student: Source,
    tokens: Tokens,
    request: Request,
    temperature: float | Tensor,
) -> Consistency:
    def sent(value: float | Tensor | None, otherwise: float = 0.0) -> float | Tensor:
        if isinstance(value, Tensor):
            return value.detach()
        if value is not None and may_change(value):  # on the host, it would rule out CUDA graphs
            return tokens.targets.new_ones((), dtype=torch.float32) * value
        return otherwise if value is None else float(value)

    options, sums_hidden = call.options, _sums_hidden_gradient(call.input)
    features = precision = 0
    if sums_hidden and isinstance(student, Linear):
        features, precision = student.layer.hidden.shape[-1], FLOATS.index(student.precision)
    return Consistency(
        targets=_targets(tokens),
        temperature=sent(temperature),
        learned_temperature=request.learns_scale,
        label_smoothing=sent(options.label_smoothing),
        z_loss=sent(options.z_loss),
        softcap=sent(options.softcap),
        teacher_softcap=sent(options.teacher_softcap),
        divergence=_renormalized(call.target) or sent(options.beta),
        reduction=("mean", "sum", "none").index(options.reduction),
        normalizer=sent(_normalizer(options.normalizer)),
        weight=sent(tokens.class_weight, 1.0),
        statistics=_statistics(call, request),
        k=request.top,
        hidden_grad=sums_hidden,
        token_weight=1.0 if options.token_weight is None else sent(tokens.token_weight),
        teacher_logprobs=sent(tokens.teacher_logprobs),
        features=features,
        precision=precision,
    )


def _renormalized(target: object) -> int:
    if not isinstance(target, TopK):
        return 0
    return 2 * target.renormalize_student + target.renormalize_teacher


def _normalizer(normalizer: Normalizer) -> float | Tensor | None:
    if isinstance(normalizer, StepMean):
        return -1.0
    if is_dtensor(normalizer):  # its parts may differ, and its whole could cost a collective
        split = [x for x in normalizer.placements if not x.is_replicate()]
        return None if split else normalizer.to_local()
    return normalizer


def _statistics(call: Call, request: Request) -> int:
    """A bit for each thing that decides what a message's values mean."""
    flags = [name in request.needs for name in Stats._fields]
    flags += [call.options.support is not None, call.options.skip_ignored]
    flags += [call.normalized, call.teacher is not None]
    bits: int = sum([2**place for place, flag in enumerate(flags) if flag])
    return bits % _PRIME


def _sums_hidden_gradient(input: Tensor | LinearLogits) -> bool:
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
