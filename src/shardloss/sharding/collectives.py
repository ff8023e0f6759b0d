"""The collectives. Each is issued once for each axis, whatever the data."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from shardloss import _private
from shardloss._autograd import Context
from shardloss._derivatives import refuse_double_backward, refuse_to_spread


class Axis(NamedTuple):
    """A process group of more than one rank, by name, so that torch.compile can hold it."""

    group_name: str
    ranks: int
    members: tuple[int, ...] = ()  # their global ranks


Axes = tuple[Axis, ...]


def axes_of_group(group: dist.ProcessGroup) -> Axes:
    if group.size() == 1:
        return ()
    return (Axis(group.group_name, group.size(), tuple(dist.get_process_group_ranks(group))),)


def world_beyond(axes: Sequence[Axis]) -> Axes:
    """The axis of all ranks, if there are more than these axes span."""
    world = axes_of_group(dist.group.WORLD) if dist.is_available() and dist.group.WORLD else ()
    return world if world and world[0].ranks > math.prod([axis.ranks for axis in axes]) else ()


def process_group(name: str, group: object) -> dist.ProcessGroup:
    """The group behind a user's ProcessGroup or 1-D DeviceMesh."""
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(
                f"{name} must be a 1-D DeviceMesh, got {group.ndim} dimensions; "
                'pick one, as in mesh["tp"]'
            )
        return group.get_group()
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"{name} must be a ProcessGroup or 1-D DeviceMesh that holds this rank, got {group!r}"
        )
    return group


def all_gather(message: Tensor, axes: Sequence[Axis]) -> Tensor:
    """Every rank's 1-D `message` as a row. All ranks get the rows in the same order."""
    rows = message.unsqueeze(0)
    for axis in axes:
        # gloo's functional all-gather would read a GPU's memory from the host, and crash.
        if (
            not rows.is_cpu
            and _private.collectives.backend_of(axis.group_name, rows.device.type) == "gloo"
        ):
            rows = _private.collectives.all_gather(rows.cpu(), axis.ranks, axis.group_name)
            rows = rows.to(message.device)
        else:
            rows = _private.collectives.all_gather(rows, axis.ranks, axis.group_name)
    return rows


def usable_device(axes: Sequence[Axis], device: torch.device | str) -> torch.device:
    """`device`, or the accelerator if that is the CPU and a group, like NCCL's, refuses it."""
    device = torch.device(device)
    for axis in axes if device.type == "cpu" else ():
        if _private.collectives.backend_of(axis.group_name, "cpu") is None:
            accelerator = torch.accelerator.current_accelerator()
            if accelerator is not None and _private.collectives.backend_of(
                axis.group_name, accelerator.type
            ):
                return accelerator
    return device


def all_reduce(tensor: Tensor, axes: Sequence[Axis], op: str = "sum") -> Tensor:
    for axis in axes:
        tensor = _private.collectives.all_reduce(tensor, op, axis.group_name)
    return tensor


def start_sum_(tensor: Tensor, axes: Sequence[Axis]) -> None:
    """Begin to sum `tensor` in place. Other work may run until `finish_sum_`."""
    for i, axis in enumerate(axes):
        if i:
            _private.collectives.wait(tensor)
        _private.collectives.start_all_reduce_(tensor, "sum", axis.group_name)


def finish_sum_(tensor: Tensor, axes: Sequence[Axis]) -> None:
    if axes:
        _private.collectives.wait(tensor)


class _Substitute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context[None], local: Tensor, value: Tensor) -> Tensor:
        return value.to(local.dtype, copy=True)

    @staticmethod
    def backward(ctx: Context[None], grad: Tensor) -> tuple[Tensor, None]:
        refuse_to_spread(grad)
        return grad, None


def as_sum_of(local: Tensor, total: Tensor) -> Tensor:
    """`total`, known to be a sum with `local` as one term. Its backward sends nothing."""
    result: Tensor = _Substitute.apply(local, total)
    return result


class _SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context[Sequence[Axis]], tensor: Tensor, axes: Sequence[Axis]) -> Tensor:
        ctx.state = axes
        return tensor.clone()

    @staticmethod
    def backward(ctx: Context[Sequence[Axis]], grad: Tensor) -> tuple[Tensor, None]:
        refuse_double_backward(grad)
        return all_reduce(grad.contiguous(), ctx.state), None


def sum_gradient(tensor: Tensor, axes: Sequence[Axis]) -> Tensor:
    """`tensor`, with a backward that sums its gradient over `axes`."""
    return _SumGradient.apply(tensor, axes) if axes else tensor
