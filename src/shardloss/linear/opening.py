"""Reads a `LinearLogits` into this rank's `Layer`."""

import torch
import torch.nn.functional as F

from shardloss import _private
from shardloss._checks import is_dtensor
from shardloss.linear.layer import Layer
from shardloss.linear.logits import LinearLogits
from shardloss.sharding import collectives
from shardloss.sharding.layout import Layout, plain_layout
from shardloss.sharding.vocab import Vocab


def open_layer(logits: LinearLogits, vocab: Vocab | None) -> tuple[Layer, Layout]:
    hidden, weight = logits.hidden, logits.weight
    _check_not_ambiguous(logits)
    if is_dtensor(hidden):
        from shardloss.linear.dtensors import open_on_mesh

        local, mesh_layout = open_on_mesh(_checked_layer(logits, None), vocab)
        return _with_settings(local, logits), mesh_layout
    layout = plain_layout((*hidden.shape[:-1], *weight.shape[:-1]), hidden.dim() - 1, hidden, vocab)
    axes = layout.classes.axes if logits.hidden_grad == "reduce" else ()
    local = _checked_layer(logits, layout)._replace(reduce_axes=axes)
    return _with_settings(local, logits), layout


def open_teacher_layer(teacher: LinearLogits, layout: Layout) -> Layer:
    """The part of a constant layer that gives logits for the tokens and classes of `layout`."""
    _check_not_ambiguous(teacher)
    shape = (*teacher.hidden.shape[:-1], teacher.weight.shape[0])
    device, problem = teacher.hidden.device, None
    if shape != layout.shape:
        problem = f"teacher gives logits of shape {shape}; it must give {layout.shape}"
    elif device != layout.device:
        problem = f"teacher is on {device}; move it to input's device, {layout.device}"
    if problem:
        layout.reject(problem)
        # The stand-in must get the same chunks as the other ranks' layers.
        features, dtype = teacher.hidden.shape[-1], teacher.hidden.dtype
        zeros = torch.zeros(features, dtype=dtype, device=layout.device)
        hidden, weight = zeros.expand(*layout.token_shape, -1), zeros.expand(layout.shape[-1], -1)
        return _with_settings(_local_teacher(Layer(hidden, weight), layout), teacher)
    layer = _checked_layer(teacher, layout).detached()
    return _with_settings(_local_teacher(layer, layout), teacher)


def _local_teacher(layer: Layer, layout: Layout) -> Layer:
    if type(layout) is Layout:
        layout.whole("teacher", layer.hidden)  # refuses a DTensor
        return layer
    from shardloss.linear.dtensors import local_layer

    return local_layer(layer, layout.mesh, layout.placements)  # type: ignore[attr-defined]


def _with_settings(local: Layer, logits: LinearLogits) -> Layer:
    hidden, weight, bias, adapter = local.tensors
    for tensor in (weight, bias, adapter):
        if tensor is not None and tensor.device != hidden.device:
            raise ValueError(
                f"the output layer is on {tensor.device}; move it to hidden's, {hidden.device}"
            )
    rounded = (hidden, weight, bias) if logits._rounds_bias else (hidden, weight)
    precision = _precision([x.dtype for x in rounded if x is not None], hidden.device.type)
    # Neither a layer for each position nor simulated ranks of unequal sizes can share one schedule.
    if weight.dim() > 2 or _private.is_simulated():
        hidden = collectives.sum_gradient(hidden, local.reduce_axes)
        weight = weight if adapter is None else torch.cat([weight, adapter.to(weight.dtype)], 1)
        flat = F.linear(hidden, weight.flatten(0, -2), None if bias is None else bias.flatten())
        stored = flat.view(*hidden.shape[:-1], *weight.shape[:-1])
        return Layer(stored.movedim(hidden.dim() - 1, -1))
    if bias is not None and logits._rounds_bias and bias.dtype != precision:
        bias = collectives.as_sum_of(bias, bias.detach().to(precision))  # rounds no gradient
    return local._replace(
        bias=bias,
        precision=precision,
        workspace_bytes=logits.workspace_bytes or 0,
        skip_ignored=hidden.is_cpu if logits.skip_ignored is None else logits.skip_ignored,
    )


def _precision(dtypes: list[torch.dtype], device: str) -> torch.dtype:
    """The dtype in which `F.linear` would multiply."""
    if device != "meta" and torch.is_autocast_enabled(device):  # which refuses that one
        dtypes = [d if d == torch.float64 else torch.get_autocast_dtype(device) for d in dtypes]
    if any(dtype != dtypes[0] for dtype in dtypes):
        raise TypeError(
            f"hidden, the linear weight and its bias must share a dtype, got {dtypes}; "
            "convert them, or use torch.autocast"
        )
    return dtypes[0]


def _checked_layer(logits: LinearLogits, layout: Layout | None) -> Layer:
    """With uneven plain shards, a bias of the wrong length may be wrong on one rank only."""
    expected = tuple(logits.weight.shape[:-1])
    if logits.bias is None or tuple(logits.bias.shape) == expected:
        return logits._layer()
    message = f"the linear bias has shape {tuple(logits.bias.shape)}; it must be {expected}"
    if layout is None:
        raise ValueError(message)
    layout.reject(message)
    return logits._layer()._replace(bias=None)


def _check_not_ambiguous(logits: LinearLogits) -> None:
    if not is_dtensor(logits.hidden) and (is_dtensor(logits.weight) or is_dtensor(logits.bias)):
        raise ValueError(
            "the linear weight is a DTensor but hidden is a plain tensor, which is ambiguous: an "
            "FSDP weight and a tensor-parallel one are placed alike. Make hidden a DTensor on the "
            "weight's mesh with DTensor.from_local: Shard(0) where ranks hold different tokens, "
            "Replicate() where they hold the same"
        )
