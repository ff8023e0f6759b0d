"""Puts the whole arguments of a call on the test's device, and on this rank.

A call is a dict of keyword arguments, drawn on the CPU so that every device gets the same numbers.
A layout is None, `ClassShards` or `OnMesh`.
"""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate

import shardloss as sl
from tests.support.devices import current_device

# The names of the logits or hidden states, the linear weight and its bias.
STUDENT = ("input", "linear_weight", "linear_bias")
TEACHER = ("teacher", "teacher_weight", "teacher_bias")


class ClassShards(NamedTuple):
    """Plain tensors and a `Vocab`."""

    group: dist.ProcessGroup | DeviceMesh
    span: tuple[int, int] | None = None  # this rank's first class and width; by default, a chunk
    class_dim: int | None = None  # by default the call's, or the last

    def cut(self, call, tensors):
        """This rank's part of `call`, or of its gradients, and the vocab that describes it."""
        class_dim = call.get("class_dim", -1) if self.class_dim is None else self.class_dim
        dims, columns = class_dims(call, class_dim)
        size = call["vocab"].size if "vocab" in call else columns
        group = self.group.get_group() if isinstance(self.group, DeviceMesh) else self.group
        starts = [min(rank * -(-size // group.size()), columns) for rank in range(group.size())]
        start, end = [*starts, columns][group.rank() :][:2]
        span = self.span or (start, end - start)
        parts = {key: tensors[key].narrow(dims[key], *span) for key in dims if key in tensors}
        return tensors | parts, sl.Vocab(size, self.group, self.span and self.span[0])


class OnMesh(NamedTuple):
    """DTensors. Arguments with no placements stay plain."""

    mesh: DeviceMesh
    first: list | None  # the placements of the call's first argument
    others: dict | None = None


def class_dims(call, class_dim):
    """Where the classes are in each argument that has them, and how many columns they take."""
    dims = {}
    for logits, weight, bias in (STUDENT, TEACHER):
        dims |= {weight: 0, bias: 0} if weight in call else {logits: class_dim}
    if "target" in call and call["target"].is_floating_point():
        dims["target"] = class_dim
    dims = {key: dim for key, dim in dims.items() if key in call}
    return dims, next(call[key].shape[dim] for key, dim in dims.items())


def place(call, layout=None, *, device=None, arrange=None):
    """`call` with a new leaf for each tensor. `arrange` gives some of them other strides."""
    placements = {}
    if isinstance(layout, ClassShards):
        call, vocab = layout.cut(call, call)
        call["vocab"] = vocab
    elif layout is not None:
        placements = {next(iter(call)): layout.first} | (layout.others or {})

    def leaf(key, tensor):
        strides = (arrange or {}).get(key, torch.Tensor.contiguous)
        if placements.get(key) is not None:
            return distribute(tensor, layout.mesh, _fitted(placements[key], tensor), strides)
        copy = tensor.detach().to(device or current_device(), copy=True)
        return strides(copy).requires_grad_(tensor.requires_grad)

    return {key: leaf(key, x) if isinstance(x, torch.Tensor) else x for key, x in call.items()}


def distribute(tensor, mesh, placements, arrange=torch.Tensor.contiguous):
    """A leaf DTensor made from the same whole `tensor` on every rank. `arrange` sets strides."""
    settled = [Replicate() if p.is_partial() else p for p in placements]
    copy = tensor.detach().to(mesh.device_type, copy=True)
    replicated = DTensor.from_local(copy, mesh, [Replicate()] * mesh.ndim)
    local = replicated.redistribute(mesh, settled).to_local().clone()
    for axis, placement in enumerate(placements):
        if placement == Partial() and mesh.size(axis) > 1:
            # Unequal terms that add up exactly: 2x - x + 0 + ...
            rank = mesh.get_local_rank(axis)
            local = local.nan_to_num(0, 0, 0) * (-1 if rank == 1 else 0) if rank else local * 2
    stride = arrange(torch.empty(tensor.shape, device="meta")).stride()
    result = DTensor.from_local(arrange(local), mesh, placements, shape=tensor.shape, stride=stride)
    return result.requires_grad_(tensor.requires_grad)


def _fitted(placements, tensor):
    """`placements`, with `Replicate` where `tensor` cannot take them."""
    usable = [
        p.dim < tensor.dim() if p.is_shard() else tensor.is_floating_point() for p in placements
    ]
    return [p if ok else Replicate() for p, ok in zip(placements, usable, strict=True)]
