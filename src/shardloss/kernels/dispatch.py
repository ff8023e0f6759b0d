"""The bodies of the ops: allocate, cut into blocks, and call a backend on each."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from shardloss.kernels import backends, blocks
from shardloss.kernels.blocks import Block, flat
from shardloss.kernels.contract import Backend, Dense, Logits, RowStats, compute_dtype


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
    dense: Dense,
    targets: Tensor,
    scored: Tensor | None,
    entropy: bool,
    argmax: bool,
    backend: str,
) -> RowStats:
    stats = zeroed_stats(logits.values, targets)
    rows, picks = stats.argmax.numel(), targets.shape[-1]
    out = (stats.sums.view(rows, 5), stats.picked.view(rows, picks), stats.argmax.view(rows))
    targets = flat(targets, rows, picks)
    scored = None if scored is None else flat(scored, rows)
    for kernels, block, part in _parts(backend, logits, dense.probs):
        kernels.row_stats(
            part,
            _dense_part(dense, block),
            targets[block.span],
            None if scored is None else scored[block.span],
            entropy,
            argmax,
            RowStats(*(field[block.span] for field in out)),
        )
    return stats


def logit_grad(
    out: Tensor,
    logits: Logits,
    dense: Dense,
    targets: Tensor,
    sparse: Tensor,
    coefficients: Tensor,
    entropy: bool,
    backend: str,
) -> None:
    rows, picks = math.prod(out.shape[:-1]), targets.shape[-1]
    targets, sparse = flat(targets, rows, picks), flat(sparse, rows, picks)
    coefficients = flat(coefficients, rows, 5)
    for kernels, block, part in _parts(backend, logits, dense.probs, out):
        matrix, span = block.scratch(out), block.span
        per_row = (targets[span], sparse[span], coefficients[span])
        kernels.logit_grad(part, _dense_part(dense, block), *per_row, entropy, matrix)
        block.commit(matrix, out)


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
    rows = terms.numel() // 2
    norms = flat(norms, rows, 4)
    scored = None if scored is None else flat(scored, rows)
    for kernels, block, part in _parts(backend, student, teacher):
        other = part._replace(values=block.read(teacher), softcap=teacher_softcap)
        live = None if scored is None else scored[block.span]
        out = terms.view(rows, 2)[block.span]
        kernels.divergence_terms(part, other, norms[block.span], live, beta, out)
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
    coefficients = flat(coefficients, math.prod(out.shape[:-1]), 6)
    for kernels, block, part in _parts(backend, student, teacher, out):
        other = part._replace(values=block.read(teacher), softcap=teacher_softcap)
        matrix = block.scratch(out)
        kernels.divergence_grad(part, other, coefficients[block.span], beta, matrix)
        block.commit(matrix, out)


def _parts(
    backend: str, logits: Logits, *others: Tensor | None
) -> Iterator[tuple[Backend, Block, Logits]]:
    tensors = (logits.values, *others)
    wide = [x for x in (*tensors, logits.scale) if x is not None and x.dtype == torch.float64]
    name = backends.resolve(backend, wide[0] if wide else logits.values)
    kernels = backends.load(name)
    scale = None if logits.scale is None else flat(logits.scale, logits.scale.numel())
    # The torch backend makes float32 temporaries as large as its block.
    for block in blocks.cut(tensors, always=name == "torch"):
        part_scale = None if scale is None else scale[block.span]
        yield kernels, block, logits._replace(values=block.read(logits.values), scale=part_scale)


def _dense_part(dense: Dense, block: Block) -> Dense:
    return dense._replace(
        class_weight=None if dense.class_weight is None else dense.class_weight.contiguous(),
        probs=None if dense.probs is None else block.read(dense.probs),
    )
