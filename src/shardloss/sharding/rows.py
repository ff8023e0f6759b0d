"""Gathers rows, of which each rank may hold any number."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from shardloss._autograd import Context
from shardloss._derivatives import refuse_double_backward
from shardloss.kernels.contract import compute_dtype
from shardloss.sharding import collectives
from shardloss.sharding.collectives import Axes


def gather_rows(rows: Tensor, sizes: list[int], axes: Axes, trains: bool) -> tuple[Tensor, int]:
    """Every rank's `rows`, and where this rank's start. Backward sums their gradient.

    `sizes` are in the order of `collectives.all_gather`. `trains` says whether any rank's rows
    want a gradient, since all must then take part in backward.
    """
    if not axes:
        return rows, 0
    place = 0
    for axis in reversed(axes):
        place = place * axis.ranks + axis.members.index(dist.get_rank())
    if trains and not rows.requires_grad:
        rows = rows.detach().requires_grad_()
    start = sum(sizes[:place])
    return _GatherRows.apply(rows, sizes, axes, slice(start, start + len(rows))), start


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context[tuple[Axes, slice]], rows: Tensor, sizes: list[int], axes: Axes, own: slice
    ) -> Tensor:
        ctx.state, most = (axes, own), max(sizes)
        padded = collectives.all_gather(F.pad(rows, (0, 0, 0, most - len(rows))).flatten(), axes)
        parts = padded.view(len(sizes), most, rows.shape[1])
        return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])

    @staticmethod
    def backward(ctx: Context[tuple[Axes, slice]], grad: Tensor) -> tuple[Tensor, None, None, None]:
        refuse_double_backward(grad)
        axes, own = ctx.state
        total = collectives.all_reduce(grad.to(compute_dtype(grad.dtype)).contiguous(), axes)
        return total[own].to(grad.dtype, copy=True), None, None, None
