"""`Layout` for DTensors."""

from collections.abc import Sequence

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from shardloss import _private
from shardloss.sharding import dtensors
from shardloss.sharding.classes import ClassShard
from shardloss.sharding.collectives import Axes
from shardloss.sharding.dtensors import Placements, sharded_dim
from shardloss.sharding.layout import Layout, true_size, without
from shardloss.sharding.vocab import Vocab


class MeshLayout(Layout):
    """Logits of the global `shape` under `placements`, none of which is partial."""

    def __init__(
        self,
        mesh: DeviceMesh,
        placements: Placements,
        shape: Sequence[int],
        local_shape: Sequence[int],
        class_dim: int,
        like: Tensor,
        vocab: Vocab | None,
    ) -> None:
        if vocab is not None and (vocab.group is not None or vocab.start is not None):
            raise ValueError(
                "vocab has a group or start, but input is a DTensor, whose placements say how the "
                "classes are split; pass Vocab(size) alone"
            )
        start, class_axes, token_axes, self.token_placements, self.replicated = _split(
            mesh, placements, len(shape), class_dim, shape[class_dim]
        )
        size = true_size(shape[class_dim], vocab)
        classes = ClassShard(start, local_shape[class_dim], size, class_axes)
        tokens = without(local_shape, class_dim)
        super().__init__(shape, class_dim, like, classes, tokens, token_axes)
        self.mesh = mesh
        self.placements = placements

    def whole(self, name: str, tensor: Tensor) -> Tensor:
        return dtensors.local_part(name, tensor, self.mesh, self.replicated)

    def shared_by_tokens(self, name: str, tensor: Tensor) -> Tensor:
        partial = dtensors.summed(self.token_placements)
        return dtensors.local_part(name, tensor, self.mesh, self.replicated, partial)

    def _token_part(self, name: str, tensor: Tensor) -> Tensor:
        return dtensors.local_part(name, tensor, self.mesh, self.token_placements)

    def _logit_part(self, name: str, tensor: Tensor) -> Tensor:
        local = dtensors.local_part(name, tensor, self.mesh, self.placements)
        return local.movedim(self.class_dim, -1)

    def token_result(self, local: Tensor) -> Tensor:
        shape = (*self.token_shape, *local.shape[len(self.token_shape) :])
        local = self.faults.settle(local)
        return dtensors.from_local(local, self.mesh, self.token_placements, shape)

    def partial_result(self, local: Tensor) -> Tensor:
        placements = dtensors.summed(self.token_placements)
        return dtensors.from_local(self.faults.settle(local), self.mesh, placements, local.shape)

    def replicated_result(self, local: Tensor) -> Tensor:
        local = self.faults.settle(local)
        return dtensors.from_local(local, self.mesh, self.replicated, local.shape)


@dtensors.remembered
def _split(
    mesh: DeviceMesh, placements: Placements, ndim: int, class_dim: int, columns: int
) -> tuple[int, Axes, Axes, Placements, Placements]:
    """The first class, the class and token axes, and the placements of tokens and of a scalar."""
    dims = [sharded_dim(placement, ndim) for placement in placements]
    start, _ = dtensors.span(mesh, placements, class_dim, columns)
    class_axes = dtensors.axes_of(mesh, [dim == class_dim for dim in dims])
    token_axes = dtensors.axes_of(mesh, [dim not in (None, class_dim) for dim in dims])
    token_placements = tuple(
        Replicate()
        if dim is None or dim == class_dim
        else _private.dtensor.moved_shard(placement, dim - (dim > class_dim))
        for placement, dim in zip(placements, dims, strict=True)
    )
    return start, class_axes, token_axes, token_placements, (Replicate(),) * mesh.ndim


def read_logits(logits: DTensor, class_dim: int, vocab: Vocab | None) -> tuple[Tensor, MeshLayout]:
    """The local logits, classes still at `class_dim`, and their layout."""
    mesh = logits.device_mesh
    placements = tuple(
        usable(placement, logits.dim(), class_dim) for placement in logits.placements
    )
    local = dtensors.local_part("input", logits, mesh, placements)
    return local, MeshLayout(mesh, placements, logits.shape, local.shape, class_dim, local, vocab)


def usable(placement: Placement, ndim: int, class_dim: int) -> Placement:
    """The nearest placement that the kernels can read: no pending sum, and classes in one run."""
    dim = sharded_dim(placement, ndim)
    if placement.is_replicate() or (type(placement) is Shard and placement.dim == dim):
        return placement
    if dim is None:
        return Replicate()
    return Shard(dim) if dim == class_dim else _private.dtensor.moved_shard(placement, dim)
