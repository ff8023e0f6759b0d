"""Runs a case on this rank's part of its arguments, and gives back results and gradients."""

import contextlib
import functools
import math
import random

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import shardloss as sl
from tests.stress import losses
from tests.stress.arguments import STUDENT, TEACHER, arguments, class_dims
from tests.stress.cases import ClassShards, OnMesh, naming
from tests.support.problems import distribute, learned
from tests.support.ranks import mesh
from tests.support.reference import whole


def run_all(cases):
    results = []
    for case in cases:
        with naming(case):
            results.append(run(case))
    return results


def run(case):
    """By name, each result and then each gradient, as "d input". None on a rank with no part."""
    call, choices = arguments(case), random.Random(case.seed)
    if case.sharding:
        grid = _mesh(case.sharding.mesh)
        if dist.get_rank() >= grid.size():
            return None
    if isinstance(case.sharding, ClassShards):
        call = _class_shard(case, call, grid)
    placements = _placements(case, call, choices) if isinstance(case.sharding, OnMesh) else {}
    tensors = {key: value for key, value in call.items() if isinstance(value, torch.Tensor)}
    for key, tensor in tensors.items():
        strides = choices.choice(list(_STRIDES)) if case.strides == "mixed" else case.strides
        if key in placements:
            call[key] = distribute(tensor, grid, placements[key], _STRIDES[strides])
        else:
            call[key] = _STRIDES[strides](tensor.detach().clone())
            if case.values == "same_rows" and key in ("input", "teacher") and _repeats(tensor):
                call[key] = call[key][:1].expand(tensor.shape)
            call[key].requires_grad_(tensor.requires_grad)
    before = {key: _local(call[key]).clone() for key in tensors}

    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(not case.has("no_grad")))
        if case.backend:
            stack.enter_context(sl.use_backend(case.backend))
        if case.has("autocast") and case.dtype == torch.float32:
            stack.enter_context(torch.autocast("cpu", torch.bfloat16))
        results = losses.ours(case, call)
    if placements and not case.form:
        for result in results.values():
            assert result.placements == _result_placements(case, placements["input"])
    found = with_gradients(case, call, {key: whole(value) for key, value in results.items()})

    for key in tensors:
        if not (key == "input" and case.has("inplace_backward")):
            assert _same(_local(call[key]), before[key]), f"{key} was modified"
        if key in placements and f"d {key}" in found and Partial() not in placements[key]:
            assert found[f"d {key}"].placements == placements[key], f"d {key} is misplaced"
    # A collective's result is a tensor subclass until it is used.
    return {key: whole(value).detach().clone() for key, value in found.items()}


def with_gradients(case, call, results):
    """`results`, and the gradients of `call` under an upstream gradient that any dtype holds."""
    generator = torch.Generator().manual_seed(case.seed)
    outputs = [value for value in results.values() if value.requires_grad]
    upstream = [
        value.new_ones(()).expand(value.shape)
        if case.has("summed")
        else torch.randint(-8, 17, value.shape, generator=generator).to(value.dtype) / 8
        for value in outputs
    ]
    keys = learned(call)
    if case.has("no_grad") or not outputs:
        return results
    leaves = [call[key] for key in keys]
    backward = functools.partial(torch.autograd.grad, outputs, leaves, upstream, allow_unused=True)
    if case.has("twice") and not case.has("inplace_backward"):
        backward(retain_graph=True)
    gradients = zip(keys, backward(), strict=True)
    return results | {f"d {key}": value for key, value in gradients if value is not None}


def spans(case, columns):
    """Each rank's first column and width."""
    (ranks,), cuts = case.sharding
    if cuts is None:
        starts = [min(rank * -(-case.classes // ranks), columns) for rank in range(ranks)]
    else:
        starts = [0, *(round(cut * columns) for cut in cuts)]
    parts = [(a, b - a) for a, b in zip(starts, [*starts[1:], columns], strict=True)]
    return parts if cuts is None else random.Random(case.seed).sample(parts, ranks)


@functools.cache
def _mesh(shape):
    return DeviceMesh("cpu", [0, 1, 2]) if shape == (3,) else mesh(*shape)


def _class_shard(case, call, grid):
    dims = class_dims(case, call)
    columns = next(call[key].shape[dim] for key, dim in dims.items())
    start, width = spans(case, columns)[dist.get_rank()]
    group = grid if case.seed % 2 else grid.get_group()
    vocab = sl.Vocab(case.classes, group, None if case.sharding.cuts is None else start)
    parts = {key: call[key].narrow(dim, start, width) for key, dim in dims.items()}
    return call | parts | {"vocab": vocab}


def _placements(case, call, choices):
    """For the arguments that are DTensors."""
    sharding, placements = case.sharding, {}
    first = next(iter(call)) if case.form else "input"
    for key, tensor in call.items():
        if key == first:
            codes = sharding.input
        elif key == "linear_weight":
            codes = sharding.linear_weight if case.seed % 5 else None
        elif sharding.others == "random" and choices.random() < 0.7:
            codes = [choices.choice([0, 1, -1, "R", "P"]) for _ in sharding.mesh]
        elif sharding.others == "alike" and key in (*STUDENT[1:], *TEACHER[1:]):
            codes = sharding.linear_weight
        elif sharding.others == "alike" or (key == "teacher" and "teacher_weight" in call):
            codes = sharding.input  # hidden states must be a DTensor for their layer to be one
        else:
            codes = None
        if codes is not None and isinstance(tensor, torch.Tensor):
            placements[key] = tuple(_placement(code, tensor) for code in codes)
    return placements


def _placement(code, tensor):
    if isinstance(code, int) and tensor.dim():
        return Shard(code % tensor.dim())
    return Partial() if code == "P" and tensor.is_floating_point() else Replicate()


def _result_placements(case, placements):
    def of(placement):
        if not placement.is_shard() or placement.dim == case.class_dim:
            return Replicate()
        if case.reduction == "none" or case.loss == "token_stats":
            return Shard(placement.dim - (placement.dim > case.class_dim))
        return Partial() if case.reduction == "sum" else Replicate()

    return tuple(map(of, placements))


def _inside(tensor, grow, key):
    """`tensor`, as a view of a larger one that holds garbage."""
    garbage = math.nan if tensor.is_floating_point() else 99
    larger = tensor.new_full([grow(size) for size in tensor.shape], garbage)
    return larger[(key,) * tensor.dim()].copy_(tensor)


def _transposed(tensor):
    backwards = tuple(reversed(range(tensor.dim())))
    return tensor.permute(backwards).contiguous().permute(backwards)


_STRIDES = {
    "contiguous": torch.Tensor.contiguous,
    "transposed": _transposed,
    "stepped": lambda tensor: _inside(tensor, lambda size: 2 * size, slice(None, None, 2)),
    "window": lambda tensor: _inside(tensor, lambda size: size + 1, slice(1, None)),
}


def _repeats(tensor):
    return tensor.dim() > 1 and len(tensor) > 0 and _same(tensor, tensor[:1].expand(tensor.shape))


def _local(tensor):
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def _same(a, b):
    return bool(((a == b) | ((a != a) & (b != b))).all())
