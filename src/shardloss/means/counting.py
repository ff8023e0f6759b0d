"""Counts a step's targets as the losses will, before there are any logits."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from shardloss._checks import check_indices, check_tensor, is_dtensor
from shardloss._records import map_tensors, present
from shardloss.kernels.torch_tokens import checksum
from shardloss.means.step_mean import CHECKSUMS, Counting
from shardloss.sharding import collectives
from shardloss.sharding.collectives import Axis
from shardloss.sharding.faults import Faults
from shardloss.sharding.layout import without

_Batches = Tensor | Iterable[Tensor] | None


class MicroBatches(NamedTuple):
    given_shapes: list[tuple[int, ...]]  # of the targets
    token_shapes: list[tuple[int, ...]]
    counts: Tensor  # float64: each one's share of the mean's denominator
    axes: tuple[Axis, ...]  # over which DTensor targets were counted
    checksum: Tensor | None = None  # of all their tokens, if it was asked for


def count_micro_batches(
    targets: _Batches,
    token_weight: _Batches,
    counting: Counting,
    class_dim: int | None,
    faults: Faults,
    idle_device: torch.device,
    hashed: bool,
) -> tuple[MicroBatches, Counting]:
    """Mismatches that may be this rank's alone go to `faults`.

    It also gives `counting` back, with its class weight on the targets' device.
    """
    if targets is None and token_weight is None:
        raise ValueError("targets is None; pass this rank's targets, or token_weight to count")
    labels, weights = _as_list("targets", targets), _as_list("token_weight", token_weight)
    if not labels and not weights:  # this rank sits the step out
        labels = [torch.zeros(0, dtype=torch.long, device=idle_device)]
    if labels and weights and len(labels) != len(weights):
        message = f"token_weight has {len(weights)} micro-batches, but targets has {len(labels)}"
        faults.raise_later(ValueError(message), labels[0].device)
        weights = []
    if labels:
        counting = map_tensors(counting, lambda x: x.to(labels[0].device))
    shapes, counts, axes, tokens = [], [], set(), []
    for i in range(len(labels or weights)):
        label, weight = labels[i] if labels else None, weights[i] if weights else None
        shape, shares, split, ids = _shares(label, weight, counting, class_dim, faults)
        shapes.append(shape)
        counts.append(shares.sum())
        axes.add(split)
        tokens.append(ids)
    if len(axes) > 1:
        raise ValueError("the micro-batches in targets are sharded differently; place them alike")
    given, split = [tuple(label.shape) for label in labels], axes.pop()
    if hashed:
        counts.append(checksum(torch.cat([x.flatten().long() for x in tokens])) % CHECKSUMS)
    sums = collectives.all_reduce(torch.stack(counts), split)
    found = MicroBatches(given, shapes, sums[: len(shapes)], split, sums[-1] if hashed else None)
    return found, counting


def _as_list(name: str, batches: _Batches) -> list[Tensor]:
    tensors = [] if batches is None else [batches] if isinstance(batches, Tensor) else list(batches)
    for tensor in tensors:
        check_tensor(f"each micro-batch of {name}", tensor)
    return tensors


def _shares(
    target: Tensor | None,
    weight: Tensor | None,
    counting: Counting,
    class_dim: int | None,
    faults: Faults,
) -> tuple[tuple[int, ...], Tensor, tuple[Axis, ...], Tensor]:
    """The tokens' shape, each local token's share, the axes that hold the others, and their ids."""
    if weight is not None and weight.requires_grad:
        raise ValueError("token_weight requires grad, but a GlobalMean's count is a constant")
    if target is not None and target.is_floating_point():  # each token counts as one
        dim = min(1, target.dim() - 1) if class_dim is None else class_dim % target.dim()
        shape, device, target = without(target.shape, dim), target.device, None
    elif target is not None:
        check_indices("targets", target)
        shape, device = tuple(target.shape), target.device
    else:
        shape, device = tuple(present(weight).shape), present(weight).device
    if weight is not None and tuple(weight.shape) != shape:
        message = f"token_weight has shape {tuple(weight.shape)}; it must be {shape}, like targets"
        faults.raise_later(ValueError(message), device)
        weight = None

    axes: tuple[Axis, ...] = ()
    like = target if is_dtensor(target) else weight
    if is_dtensor(like):
        from shardloss.sharding import dtensors

        mesh = like.device_mesh
        placements = dtensors.settled(like.placements)
        axes = dtensors.axes_of(mesh, [not placement.is_replicate() for placement in placements])
        target, weight = (
            None if x is None else dtensors.local_part("targets", x, mesh, placements)
            for x in (target, weight)
        )
    if weight is None:
        local = shape if target is None else target.shape
        weight = torch.ones(local, dtype=torch.float64, device=device)
    shares = weight.double()
    if target is not None:
        target = target.long()
        if counting.class_weight is not None:
            # The loss will report a target that is out of range.
            classes = target.clamp(0, len(counting.class_weight) - 1)
            shares = shares * counting.class_weight.to(device).take(classes)
        shares = shares.where(target != present(counting.ignore_index), 0)
    return shape, shares, axes, weight.bool() if target is None else target
