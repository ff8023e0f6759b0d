"""The layout of logits that DTensor hidden states and an output layer would give."""

import math

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from shardloss import _private
from shardloss.linear.layer import Layer
from shardloss.sharding import dtensors
from shardloss.sharding.collectives import Axes, as_sum_of
from shardloss.sharding.dtensors import Placements, sharded_dim
from shardloss.sharding.layout import Layout
from shardloss.sharding.mesh_layout import MeshLayout
from shardloss.sharding.vocab import Vocab


def open_on_mesh(layer: Layer, vocab: Vocab | None) -> tuple[Layer, Axes, MeshLayout]:
    """`_local_layer`, for hidden states that are a DTensor, and the layout of its logits."""
    hidden, weight = layer.hidden, layer.weight
    assert isinstance(hidden, DTensor)
    mesh, class_dim = hidden.device_mesh, hidden.dim() - 1
    if isinstance(weight, DTensor):
        dtensors.check_mesh("the linear weight", weight, mesh)
    placements = _logit_placements(hidden, weight)
    local, axes = _local_layer(layer, mesh, placements)
    shape = (*hidden.shape[:-1], *weight.shape[:-1])
    local_shape = (*local.hidden.shape[:-1], *local.weight.shape[:-1])
    settings = (mesh, placements, shape, local_shape, class_dim, local.hidden, vocab)
    tokens = tuple(_token_shard(placement, hidden.dim()) for placement in hidden.placements)
    if all(t.is_replicate() or t == p for t, p in zip(tokens, placements, strict=True)):
        return local, axes, MeshLayout(*settings)
    layout = _GatheredLayout(*settings)
    layout.outer = tokens
    return local, axes, layout


def local_teacher(layer: Layer, layout: Layout) -> Layer:
    assert isinstance(layout, MeshLayout)
    return _local_layer(layer, layout.mesh, layout.placements)[0]


def _token_shard(placement: Placement, ndim: int) -> Placement:
    dim = sharded_dim(placement, ndim)
    if dim is None or dim == ndim - 1:
        return Replicate()
    return _private.dtensor.moved_shard(placement, dim)


def _logit_placements(hidden: DTensor, weight: Tensor) -> Placements:
    mesh, class_dim = hidden.device_mesh, hidden.dim() - 1
    placements = []
    for axis, placement in enumerate(hidden.placements):
        tokens = _token_shard(placement, hidden.dim())
        by_class = isinstance(weight, DTensor) and weight.placements[axis].is_shard(0)
        if isinstance(weight, DTensor) and by_class and not tokens.is_replicate():
            # One axis cannot split both tokens and classes, so the smaller of the two is gathered.
            by_class = _gathered_size(hidden, mesh, axis) <= _gathered_size(weight, mesh, axis)
        placements.append(Shard(class_dim) if by_class else tokens)
    return tuple(placements)


def _gathered_size(tensor: DTensor, mesh: DeviceMesh, axis: int) -> int:
    split = [sharded_dim(placement, tensor.dim()) is not None for placement in tensor.placements]
    parts = math.prod([mesh.size(i) for i in range(mesh.ndim) if split[i] and i != axis])
    return math.prod(tensor.shape) // parts


def _local_layer(layer: Layer, mesh: DeviceMesh, placements: Placements) -> tuple[Layer, Axes]:
    """The part of `layer` that gives this rank's logits under `placements`.

    It comes with the axes over which to sum the hidden gradient. Where hidden states had to be
    gathered, DTensor reduce-scatters that instead.
    """
    hidden, weight, bias, adapter = layer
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
    local = Layer(
        dtensors.local_part("hidden", hidden, mesh, tokens, token_grads),
        dtensors.local_part("the linear weight", weight, mesh, classes, class_grads),
        bias,
        adapter,
    )
    return local, dtensors.axes_of(mesh, summed)


class _GatheredLayout(MeshLayout):
    """Hidden states were gathered, but results are placed as if they had not been."""

    outer: Placements  # of their tokens

    def token_result(self, local: Tensor) -> Tensor:
        result = super().token_result(local)
        assert isinstance(result, DTensor)
        return dtensors.redistributed(result, self.outer)

    def partial_result(self, local: Tensor) -> Tensor:
        pairs = enumerate(zip(self.outer, self.token_placements, strict=True))
        copies = math.prod([self.mesh.size(i) for i, (outer, inner) in pairs if outer != inner])
        share = self.faults.settle(as_sum_of(local, torch.div(local.detach(), copies)))
        return dtensors.from_local(share, self.mesh, dtensors.summed(self.outer), ())
