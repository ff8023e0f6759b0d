"""Distillation from a teacher's logits, or from its cached top classes."""

import dataclasses
import math

import torch
from torch import Tensor

from shardloss._checks import check_choice, check_floats, check_number, check_tensor
from shardloss.losses import arguments, small, small_kl
from shardloss.losses.arguments import Tokens
from shardloss.losses.deferred import takes_deferred
from shardloss.losses.reduction import Normalizer, check_reduction, reduce
from shardloss.losses.step_mean import Counting
from shardloss.losses.typecheck import typechecked
from shardloss.sharding.vocab import Vocab
from shardloss.softmax import divergence as dense
from shardloss.softmax.comparison import Comparison
from shardloss.softmax.differentiated import Differentiated
from shardloss.softmax.inputs import open_beside, open_logits
from shardloss.softmax.linear_logits import LinearLogits
from shardloss.softmax.source import Source, Take, only_scored, wants_gradient
from shardloss.softmax.statistics import Query, Summary, product


@dataclasses.dataclass(frozen=True, eq=False)
class TopK:
    """A teacher that is known only at K classes a token. It serves the forward KL.

    By default the teacher is ``softmax(logprobs / temperature)`` over its K classes and the student
    spans the whole vocabulary: the dense formula, with the teacher at ``-inf`` elsewhere.

    Args:
        indices: ``[..., K]`` global classes, distinct for each token, the same on all class shards.
        logprobs: ``[..., K]``; logits will do if the teacher is renormalised. ``-inf`` marks an
            unused slot, whose index is not read.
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


@takes_deferred
@typechecked
def distillation_loss(
    student: Tensor | LinearLogits,
    teacher: Tensor | LinearLogits | TopK,
    *,
    divergence: str = "forward_kl",
    beta: float = 0.5,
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
    check_reduction(reduction, normalizer)
    check_choice("divergence", divergence, ("forward_kl", "reverse_kl", "jsd"))
    check_number("beta", beta, zero=True, most=1)
    if divergence == "jsd" and not 0 < beta < 1:
        raise ValueError(
            f"beta is {beta}, where the JSD is always zero; it must lie strictly between 0 and 1. "
            "For its limits, use 'forward_kl' or 'reverse_kl'"
        )
    if isinstance(teacher, TopK) and (divergence != "forward_kl" or teacher_softcap is not None):
        raise ValueError(
            "a TopK teacher serves only divergence='forward_kl', with no teacher_softcap; "
            f"got {divergence!r} and {teacher_softcap}"
        )
    if isinstance(temperature, Tensor) and wants_gradient(temperature):
        raise ValueError("temperature requires grad, but gets none here; pass temperature.detach()")
    softcap = arguments.read_softcap(softcap)
    teacher_softcap = arguments.read_softcap(teacher_softcap, "teacher_softcap")
    if (
        (token_weight is None and vocab is None and normalizer is None)
        and (softcap is None and teacher_softcap is None and divergence == "forward_kl")
        and small.is_neutral(temperature, 1)
        and (short := small_kl.loss(student, teacher, reduction)) is not None
    ):
        return short
    source = open_logits(student, -1, vocab)
    layout = source.layout
    tokens = arguments.read_token_weight(source, token_weight, None)
    scale = arguments.read_scale(source, temperature, tokens.scored)
    no_targets = tokens.weight.new_zeros((*tokens.weight.shape, 0), dtype=torch.long)
    query = Query(no_targets, tokens.scored, softcap, scale)
    settings = (
        reduction,
        normalizer,
        tokens.weight,
        Counting(None, None, token_weight is not None),
    )

    if isinstance(teacher, TopK):
        targets, objective = _read_top_k(source, teacher, tokens, scale)
        sparse = query._replace(targets=targets)
        return reduce(
            layout,
            *settings,
            lambda: source.losses(sparse, objective),
            lambda: source.summed_losses(sparse, objective),
        )

    mixture = {"forward_kl": 0.0, "reverse_kl": 1.0, "jsd": float(beta)}[divergence]
    comparison = Comparison(query, teacher_softcap, mixture, layout.classes, source.backend)
    other = open_beside("teacher", teacher, layout)

    def weighted(values: Tensor) -> Tensor:
        return only_scored(values * tokens.weight, tokens.scored)

    def summed() -> Tensor:
        values, carrier = dense.summed_divergences(source, other, comparison, tokens.weight)
        return weighted(values).sum() if carrier is None else weighted(values).sum() + carrier

    return reduce(
        layout, *settings, lambda: weighted(dense.divergences(source, other, comparison)), summed
    )


def _read_top_k(
    source: Source, teacher: TopK, tokens: Tokens, scale: Tensor | None
) -> tuple[Tensor, Differentiated]:
    layout = source.layout
    indices = layout.per_token("TopK indices", teacher.indices, trailing=1).long()
    logq = layout.per_token("TopK logprobs", teacher.logprobs.detach(), trailing=1).to(source.dtype)
    if tokens.scored is not None:
        logq = torch.where(tokens.scored.unsqueeze(-1), logq, -math.inf)
    used = logq != -math.inf
    targets = arguments.checked_indices(source.layout.classes, indices, used, "top_k")
    ordered = targets.sort(-1).values
    earlier, later = (ordered.narrow(-1, i, teacher.indices.shape[-1] - 1) for i in (0, 1))
    layout.faults.check("repeat", (earlier == later) & (later != arguments.NO_TARGET), later)
    if teacher.renormalize_teacher:
        logq = _renormalized(logq if scale is None else logq * scale.unsqueeze(-1), used)
    q = logq.exp().where(used, 0)

    def losses(summary: Summary, take: Take) -> Tensor:
        logp = summary.stats.logprob
        if teacher.renormalize_student:
            logp = _renormalized(logp, take(used))
        return product(take(q), take(logq) - logp).sum(-1) * take(tokens.weight)

    return targets, Differentiated(losses)


def _renormalized(logits: Tensor, used: Tensor) -> Tensor:
    """The log-softmax over the used slots. A token with none must not give NaN gradients."""
    return logits.where(used, torch.finfo(logits.dtype).min).log_softmax(-1)
