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
_NAMES = tuple(argument.split()[-1] for argument in _SHARED.split(", "))


def _pack(
    linear: Linear, classes: ClassShard, query: Query, backend: str, wanted: Sequence[bool]
) -> list[Any]:
    """The arguments of `_SHARED`. Most are the fields of the same name."""
    summed = [axis.group_name for axis in linear.reduce_axes]
    named: dict[str, Any] = {
        "groups": "\n".join([axis.group_name for axis in classes.axes]),
        "ranks": [axis.ranks for axis in classes.axes],
        "reduces": [axis.group_name in summed for axis in classes.axes],
        "backend": backend,
        "wanted": list(wanted),
    }
    for record in (linear, classes, query, query.dense):
        named.update(dict(zip(record._fields, record, strict=True)))
    packed = [named[name] for name in _NAMES]
    return [item.detach() if isinstance(item, Tensor) else item for item in packed]


def _unpack(args: Sequence[Any]) -> tuple[Linear, ClassShard, Query, str, Any, Sequence[Any]]:
    """The reverse of `_pack`, and then the op's own arguments."""
    named = dict(zip(_NAMES, args, strict=False))

    def build(kind: Any, **others: Any) -> Any:
        return kind(**{name: named[name] for name in kind._fields if name in named}, **others)

    axes = tuple(map(Axis, named["groups"].split("\n"), named["ranks"]))
    summed = tuple(axis for axis, reduce in zip(axes, named["reduces"], strict=True) if reduce)
    linear, query = build(Linear, reduce_axes=summed), build(Query, dense=build(Dense))
    classes = build(ClassShard, axes=axes, faults=Faults())
    return linear, classes, query, named["backend"], tuple(named["wanted"]), args[len(_NAMES) :]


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
    record, *tensors = _forward_op(*_pack(linear, classes, query, backend, wanted), known, *terms)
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
    packed = _pack(linear, classes, query, backend, wanted)
    return _spread(_backward_op(*packed, sparse, numbers), wanted)
