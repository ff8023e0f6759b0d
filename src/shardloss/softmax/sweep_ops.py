"""`shardloss.softmax.sweeps` as ops, for torch.compile.

A traced loop would be unrolled for one token count, and could not skip tokens. Eager calls go
straight to the sweeps, so that profilers and dispatch modes see their matmuls and collectives.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardloss._ops import define
from shardloss.kernels.contract import Dense, compute_dtype
from shardloss.sharding.classes import ClassShard
from shardloss.sharding.collectives import Axis
from shardloss.sharding.faults import RECORD_SIZE, Faults
from shardloss.softmax import sweeps
from shardloss.softmax.head import Linear
from shardloss.softmax.source import Quadratic
from shardloss.softmax.statistics import Query, Stats, Summary

_SHARED = (
    "Tensor hidden, Tensor weight, Tensor? bias, ScalarType precision, SymInt workspace_bytes, "
    "bool skip_ignored, SymInt start, SymInt columns, SymInt size, str groups, SymInt[] ranks, "
    "bool[] reduces, Tensor targets, Tensor? scored, float? softcap, Tensor? scale, "
    "Tensor? class_weight, Tensor? probs, float keep, float spread, bool entropy, bool argmax, "
    "bool logsumexp, str backend, bool[] wanted"
)


def _pack(linear: Linear, classes: ClassShard, query: Query) -> tuple[Any, ...]:
    summed = [axis.group_name for axis in linear.reduce_axes]
    groups = "\n".join([axis.group_name for axis in classes.axes])
    ranks = [axis.ranks for axis in classes.axes]
    reduces = [axis.group_name in summed for axis in classes.axes]
    packed = (
        *linear[:6],
        *classes[:3],
        groups,
        ranks,
        reduces,
        *query[:4],
        *query.dense,
        *query[5:],
    )
    return tuple(item.detach() if isinstance(item, Tensor) else item for item in packed)


def _unpack(args: Sequence[Any]) -> tuple[Linear, ClassShard, Query, str, Any, Sequence[Any]]:
    groups, ranks, reduces = args[9:12]
    axes = tuple(map(Axis, groups.split("\n"), ranks))
    summed = tuple(axis for axis, reduce in zip(axes, reduces, strict=True) if reduce)
    linear = Linear._make((*args[:6], summed))
    classes = ClassShard(args[6], args[7], args[8], axes, Faults())
    query = Query._make((*args[12:16], Dense(*args[16:20]), *args[20:23]))
    return linear, classes, query, args[23], tuple(args[24]), args[25:]


def _present(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def _spread(tensors: Sequence[Tensor], present: Sequence[bool]) -> list[Any]:
    """The reverse of `_present`."""
    remaining = list(tensors)
    return [remaining.pop(0) if there else None for there in present]


def _empty_gradients(linear: Linear, query: Query, wanted: Sequence[bool]) -> list[Tensor]:
    dtypes = [compute_dtype(linear.precision)] * 3 + [None]
    inputs = zip((*linear[:3], query.dense.probs), dtypes, wanted, strict=False)
    return [
        like.new_empty(like.shape, dtype=dtype)
        for like, dtype, want in inputs
        if want and like is not None
    ]


def _forward(*args: Any) -> list[Tensor]:
    linear, classes, query, backend, wanted, (record, *terms) = _unpack(args)
    classes.faults.record = record.clone()
    objective = None if terms[0] is None else Quadratic(*terms)
    summary, gradients = sweeps.forward(linear, classes, query, backend, objective, wanted)
    return [classes.faults.record, *sweeps.fields_of(summary), *_present(gradients)]


def _forward_shapes(*args: Any) -> list[Tensor]:
    linear, _, query, _, wanted, _ = _unpack(args)
    record = linear.hidden.new_empty(RECORD_SIZE, dtype=torch.float64)
    fields = sweeps.fields_of(sweeps.zeroed_summary(linear, query))
    return [record, *fields, *_empty_gradients(linear, query, wanted)]


def _backward(*args: Any) -> list[Tensor]:
    linear, classes, query, backend, wanted, (sparse, numbers) = _unpack(args)
    return _present(sweeps.backward(linear, classes, query, backend, sparse, numbers, wanted))


def _backward_shapes(*args: Any) -> list[Tensor]:
    linear, _, query, _, wanted, _ = _unpack(args)
    return _empty_gradients(linear, query, wanted)


_forward_op = define(
    f"linear_forward({_SHARED}, Tensor record, Tensor? on_logprob, Tensor? on_dense,"
    " Tensor? on_square) -> Tensor[]",
    _forward,
    _forward_shapes,
)
_backward_op = define(
    f"linear_backward({_SHARED}, Tensor sparse, Tensor coefficients) -> Tensor[]",
    _backward,
    _backward_shapes,
)


def forward(
    linear: Linear,
    classes: ClassShard,
    query: Query,
    backend: str,
    objective: Any,
    wanted: tuple[bool, ...],
) -> tuple[Summary, list[Tensor | None]]:
    """`sweeps.forward`, for no objective or a `Quadratic`."""
    terms = [None if term is None else term.detach() for term in objective or (None,) * 3]
    known = classes.faults.to_send(linear.hidden.device)
    record, *tensors = _forward_op(
        *_pack(linear, classes, query), backend, list(wanted), known, *terms
    )
    classes.faults.record = record
    dense = query.dense.used
    present = (
        True,
        query.logsumexp,
        query.entropy,
        dense,
        True,
        True,
        dense,
        query.argmax,
        *wanted,
    )
    fields = _spread(tensors, present)
    return Summary(Stats(*fields[:4]), *fields[4:8]), fields[8:]


def backward(
    linear: Linear,
    classes: ClassShard,
    query: Query,
    backend: str,
    sparse: Tensor,
    numbers: Tensor,
    wanted: tuple[bool, ...],
) -> list[Tensor | None]:
    """`sweeps.backward`."""
    packed = _pack(linear, classes, query)
    return _spread(_backward_op(*packed, backend, list(wanted), sparse, numbers), wanted)
