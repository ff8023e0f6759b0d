"""`ctc_loss` in a form that can be cut by sequence, and compiled."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from shardloss import _private
from shardloss._autograd import Context
from shardloss._derivatives import refuse_double_backward
from shardloss._ops import define
from shardloss.patching.special import Call
from shardloss.sharding.layout import whole


def one_row_a_sequence(call: Call) -> Call:
    """Lengths as tensors and targets as padded rows, the only forms that can be cut by sequence."""
    call, batched = dict(call), call["log_probs"].dim() == 3
    for name in ("input_lengths", "target_lengths"):
        if not isinstance(call[name], Tensor):
            call[name] = torch.tensor(call[name], device="cpu")
        if batched and call[name].dim() != 1:
            call[name] = call[name].reshape(-1)
    if batched and call["targets"].dim() == 1:
        labels, lengths = (whole(tensor) for tensor in (call["targets"], call["target_lengths"]))
        # Labels that do not add up stay as they are, and are rejected for their shape.
        if lengths.numel() and lengths.min() >= 0 and lengths.sum() == labels.numel():
            call["targets"] = pad_sequence(list(labels.split(lengths.tolist())), batch_first=True)
    return call


def ctc_losses(log_probs: Tensor, **others: Any) -> Tensor:
    if log_probs.dim() == 3 and log_probs.shape[1] == 0:  # torch refuses an empty batch
        return log_probs.sum((0, 2))
    if log_probs.dim() != 3 or not _private.compiler.is_traced(log_probs):
        return F.ctc_loss(log_probs, **others, reduction="none")
    if torch.is_autocast_enabled(log_probs.device.type):
        log_probs = log_probs.to(torch.promote_types(log_probs.dtype, torch.float32))
    names = ("targets", "input_lengths", "target_lengths", "blank", "zero_infinity")
    losses: Tensor = _Traceable.apply(log_probs, *(others[name] for name in names))
    return losses


class _Traceable(torch.autograd.Function):
    """torch's op saves a tensor whose size depends on the lengths, and so cannot be traced."""

    @staticmethod
    def forward(
        ctx: Context[None],
        log_probs: Tensor,
        targets: Tensor,
        frames: Tensor,
        labels: Tensor,
        blank: int,
        zero_infinity: bool,
    ) -> Tensor:
        losses, gradient = _losses_and_gradient(
            log_probs, targets, frames, labels, blank, zero_infinity
        )
        ctx.save_for_backward(gradient)
        return losses

    @staticmethod
    def backward(ctx: Context[None], grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward(grad)
        return ctx.saved_tensors[0] * grad.unsqueeze(-1), *[None] * 5


def _compute(
    log_probs: Tensor,
    targets: Tensor,
    frames: Tensor,
    labels: Tensor,
    blank: int,
    zero_infinity: bool,
) -> tuple[Tensor, Tensor]:
    call = (log_probs, targets.to(log_probs.device).long(), frames.tolist(), labels.tolist())
    losses, gradient = _private.tensors.ctc_losses_and_gradient(*call, blank, zero_infinity)
    return losses, gradient.contiguous()


_losses_and_gradient = define(
    "ctc_losses_and_gradient",
    _compute,
    lambda x, *_: (x.new_empty(x.shape[1]), x.new_empty(x.shape)),
)
