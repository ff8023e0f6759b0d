"""The sums and the gradient of a layer's logits, which are made a block of classes at a time.

In half precision Triton has kernels of its own for this. They add the bias, sum its gradient and
pack the logits on their way. Otherwise each block is treated like stored logits.
"""

import math

import torch
from torch import Tensor

from shardloss._records import tensors_in, with_tensors
from shardloss.kernels import backends, dispatch
from shardloss.kernels.contract import (
    HEIGHT_UNIT,
    LEAST_HEIGHT,
    LOWEST_GAP,
    TILE,
    Coefficients,
    Logits,
    SoftTargets,
)
from shardloss.kernels.matmul import Product
from shardloss.kernels.merge import merge_shards
from shardloss.kernels.statistics import Needs, RowStats
from shardloss.kernels.torch_backend import capped


def has_own_kernels(operand: Tensor, soft: SoftTargets, backend: str) -> bool:
    return operand.itemsize == 2 and backends.resolve(backend, operand, soft.probs) == "triton"


def layer_stats(
    product: Product,
    logits: Logits,
    packs: bool,
    soft: SoftTargets,
    targets: Tensor,
    scored: Tensor | None,
    needs: Needs,
    backend: str,
) -> tuple[RowStats, Logits]:
    """`row_stats` of `product`, which `logits` describe.

    With `packs`, it also fills ``logits.values``, whose rows must have room for whole tiles, and
    returns them with their peaks. Otherwise only their shape is read.
    """
    if has_own_kernels(product.rows, soft, backend):
        from shardloss.kernels.triton_backend.layer import read_layer

        out = sums = dispatch.empty_sums(logits, soft, targets, needs)
        if targets.dim() == 1:
            targets, out = targets.unsqueeze(1), sums._replace(picked=sums.picked.unsqueeze(1))
        targets, order = targets.sort() if targets.shape[1] > 1 else (targets, None)
        peaks = read_layer(product, logits, soft, targets, scored, out, packs)
        if order is not None:
            sums = sums._replace(picked=out.picked.scatter(1, order, out.picked))
        return sums, logits._replace(peaks=peaks) if packs else logits

    parts, all_peaks = [], []
    for first, values in product.blocks():
        classes = slice(first, first + values.shape[1])
        block = logits._replace(values=values, start=logits.start + first)
        soft_part = soft if soft.probs is None else soft._replace(probs=soft.probs[:, classes])
        parts.append(dispatch.row_stats(block, soft_part, targets, scored, needs, backend))
        if packs:
            all_peaks.append(_pack(block, logits.values[:, classes]))
    logits = logits._replace(peaks=torch.cat(all_peaks, 1)) if packs else logits
    if len(parts) == 1:
        return parts[0], logits
    stacked = map(torch.stack, zip(*map(tensors_in, parts), strict=True))
    return merge_shards(with_tensors(parts[0], stacked), logits.scale), logits


def layer_grad(
    out: Tensor,
    logits: Logits,
    bias: Tensor | None,
    soft: SoftTargets,
    targets: Tensor,
    coefficients: Coefficients,
    sums_columns: bool,
    backend: str,
) -> Tensor | None:
    """`logit_grad`. Only where it `has_own_kernels` may the logits still lack a `bias`.

    With `sums_columns`, it returns a matrix whose columns have the same sums as those of `out`.
    """
    if not has_own_kernels(out, soft, backend):
        backend = backend if logits.peaks is None else "torch"
        dispatch.logit_grad(out, logits, soft, targets, coefficients, backend)
        return out if sums_columns else None
    from shardloss.kernels.triton_backend.layer import write_layer_grad

    if targets.dim() == 1:
        targets = targets.unsqueeze(1)
    targets, coefficients = dispatch.ascending(targets, coefficients)
    return write_layer_grad(logits, bias, soft, targets, coefficients, out, sums_columns)


def _pack(block: Logits, out: Tensor) -> Tensor:
    """Returns the peaks."""
    width = block.width
    y = capped(block, width, torch.float32)
    tiles: Tensor = torch.nn.functional.pad(y, (0, -width % TILE), value=-math.inf).unflatten(
        1, (-(-width // TILE), TILE)
    )
    peaks = tiles.amax(2, keepdim=True).clamp_(min=torch.finfo(torch.float32).min)
    gap = (tiles - peaks).flatten(1)[:, :width]
    if block.softcap is not None:
        height = ((1 + y / block.softcap) * HEIGHT_UNIT).clamp_(min=LEAST_HEIGHT)
        gap = torch.where(y + block.softcap < -gap, height, gap.clamp(min=LOWEST_GAP))
    out[:, :width] = gap
    return peaks.squeeze(2)
