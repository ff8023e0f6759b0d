"""The few steps that the table cannot leave to torch's own function."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardloss import _private
from shardloss._records import present
from shardloss.sharding.alignment import as_dtensor, mesh_of, with_whole_rows

Call = dict[str, Any]  # the arguments of one of torch's losses, by name


def absolute_errors(input: Tensor, target: Tensor, weight: Tensor | None) -> Tensor:
    """torch's own drops the weight under a torch function mode, as in torch.compile."""
    errors = F.l1_loss(input, target, reduction="none")
    return errors if weight is None else errors * weight


def variance_like_input(call: Call) -> Call:
    """A variance for each row lacks the last dimension, where broadcasting would drop the first."""
    var, shape = call["var"], call["input"].shape
    if isinstance(var, Tensor) and var.shape != shape and var.shape == shape[:-1]:
        return {**call, "var": var.unsqueeze(-1)}
    return call


def gaussian_losses(
    input: Tensor, target: Tensor, var: Tensor | float, full: bool, eps: float
) -> Tensor:
    """torch's own reads the variance's sign on the host, which torch.compile cannot trace."""
    var = var if isinstance(var, Tensor) else input.new_full((), var)
    message = "var has a negative entry; a variance must be at least 0"
    if _private.compiler.is_traced(var):
        _private.tensors.assert_on_device(~(var < 0).any(), message)
    elif (var < 0).any():
        raise ValueError(message)
    # As in torch, the floor changes the value but lets the gradient through.
    var = torch.where(var < eps, var - var.detach() + eps, var)
    losses = (var.log() + (input - target).square() / var) / 2
    return losses + math.log(2 * math.pi) / 2 if full else losses


def soft_margin_of_each_label(input: Tensor, target: Tensor, weight: Tensor | None) -> Tensor:
    """As rows of one class each, so that torch's mean over a class shard changes nothing."""
    tensors = [tensor for tensor in (input, target, weight) if tensor is not None]
    rows = [tensor.unsqueeze(-1) for tensor in torch.broadcast_tensors(*tensors)]
    weight = None if weight is None else rows[2]
    return F.multilabel_soft_margin_loss(rows[0], rows[1], weight, reduction="none")


def custom_distances(call: Call) -> Call:
    """Give the user's function DTensors: on shards, its parameters' gradients would be partial."""
    distance = call["distance_function"]
    if distance is None:
        return call
    points = {name: call[name] for name in ("anchor", "positive", "negative")}
    if len({point.dim() for point in points.values()}) > 1:
        shapes = [tuple(point.shape) for point in points.values()]
        raise ValueError(
            f"anchor, positive and negative need equally many dimensions, got {shapes}"
        )
    mesh = mesh_of(points)
    anchor, positive, negative = [with_whole_rows(point, mesh) for point in points.values()]
    return {
        "to_positive": as_dtensor(distance(anchor, positive), mesh),
        "to_negative": distance(anchor, negative),
        "between": distance(positive, negative) if call["swap"] else None,
        "margin": call["margin"],
    }


def triplet_losses(
    margin: float,
    to_positive: Tensor | None = None,
    to_negative: Tensor | None = None,
    between: Tensor | None = None,
    **points: Any,
) -> Tensor:
    if to_positive is None:
        return F.triplet_margin_with_distance_loss(**points, margin=margin, reduction="none")
    if margin <= 0:
        raise ValueError(f"margin must be positive, got {margin}")
    nearest = present(to_negative) if between is None else present(to_negative).minimum(between)
    return (margin + to_positive - nearest).clamp_min(0)
