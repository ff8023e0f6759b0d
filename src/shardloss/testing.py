"""Checks a sharded training step against one process on the whole batch."""

import math
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardloss import _private
from shardloss._checks import as_integer, as_number, is_dtensor
from shardloss._records import tensors_in
from shardloss.sharding.layout import whole

__all__ = ["assert_gradients_match"]

_Value = TypeVar("_Value")
Gradients = nn.Module | Mapping[str, Tensor | None]

# Relative error in the 2-norm that a different order of summation stays under.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
_MOST_LISTED = 10


class _Entry(NamedTuple):
    gradient: Tensor | None
    parameter: Tensor | None


def assert_gradients_match(
    sharded: Gradients,
    reference: Gradients,
    *,
    tolerance: float | None = None,
    micro_batches: int = 1,
    group: "dist.ProcessGroup | None" = None,
) -> None:
    """Fail, on every rank, unless each gradient of `sharded` equals that of `reference`.

    Call it on every rank of `group`, after both backward passes and before the optimizer step.

    Args:
        sharded: The model after your own step, with DDP, FSDP2 or DTensor parameters; or its
            gradients by name.
        reference: A copy with the same weights, after one plain step on the whole batch; or its
            gradients by name. For a plain tensor that is one shard, give the matching slice.
        tolerance: The relative error allowed in each gradient's 2-norm. By default it follows the
            gradient's dtype; raise it if the step computes in a lower precision.
        micro_batches: How many the step accumulates, so that this factor can be recognised.
        group: The ranks that make this call, by default all.

    Raises:
        AssertionError: It names each parameter that differs, and the likely cause.
    """
    if tolerance is not None:
        tolerance = as_number("tolerance", tolerance)
    micro_batches = as_integer("micro_batches", micro_batches, least=1)
    ours, theirs = _read("sharded", sharded), _read("reference", reference)
    ranks = dist.get_world_size(group) if dist.is_available() and dist.is_initialized() else 1

    problems = {name: "is missing from the sharded model" for name in theirs if name not in ours}
    sizes = [_norm(entry.gradient) for entry in theirs.values() if entry.gradient is not None]
    largest = max(filter(math.isfinite, sizes), default=0.0)
    for name, entry in ours.items():
        counts = _rank_counts(entry, ranks)
        gathered = _Entry(*map(_whole, entry))
        if name not in theirs:
            problems[name] = "is missing from the reference"
        elif cause := _diagnose(gathered, theirs[name], tolerance, largest, counts, micro_batches):
            problems[name] = cause
    if not largest:
        problems = {"reference": "has no nonzero gradient; call backward() on it first"}

    everyones = _from_all_ranks(problems, ranks, group)
    if any(everyones):
        unreduced = _differing_replicas(ours, everyones, ranks, group)
        raise AssertionError(_report(everyones, unreduced))


class Difference(NamedTuple):
    error: float  # relative, in the 2-norm; infinite for another shape or a stray NaN
    factor: float | None  # if one constant factor explains the error


def compare(actual: Tensor, expected: Tensor, floor: float = 0.0) -> Difference:
    """How `actual` differs from `expected`, whose norm counts as at least `floor`."""
    if actual.shape != expected.shape:
        return Difference(math.inf, None)
    actual, expected = _flat(actual), _flat(expected)
    error, size = _norm(actual - expected), max(_norm(expected), floor)
    if error == 0:
        return Difference(0.0, None)
    if not math.isfinite(error):
        return Difference(math.inf, None)
    if not expected.any():
        return Difference(error / size if size else math.inf, None)
    factor = float(actual @ expected / (expected @ expected))
    explained = _norm(actual - factor * expected) <= 0.02 * error
    return Difference(error / size, factor if explained else None)


def _flat(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().to_dense().cpu()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double().flatten()


def _norm(tensor: Tensor) -> float:
    return float(_flat(tensor).norm())


def _whole(tensor: Tensor | None) -> Tensor | None:
    return tensor if tensor is None else whole(tensor.detach())


def _read(argument: str, source: Gradients) -> dict[str, _Entry]:
    if isinstance(source, nn.Module):
        entries = {name: _Entry(p.grad, p) for name, p in source.named_parameters()}
    elif isinstance(source, Mapping):
        entries = {name: _Entry(gradient, None) for name, gradient in source.items()}
    else:
        raise TypeError(
            f"{argument} must be a module or a dict of gradients, got {type(source).__name__}"
        )
    if argument == "reference" and any(is_dtensor(t) for e in entries.values() for t in e):
        raise TypeError("reference holds DTensors; pass a copy of the model made before sharding")
    bare = {_without_wrappers(name): entry for name, entry in entries.items()}
    return bare if len(bare) == len(entries) else entries


def _without_wrappers(name: str) -> str:
    *path, last = name.split(".")
    return ".".join(
        [*(part for part in path if part not in _private.wrappers.WRAPPER_ATTRIBUTES), last]
    )


def _rank_counts(entry: _Entry, ranks: int) -> dict[int, str]:
    """The numbers of ranks that a gradient may have been wrongly summed or averaged over."""
    counts = {n: f"the size of a group of {n} ranks" for n in range(2, ranks) if ranks % n == 0}
    if is_dtensor(entry.gradient):
        mesh = entry.gradient.device_mesh
        for name, size in zip(mesh.mesh_dim_names or (), mesh.shape, strict=False):
            if size > 1 and mesh.shape.count(size) == 1:
                counts[size] = f"the size of mesh axis {name!r}"
    return {**counts, ranks: "the number of ranks"} if ranks > 1 else counts


def _diagnose(
    ours: _Entry,
    theirs: _Entry,
    tolerance: float | None,
    largest: float,
    counts: dict[int, str],
    micro_batches: int,
) -> str | None:
    actual, expected = ours.gradient, theirs.gradient
    if actual is None or expected is None:
        if not any(_norm(each) for each in (actual, expected) if each is not None):
            return None
        side = "the sharded step" if actual is None else "the reference"
        return f"has no gradient in {side}: it is frozen or detached there, or was zeroed"
    if actual.shape != expected.shape:
        return (
            f"has shape {tuple(actual.shape)}, but {tuple(expected.shape)} in the reference: "
            "for a plain shard, pass dicts of gradients with the reference's sliced alike"
        )
    if tolerance is None:
        tolerance = max(_TOLERANCES.get(each.dtype, 1e-4) for each in (actual, expected))
    # A gradient that is zero in theory, such as that of a bias before a norm, is all rounding.
    rounding = max(torch.finfo(each.dtype).eps for each in (actual, expected)) * largest
    error, factor = compare(actual, expected, floor=min(rounding / tolerance, 1e-2 * largest))
    if error <= tolerance:
        return None
    if math.isinf(error):
        return "is NaN or infinite on one side: perhaps a rank's mean over no scored token"
    own, other = ours.parameter, theirs.parameter
    if own is not None and other is not None and compare(own, other).error > tolerance:
        return "has other weights than the reference: copy the model before sharding or stepping"
    if factor is not None:
        return _explain_factor(factor, tolerance, counts, micro_batches)
    return (
        f"is off by {100 * error:.3g}%, not by one factor: ranks or micro-batches are weighted "
        "unequally, as in a mean of means, or the two steps saw different data or dropout"
    )


def _explain_factor(
    factor: float, tolerance: float, counts: dict[int, str], micro_batches: int
) -> str:
    if micro_batches > 1:
        both = {n * micro_batches: f"{what} times the micro-batches" for n, what in counts.items()}
        same = f" or {counts[micro_batches]}" if micro_batches in counts else ""
        counts = {**both, **counts, micro_batches: f"the number of micro-batches{same}"}
    for count, what in counts.items():
        if math.isclose(factor, count, rel_tol=tolerance):
            return f"is {count} times too large, {what}: local means are summed, not averaged"
        if math.isclose(factor, 1 / count, rel_tol=tolerance):
            return (
                f"is {count} times too small, {what}: gradients are averaged, as DDP and FSDP do, "
                "though the loss is a sum or already a global mean"
            )
    return f"is {factor:.6g} times the reference: the loss has another denominator or scale"


def _from_all_ranks(value: _Value, ranks: int, group: "dist.ProcessGroup | None") -> list[_Value]:
    values = [value] * ranks
    if ranks > 1:
        dist.all_gather_object(values, value, group=group)
    return values


def _differing_replicas(
    ours: dict[str, _Entry],
    problems: list[dict[str, str]],
    ranks: int,
    group: "dist.ProcessGroup | None",
) -> set[str]:
    """The faulty parameters that are equal on all ranks while their gradients are not."""
    norms = {
        name: [_norm(t.to_local() if is_dtensor(t) else t) for t in tensors_in(entry)]
        for name, entry in ours.items()
        if any(name in each for each in problems)
        and all(t is not None and _is_replicated(t) for t in entry)
    }
    everyones = _from_all_ranks(norms, ranks, group)
    found = set()
    for name in set.intersection(*map(set, everyones)):
        gradients, weights = zip(*(each[name] for each in everyones), strict=True)
        if len(set(weights)) == 1 and max(gradients) > 1.001 * min(gradients):
            found.add(name)
    return found


def _is_replicated(tensor: Tensor) -> bool:
    return not is_dtensor(tensor) or all(p.is_replicate() for p in tensor.placements)


def _report(problems: list[dict[str, str]], unreduced: set[str]) -> str:
    lines = {}
    for name in dict.fromkeys(name for each in problems for name in each):
        ranks = [rank for rank, each in enumerate(problems) if name in each]
        cause = problems[ranks[0]][name]
        if name in unreduced:
            cause = "differs between ranks: it was never reduced, as under no_sync() or without DDP"
        where = "" if len(ranks) == len(problems) else f" (on ranks {ranks})"
        lines[name] = f"  {name}{where} {cause}"
    shown = list(lines.values())[:_MOST_LISTED]
    more = [f"  and {len(lines) - len(shown)} more"] if len(lines) > len(shown) else []
    return "\n".join(["gradients differ from those of one process:", *shown, *more])
