"""The bodies of the ops: allocate, cut into blocks, and call a backend on each.

Logits are ``[..., columns]`` with any strides. Targets are ``[...]`` or ``[..., K]``.
"""

from typing import Any

import torch
from torch import Tensor

from shardloss.kernels import backends, memory
from shardloss.kernels.contract import (
    Asked,
    Coefficients,
    Logits,
    RowStats,
    SoftTargets,
    compute_dtype,
)
from shardloss.kernels.memory import blocks


def empty_stats(logits: Logits, soft: SoftTargets, targets: Tensor, asked: Asked) -> RowStats:
    values, has_soft = logits.values, soft.used
    tokens, dtype = values.shape[:-1], compute_dtype(values.dtype)
    fields: list[Any] = []
    filled = (True, True, True, asked.entropy, has_soft, has_soft, asked.squares, asked.argmax)
    for name, fills in zip(RowStats._fields, filled, strict=True):
        shape = targets.shape if name == "picked" else tokens
        kind = torch.int64 if name == "argmax" else dtype
        fields.append(values.new_empty(shape, dtype=kind) if fills else None)
    return RowStats(*fields)


def empty_terms(values: Tensor) -> Tensor:
    return values.new_empty((*values.shape[:-1], 2), dtype=compute_dtype(values.dtype))


def row_stats(
    logits: Logits,
    soft: SoftTargets,
    targets: Tensor,
    scored: Tensor | None,
    asked: Asked,
    backend: str,
) -> RowStats:
    stats = empty_stats(logits, soft, targets, asked)
    name = backends.resolve(backend, logits.values, logits.scale, soft.probs)
    out = stats
    if targets.dim() < logits.values.dim():
        targets, out = targets.unsqueeze(-1), stats._replace(picked=stats.picked.unsqueeze(-1))
    for values, probs, _, scale, *rows in blocks(
        (logits.values, soft.probs), None, (logits.scale, targets, scored, *out), name == "torch"
    ):
        part = logits._replace(values=values, scale=scale), soft._replace(probs=probs)
        backends.load(name).row_stats(*part, rows[0], rows[1], RowStats(*rows[2:]))
    return stats


def ascending(targets: Tensor, coefficients: Coefficients) -> tuple[Tensor, Coefficients]:
    """Repeats are then neighbours, and no kernel has to compare all pairs of K targets."""
    if targets.shape[-1] < 2:
        return targets, coefficients
    targets, order = targets.sort(dim=-1, stable=True)
    return targets, coefficients._replace(sparse=coefficients.sparse.gather(-1, order))


def logit_grad(
    out: Tensor | None,
    logits: Logits,
    soft: SoftTargets,
    targets: Tensor,
    coefficients: Coefficients,
    backend: str,
) -> Tensor:
    out = memory.empty_like(logits.values) if out is None else out
    name = backends.resolve(backend, logits.values, logits.scale, soft.probs, out)
    if targets.dim() < logits.values.dim():
        targets = targets.unsqueeze(-1)
        coefficients = coefficients._replace(sparse=coefficients.sparse.unsqueeze(-1))
    else:
        targets, coefficients = ascending(targets, coefficients)
    for values, probs, matrix, scale, peaks, *rows in blocks(
        (logits.values, soft.probs),
        out,
        (logits.scale, logits.peaks, targets, *coefficients),
        name == "torch",
    ):
        part = logits._replace(values=values, scale=scale, peaks=peaks), soft._replace(probs=probs)
        backends.load(name).logit_grad(*part, rows[0], Coefficients(*rows[1:]), matrix)
    return out


def divergence_terms(
    student: Logits,
    teacher: Tensor,
    teacher_softcap: float | None,
    norms: Tensor,
    scored: Tensor | None,
    beta: float,
    backend: str,
) -> Tensor:
    terms = empty_terms(student.values)
    name = backends.resolve(backend, student.values, student.scale, teacher)
    for values, others, _, scale, rows, kept, out in blocks(
        (student.values, teacher), None, (student.scale, norms, scored, terms), name == "torch"
    ):
        part = student._replace(values=values, scale=scale)
        other = part._replace(values=others, softcap=teacher_softcap)
        backends.load(name).divergence_terms(part, other, rows, kept, beta, out)
    return terms


def divergence_grad(
    out: Tensor | None,
    student: Logits,
    teacher: Tensor,
    teacher_softcap: float | None,
    coefficients: Tensor,
    beta: float,
    backend: str,
) -> Tensor:
    out = memory.empty_like(student.values) if out is None else out
    name = backends.resolve(backend, student.values, student.scale, teacher, out)
    for values, others, matrix, scale, rows in blocks(
        (student.values, teacher), out, (student.scale, coefficients), name == "torch"
    ):
        part = student._replace(values=values, scale=scale)
        other = part._replace(values=others, softcap=teacher_softcap)
        backends.load(name).divergence_grad(part, other, rows, beta, matrix)
    return out
