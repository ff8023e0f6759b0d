"""The losses of `torch.nn.functional` on DTensors, with torch's arguments and result dtype.

Imported only once a DTensor is seen.
"""

import functools

import torch
from torch import Tensor

from shardloss import _private
from shardloss._checks import check_choice
from shardloss.losses.cross_entropy import cross_entropy
from shardloss.losses.linear_cross_entropy import linear_cross_entropy
from shardloss.losses.nll_loss import nll_loss
from shardloss.patching.evaluate import evaluate
from shardloss.patching.special import Call


def exact_loss(name: str, call: Call) -> Tensor:
    """``torch.nn.functional.<name>(**call)``. `call` names every argument, and is used up."""
    reduction = call.pop("reduction")
    by_batch = name == "kl_div" and reduction == "batchmean"
    size_average, reduce = call.pop("size_average", None), call.pop("reduce", None)
    if size_average is not None or reduce is not None:
        reduction = _private.tensors.legacy_reduction(size_average, reduce)
    elif by_batch:
        reduction = "sum"
    elif reduction == "elementwise_mean":
        reduction = "mean"
    check_choice("reduction", reduction, ("mean", "sum", "none"))

    if name in ("cross_entropy", "linear_cross_entropy"):
        function = cross_entropy if name == "cross_entropy" else linear_cross_entropy
        loss = function(**call, reduction=reduction)
        return _in_stock_dtype(loss, call["input"], call["target"], call["weight"])
    if name == "nll_loss":
        return _in_stock_dtype(nll_loss(**call, reduction=reduction), call["input"])
    return evaluate(name, call, reduction, by_batch)


def _in_stock_dtype(loss: Tensor, *inputs: Tensor | None) -> Tensor:
    dtypes = [tensor.dtype for tensor in inputs if tensor is not None]
    dtype = functools.reduce(torch.promote_types, dtypes)
    if torch.is_autocast_enabled(loss.device.type):
        dtype = torch.promote_types(dtype, torch.float32)
    return loss if loss.dtype == dtype else loss.to(dtype)
