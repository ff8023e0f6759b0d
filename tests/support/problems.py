"""Random loss calls, and a check of one against the reference under each kind of sharding."""

import functools

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate

import shardloss as sl
from tests.support import reference
from tests.support.reference import assert_near, double, whole

OPTIONS = (
    "weight",
    "ignored",
    "label_smoothing",
    "probabilities",
    "token_weight",
    "softcap",
    "temperature",
    "token_temperature",
    "z_loss",
    "padding",
    "normalizer",
    "inplace_backward",
    "learned",  # temperature, token weights and probabilities want gradients too
)
NLL_OPTIONS = ("weight", "ignored", "token_weight", "padding", "normalizer", "learned")


def problem(shape, options=(), *, class_dim=-1, dtype=torch.float32, reduction="mean", seed=0):
    """The keyword arguments of a `cross_entropy` call on whole tensors."""
    torch.manual_seed(seed)
    logits = (3 * torch.randn(shape)).to(dtype)
    tokens, size = logits.movedim(class_dim, -1).shape[:-1], shape[class_dim]
    floats = torch.promote_types(dtype, torch.float32)
    learned = "learned" in options
    call = {"input": logits.requires_grad_(), "class_dim": class_dim, "reduction": reduction}
    if "padding" in options and size > 1:
        size = size * 2 // 3
        call["vocab"] = sl.Vocab(size)
    if "probabilities" in options:
        call["target"] = torch.randn(shape).softmax(class_dim).to(floats).requires_grad_(learned)
    else:
        call["target"] = torch.randint(size, tokens)
        if "ignored" in options:
            call["target"][torch.rand(tokens) < 0.4] = -100
    if "weight" in options:
        call["weight"] = torch.rand(size, dtype=floats) + 0.2
    if "token_weight" in options:
        weights = torch.rand(tokens, dtype=floats) * (torch.rand(tokens) < 0.8)
        call["token_weight"] = weights.requires_grad_(learned)
    if "temperature" in options:
        call["temperature"] = (
            torch.tensor(0.7, dtype=floats, requires_grad=True) if learned else 0.7
        )
    if "token_temperature" in options:
        call["temperature"] = (torch.rand(tokens, dtype=floats) + 0.5).requires_grad_(learned)
    if "normalizer" in options and reduction == "mean":
        call["normalizer"] = torch.tensor(7) if seed % 2 else 7.5
    values = {"label_smoothing": 0.1, "softcap": 4.0, "z_loss": 0.01, "inplace_backward": True}
    return call | {name: value for name, value in values.items() if name in options}


def linear_problem(shape, options=(), *, features=6, workspace_bytes=600, skip=None, **settings):
    """`problem`, for `linear_cross_entropy`. The small workspace makes several chunks."""
    call = problem(shape, options, **settings)
    dtype = call["input"].dtype
    call |= {"workspace_bytes": workspace_bytes, "skip_ignored": skip}
    operands = {"input": (*shape[:-1], features), "linear_weight": (shape[-1], features)}
    if "bias" in options:
        operands["linear_bias"] = shape[-1:]
    return call | {
        key: torch.randn(size).to(dtype).requires_grad_() for key, size in operands.items()
    }


def distribute(tensor, mesh, placements, arrange=torch.Tensor.contiguous):
    """A leaf DTensor made from the same whole `tensor` on every rank. `arrange` sets strides."""
    settled = [Replicate() if p.is_partial() else p for p in placements]
    replicated = DTensor.from_local(tensor.detach().clone(), mesh, [Replicate()] * mesh.ndim)
    local = replicated.redistribute(mesh, settled).to_local().clone()
    for axis, placement in enumerate(placements):
        if placement == Partial() and mesh.size(axis) > 1:
            # Unequal terms that add up exactly: 2x - x + 0 + ...
            rank = mesh.get_local_rank(axis)
            local = local.nan_to_num(0, 0, 0) * (-1 if rank == 1 else 0) if rank else local * 2
    stride = arrange(torch.empty(tensor.shape, device="meta")).stride()
    result = DTensor.from_local(arrange(local), mesh, placements, shape=tensor.shape, stride=stride)
    return result.requires_grad_(tensor.requires_grad)


def learned(call):
    return [name for name, value in call.items() if getattr(value, "requires_grad", False)]


def expected(function, call):
    """The reference's result, a random upstream gradient, and the gradient of each argument."""
    exact = {name: double(value) for name, value in call.items()}
    result = function(**exact)
    upstream = (torch.rand(result.shape, generator=torch.Generator().manual_seed(1)) + 0.5).double()
    result.backward(upstream)
    return result, upstream, {name: exact[name].grad for name in learned(call)}


def copied(call, device="cpu"):
    return {
        name: value.detach().to(device, copy=True).requires_grad_(value.requires_grad)
        if isinstance(value, torch.Tensor)
        else value
        for name, value in call.items()
    }


def compare(name, call, sharded, parts=None, function=None):
    """Run `sharded`, which is `call` on this rank. `parts` cut the reference's gradients alike."""
    answer, upstream, gradients = expected(getattr(reference, name), call)
    result = (function or getattr(sl, name))(**sharded)
    assert result.dtype == torch.promote_types(call["input"].dtype, torch.float32)
    assert_near(result, answer, floor=0.1)
    whole(result).backward(upstream.to(result.device, result.dtype))
    for key, gradient in gradients.items():
        part = (parts or {}).get(key, lambda tensor: tensor)
        # The floor is the size of the terms that cancel: p against a soft target in one row, or
        # whole losses against their mean in a temperature's or a token weight's gradient.
        soft = call["target"].is_floating_point() or "label_smoothing" in call
        floor = 3.0 if key in ("temperature", "token_weight") else 0.1 if soft else 0.01
        assert_near(sharded[key].grad, part(gradient), floor=floor)
    return result


def check_whole(name, call, device="cpu", function=None):
    compare(name, call, copied(call, device), function=function)


def check_class_shards(name, call, group, bounds=None, function=None):
    """On plain shards. `bounds` has each rank's first class, then the end; by default, chunks."""
    dims = {"input": call["class_dim"]}
    if "linear_weight" in call:
        dims = {key: 0 for key in ("linear_weight", "linear_bias") if key in call}
    columns = next(call[key].shape[dim] for key, dim in dims.items())
    if call["target"].is_floating_point():
        dims["target"] = call["class_dim"]
    rank, ranks = group.rank(), group.size()
    size = call["vocab"].size if "vocab" in call else columns
    edges = bounds or [*(min(i * -(-size // ranks), columns) for i in range(ranks)), columns]
    span = {"start": edges[rank], "length": edges[rank + 1] - edges[rank]}
    parts = {key: functools.partial(torch.narrow, dim=dim, **span) for key, dim in dims.items()}
    vocab = sl.Vocab(size, group, edges[rank] if bounds else None)
    sharded = copied(
        call | {key: part(call[key]) for key, part in parts.items()} | {"vocab": vocab}
    )
    return compare(name, call, sharded, parts, function)


def check_dtensor(name, call, mesh, placements, others=None, function=None):
    """On a DTensor. `others` gives placements to more arguments; the rest stay plain."""
    sharded = copied(call)
    for key, placed in ({"input": placements} | (others or {})).items():
        if isinstance(call.get(key), torch.Tensor):
            sharded[key] = distribute(call[key], mesh, placed)
    result = compare(name, call, sharded, function=function)
    for key in learned(sharded):
        placed = getattr(sharded[key], "placements", None)
        if placed and not any(p.is_partial() for p in placed):
            assert sharded[key].grad.placements == placed
    return result
