"""Runs a loss of the table: torch's own function on each rank's shards, then one reduction."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from shardloss._derivatives import refuse_to_spread
from shardloss.patching.special import Call
from shardloss.patching.table import LOSSES, Loss
from shardloss.sharding import versions
from shardloss.sharding.alignment import align
from shardloss.sharding.layout import Layout


def evaluate(name: str, call: Call, reduction: str, by_batch: bool = False) -> Tensor:
    """``torch.nn.functional.<name>(**call, reduction=reduction)``, where a tensor is a DTensor.

    `by_batch` also divides by the size of the input's first dimension.
    """
    loss = LOSSES[name]
    call = loss.prepare(call) if loss.prepare else call
    tensors = {key: call[key] for key in loss.dims if isinstance(call.get(key), Tensor)}
    input = next(iter(tensors.values()))
    class_dim = input.dim() - 1 if loss.averages_classes and input.dim() else None
    parts, layout = align(tensors, loss.dims, loss.shapes, class_dim)

    losses = None if parts is None else _local_losses(name, loss, {**call, **parts}, layout)
    if losses is None:
        # The call will raise, but first it must join the collectives that other ranks wait in.
        losses, parts = torch.zeros(layout.local_tokens, device=layout.device), None
        losses = losses if class_dim is None else losses.unsqueeze(class_dim)

    versions.guard([losses], tensors.values())
    dtype = losses.dtype if losses.is_floating_point() else torch.float32
    wide = torch.promote_types(dtype, torch.float32)
    if class_dim is not None:
        sums = layout.classes.total(
            losses.sum(class_dim, dtype=wide), layout.faults, layout.backend
        )
        losses = sums / input.shape[-1]
    batch = input.shape[0] if by_batch and input.dim() else 1
    if reduction == "none":
        return layout.token_result((losses / batch if by_batch else losses).to(dtype))
    if reduction == "sum" and not by_batch:
        total = losses.sum(dtype=wide)
        if total.requires_grad and not torch.compiler.is_compiling():
            total.register_hook(refuse_to_spread)
        return layout.partial_result(total.to(dtype))

    count = torch.full((), losses.numel(), dtype=wide, device=layout.device)
    if parts and loss.denominator == "weight" and "weight" in parts:
        # torch sums the weight as given, even where a larger target repeats it.
        repeats = math.prod(layout.token_shape) // max(tensors["weight"].numel(), 1)
        count = parts["weight"].expand_as(losses).sum(dtype=wide) / repeats
    elif parts and loss.denominator == "target_lengths":
        losses = losses / parts["target_lengths"].to(layout.device).clamp_min(1)
    total, divisor = layout.sum_over(layout.token_axes, [losses.sum(dtype=wide), count])
    divisor = divisor if count.requires_grad else divisor.detach()
    mean = total / divisor if reduction == "mean" else total
    return layout.replicated_result((mean / batch if by_batch else mean).to(dtype))


def _local_losses(name: str, loss: Loss, call: Call, layout: Layout) -> Tensor | None:
    """None if torch rejects this rank's shards, which it may do on no other rank."""
    unreduced = loss.unreduced or functools.partial(getattr(F, name), reduction="none")
    if torch.compiler.is_compiling() or not (layout.token_axes or layout.classes.axes):
        return unreduced(**call)
    try:
        return unreduced(**call)
    except (RuntimeError, ValueError, IndexError, TypeError) as error:
        layout.faults.raise_later(error, layout.device)
        return None
