"""Distillation from a teacher's logits, or from its cached top classes."""

import functools

import torch
from torch import Tensor

from shardloss._checks import SMALLEST, as_number, check_choice, check_floats
from shardloss._records import present
from shardloss.kernels.merge import product
from shardloss.kernels.statistics import Stats
from shardloss.linear.logits import LinearLogits
from shardloss.losses.call import INDICES, TOP_K, Call, Function, Normalizer, Options
from shardloss.losses.per_token import per_token
from shardloss.losses.sparse_teacher import TopK, renormalized
from shardloss.sharding.vocab import Vocab

_DEFAULT_BETA = 0.5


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
    options = Options(
        reduction=reduction,
        class_dim=-1,
        token_weight=token_weight,
        softcap=softcap,
        temperature=temperature,
        vocab=vocab,
        normalizer=normalizer,
        teacher_softcap=teacher_softcap,
    ).checked()
    try:
        options = _with_divergence(options, divergence, beta, isinstance(teacher, TopK))
    except (TypeError, ValueError) as error:  # other ranks may be waiting for this one
        options = options._replace(error=error)
    if isinstance(teacher, TopK):
        objective = Function(functools.partial(_top_k_divergence, teacher.renormalize_student))
        return per_token(
            Call(student, teacher, options, objective, target_kind=TOP_K, kind="distillation")
        )
    if not isinstance(teacher, LinearLogits):
        check_floats("teacher", teacher)
    factors = {"divergence": 1.0}
    call = Call(
        student, None, options, factors, target_kind=INDICES, teacher=teacher, kind="distillation"
    )
    # Backward then makes logits again, and a graph could not save a teacher from inference mode.
    recomputes = reduction == "none" or not isinstance(student, LinearLogits)
    fused = isinstance(student, LinearLogits) or isinstance(teacher, LinearLogits)
    if fused and recomputes and torch.compiler.is_compiling():
        loss: Tensor = torch.compiler.disable(per_token)(call)
        return loss
    return per_token(call)


def _with_divergence(options: Options, divergence: str, beta: float, cached: bool) -> Options:
    check_choice("divergence", divergence, ("forward_kl", "reverse_kl", "jsd"))
    beta = _beta_of(divergence, as_number("beta", beta, zero=True, most=1))
    if cached and (divergence != "forward_kl" or options.teacher_softcap is not None):
        raise ValueError(
            "a TopK teacher serves only divergence='forward_kl', with no teacher_softcap; "
            f"got {divergence!r} and {options.teacher_softcap}"
        )
    return Options(*options._replace(beta=beta))  # a new one, as in `Options.checked`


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


def _top_k_divergence(renormalize: bool, stats: Stats, logq: Tensor, used: Tensor) -> Tensor:
    logp = present(stats.logprob)
    logp = renormalized(logp, used) if renormalize else logp
    return product(logq.exp().where(used, 0), logq - logp).sum(-1)
