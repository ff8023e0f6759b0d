"""torch's DTensor and DeviceMesh."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardloss._private.autograd import version_of

if TYPE_CHECKING:
    from torch.distributed.tensor import Placement


def local_tensor(dtensor: Any) -> Tensor:
    """`to_local()`, with no autograd node."""
    local: Tensor = dtensor._local_tensor
    return local


def version_counter(dtensor: Tensor) -> Callable[[], int]:
    """Reads its version at any later time, without keeping its memory."""
    alias = dtensor.detach()
    alias._local_tensor = None  # type: ignore[attr-defined]
    return lambda: version_of(alias)


def is_slot(name: str) -> bool:
    """Whether DTensor keeps a part of its state in the attribute `name`."""
    from torch.distributed.tensor import DTensor

    return name in DTensor.__slots__


def is_strided_shard(placement: "Placement") -> bool:
    from torch.distributed.tensor.placement_types import _StridedShard

    return isinstance(placement, _StridedShard)


def moved_shard(placement: Any, dim: int) -> "Placement":
    """A `Shard` or strided shard, on another tensor dimension."""
    from torch.distributed.tensor.placement_types import Shard, _StridedShard

    if is_strided_shard(placement):
        return _StridedShard(dim, split_factor=placement.split_factor)
    return Shard(dim)


def shards_in_mesh_order(tensor: Any) -> bool:
    """False if a DTensor splits one dimension over mesh axes in an order its placements hide."""
    if torch.compiler.is_compiling():
        return True
    order = tensor._spec.shard_order or ()
    return all(list(entry.mesh_dims) == sorted(entry.mesh_dims) for entry in order)


def flattened_group(mesh: Any) -> dist.ProcessGroup:
    """One group of all the ranks of `mesh`. The first call makes it, so every rank must call."""
    group: dist.ProcessGroup = mesh._flatten().get_group()
    return group
