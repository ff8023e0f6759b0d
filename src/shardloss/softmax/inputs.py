"""Turns what the caller passed as logits into a `Source`."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from shardloss import _torch_private
from shardloss._checks import check_floats, check_integer, is_dtensor
from shardloss.sharding import collectives
from shardloss.sharding.layout import Layout, check_vocab, plain_layout
from shardloss.sharding.vocab import Vocab
from shardloss.softmax.fused import FusedLogits
from shardloss.softmax.head import Linear
from shardloss.softmax.linear_logits import LinearLogits, precision_of
from shardloss.softmax.source import Source, wants_gradient
from shardloss.softmax.stored import StoredLogits

_CPU_WORKSPACE_BYTES = 128 * 2**20
_GPU_WORKSPACE_BYTES = 13 * 2**28  # 4096 half-precision tokens of a 128k vocabulary


def open_logits(
    input: Tensor | LinearLogits,
    class_dim: int | None,
    vocab: Vocab | None,
    in_place: bool = False,
) -> Source:
    if not isinstance(input, LinearLogits):
        return open_stored(input, class_dim, vocab, in_place)
    if class_dim is not None and class_dim not in (-1, input.hidden.dim() - 1):
        raise ValueError(
            f"class_dim is {class_dim}, but the classes of LinearLogits come last; leave it out"
        )
    check_vocab(vocab)
    linear, layout = _read_linear(input, vocab)
    # Neither a layer for each position nor simulated ranks of unequal sizes can share one schedule.
    if input.weight.dim() > 2 or _torch_private.is_simulated():
        return StoredLogits(_all_logits(linear), layout)
    return FusedLogits(linear, layout)


def _all_logits(linear: Linear) -> Tensor:
    hidden = collectives.sum_gradient(linear.hidden, linear.reduce_axes)
    bias = None if linear.bias is None else linear.bias.flatten()
    logits = torch.nn.functional.linear(hidden, linear.weight.flatten(0, -2), bias)
    return logits.view(*hidden.shape[:-1], *linear.weight.shape[:-1])


def open_stored(
    input: Tensor, class_dim: int | None, vocab: Vocab | None, in_place: bool = False
) -> StoredLogits:
    check_floats("input", input)
    check_vocab(vocab)
    class_dim = _resolve_class_dim(input, class_dim)
    if not is_dtensor(input):
        return StoredLogits(
            input, plain_layout(input.shape, class_dim, input.device, vocab), in_place
        )
    from shardloss.sharding.mesh_layout import read_logits

    local, layout = read_logits(input, class_dim, vocab)  # type: ignore[arg-type]
    source = StoredLogits(local, layout, in_place)
    if source.in_place and wants_gradient(local):
        pending = [input]  # emptied by the hook, or a kept loss would keep the logits alive

        def mark_overwritten(gradient: Tensor) -> None:
            # A DTensor keeps a version counter apart from its local tensor's.
            torch.autograd.graph.increment_version(pending)
            pending.clear()

        local.register_hook(mark_overwritten)
    return source


def open_beside(name: str, other: Tensor | LinearLogits, layout: Layout) -> Tensor | Linear:
    """The local part of a second, constant set of logits for the tokens and classes of `layout`."""
    if not isinstance(other, LinearLogits):
        check_floats(name, other)
        return layout.per_logit(name, other.detach())
    _check_not_ambiguous(other)
    shape = (*other.hidden.shape[:-1], other.weight.shape[0])
    device, problem = other.hidden.device, None
    if shape != layout.shape:
        problem = f"{name} gives logits of shape {shape}; it must give {layout.shape}"
    elif device != layout.device:
        problem = f"{name} is on {device}; move it to input's device, {layout.device}"
    if problem:
        layout.reject(problem)
        # The stand-in must get the same chunks as the other ranks' layers.
        zeros = torch.zeros(other.hidden.shape[-1], dtype=other.hidden.dtype, device=layout.device)
        hidden, weight = zeros.expand(*layout.token_shape, -1), zeros.expand(layout.shape[-1], -1)
        other = dataclasses.replace(other, hidden=hidden, weight=weight, bias=None)
    bias = _checked_bias(other, layout)
    operands = (
        other.hidden.detach(),
        other.weight.detach(),
        None if bias is None else bias.detach(),
    )
    linear = _linear(other, layout.linear_parts(name, *operands))
    return _all_logits(linear) if _torch_private.is_simulated() else linear


def _read_linear(logits: LinearLogits, vocab: Vocab | None) -> tuple[Linear, Layout]:
    hidden, weight = logits.hidden, logits.weight
    _check_not_ambiguous(logits)
    if is_dtensor(hidden):
        from shardloss.sharding.linear_layout import read_linear

        operands, mesh_layout = read_linear(hidden, weight, _checked_bias(logits, None), vocab)  # type: ignore[arg-type]
        return _linear(logits, operands), mesh_layout
    shape = (*hidden.shape[:-1], *weight.shape[:-1])
    layout = plain_layout(shape, hidden.dim() - 1, hidden.device, vocab)
    axes = layout.classes.axes if logits.hidden_grad == "reduce" else ()
    return _linear(logits, (hidden, weight, _checked_bias(logits, layout), axes)), layout


def _linear(logits: LinearLogits, operands: Any) -> Linear:
    hidden, weight, bias, reduce_axes = operands
    for tensor in (weight, bias):
        if tensor is not None and tensor.device != hidden.device:
            raise ValueError(
                f"the output layer is on {tensor.device}; move it to hidden's, {hidden.device}"
            )
    on_cpu = hidden.device.type == "cpu"
    workspace = logits.workspace_bytes or (_CPU_WORKSPACE_BYTES if on_cpu else _GPU_WORKSPACE_BYTES)
    skip = on_cpu if logits.skip_ignored is None else logits.skip_ignored
    return Linear(hidden, weight, bias, precision_of(logits), workspace, skip, reduce_axes)


def _checked_bias(logits: LinearLogits, layout: Layout | None) -> Tensor | None:
    """With uneven plain shards, a bias of the wrong length may be wrong on one rank only."""
    expected = tuple(logits.weight.shape[:-1])
    if logits.bias is None or tuple(logits.bias.shape) == expected:
        return logits.bias
    message = f"the linear bias has shape {tuple(logits.bias.shape)}; it must be {expected}"
    if layout is None:
        raise ValueError(message)
    layout.reject(message)
    return None


def _check_not_ambiguous(logits: LinearLogits) -> None:
    if not is_dtensor(logits.hidden) and (is_dtensor(logits.weight) or is_dtensor(logits.bias)):
        raise ValueError(
            "the linear weight is a DTensor but hidden is a plain tensor, which is ambiguous: an "
            "FSDP weight and a tensor-parallel one are placed alike. Make hidden a DTensor on the "
            "weight's mesh with DTensor.from_local: Shard(0) where ranks hold different tokens, "
            "Replicate() where they hold the same"
        )


def _resolve_class_dim(input: Tensor, class_dim: int | None) -> int:
    ndim = input.dim()
    if ndim == 0:
        raise ValueError("input is a scalar; it needs a dimension of classes")
    if class_dim is None:
        return min(1, ndim - 1)
    check_integer("class_dim", class_dim)
    if not -ndim <= class_dim < ndim:
        raise ValueError(
            f"class_dim must be from {-ndim} to {ndim - 1} for input of shape "
            f"{tuple(input.shape)}, got {class_dim}"
        )
    return class_dim % ndim
