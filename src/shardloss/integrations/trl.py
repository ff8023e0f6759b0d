"""TRL's trainers on `token_stats`. They all score tokens through one function, which we replace."""

import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardloss._private import TRL_KERNEL
from shardloss.integrations.hooks import Hooks
from shardloss.linear.logits import LinearLogits
from shardloss.losses.support import logits_at
from shardloss.losses.token_stats import token_stats

__all__ = ["patch", "unpatch"]

_OPTIONAL = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


def patch() -> None:
    """Make TRL's SFT, DPO, KTO, GRPO and RLOO trainers score tokens with shardloss.

    It holds for this process, and for trainers that exist already. Calling it again does nothing.
    Raises `RuntimeError`, with the supported versions, if TRL's hook has changed.
    """
    _HOOKS.install()


def unpatch() -> None:
    """Give TRL its own function back."""
    _HOOKS.remove()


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
) -> tuple[Tensor | None, ...]:
    if unknown := set(outputs) - {"log_probs", *_OPTIONAL}:
        raise _HOOKS.changed(f"it asks for the outputs {sorted(unknown)}")
    temperature, logit_scale = float(temperature), float(logit_scale)
    weight, bias = _operand(weight, hidden), None if bias is None else _operand(bias, hidden)
    if logit_scale <= 0:
        sign, logit_scale = (-1, -logit_scale) if logit_scale else (0, 1.0)
        hidden, bias = hidden * sign, None if bias is None else bias * sign
    logits, cap = LinearLogits(hidden, weight, bias), final_logit_softcapping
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
    logprob: Any = stats.logprob
    scores = None
    if ids is not targets:
        logprob, scores = logprob[:, 0].contiguous(), logprob[:, 1:].contiguous()
    elif score_ids is not None:
        z = logits_at(logits, torch.cat([targets[:, None], score_ids], 1), **softmax)
        scores = (z[:, 1:] - z[:, :1] + logprob[:, None]).masked_fill(score_ids == -1, 0)
    is_top1 = None if stats.argmax is None else stats.argmax == targets
    return logprob, stats.entropy, stats.log_sum_squares, stats.mean_logit, is_top1, scores


def _operand(parameter: Tensor, hidden: Tensor) -> Tensor:
    """The head's weight or bias, in the dtype that TRL would use, and still there in backward."""
    if hasattr(parameter, "ds_id"):
        # ZeRO-3 may swap its data for an empty tensor after this call. A view keeps the memory.
        parameter = parameter.view_as(parameter)
    is_autocast = torch.is_autocast_enabled(hidden.device.type)
    return parameter if is_autocast else parameter.to(hidden.dtype)


_KERNEL = f"trl.trainer.utils:{TRL_KERNEL}"
_HOOKS = Hooks(
    "trl",
    "1.20",
    parameters={
        f"{_KERNEL}.forward": "hidden, weight, bias, targets, temperature, chunk_size, "
        "final_logit_softcapping, logit_scale, outputs, support_ids, score_ids",
        # One for each output, in order.
        f"{_KERNEL}.backward": "grad_logprobs, grad_entropy, _grad_sq, _grad_mean, "
        "_grad_top1, grad_score",
    },
    callers={"trl.trainer.utils:add_fused_lm_head": TRL_KERNEL},
    replacements={_KERNEL: lambda stock: types.SimpleNamespace(apply=_score)},
)
