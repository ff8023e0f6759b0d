"""Steps between DTensors and their local tensors. Imported only once a DTensor is seen."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Concatenate, ParamSpec, TypeVar, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from shardloss import _private
from shardloss._autograd import Context
from shardloss._derivatives import allow_first_order_only
from shardloss.sharding.collectives import Axes, axes_of_group
from shardloss.sharding.sizes import larger, smaller

Placements = tuple[Placement, ...]
_Constants = ParamSpec("_Constants")
_Result = TypeVar("_Result")

# On uneven shards, its `to_local` gives the gradient wrong strides, and a leaf then gathers it.
_OLD_TORCH = torch.__version__ < "2.12"


def remembered(
    function: Callable[Concatenate[DeviceMesh, _Constants], _Result],
) -> Callable[Concatenate[DeviceMesh, _Constants], _Result]:
    """Cache a function of a mesh and other constants, except where sizes may be symbols."""
    # Equal meshes may have different groups, so the key has the mesh's identity too.
    cached: Callable[..., _Result] = functools.lru_cache(256)(
        lambda identity, *args, **kwargs: function(*args, **kwargs)
    )

    def call(mesh: DeviceMesh, /, *args: _Constants.args, **kwargs: _Constants.kwargs) -> _Result:
        if _private.compiler.is_eager():
            return cached(id(mesh), mesh, *args, **kwargs)
        return function(mesh, *args, **kwargs)

    return call


def sharded_dim(placement: Placement, ndim: int) -> int | None:
    if isinstance(placement, Shard) or _private.dtensor.is_strided_shard(placement):
        return cast(Shard, placement).dim % ndim
    return None


def settled(placements: Sequence[Placement]) -> Placements:
    return tuple(Replicate() if p.is_partial() else p for p in placements)


def summed(placements: Placements) -> Placements:
    """The placements of a sum over all that `placements` split."""
    return tuple(Replicate() if p.is_replicate() else Partial() for p in placements)


def axes_of(mesh: DeviceMesh, chosen: Sequence[bool]) -> Axes:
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
    if not _private.dtensor.shards_in_mesh_order(tensor):
        raise ValueError(
            f"{name} splits a dimension over mesh axes in a custom shard order; "
            "redistribute it to ordinary placements first"
        )


def redistributed(tensor: DTensor, placements: Sequence[Placement]) -> DTensor:
    """`DTensor.redistribute`, with a dimension's uneven, nested shards taken an axis at a time.

    Once the mesh has been flattened, torch gathers them in one step, as if they were not nested,
    and so returns wrong values. Backward takes the same steps in reverse.
    """
    old, new = tuple(tensor.placements), tuple(placements)
    for step in (*_unnested(tensor, old, new), *_unnested(tensor, new, old)[::-1], new):
        tensor = tensor.redistribute(tensor.device_mesh, step)
    return tensor


def _unnested(tensor: DTensor, placements: Placements, other: Placements) -> list[Placements]:
    steps, mesh = [placements], tensor.device_mesh
    for dim in range(tensor.dim()):
        axes = [i for i, placement in enumerate(placements) if placement.is_shard(dim)]
        kept = [i for i, placement in enumerate(other) if placement.is_shard(dim)]
        if len(axes) > 1 and tensor.shape[dim] % math.prod([mesh.size(i) for i in axes]):
            while len(axes) > 1 and axes != kept[: len(axes)]:
                axis = axes.pop()
                steps.append((*steps[-1][:axis], Replicate(), *steps[-1][axis + 1 :]))
    return steps[1:]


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
    elif tensor.requires_grad or any(map(_private.dtensor.is_strided_shard, placements)):
        tensor = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim, run_check=False)
    else:
        tensor = _private.simulation.one_for_each_rank(tensor)
        for dim in range(tensor.dim()):
            if any(placement.is_shard(dim) for placement in placements):
                tensor = tensor.narrow(dim, *span(mesh, placements, dim, tensor.shape[dim]))
        return tensor
    grad_placements = grad_placements if grad_placements and tensor.requires_grad else placements
    if tuple(tensor.placements) != placements or grad_placements != placements:
        tensor = redistributed(tensor, placements)  # its backward restores the placements
        allow_first_order_only(tensor)  # torch 2.11 gets the second derivative of that wrong
    old = _OLD_TORCH and not torch.compiler.is_dynamo_compiling()
    if _private.simulation.is_simulated() or (old and tensor.is_contiguous()):
        local: Tensor = _ToLocal.apply(tensor, grad_placements)
        return local
    return tensor.to_local(grad_placements=grad_placements)


def from_local(
    local: Tensor, mesh: DeviceMesh, placements: Placements, shape: Sequence[int]
) -> DTensor:
    """A contiguous DTensor. Without its shape, torch would assume even shards."""
    stride = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        stride[dim - 1] = stride[dim] * larger(shape[dim], 1)
    return DTensor.from_local(
        local.contiguous(),
        mesh,
        placements,
        run_check=False,
        shape=torch.Size(shape),
        stride=tuple(stride),
    )


_Placed = tuple[DeviceMesh, Placements, torch.Size]


class _ToLocal(torch.autograd.Function):
    """`DTensor.to_local`, whose own backward mishandles uneven shards in the two cases above."""

    @staticmethod
    def forward(ctx: Context[_Placed], tensor: DTensor, grad_placements: Placements) -> Tensor:
        ctx.state = (tensor.device_mesh, grad_placements, tensor.shape)
        return _private.dtensor.local_tensor(tensor).detach()

    @staticmethod
    def backward(ctx: Context[_Placed], grad: Tensor) -> tuple[DTensor, None]:
        return from_local(grad, *ctx.state), None
