"""Distillation from a teacher's logits, or from its cached top classes."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from shardloss._checks import (
    SMALLEST,
    as_number,
    check_choice,
    check_floats,
    check_tensor,
    wants_gradient,
)
from shardloss.kernels.merge import product
from shardloss.kernels.token_contract import NO_TARGET
from shardloss.linear.logits import LinearLogits
from shardloss.losses import arguments
from shardloss.losses.arguments import Call, Normalizer, Tokens
from shardloss.losses.per_token import per_token
from shardloss.sharding.layout import Layout
from shardloss.sharding.vocab import Vocab

_DEFAULT_BETA = 0.5
# The most that rounding makes of a log-probability, and of a sum of bf16 probabilities.
_LOGPROB_ROUNDING, _PROBS_ROUNDING = 1e-3, 1.01


@dataclasses.dataclass(frozen=True, eq=False)
class TopK:
    """A teacher that is known only at K classes a token. It serves the forward KL.

    By default the teacher is ``softmax(logprobs / temperature)`` over its K classes and the student
    spans the whole vocabulary: the dense formula, with the teacher at ``-inf`` elsewhere.

    Args:
        indices: ``[..., K]`` global classes, distinct for each token, the same on all class shards.
        logprobs: ``[..., K]``; logits will do if the teacher is renormalised, but probabilities
            raise. ``-inf`` marks an unused slot, whose index is not read.
        renormalize_teacher: If False, `logprobs` are used as they are, with no temperature. The
            sum is then the dense KL's terms at these classes, and can be negative.
        renormalize_student: If True, the student too is a softmax over the K classes alone.

    >>> teacher = shardloss.TopK(torch.tensor([[0, 3]]), torch.tensor([[0.4, 0.4]]).log())
    >>> shardloss.distillation_loss(torch.zeros(1, 4), teacher)
    tensor(0.6931)
    """

    indices: Tensor
    logprobs: Tensor
    _: dataclasses.KW_ONLY
    renormalize_teacher: bool = True
    renormalize_student: bool = False

    def __post_init__(self) -> None:
        check_tensor("TopK indices", self.indices)
        check_floats("TopK logprobs", self.logprobs)
        if self.indices.dtype not in (torch.int64, torch.int32):
            raise TypeError(f"TopK indices must be int64 or int32, got {self.indices.dtype}")
        shapes = tuple(self.indices.shape), tuple(self.logprobs.shape)
        if shapes[0] != shapes[1] or not shapes[0] or not shapes[0][-1]:
            raise ValueError(
                f"TopK indices and logprobs must both be [..., K] with K > 0, got shapes {shapes}"
            )

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.indices, self.logprobs))


def distillation_loss(
    student: Tensor | LinearLogits,
    teacher: Tensor | LinearLogits | TopK,
    *,
    divergence: str = "forward_kl",
    beta: float = _DEFAULT_BETA,
    temperature: float | Tensor = 1.0,
    token_weight: Tensor | None = None,
    reduction: str = "mean",
    vocab: Vocab | None = None,
    normalizer: Normalizer = None,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
) -> Tensor:
    """A divergence between two softmaxes over the last dimension, for each token.

    With student ``p``, teacher ``q`` and ``m = beta * q + (1 - beta) * p``::

        "forward_kl"  KL(q || p)
        "reverse_kl"  KL(p || q)
        "jsd"         beta * KL(q || m) + (1 - beta) * KL(p || m)

    `temperature` divides both sides' logits, and the loss is not multiplied by its square. The
    teacher gets no gradient. `softcap` is the student's. Plain shards of the two must hold the same
    classes. The other arguments are as in `cross_entropy`; ignore tokens with `token_weight`.

    >>> teacher = torch.tensor([[0.5, 0.25, 0.125, 0.125]]).log()
    >>> shardloss.distillation_loss(torch.zeros(1, 4), teacher)
    tensor(0.1733)
    """
    check_choice("divergence", divergence, ("forward_kl", "reverse_kl", "jsd"))
    beta = _beta_of(divergence, as_number("beta", beta, zero=True, most=1))
    if isinstance(teacher, TopK) and (divergence != "forward_kl" or teacher_softcap is not None):
        raise ValueError(
            "a TopK teacher serves only divergence='forward_kl', with no teacher_softcap; "
            f"got {divergence!r} and {teacher_softcap}"
        )
    if isinstance(temperature, Tensor) and wants_gradient(temperature):
        raise ValueError("temperature requires grad, but gets none here; pass temperature.detach()")
    loss = functools.partial(
        per_token,
        kind="distillation",
        class_dim=-1,
        reduction=reduction,
        token_weight=token_weight,
        softcap=softcap,
        temperature=temperature,
        vocab=vocab,
        normalizer=normalizer,
    )
    if isinstance(teacher, TopK):
        return loss(student, teacher, _top_k_divergence, teacher, read_targets=_top_k)  # type: ignore[no-any-return]
    if not isinstance(teacher, LinearLogits):
        check_floats("teacher", teacher)
    fused = isinstance(student, LinearLogits), isinstance(teacher, LinearLogits)
    # Backward then makes logits again, and a graph could not save a teacher from inference mode.
    if any(fused) and (reduction == "none" or not fused[0]) and torch.compiler.is_compiling():
        loss = torch.compiler.disable(loss)
    other = {"teacher": teacher, "teacher_softcap": teacher_softcap, "beta": beta}
    return loss(student, None, {"divergence": 1.0}, several_targets=True, **other)  # type: ignore[no-any-return]


def _beta_of(divergence: str, beta: float) -> float:
    """The kernels take the two KLs as the JSD's limits."""
    if divergence == "jsd":
        if not SMALLEST <= beta < 1:
            raise ValueError(
                f"beta is {beta}, where the JSD is always zero; it must lie strictly between 0 "
                "and 1. For its limits, use 'forward_kl' or 'reverse_kl'"
            )
        return beta
    limit = float(divergence == "reverse_kl")
    if beta != _DEFAULT_BETA and beta != limit:
        raise ValueError(
            f"beta is {beta}, but it has no effect on {divergence!r}; "
            "pass divergence='jsd', or leave beta out"
        )
    return limit


def _check_logs(teacher: TopK, logq: Tensor, used: Tensor, layout: Layout) -> None:
    """Probabilities would pass for nearly equal logits, and teach next to nothing."""
    values = logq.where(used, 0)
    if not teacher.renormalize_teacher:
        layout.faults.check("not_logprobs", values > _LOGPROB_ROUNDING, values)
    elif values.shape[-1] > 1:  # one class gets all the probability, whatever its value
        like_probs = ((values.amin(-1) >= 0) & (values.sum(-1) <= _PROBS_ROUNDING)).all()
        layout.faults.check("probabilities", like_probs & (values > 0), values)


def _top_k(call: Call, layout: Layout, scored: Tensor | None) -> Tokens:
    teacher = call.target
    indices = layout.per_token("TopK indices", teacher.indices, trailing=1).long()
    logq = layout.per_token("TopK logprobs", teacher.logprobs.detach(), trailing=1).to(layout.dtype)
    used = logq != -math.inf if scored is None else (logq != -math.inf) & scored.unsqueeze(-1)
    targets = arguments.screen(layout, indices, used, None, "top_k")[0]
    _check_logs(teacher, logq, used, layout)
    ordered = targets.sort(-1).values
    earlier, later = (ordered.narrow(-1, i, teacher.indices.shape[-1] - 1) for i in (0, 1))
    layout.faults.check("repeat", (earlier == later) & (later != NO_TARGET), later)
    if teacher.renormalize_teacher:
        _, scale = arguments.read_temperature(call.temperature, layout, scored)
        logq = _renormalized(logq if scale is None else logq * scale.unsqueeze(-1), used)
    return Tokens(targets, scored, extras=(logq, used))


def _top_k_divergence(stats: Any, logq: Tensor, used: Tensor, teacher: TopK) -> Tensor:
    logp = _renormalized(stats.logprob, used) if teacher.renormalize_student else stats.logprob
    return product(logq.exp().where(used, 0), logq - logp).sum(-1)


def _renormalized(logits: Tensor, used: Tensor) -> Tensor:
    """The log-softmax over the used slots. A token with none must not give NaN gradients."""
    return logits.where(used, torch.finfo(logits.dtype).min).log_softmax(-1)
