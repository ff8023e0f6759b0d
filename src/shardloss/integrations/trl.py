"""TRL's trainers on our losses. They score tokens through three functions, which we replace."""

import functools
import sys
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardloss import _private
from shardloss._records import present
from shardloss.integrations.hooks import Hooks, StandIn
from shardloss.linear.logits import FrameworkLinearLogits, LinearLogits
from shardloss.losses.distillation import distillation_loss
from shardloss.losses.support import logits_at
from shardloss.losses.token_stats import token_stats

__all__ = ["patch", "unpatch"]

_OPTIONAL = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


def patch() -> None:
    """Make TRL's trainers score tokens with shardloss, and take exact means.

    It holds for this process, and for trainers that exist already. Calling it again does nothing.
    Each of TRL's functions is first compared with ours on a small input. If one has changed, this
    raises `RuntimeError` and replaces nothing.
    """
    with warnings.catch_warnings():  # GKD is experimental, which is for its own users to hear
        warnings.filterwarnings("ignore", "You are importing from `trl.experimental`")
        _HOOKS.install()
        from shardloss.integrations import trl_trainers
    trl_trainers.install()
    _HOOKS.say_if_untested()


def unpatch() -> None:
    """Give TRL its own functions back."""
    _HOOKS.remove()
    if trainers := sys.modules.get("shardloss.integrations.trl_trainers"):
        trainers.remove()


def is_patched() -> bool:
    return bool(_HOOKS.swapped)


def _score(
    hidden: Tensor,  # [tokens, features]
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,  # the fused layer chooses its own
    final_logit_softcapping: float | None = None,
    logit_scale: float = 1.0,
    outputs: Sequence[str] = _OPTIONAL,
    support_ids: Tensor | None = None,  # [tokens, K], padded with -1
    score_ids: Tensor | None = None,  # likewise
    vocab_size: int | None = None,  # further rows are padding
) -> tuple[Tensor | None, ...]:
    if unknown := set(outputs) - {"log_probs", *_OPTIONAL}:
        raise _HOOKS.changed(f"it asks for the outputs {sorted(unknown)}")
    temperature, logit_scale = float(temperature), float(logit_scale)
    weight, bias = _head(weight, bias, vocab_size)
    if logit_scale <= 0:
        sign, logit_scale = (-1, -logit_scale) if logit_scale else (0, 1.0)
        hidden, bias = hidden * sign, None if bias is None else bias * sign
    logits, cap = FrameworkLinearLogits(hidden, weight, bias), final_logit_softcapping
    # TRL scales, caps, then divides. Moving the scale into the other two rounds no operand.
    softmax: dict[str, Any] = {
        "softcap": None if cap is None else float(cap) / logit_scale,
        "temperature": temperature / logit_scale,
    }

    ids = targets
    if score_ids is not None and support_ids is None:
        ids = torch.cat([targets[:, None], score_ids.masked_fill(score_ids == -1, -100)], 1)
    stats = token_stats(
        logits,
        ids,
        entropy="entropy" in outputs,
        argmax="is_top1" in outputs,
        support=support_ids,
        log_sum_squares="log_sum_sq_probs" in outputs,
        mean_logit="mean_logits" in outputs,
        **softmax,
    )
    logprob = present(stats.logprob)
    scores = None
    if ids is not targets:
        logprob, scores = logprob[:, 0].contiguous(), logprob[:, 1:].contiguous()
    elif score_ids is not None:
        z = logits_at(logits, torch.cat([targets[:, None], score_ids], 1), **softmax)
        scores = (z[:, 1:] - z[:, :1] + logprob[:, None]).masked_fill(score_ids == -1, 0)
    is_top1 = None if stats.argmax is None else stats.argmax == targets
    return logprob, stats.entropy, stats.log_sum_squares, stats.mean_logit, is_top1, scores


def _divergence(
    student_hidden: Tensor,
    student_weight: Tensor,
    student_bias: Tensor | None,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    teacher_bias: Tensor | None,
    beta: float,
    temperature: float = 1.0,
    student_logit_scale: float = 1.0,
    student_final_logit_softcapping: float | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_final_logit_softcapping: float | None = None,
    vocab_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Each token's divergence, and the student's entropy."""
    from trl.trainer.utils import maybe_gather_lm_head_ctx

    # Under ZeRO-3, this function must gather the heads for itself.
    with maybe_gather_lm_head_ctx(student_weight, student_bias):
        head = _head(student_weight, student_bias, vocab_size)
    with maybe_gather_lm_head_ctx(teacher_weight, teacher_bias), torch.no_grad():
        teachers = _head(teacher_weight, teacher_bias, len(head[0]))
    # The two share a temperature, which takes the student's scale and so rounds no operand.
    unit, cap = (
        student_logit_scale if student_logit_scale > 0 else 1.0,
        student_final_logit_softcapping,
    )
    student = _scaled(student_hidden, *head, student_logit_scale / unit)
    teacher = _scaled(teacher_hidden.detach(), *teachers, teacher_logit_scale / unit)
    softcap, teacher_cap = cap and cap / unit, teacher_final_logit_softcapping
    divergence = distillation_loss(
        student,
        teacher,
        divergence=_name_of(beta),
        beta=beta,
        temperature=temperature / unit,
        softcap=softcap,
        teacher_softcap=teacher_cap and teacher_cap / unit,
        reduction="none",
    )
    with torch.no_grad():
        anything = student_hidden.new_zeros(student_hidden.shape[:-1], dtype=torch.int64)
        stats = token_stats(
            student, anything, entropy=True, softcap=softcap, temperature=temperature / unit
        )
    assert stats.entropy is not None
    return divergence, stats.entropy


def _generalized_jsd(
    student_logits: Tensor,
    teacher_logits: Tensor,
    labels: Tensor | None = None,
    beta: float = 0.5,
    temperature: float = 1.0,
    reduction: str = "batchmean",
    num_items_in_batch: Tensor | int | None = None,
) -> Tensor:
    """GKD's, whose logits may come from fused heads."""
    if reduction != "batchmean" or labels is None:  # which its trainer never asks for
        stock: Callable[..., Tensor] = _HOOKS.swapped[_GKD][0]
        return stock(
            student_logits, teacher_logits, labels, beta, temperature, reduction, num_items_in_batch
        )
    scored, classes = labels != -100, student_logits.shape[-1]
    return distillation_loss(
        student_logits,
        teacher_logits if teacher_logits.shape[-1] == classes else teacher_logits[..., :classes],
        divergence=_name_of(beta),
        beta=beta,
        temperature=temperature,
        token_weight=scored,
        reduction="sum",
    ) / (scored.sum().clamp(min=1) if num_items_in_batch is None else num_items_in_batch)


def _name_of(beta: float) -> str:
    return "forward_kl" if beta == 0 else "reverse_kl" if beta == 1 else "jsd"


def _scaled(hidden: Tensor, weight: Tensor, bias: Tensor | None, scale: float) -> LinearLogits:
    if scale == 1:
        return FrameworkLinearLogits(hidden, weight, bias)
    return FrameworkLinearLogits(hidden * scale, weight, None if bias is None else bias * scale)


def _head(weight: Tensor, bias: Tensor | None, rows: int | None) -> tuple[Tensor, Tensor | None]:
    return _operand(weight, rows), None if bias is None else _operand(bias, rows)


def _operand(parameter: Tensor, rows: int | None) -> Tensor:
    """ZeRO-3 may swap its data for an empty tensor before backward. A view keeps the memory."""
    if hasattr(parameter, "ds_id") or (rows is not None and rows < len(parameter)):
        return parameter[:rows]
    return parameter


def _trial() -> dict[str, object]:
    """A value for each argument that we know, and none that another could be taken for."""
    draw = functools.partial(
        torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu"
    )
    ids = torch.tensor([[1, 4, 0], [2, 5, -1], [6, 0, 3]], device="cpu")
    trial: dict[str, object] = {"temperature": 0.7, "beta": 0.3, "vocab_size": 7, "chunk_size": 128}
    for side, scale in (("", 0.6), ("student_", 0.8), ("teacher_", 1.3)):
        shapes = {"hidden": (3, 4), "weight": (8, 4), "bias": (8,), "logits": (1, 3, 8)}
        trial |= {side + k: draw(x).requires_grad_(side != "teacher_") for k, x in shapes.items()}
        trial |= {side + "logit_scale": scale, side + "final_logit_softcapping": 3 * scale}
    trial |= {"targets": ids[:, 0], "support_ids": ids, "score_ids": ids[:, 1:].contiguous()}
    return trial | {
        "outputs": ("log_probs", *_OPTIONAL),
        "labels": ids[:1].where(ids[:1] > 0, -100),
    }


def _kernel(ours: Callable[..., object], stock: type[torch.autograd.Function]) -> object:
    return types.SimpleNamespace(apply=StandIn(_HOOKS, stock, ours).check(_trial()))


_KERNEL, _DISTILLATION = (
    f"trl.trainer.utils:{_private.trl.KERNEL}",
    "trl.trainer.distillation_trainer",
)
_DIVERGENCE = "ChunkedDivergenceFunction"
_GKD = "trl.experimental.gkd:GKDTrainer.generalized_jsd_loss"
_HOOKS: Hooks = Hooks(
    "trl",
    "1.17 to 1.21",
    callers={
        "trl.trainer.utils:add_fused_lm_head": _private.trl.KERNEL,
        f"{_DISTILLATION}:{_private.trl.DIVERGENCE}": _DIVERGENCE,
        "trl.experimental.gkd:GKDTrainer.compute_loss": "generalized_jsd_loss",
    },
    replacements={
        _KERNEL: functools.partial(_kernel, _score),
        f"{_DISTILLATION}:{_DIVERGENCE}": functools.partial(_kernel, _divergence),
        _GKD: lambda stock: StandIn(_HOOKS, stock.__func__, _generalized_jsd).check(_trial()),
    },
)
