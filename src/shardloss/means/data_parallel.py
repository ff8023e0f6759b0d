"""Which ranks share a step's batch, and what their gradients get divided by."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import nn

from shardloss import _private
from shardloss._checks import check_choice, is_dtensor
from shardloss.means.wrappers import Reduction, reductions_in
from shardloss.sharding.collectives import Axes, axes_of_group, process_group

Model = nn.Module | Sequence[nn.Module] | None


class DataRanks(NamedTuple):
    axes: Axes  # none for a single rank
    divisor: float
    loss_divisor: Callable[[], float] | None = None  # as in `Reduction`
    stages: dist.ProcessGroup | None = None


def modules_of(model: Model, schedule: Any) -> list[nn.Module]:
    """This rank's parts of the model: those given, or else the schedule's."""
    stages = [] if schedule is None else _private.pipeline_stages(schedule)
    if stages is None:
        raise TypeError(
            "schedule must be a schedule of torch.distributed.pipelining, "
            f"got {type(schedule).__name__}"
        )
    modules = [] if model is None else list(model) if isinstance(model, (list, tuple)) else [model]
    for module in modules:
        if not isinstance(module, nn.Module):
            raise TypeError(f"model must be an nn.Module, got {type(module).__name__}")
    return [*modules, *(stage.submod for stage in stages)]  # type: ignore[list-item]


def read_data_ranks(
    model: Model, group: Any, grad_reduction: str | None, schedule: Any
) -> DataRanks:
    if grad_reduction is not None:
        check_choice("grad_reduction", grad_reduction, ("mean", "sum"))
        if model is not None:
            raise ValueError(
                f"grad_reduction is {grad_reduction!r}, but model already says how gradients are "
                "reduced; pass model= alone, or group= with grad_reduction="
            )
        if group is None:
            raise ValueError(
                f"grad_reduction is {grad_reduction!r}, but there is no group; pass one"
            )
    modules, stages = modules_of(model, schedule), None
    if schedule is not None:
        stages = _private.pipeline_stages(schedule)[0].group or dist.group.WORLD
    chosen = None if group is None else process_group("group", group)
    reductions = reductions_in(modules) if grad_reduction is None else []
    if schedule is not None:
        _check_reduced(schedule, reductions_in(modules))
    if reductions:
        found = _of_wrappers(reductions, chosen)
        return found if stages is None else found._replace(stages=stages)
    if chosen is None or (model is not None and grad_reduction is None):
        if modules and not _spans_the_world(modules, stages):
            raise ValueError(
                f"model ({type(modules[0]).__name__}) has no DDP or FSDP2 wrapper to read, nor one "
                "of FSDP1, DeepSpeed or Megatron; pass the wrapped model, schedule= for a "
                "pipeline, or group= with grad_reduction="
            )
        return DataRanks(() if chosen is None else axes_of_group(chosen), 1.0, stages=stages)
    if grad_reduction is None:
        raise ValueError(
            'group needs grad_reduction: "mean" if gradients are averaged over its ranks, as DDP '
            'and FSDP do, or "sum" if they are added'
        )
    divisor = float(chosen.size() if grad_reduction == "mean" else 1)
    return DataRanks(axes_of_group(chosen), divisor, stages=stages)


def _check_reduced(schedule: Any, reductions: list[Reduction]) -> None:
    order = getattr(schedule, "pipeline_order", None) or {}
    actions = {x.computation_type.name for rank in order.values() for x in rank if x}
    for each in reductions:
        if _size(each.groups) > 1 and each.broken_by in {*actions, "FORWARD"}:
            raise ValueError(
                f"under {type(schedule).__name__}, this stage's wrapper leaves gradients "
                "unreduced; use FSDP2's fully_shard, or DDP and a schedule without split backward"
            )


def _of_wrappers(reductions: list[Reduction], chosen: dist.ProcessGroup | None) -> DataRanks:
    divisors = sorted({float(each.divisor) for each in reductions})
    if len(divisors) > 1:
        raise ValueError(
            f"model has mixed gradient divisors, {divisors}, so no one scale of the loss is right; "
            "call set_gradient_divide_factor with the same value on each of its FSDP modules"
        )
    # Experts are reduced over a smaller mesh than the one that splits the batch.
    widest = max(reductions, key=lambda each: _size(each.groups))
    groups = [chosen] if chosen is not None else _process_groups(widest.groups)
    axes = tuple(axis for group in groups for axis in axes_of_group(group))
    return DataRanks(axes, divisors[0], widest.loss_divisor, widest.stages)


def _size(groups: Sequence[Any]) -> int:
    return math.prod([int(group.size()) for group in groups])


def _process_groups(groups: Sequence[Any]) -> list[Any]:
    first = groups[0]
    if len(groups) == 1 and getattr(first, "ndim", 1) == 1:
        return [process_group("group", first)]
    if _size(groups) == dist.get_world_size():
        return [dist.group.WORLD]
    return list(groups) if len(groups) > 1 else [_private.flattened_group(first)]


def _spans_the_world(modules: list[nn.Module], stages: dist.ProcessGroup | None) -> bool:
    """Whether all ranks hold one copy, in stages or tensor-parallel, so none is a data rank."""
    if not dist.is_initialized():
        return True
    sizes = {p.device_mesh.size() for m in modules for p in m.parameters() if is_dtensor(p)}  # type: ignore[attr-defined]
    return dist.get_world_size() // (1 if stages is None else stages.size()) in {1, *sizes}
