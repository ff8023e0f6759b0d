"""The kernels for CPU tensors in float32, bfloat16 and float16: vector code on several threads."""

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from shardloss.kernels.contract import Bags, Coefficients, Logits, SoftTargets
from shardloss.kernels.numba_backend import divergence, gradient, lanes, sparse, stats, threads, top
from shardloss.kernels.numba_backend.rows import Matrix, Shard, Weights
from shardloss.kernels.statistics import RowStats

# The fields of `RowStats` that it can fill, as its kernel takes them.
SUMS = ("peak", "rest", "picked", "moment", "soft_sum", "soft_mass", "squares", "argmax")
_STORAGE = {
    torch.float32: lanes.FLOAT32,
    torch.bfloat16: lanes.BFLOAT16,
    torch.float16: lanes.FLOAT16,
}


def row_stats(
    logits: Logits, soft: SoftTargets, targets: Tensor, scored: Tensor | None, out: RowStats
) -> None:
    inputs = (_shard(logits), _weights(logits, soft), _array(targets), _array(scored, bool))
    sums = [_array(getattr(out, x), np.int64 if x == "argmax" else np.float32) for x in SUMS]
    for field in sums:
        field.fill(0)
    threads.run(stats.row_stats, logits.values, *inputs, *sums)


def logit_grad(
    logits: Logits, soft: SoftTargets, targets: Tensor, rows: Coefficients, out: Tensor
) -> None:
    inputs = (_shard(logits), _weights(logits, soft), _array(targets), *map(_array, rows))
    threads.run(gradient.logit_grad, logits.values, *inputs, _matrix(out))


def divergence_terms(
    student: Logits,
    teacher: Logits,
    norms: Tensor,
    scored: Tensor | None,
    beta: float,
    out: Tensor,
) -> None:
    inputs = (_shard(student), _shard(teacher), _array(norms), _array(scored, bool))
    threads.run(
        divergence.divergence_terms, student.values, *inputs, float(beta), _array(out.zero_())
    )


def divergence_grad(
    student: Logits, teacher: Logits, coefficients: Tensor, beta: float, out: Tensor
) -> None:
    inputs = (_shard(student), _shard(teacher), _array(coefficients))
    threads.run(divergence.divergence_grad, student.values, *inputs, float(beta), _matrix(out))


def row_top(logits: Logits, sums: RowStats, values: Tensor, columns: Tensor) -> None:
    found = [x.contiguous() for x in (values, columns)]  # a kernel takes one set of types
    outputs = map(_array, (sums.peak, sums.rest, *found))
    threads.run(top.row_top, logits.values, _shard(logits), *outputs)
    values.copy_(found[0])
    columns.copy_(found[1])


def row_dots(hidden: Tensor, weight: Tensor, columns: Tensor, out: Tensor) -> None:
    work = columns.unsqueeze(2).expand(-1, -1, weight.shape[1])
    threads.run(
        sparse.row_dots, work, _matrix(hidden), _matrix(weight), _array(columns), _array(out)
    )


def row_sums(table: Tensor, precision: torch.dtype, bags: Bags, out: Tensor) -> None:
    work = out.unsqueeze(2).expand(-1, -1, 1 + len(bags.rows) // max(1, len(out)))
    source = (_matrix(table), _STORAGE[precision], *map(_array, bags))
    threads.run(sparse.row_sums, work, *source, _matrix(out))


def _array(
    tensor: Tensor | None, dtype_if_none: npt.DTypeLike = np.float32
) -> npt.NDArray[np.generic]:
    return np.empty(0, dtype_if_none) if tensor is None else tensor.detach().numpy()


def _matrix(tensor: Tensor | None) -> Matrix:
    if tensor is None:
        return Matrix(0, 0, lanes.FLOAT32, 0)
    row_bytes = tensor.stride(0) * tensor.element_size()
    return Matrix(tensor.data_ptr(), row_bytes, _STORAGE[tensor.dtype], tensor.shape[1])


def _shard(logits: Logits) -> Shard:
    softcap = float(logits.softcap or 0)
    return Shard(_matrix(logits.values), logits.start, logits.width, softcap, _array(logits.scale))


def _weights(logits: Logits, soft: SoftTargets) -> Weights:
    weight = 0 if soft.class_weight is None else soft.class_weight[logits.start :].data_ptr()
    return Weights(
        soft.used, weight, _matrix(soft.probs), float(soft.confidence), float(soft.uniform)
    )
