"""A few of each token's logits, and their gradients, from those rows of a layer's weight alone.

`columns` is ``[..., K]``, and negative for none. The factors are rounded to `precision`, and
multiplied in `compute_dtype`.
"""

import math

import torch
from torch import Tensor

from shardloss._ops import define
from shardloss.kernels import backends, memory
from shardloss.kernels.contract import Bags, compute_dtype


def _matrix(tensor: Tensor) -> Tensor:
    flat = tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])
    return flat if flat.stride(1) == 1 else flat.contiguous()


def _empty(columns: Tensor, last: int, precision: torch.dtype) -> Tensor:
    return columns.new_empty((*columns.shape[:-1], last), dtype=compute_dtype(precision))


def _logits(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    columns: Tensor,
    precision: torch.dtype,
    backend: str,
) -> Tensor:
    memory.check_not_freed(weight)
    out, columns = _empty(columns, columns.shape[-1], precision), columns.contiguous()
    operands = (_matrix(hidden.to(precision)), _matrix(weight), _matrix(columns))
    backends.load(backends.resolve(backend, weight)).row_dots(*operands, _matrix(out))
    if bias is not None and len(bias):
        out += bias[columns.clamp(min=0)].where(columns >= 0, 0)
    return out


def _for_hidden(
    grad: Tensor, weight: Tensor, columns: Tensor, precision: torch.dtype, backend: str
) -> Tensor:
    memory.check_not_freed(weight)
    out = _empty(columns, weight.shape[1], precision)
    bounds = torch.arange(len(_matrix(out)) + 1, device=out.device) * columns.shape[-1]
    bags = Bags(columns.contiguous().view(-1), grad.contiguous().view(-1), bounds)
    kernels = backends.load(backends.resolve(backend, weight))
    kernels.row_sums(_matrix(weight), precision, bags, _matrix(out))
    return out


def _for_weight(
    grad: Tensor, hidden: Tensor, like: Tensor, columns: Tensor, backend: str
) -> Tensor:
    """Sorted by class, each row is one sum in a fixed order, and is rounded once."""
    out = memory.empty(like.shape, like.dtype, like.device)
    classes, places = columns.flatten().sort(stable=True)
    bounds = torch.searchsorted(classes, torch.arange(len(out) + 1, device=out.device))
    bags = Bags(places // max(1, columns.shape[-1]), grad.flatten()[places], bounds)
    kernels = backends.load(backends.resolve(backend, out))
    kernels.row_sums(_matrix(hidden), hidden.dtype, bags, out)
    return out


logits = define(
    "rows_logits",
    _logits,
    lambda _h, _w, _b, columns, precision, _: _empty(columns, columns.shape[-1], precision),
)
for_hidden = define(
    "rows_for_hidden",
    _for_hidden,
    lambda _g, weight, columns, precision, _: _empty(columns, weight.shape[1], precision),
)
for_weight = define("rows_for_weight", _for_weight, lambda _g, _h, x, *_: x.new_empty(x.shape))
