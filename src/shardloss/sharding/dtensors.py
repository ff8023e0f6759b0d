"""Steps between DTensors and their local tensors. Imported only once a DTensor is seen."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from shardloss import _torch_private
from shardloss.sharding.collectives import Axis, axes_of_group
from shardloss.sharding.sizes import larger, smaller

Placements = tuple[Placement, ...]


def sharded_dim(placement: Placement, ndim: int) -> int | None:
    if isinstance(placement, Shard) or _torch_private.is_strided_shard(placement):
        dim: int = placement.dim  # type: ignore[attr-defined]
        return dim % ndim
    return None


def settled(placements: Sequence[Placement]) -> Placements:
    return tuple(Replicate() if p.is_partial() else p for p in placements)


def summed(placements: Placements) -> Placements:
    """The placements of a sum over all that `placements` split."""
    return tuple(Replicate() if p.is_replicate() else Partial() for p in placements)


def axes_of(mesh: DeviceMesh, chosen: Sequence[bool]) -> tuple[Axis, ...]:
    groups = [mesh.get_group(i) for i in range(mesh.ndim) if chosen[i]]
    return tuple(axis for group in groups for axis in axes_of_group(group))


def span(mesh: DeviceMesh, placements: Placements, dim: int, size: int) -> tuple[int, int]:
    """This rank's offset and length along `dim`, which only `Shard` placements may split."""
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        raise ValueError("input is on a mesh without this rank; call the loss on its ranks only")
    offset = 0
    for i, placement in enumerate(placements):
        if placement.is_shard(dim):
            # No `if`: under LocalTensorMode, each of these is one int per rank.
            chunk = (size + mesh.size(i) - 1) // mesh.size(i)
            skipped = smaller(chunk * coordinate[i], size)
            offset, size = offset + skipped, smaller(chunk, size - skipped)
    return offset, size


def check_mesh(name: str, tensor: DTensor, mesh: DeviceMesh) -> None:
    if tensor.device_mesh != mesh:
        raise ValueError(
            f"{name} is on the mesh {tensor.device_mesh}, but input is on {mesh}; "
            f"put both on one mesh, or pass {name} whole, as a plain tensor"
        )
    if not _torch_private.shards_in_mesh_order(tensor):
        raise ValueError(
            f"{name} splits a dimension over mesh axes in a custom shard order; "
            "redistribute it to ordinary placements first"
        )


def local_part(
    name: str,
    tensor: Tensor,
    mesh: DeviceMesh,
    placements: Placements,
    grad_placements: Placements | None = None,
) -> Tensor:
    """This rank's part of `tensor` under `placements`. A plain tensor is whole on every rank.

    The local gradient is read as `grad_placements`, and reaches `tensor` placed like it.
    """
    if isinstance(tensor, DTensor):
        check_mesh(name, tensor, mesh)
    elif tensor.requires_grad or any(map(_torch_private.is_strided_shard, placements)):
        tensor = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim, run_check=False)
    else:
        tensor = _torch_private.one_for_each_rank(tensor)
        for dim in range(tensor.dim()):
            if any(placement.is_shard(dim) for placement in placements):
                tensor = tensor.narrow(dim, *span(mesh, placements, dim, tensor.shape[dim]))
        return tensor
    grad_placements = grad_placements if grad_placements and tensor.requires_grad else placements
    if tuple(tensor.placements) != placements or grad_placements != placements:
        tensor = tensor.redistribute(mesh, placements)  # its backward restores the placements
    # On uneven shards, torch 2.11 gives the gradient wrong strides, and a leaf then gathers it.
    old = not torch.compiler.is_dynamo_compiling() and torch.__version__ < "2.12"
    if _torch_private.is_simulated() or (old and tensor.is_contiguous()):
        local: Tensor = _ToLocal.apply(tensor, grad_placements)
        return local
    return tensor.to_local(grad_placements=grad_placements)


def from_local(
    local: Tensor, mesh: DeviceMesh, placements: Placements, shape: Sequence[int]
) -> DTensor:
    """A contiguous DTensor. Without its shape, torch would assume even shards."""
    stride, step = [], 1
    for size in reversed(shape):
        stride.append(step)
        step = step * larger(size, 1)
    return DTensor.from_local(
        local.contiguous(),
        mesh,
        placements,
        run_check=False,
        shape=torch.Size(shape),
        stride=tuple(reversed(stride)),
    )


class _ToLocal(torch.autograd.Function):
    """`DTensor.to_local`, whose own backward fails on uneven simulated shards."""

    @staticmethod
    def forward(ctx: Any, tensor: DTensor, grad_placements: Placements) -> Tensor:
        ctx.layout = (tensor.device_mesh, grad_placements, tensor.shape)
        return tensor.to_local().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[DTensor, None]:
        return from_local(grad, *ctx.layout), None
