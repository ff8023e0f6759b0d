"""Runs a case on this rank's part of its arguments, and gives back results and gradients."""

import functools
import math
import random
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import shardloss as sl
from tests.stress import losses
from tests.stress.arguments import arguments
from tests.stress.cases import DrawnMesh, DrawnShards, naming
from tests.support.devices import half_operands, on_backend
from tests.support.harness import evaluate
from tests.support.placing import STUDENT, TEACHER, ClassShards, OnMesh, class_dims, place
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
    if case.sharding and dist.get_rank() >= _mesh(case.sharding.mesh).size():
        return None
    layout = _layout(case, call, choices)
    tensors = [key for key, value in call.items() if isinstance(value, torch.Tensor)]
    kinds = list(_STRIDES) if case.strides == "mixed" else [case.strides]
    call = place(call, layout, arrange={key: _STRIDES[choices.choice(kinds)] for key in tensors})
    for key in ("input", "teacher") if case.values == "same_rows" else ():
        if type(tensor := call.get(key)) is torch.Tensor and _repeats(tensor):
            repeated = tensor.detach()[:1].expand(tensor.shape)
            call[key] = repeated.requires_grad_(tensor.requires_grad)
    before = {key: _local(call[key]).clone() for key in tensors}

    with half_operands() if case.half_operands else nullcontext():
        found = outcome(case, _ours, call)
    if isinstance(layout, OnMesh) and not case.form:
        for result in found.result.values():
            assert result.placements == _result_placements(case, layout.others["input"])
    for key in tensors:
        if not (key == "input" and case.has("inplace_backward")):
            assert _same(_local(call[key]), before[key]), f"{key} was modified"
    # A collective's result is a tensor subclass until it is used.
    return {key: whole(value).detach().clone() for key, value in by_name(found).items()}


def outcome(case, loss, call):
    """`evaluate`, under an upstream gradient that any dtype holds."""

    def draw(output, generator):
        if case.has("summed"):
            return output.new_ones(()).expand(output.shape)
        return torch.randint(-8, 17, output.shape, generator=generator) / 8

    def backward(*arguments):
        if case.has("no_grad"):
            return []
        if case.has("twice") and not case.has("inplace_backward"):
            torch.autograd.grad(*arguments, allow_unused=True, retain_graph=True)
        return torch.autograd.grad(*arguments, allow_unused=True)

    return evaluate(lambda **placed: loss(case, placed), call, draw, backward, case.seed)


def by_name(found):
    return found.result | {f"d {key}": value for key, value in found.gradients.items()}


def _ours(case, call):
    with (
        torch.set_grad_enabled(not case.has("no_grad")),
        on_backend(case.backend.removesuffix("_matmul")),
        sl.use_backend(case.backend) if case.backend == "triton_matmul" else nullcontext(),
        torch.autocast("cpu", torch.bfloat16, enabled=case.autocast),
    ):
        return losses.ours(case, call)


def spans(case, columns):
    """Each rank's first column and width, for a case with cuts."""
    starts = [0, *(round(cut * columns) for cut in case.sharding.cuts)]
    parts = [(a, b - a) for a, b in zip(starts, [*starts[1:], columns], strict=True)]
    return random.Random(case.seed).sample(parts, len(parts))


@functools.cache
def _mesh(shape):
    return DeviceMesh("cpu", [0, 1, 2]) if shape == (3,) else mesh(*shape)


def _layout(case, call, choices):
    if isinstance(case.sharding, DrawnMesh):
        return OnMesh(_mesh(case.sharding.mesh), None, _placements(case, call, choices))
    if isinstance(case.sharding, DrawnShards):
        grid, (_, columns) = _mesh(case.sharding.mesh), class_dims(call, case.class_dim)
        span = case.sharding.cuts and spans(case, columns)[dist.get_rank()]
        return ClassShards(grid if case.seed % 2 else grid.get_group(), span, case.class_dim)
    return None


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
    return Partial() if code == "P" else Replicate()


def _result_placements(case, placements):
    def of(placement):
        if not placement.is_shard() or placement.dim == case.class_dim:
            return Replicate()
        if case.has("packed"):
            return Replicate()
        if case.reduction == "none" or case.loss in ("token_stats", "top_k", "reduce_sequences"):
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
