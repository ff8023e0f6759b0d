"""The largest logits of each token: those of one shard, and their ranking among all shards'."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from shardloss._ops import define
from shardloss.kernels import backends, dispatch
from shardloss.kernels.contract import Logits, SoftTargets, compute_dtype
from shardloss.kernels.memory import blocks
from shardloss.kernels.statistics import RowStats


class Top(NamedTuple):
    """``[..., k]``, in any order. A narrow shard fills up with ``-inf`` at a class past the end."""

    values: Tensor  # x, which the transform leaves in order
    classes: Tensor


def _empty(logits: Logits, k: int, backend: str) -> tuple[RowStats, Top]:
    values, shape = logits.values, (*logits.values.shape[:-1], k)
    return dispatch.empty_sums(logits, SoftTargets(), _no_targets(values), ()), Top(
        values=values.new_empty(shape, dtype=compute_dtype(values.dtype)),
        classes=values.new_empty(shape, dtype=torch.long),
    )


def _no_targets(values: Tensor) -> Tensor:
    return values.new_empty((*values.shape[:-1], 0), dtype=torch.long)


def _of_shard(logits: Logits, k: int, backend: str) -> tuple[RowStats, Top]:
    """With the shard's sums, from the same read."""
    (sums, top), count = _empty(logits, k, backend), min(k, logits.width)
    if count:
        name = backends.resolve(backend, logits.values, logits.scale)
        whole = (logits.values,), (logits.scale, sums, top)
        for (values,), (scale, part, out) in blocks(*whole, bounded=name == "torch"):
            backends.load(name).row_top(
                logits=logits._replace(values=values, scale=scale),
                sums=part,
                values=out.values[:, :count],
                columns=out.classes[:, :count],
            )
        top.classes.add_(logits.start)
    else:
        sums.peak.fill_(-math.inf)
        sums.rest.zero_()
    if count < k:
        top.values[..., count:], top.classes[..., count:] = -math.inf, logits.size
    return sums, top


of_shard = define("top_of_shard", _of_shard, _empty)


def ranked(top: Top, stacked: bool, logits: Logits, log_sum: Tensor) -> tuple[Tensor, Tensor]:
    """The classes and their log-probabilities: largest first, and the lowest class among equals."""
    k = top.values.shape[-1]
    values, classes = (x.movedim(0, -2).contiguous().flatten(-2) for x in top) if stacked else top
    classes, order = classes.long().sort(dim=-1)
    values, order = values.gather(-1, order).sort(dim=-1, descending=True, stable=True)
    y = values.narrow(-1, 0, k).to(log_sum.dtype)
    if logits.softcap is not None:
        y = (y / logits.softcap).tanh() * logits.softcap
    # A kernel's tanh rounds unlike torch's, so its peak would swamp a confident class's tiny log p.
    d = y - y.narrow(-1, 0, 1)
    d = d if logits.scale is None else d * logits.scale.unsqueeze(-1)
    return classes.gather(-1, order.narrow(-1, 0, k)), d - log_sum.unsqueeze(-1)
