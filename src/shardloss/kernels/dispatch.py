"""The bodies of the ops: allocate, cut into blocks, and call a backend on each.

Logits are ``[..., columns]`` with any strides. Targets are ``[...]`` or ``[..., K]``.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from shardloss.kernels import backends, memory
from shardloss.kernels.contract import Logits, RowStats, SoftTargets, compute_dtype


def zeroed_stats(values: Tensor, targets: Tensor) -> RowStats:
    tokens, dtype = values.shape[:-1], compute_dtype(values.dtype)
    return RowStats(
        sums=values.new_zeros((*tokens, 5), dtype=dtype),
        picked=values.new_zeros(targets.shape, dtype=dtype),
        argmax=values.new_zeros(tokens, dtype=torch.int64),
    )


def zeroed_terms(values: Tensor) -> Tensor:
    return values.new_zeros((*values.shape[:-1], 2), dtype=compute_dtype(values.dtype))


def row_stats(
    logits: Logits,
    soft: SoftTargets,
    targets: Tensor,
    scored: Tensor | None,
    entropy: bool,
    argmax: bool,
    backend: str,
) -> RowStats:
    stats = zeroed_stats(logits.values, targets)
    targets, picked = _with_pick_dimension(logits, targets, stats.picked)
    per_token = (targets, scored, stats.sums, picked, stats.argmax)
    for kernels, part, (probs, _, targets, scored, *out) in _blocks(
        backend, logits, soft.probs, None, per_token
    ):
        part_soft = soft._replace(probs=probs)
        kernels.row_stats(part, part_soft, targets, scored, entropy, argmax, RowStats(*out))
    return stats


def logit_grad(
    out: Tensor,
    logits: Logits,
    soft: SoftTargets,
    targets: Tensor,
    sparse: Tensor,
    coefficients: Tensor,
    entropy: bool,
    backend: str,
) -> None:
    per_token = (*_with_pick_dimension(logits, targets, sparse), coefficients)
    for kernels, part, (probs, matrix, *rows) in _blocks(
        backend, logits, soft.probs, out, per_token
    ):
        kernels.logit_grad(part, soft._replace(probs=probs), *rows, entropy, matrix)


def divergence_terms(
    student: Logits,
    teacher: Tensor,
    teacher_softcap: float | None,
    norms: Tensor,
    scored: Tensor | None,
    beta: float,
    backend: str,
) -> Tensor:
    terms = zeroed_terms(student.values)
    for kernels, part, (values, _, *rows, out) in _blocks(
        backend, student, teacher, None, (norms, scored, terms)
    ):
        other = part._replace(values=values, softcap=teacher_softcap)
        kernels.divergence_terms(part, other, *rows, beta, out)
    return terms


def divergence_grad(
    out: Tensor,
    student: Logits,
    teacher: Tensor,
    teacher_softcap: float | None,
    coefficients: Tensor,
    beta: float,
    backend: str,
) -> None:
    for kernels, part, (values, matrix, rows) in _blocks(
        backend, student, teacher, out, (coefficients,)
    ):
        other = part._replace(values=values, softcap=teacher_softcap)
        kernels.divergence_grad(part, other, rows, beta, matrix)


def _with_pick_dimension(logits: Logits, targets: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    if targets.dim() == logits.values.dim():
        return targets, values
    return targets.unsqueeze(-1), values.unsqueeze(-1)


def _blocks(
    backend: str,
    logits: Logits,
    beside: Tensor | None,
    out: Tensor | None,
    per_token: tuple[Tensor | None, ...],
) -> Iterator[tuple[Any, Logits, list[Any]]]:
    """For each block: the backend, the logits, and its part of `beside`, `out` and `per_token`."""
    widest = logits.values
    for tensor in (beside, out, logits.scale):
        if tensor is not None and tensor.dtype == torch.float64:
            widest = tensor
    name = backends.resolve(backend, widest)
    # The torch backend makes float32 temporaries as large as its block.
    for values, *parts, scale in memory.blocks(
        (logits.values, beside), out, (*per_token, logits.scale), bounded=name == "torch"
    ):
        yield backends.load(name), logits._replace(values=values, scale=scale), parts
