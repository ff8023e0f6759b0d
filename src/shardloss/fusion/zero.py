"""Lets lazy logits through DeepSpeed's ZeRO-3, which hides `F.linear` and wraps module outputs."""

import contextlib
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardloss import _private
from shardloss.fusion.tensor import is_pending


@contextlib.contextmanager
def plain_linear() -> Iterator[None]:
    """ZeRO-3 replaces `F.linear` in the whole process, by a custom function that does the same."""
    linear, found = _private.deepspeed.linear_before_zero(), F.linear
    if linear is None:
        yield
        return
    F.linear = linear
    try:
        yield
    finally:
        F.linear = found


@contextlib.contextmanager
def passing_lazy_logits(model: nn.Module) -> Iterator[None]:
    """ZeRO-3 puts a custom function on each module's outputs and inputs, to hear of backward."""
    owners = (
        [vars(x) for x in model.modules()] if _private.deepspeed.ZERO_OUTPUTS in vars(model) else []
    )
    names = (_private.deepspeed.ZERO_OUTPUTS, _private.deepspeed.ZERO_INPUTS)
    found = [(owner, name, owner[name]) for owner in owners for name in names if name in owner]
    for owner, name, function in found:
        owner[name] = _Bypass(function, gathers=name == _private.deepspeed.ZERO_OUTPUTS)
    try:
        yield
    finally:
        for owner, name, function in found:
            owner[name] = function


class _Bypass:
    """Stands in for such a function. The one that `gathers` brings weights back for backward."""

    def __init__(self, function: type[torch.autograd.Function], gathers: bool) -> None:
        self._function, self._gathers = function, gathers

    def apply(self, tensor: object) -> object:
        if not is_pending(tensor):
            return self._function.apply(tensor)
        if self._gathers and tensor.requires_grad:
            # The gradient goes straight to the operands, and the first to get it tells ZeRO.
            waiting = [self._function.apply(torch.empty(0, requires_grad=True))]

            def tell(_: Tensor) -> None:
                if waiting:
                    _private.autograd.run_backward_of(waiting.pop())

            for operand in tensor.recipe.operands:
                if operand.requires_grad:
                    operand.register_hook(tell)
        return tensor
