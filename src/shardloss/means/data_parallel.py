"""Which ranks share a step's batch, and what their gradients get divided by."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from shardloss import _private
from shardloss._checks import check_choice
from shardloss._private.pipelining import Stage
from shardloss._records import present
from shardloss.means.wrappers import Groups, Reduction, reductions_in
from shardloss.sharding.collectives import Axes, axes_of_group, process_group

Model = nn.Module | Sequence[nn.Module] | None


class DataRanks(NamedTuple):
    axes: Axes  # none for a single rank
    divisor: float
    loss_divisor: Callable[[], float] | None = None  # as in `Reduction`
    stages: dist.ProcessGroup | None = None
    settled: bool = False  # as in `Reduction`


Group = dist.ProcessGroup | DeviceMesh | None


def stages_of(schedule: object) -> list[Stage]:
    stages = [] if schedule is None else _private.pipelining.stages(schedule)
    if stages is None:
        raise TypeError(
            "schedule must be a schedule of torch.distributed.pipelining, "
            f"got {type(schedule).__name__}"
        )
    return stages


def modules_of(model: Model, schedule: object) -> list[nn.Module]:
    """This rank's parts of the model: those given, or else the schedule's."""
    stages, modules = stages_of(schedule), []
    given = model if isinstance(model, (list, tuple)) else [] if model is None else [model]
    for module in given:
        if not isinstance(module, nn.Module):
            raise TypeError(f"model must be an nn.Module, got {type(module).__name__}")
        modules.append(_as_trained(module))
    return [*modules, *(stage.submod for stage in stages)]


def _as_trained(module: nn.Module) -> nn.Module:
    """Lightning keeps a module's wrapper to itself."""
    trainer = _private.lightning.trainer_of(module)
    return module if trainer is None or trainer.strategy.model is None else trainer.strategy.model


def read_data_ranks(
    model: Model, group: Group, grad_reduction: str | None, schedule: object, local: bool
) -> DataRanks:
    """What the arguments and the wrappers say. Whether ranks are left over is not seen here."""
    if grad_reduction is not None:
        check_choice("grad_reduction", grad_reduction, ("mean", "sum"))
    modules = modules_of(model, schedule)
    chosen = None if group is None else process_group("group", group)
    reductions = reductions_in(modules)
    if schedule is not None:
        _check_reduced(schedule, reductions)
    hook = next((each.unread_hook for each in reductions if each.unread_hook), None)
    if grad_reduction is not None and model is not None and reductions and not hook:
        raise ValueError(
            f"grad_reduction is {grad_reduction!r}, but model already says how gradients are "
            "reduced; pass model= alone, or group= with grad_reduction="
        )
    if hook and grad_reduction is None:
        raise ValueError(
            f"the communication hook {hook} reduces the model's gradients; pass "
            'grad_reduction="mean" if it averages them, or "sum" if it adds them'
        )
    if reductions and (hook or grad_reduction is None):
        found = _of_wrappers(modules, chosen, grad_reduction)
    else:
        found = _of_group(chosen, grad_reduction)
    if local and chosen is None:  # whatever the wrapper then reduces are copies
        found = found._replace(axes=(), divisor=found.divisor / _size_of_widest(reductions))
    if schedule is None:
        return found
    stages = stages_of(schedule)[0].group or dist.group.WORLD
    return found._replace(stages=stages, settled=False)


def data_axes(model: Model, group: Group) -> Axes | None:
    """Those of `group`, or else of the model's wrappers. None if neither names any."""
    modules = modules_of(model, None)
    if group is not None:
        return axes_of_group(process_group("group", group))
    return _of_wrappers(modules, None, "sum").axes if reductions_in(modules) else None


def _of_group(group: dist.ProcessGroup | None, grad_reduction: str | None) -> DataRanks:
    if group is None and grad_reduction is not None:
        raise ValueError(f"grad_reduction is {grad_reduction!r}, but there is no group; pass one")
    if group is None or (group.size() == 1 and grad_reduction is None):
        return DataRanks((), 1.0, settled=True)
    if grad_reduction is None:
        raise ValueError(
            'group needs grad_reduction: "mean" if gradients are averaged over its ranks, as DDP '
            'and FSDP do, or "sum" if they are added'
        )
    return DataRanks(axes_of_group(group), float(group.size() if grad_reduction == "mean" else 1))


def _of_wrappers(
    modules: list[nn.Module], chosen: dist.ProcessGroup | None, grad_reduction: str | None
) -> DataRanks:
    reductions = reductions_in(modules)
    least = min(each.divisor for each in reductions)
    if not all(math.isclose(each.divisor, least) for each in reductions):
        divisors = sorted({float(each.divisor) for each in reductions})
        for module in (each for root in modules for each in root.modules()):
            _private.wrappers.undo_double_division(module, least)
        if not all(math.isclose(each.divisor, least) for each in reductions_in(modules)):
            raise ValueError(
                f"model has mixed gradient divisors, {divisors}, so no one scale of the loss is "
                "right; call set_gradient_divide_factor with the same value on each of its FSDP "
                "modules"
            )
    # Experts are reduced over a smaller mesh than the one that splits the batch.
    widest = max(reductions, key=lambda each: _size(each.groups))
    groups = [chosen] if chosen is not None else _process_groups(widest.groups)
    axes = tuple(axis for group in groups for axis in axes_of_group(group))
    divisor = 1.0 if grad_reduction == "sum" else float(widest.divisor)
    settled = all(each.settled for each in reductions)
    return DataRanks(axes, divisor, widest.loss_divisor, widest.stages, settled)


def _size_of_widest(reductions: list[Reduction]) -> int:
    return max((_size(each.groups) for each in reductions), default=1)


def _check_reduced(schedule: object, reductions: list[Reduction]) -> None:
    order = getattr(schedule, "pipeline_order", None) or {}
    actions = {x.computation_type.name for rank in order.values() for x in rank if x}
    for each in reductions:
        if _size(each.groups) > 1 and each.broken_by in {*actions, "FORWARD"}:
            raise ValueError(
                f"under {type(schedule).__name__}, this stage's wrapper leaves gradients "
                "unreduced; use FSDP2's fully_shard, or DDP and a schedule without split backward"
            )


def _size(groups: Groups) -> int:
    return math.prod([int(group.size()) for group in groups])


def _process_groups(groups: Groups) -> list[dist.ProcessGroup]:
    first = groups[0]
    if len(groups) == 1 and getattr(first, "ndim", 1) == 1:
        return [process_group("group", first)]
    if _size(groups) == dist.get_world_size():
        return [present(dist.group.WORLD)]
    if len(groups) > 1:
        return [process_group("group", group) for group in groups]
    return [_private.dtensor.flattened_group(first)]
