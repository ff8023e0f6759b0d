"""The bodies of the ops: allocate, cut into blocks, and call a backend on each.

Logits are ``[..., columns]`` with any strides. Targets are ``[...]`` or ``[..., K]``.
"""

import torch
from torch import Tensor

from shardloss.kernels import backends, memory
from shardloss.kernels.contract import Coefficients, Logits, SoftTargets, Teacher, compute_dtype
from shardloss.kernels.memory import blocks
from shardloss.kernels.statistics import SUM_FOR, Needs, RowStats


def empty_sums(logits: Logits, soft: SoftTargets, targets: Tensor, needs: Needs) -> RowStats:
    values = logits.values
    tokens, dtype = values.shape[:-1], compute_dtype(values.dtype)
    names = ["peak", "rest", *[SUM_FOR[name] for name in needs if name in SUM_FOR]]
    names += ["soft_sum", "soft_mass"] if soft.used else []
    fields = {
        x: values.new_empty(tokens, dtype=torch.int64 if x == "argmax" else dtype) for x in names
    }
    return RowStats(picked=values.new_empty(targets.shape, dtype=dtype), **fields)


def empty_terms(values: Tensor) -> Tensor:
    return values.new_empty((*values.shape[:-1], 2), dtype=compute_dtype(values.dtype))


def row_stats(
    logits: Logits,
    soft: SoftTargets,
    targets: Tensor,
    scored: Tensor | None,
    needs: Needs,
    backend: str,
) -> RowStats:
    out = sums = empty_sums(logits, soft, targets, needs)
    name = backends.resolve_for_sums(backend, sums, logits.values, logits.scale, soft.probs)
    if targets.dim() < logits.values.dim():
        targets, out = targets.unsqueeze(-1), sums._replace(picked=sums.picked.unsqueeze(-1))
    whole = (logits.values, soft.probs), (logits.scale, targets, scored, out)
    for (values, probs), (scale, picks, rows, part) in blocks(
        *whole, bounded=name == "torch", stacks=name == "triton"
    ):
        backends.load(name).row_stats(
            logits=logits._replace(values=values, scale=scale),
            soft=soft._replace(probs=probs),
            targets=picks,
            scored=rows,
            out=part,
        )
    return sums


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
    whole = (out, logits.values, soft.probs), (logits.scale, logits.peaks, targets, coefficients)
    for (part, values, probs), (scale, peaks, picks, rows) in blocks(
        *whole, bounded=name == "torch", stacks=name == "triton", writes=True
    ):
        backends.load(name).logit_grad(
            logits=logits._replace(values=values, scale=scale, peaks=peaks),
            soft=soft._replace(probs=probs),
            targets=picks,
            rows=rows,
            out=part,
        )
    return out


def divergence_terms(
    student: Logits, teacher: Teacher, norms: Tensor, scored: Tensor | None, backend: str
) -> Tensor:
    terms = empty_terms(student.values)
    name = backends.resolve(backend, student.values, student.scale, teacher.values)
    whole = (student.values, teacher.values), (student.scale, norms, scored, terms)
    for (values, others), (scale, numbers, rows, part) in blocks(
        *whole, bounded=name == "torch", stacks=name == "triton"
    ):
        backends.load(name).divergence_terms(
            student=student._replace(values=values, scale=scale),
            teacher=student._replace(values=others, scale=scale, softcap=teacher.softcap),
            norms=numbers,
            scored=rows,
            beta=teacher.beta,
            out=part,
        )
    return terms


def divergence_grad(
    out: Tensor | None, student: Logits, teacher: Teacher, coefficients: Tensor, backend: str
) -> Tensor:
    out = memory.empty_like(student.values) if out is None else out
    name = backends.resolve(backend, student.values, student.scale, teacher.values, out)
    whole = (out, student.values, teacher.values), (student.scale, coefficients)
    for (part, values, others), (scale, rows) in blocks(
        *whole, bounded=name == "torch", stacks=name == "triton", writes=True
    ):
        backends.load(name).divergence_grad(
            student=student._replace(values=values, scale=scale),
            teacher=student._replace(values=others, scale=scale, softcap=teacher.softcap),
            coefficients=rows,
            beta=teacher.beta,
            out=part,
        )
    return out
