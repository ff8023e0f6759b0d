"""The layout of logits that DTensor hidden states and an output layer would give."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from shardloss import _private
from shardloss.linear.layer import Layer
from shardloss.sharding import dtensors
from shardloss.sharding.collectives import as_sum_of
from shardloss.sharding.dtensors import Placements, sharded_dim
from shardloss.sharding.mesh_layout import MeshLayout
from shardloss.sharding.vocab import Vocab


def open_on_mesh(layer: Any, vocab: Vocab | None) -> tuple[Layer, MeshLayout]:
    """This rank's part of a layer whose hidden states are a DTensor, and its logits' layout."""
    hidden, weight = layer.tensors[:2]
    mesh, class_dim = hidden.device_mesh, hidden.dim() - 1
    if isinstance(weight, DTensor):
        dtensors.check_mesh("the linear weight", weight, mesh)
    placements = _logit_placements(hidden, weight)
    local = local_layer(layer, mesh, placements)
    shape = (*hidden.shape[:-1], *weight.shape[:-1])
    local_shape = (*local.hidden.shape[:-1], *local.tensors[1].shape[:-1])
    settings = (mesh, placements, shape, local_shape, class_dim, local.hidden, vocab)
    tokens = tuple(_token_shard(placement, hidden.dim()) for placement in hidden.placements)
    if all(t.is_replicate() or t == p for t, p in zip(tokens, placements, strict=True)):
        return local, MeshLayout(*settings)
    return local, _GatheredLayout(tokens, *settings)


def _token_shard(placement: Placement, ndim: int) -> Placement:
    dim = sharded_dim(placement, ndim)
    if dim is None or dim == ndim - 1:
        return Replicate()
    moved: Placement = _private.moved_shard(placement, dim)
    return moved


def _logit_placements(hidden: DTensor, weight: Tensor) -> Placements:
    mesh, class_dim = hidden.device_mesh, hidden.dim() - 1
    placements = []
    for axis, placement in enumerate(hidden.placements):
        tokens = _token_shard(placement, hidden.dim())
        by_class = isinstance(weight, DTensor) and weight.placements[axis].is_shard(0)
        if by_class and not tokens.is_replicate():
            # One axis cannot split both tokens and classes, so the smaller of the two is gathered.
            by_class = _gathered_size(hidden, mesh, axis) <= _gathered_size(weight, mesh, axis)
        placements.append(Shard(class_dim) if by_class else tokens)
    return tuple(placements)


def _gathered_size(tensor: Any, mesh: DeviceMesh, axis: int) -> int:
    split = [sharded_dim(placement, tensor.dim()) is not None for placement in tensor.placements]
    parts = math.prod([mesh.size(i) for i in range(mesh.ndim) if split[i] and i != axis])
    return math.prod(tensor.shape) // parts  # type: ignore[no-any-return]


def local_layer(layer: Layer, mesh: DeviceMesh, placements: Placements) -> Layer:
    """The part of `layer` that gives this rank's logits under `placements`.

    Where hidden states had to be gathered, DTensor reduce-scatters their gradient, so those axes
    are not among its `reduce_axes`.
    """
    hidden, weight, bias, adapter = layer.tensors
    by_class = [placement.is_shard(hidden.dim() - 1) for placement in placements]
    gathered = [
        by_class[i]
        and isinstance(hidden, DTensor)
        and sharded_dim(hidden.placements[i], hidden.dim()) is not None
        for i in range(mesh.ndim)
    ]
    tokens = tuple(Replicate() if by_class[i] else p for i, p in enumerate(placements))
    token_grads = tuple(Partial() if gathered[i] else p for i, p in enumerate(tokens))
    classes = tuple(Shard(0) if split else Replicate() for split in by_class)
    class_grads = tuple(p if tokens[i].is_replicate() else Partial() for i, p in enumerate(classes))
    if bias is not None:
        bias = dtensors.local_part("the linear bias", bias, mesh, classes, class_grads)
    if adapter is not None:
        adapter = dtensors.local_part("the adapter", adapter, mesh, classes, class_grads)
    summed = [by_class[i] and not gathered[i] for i in range(mesh.ndim)]
    return Layer(
        dtensors.local_part("hidden", hidden, mesh, tokens, token_grads),
        dtensors.local_part("the linear weight", weight, mesh, classes, class_grads),
        bias,
        adapter,
        reduce_axes=dtensors.axes_of(mesh, summed),
    )


class _GatheredLayout(MeshLayout):
    """Hidden states were gathered, but results are placed as if they had not been."""

    def __init__(self, outer: Sequence[Placement], *settings: Any) -> None:
        super().__init__(*settings)
        self._outer = tuple(outer)

    def token_result(self, local: Tensor) -> Tensor:
        result: Any = super().token_result(local)
        return dtensors.redistributed(result, self._outer)

    def partial_result(self, local: Tensor) -> Tensor:
        pairs = enumerate(zip(self._outer, self.token_placements, strict=True))
        copies = math.prod([self.mesh.size(i) for i, (outer, inner) in pairs if outer != inner])
        share = self.faults.settle(as_sum_of(local, torch.div(local.detach(), copies)))
        return dtensors.from_local(share, self.mesh, dtensors.summed(self._outer), ())
