"""Which ranks share a step's batch, and what their gradients get divided by."""

from typing import Any, NamedTuple

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from shardloss import _private
from shardloss._checks import check_choice, is_dtensor
from shardloss.sharding.collectives import Axis, axes_of_group, process_group


class DataRanks(NamedTuple):
    axes: tuple[Axis, ...]  # one, or none for a single rank
    divisor: float


def read_data_ranks(model: nn.Module | None, group: Any, grad_reduction: str | None) -> DataRanks:
    if grad_reduction is not None:
        check_choice("grad_reduction", grad_reduction, ("mean", "sum"))
    if model is not None:
        if grad_reduction is not None:
            raise ValueError(
                f"grad_reduction is {grad_reduction!r}, but model already says how gradients are "
                "reduced; pass model= alone, or group= with grad_reduction="
            )
        wrapped, divisor = _read_model(model)
        chosen = wrapped if group is None else process_group("group", group)
        return DataRanks(() if chosen is None else axes_of_group(chosen), divisor)
    if group is None:
        if grad_reduction is not None:
            raise ValueError(
                f"grad_reduction is {grad_reduction!r}, but there is no group; pass one"
            )
        return DataRanks((), 1.0)
    if grad_reduction is None:
        raise ValueError(
            'group needs grad_reduction: "mean" if gradients are averaged over its ranks, as DDP '
            'and FSDP do, or "sum" if they are added'
        )
    chosen = process_group("group", group)
    return DataRanks(axes_of_group(chosen), float(chosen.size() if grad_reduction == "mean" else 1))


def _read_model(model: nn.Module) -> tuple[dist.ProcessGroup | None, float]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    reductions: list[tuple[Any, float]] = []
    for module in model.modules():
        if isinstance(module, DistributedDataParallel):
            reductions.append((module.process_group, module.process_group.size()))
        reductions += _private.fsdp_reductions(module)
    if not reductions:
        if dist.is_initialized() and dist.get_world_size() > 1 and not _spans_the_world(model):
            raise ValueError(
                f"model ({type(model).__name__}) has no DDP or FSDP2 wrapper to read; pass the "
                "wrapped model, or group= with grad_reduction="
            )
        return None, 1.0
    divisors = sorted({float(divisor) for _, divisor in reductions})
    if len(divisors) > 1:
        raise ValueError(
            f"model has mixed gradient divisors, {divisors}, so no one scale of the loss is right; "
            "call set_gradient_divide_factor with the same value on each of its FSDP modules"
        )
    # Experts are reduced over a smaller mesh than the one that splits the batch.
    ranks = max((ranks for ranks, _ in reductions), key=lambda ranks: ranks.size())
    if isinstance(ranks, dist.ProcessGroup):
        return ranks, divisors[0]
    if ranks.ndim == 1:
        return ranks.get_group(), divisors[0]
    if ranks.size() == dist.get_world_size():
        return dist.group.WORLD, divisors[0]
    return _private.flattened_group(ranks), divisors[0]


def _spans_the_world(model: nn.Module) -> bool:
    """Whether all ranks hold one tensor-parallel copy, so that there are no data ranks."""
    meshes = [p.device_mesh for p in model.parameters() if is_dtensor(p)]  # type: ignore[attr-defined]
    return any(mesh.size() == dist.get_world_size() for mesh in meshes)
