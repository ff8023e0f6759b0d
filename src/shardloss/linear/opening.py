"""Reads a `LinearLogits` into this rank's source."""

import torch
import torch.nn.functional as F

from shardloss import _private
from shardloss._checks import is_dtensor
from shardloss._records import tensors_in
from shardloss.kernels.contract import compute_dtype
from shardloss.linear.layer import Layer, Linear, Source, Stored
from shardloss.linear.logits import LinearLogits
from shardloss.sharding import collectives
from shardloss.sharding.collectives import Axes
from shardloss.sharding.layout import Layout, plain_layout
from shardloss.sharding.vocab import Vocab


def open_layer(logits: LinearLogits, vocab: Vocab | None) -> tuple[Source, Layout]:
    hidden, weight = logits.hidden, logits.weight
    _check_not_ambiguous(logits)
    if is_dtensor(hidden):
        from shardloss.linear.dtensors import open_on_mesh

        logits._check_sizes()  # which all ranks see alike
        local, axes, mesh_layout = open_on_mesh(logits._layer(), vocab)
        return _source(local, axes, logits, mesh_layout), mesh_layout
    layout = plain_layout((*hidden.shape[:-1], *weight.shape[:-1]), hidden.dim() - 1, hidden, vocab)
    axes = layout.classes.axes if logits.hidden_grad == "reduce" else ()
    return _source(_checked_layer(logits, layout), axes, logits, layout), layout


def open_teacher_layer(teacher: LinearLogits, layout: Layout) -> Source:
    """The part of a constant layer that gives logits for the tokens and classes of `layout`."""
    _check_not_ambiguous(teacher)
    shape, device = (*teacher.hidden.shape[:-1], teacher.weight.shape[0]), teacher.hidden.device
    if shape != layout.shape:
        layout.reject(f"teacher gives logits of shape {shape}; it must give {layout.shape}")
    elif device != layout.device:
        layout.reject(f"teacher is on {device}; move it to input's device, {layout.device}")
    else:
        layer = _checked_layer(teacher, layout).detached()
        return _source(_local_teacher(layer, layout), (), teacher, layout)
    hidden = torch.zeros((*layout.token_shape, 1), dtype=layout.dtype, device=layout.device)
    stand_in = Layer(hidden, hidden.new_zeros((layout.shape[-1], 1)))
    return _source(_local_teacher(stand_in, layout), (), teacher, layout)


def _local_teacher(layer: Layer, layout: Layout) -> Layer:
    if type(layout) is Layout:
        layout.whole("teacher", layer.hidden)  # refuses a DTensor
        return layer
    from shardloss.linear.dtensors import local_teacher

    return local_teacher(layer, layout)


def _checked_layer(logits: LinearLogits, layout: Layout) -> Layer:
    """Plain shards may be of the wrong sizes on one rank only."""
    try:
        logits._check_sizes()
    except ValueError as error:
        layout.reject(error)
        return _stand_in(logits._layer())
    return logits._layer()


def _stand_in(layer: Layer) -> Layer:
    """For one that was rejected: a layer that works, with logits of the same shape."""
    hidden = layer.hidden.new_zeros((*layer.hidden.shape[:-1], 1))
    return Layer(hidden, hidden.new_zeros((*layer.weight.shape[:-1], 1)))


def _source(layer: Layer, reduce_axes: Axes, logits: LinearLogits, layout: Layout) -> Source:
    try:
        precision = _precision(layer, logits)
    except (TypeError, ValueError) as error:
        layout.reject(error)
        layer = _stand_in(layer)
        precision = layer.hidden.dtype
    hidden, weight, bias, adapter = layer
    # Neither a layer for each position nor simulated ranks of unequal sizes can share one schedule.
    if weight.dim() > 2 or _private.simulation.is_simulated():
        hidden = collectives.sum_gradient(hidden, reduce_axes).to(precision)
        weight = weight.to(precision)
        weight = weight if adapter is None else torch.cat([weight, adapter.to(precision)], 1)
        flat = F.linear(hidden, weight.flatten(0, -2), None if bias is None else bias.flatten())
        stored = flat.view(*hidden.shape[:-1], *weight.shape[:-1])
        return Stored(stored.movedim(hidden.dim() - 1, -1))
    if bias is not None and logits._rounds_bias and bias.dtype != precision:
        bias = collectives.as_sum_of(bias, bias.detach().to(precision))  # rounds no gradient
    return Linear(
        layer=Layer(hidden, weight, bias, adapter),
        precision=precision,
        workspace_bytes=logits.workspace_bytes,
        skip_ignored=hidden.is_cpu if logits.skip_ignored is None else logits.skip_ignored,
        reduce_axes=reduce_axes,
        has_grad_buffer=logits._grad_buffer() is not None,
    )


def _precision(layer: Layer, logits: LinearLogits) -> torch.dtype:
    """The dtype in which `F.linear` would multiply. A float32 head also takes narrower states."""
    device = layer.hidden.device
    for tensor in tensors_in(layer):
        if tensor.device != device:
            raise ValueError(
                f"the output layer is on {tensor.device}; move it to hidden's, {device}"
            )
    rounded = (layer.hidden, layer.weight, layer.bias if logits._rounds_bias else None)
    dtypes = [x.dtype for x in rounded if x is not None]
    if device.type != "meta" and torch.is_autocast_enabled(device.type):  # which refuses that one
        narrow = torch.get_autocast_dtype(device.type)
        dtypes = [dtype if dtype == torch.float64 else narrow for dtype in dtypes]
    hidden, weight, *bias = dtypes
    if logits._converts_weight:
        return hidden
    if weight not in (hidden, compute_dtype(hidden)) or (bias and bias[0] != weight):
        raise TypeError(
            "hidden, the linear weight and its bias must share a dtype, unless hidden is half "
            f"precision and the others float32, got {dtypes}; convert them, or use torch.autocast"
        )
    return weight


def _check_not_ambiguous(logits: LinearLogits) -> None:
    if not is_dtensor(logits.hidden) and (is_dtensor(logits.weight) or is_dtensor(logits.bias)):
        raise ValueError(
            "the linear weight is a DTensor but hidden is a plain tensor, which is ambiguous: an "
            "FSDP weight and a tensor-parallel one are placed alike. Make hidden a DTensor on the "
            "weight's mesh with DTensor.from_local: Shard(0) where ranks hold different tokens, "
            "Replicate() where they hold the same"
        )
