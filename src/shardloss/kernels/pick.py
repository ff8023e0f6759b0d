"""A masked gather from a class shard, and its gradient. Either costs too little for a backend."""

import torch
from torch import Tensor

from shardloss._ops import define
from shardloss.kernels import memory
from shardloss.kernels.contract import compute_dtype, locate


def _zeros(values: Tensor, targets: Tensor, start: int) -> Tensor:
    return values.new_zeros(targets.shape, dtype=compute_dtype(values.dtype))


def _pick(values: Tensor, targets: Tensor, start: int) -> Tensor:
    picked = _zeros(values, targets, start)
    if values.numel():
        columns, held = locate(targets.unsqueeze(-1), start, values.shape[-1])
        picked.copy_(values.gather(-1, columns).where(held, 0).squeeze(-1))
    return picked


def _place(values: Tensor, targets: Tensor, start: int, grad: Tensor) -> Tensor:
    out = memory.empty_like(values).zero_()
    if values.numel():
        columns, held = locate(targets.unsqueeze(-1), start, values.shape[-1])
        out.scatter_(-1, columns, grad.unsqueeze(-1).where(held, 0).to(out.dtype))
    return out


pick = define("pick", _pick, _zeros)
place = define("place", _place, lambda values, *_: torch.empty_like(values))
