"""Refuses every kind of derivative but a first backward pass, which is all that the kernels give.

Autograd cannot see into them, so any other would silently come out as zero.
"""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.autograd import forward_ad

from shardloss import _private
from shardloss._checks import wants_gradient

_FORWARD_MODE = (
    "shardloss does not support forward-mode differentiation (jvp, jacfwd or a dual tensor); "
    "use backward(), or detach the arguments and call it outside torch.func"
)


def under_transform() -> bool:
    return bool(_private.functorch.transforms()) or _private.autograd.in_dual_level()


def refuse_transforms(arguments: Iterable[object], can_map: bool = False) -> None:
    """For the start of a call. If it `can_map`, vmap may run it where no gradient is wanted."""
    if not under_transform():
        return
    transforms = _private.functorch.transforms()
    blind = torch.compiler.is_compiling()  # to what a tensor wraps
    tensors = [torch.func.debug_unwrap(x) for x in arguments if not blind and isinstance(x, Tensor)]
    if "jvp" in transforms:
        raise NotImplementedError(_FORWARD_MODE)
    if _private.autograd.in_dual_level():
        _refuse_duals(tensors)
    if "grad" in transforms:
        raise NotImplementedError(
            "shardloss does not support torch.func.grad, vjp or jacrev; "
            "use backward() or torch.autograd.grad"
        )
    gradient = torch.is_grad_enabled() if blind else any(map(wants_gradient, tensors))
    if transforms and (gradient or not can_map):
        raise NotImplementedError(
            f"shardloss supports torch.func.{transforms[-1]} only with no gradient, and only for "
            "a built-in softmax loss of whole, stored logits; call it outside, on a batch"
        )


def refuse_double_backward(*grads: Tensor | None) -> None:
    """For the start of a backward, where gradients are on only under ``create_graph=True``."""
    if torch.compiler.is_compiling():
        return
    if torch.is_grad_enabled():
        raise RuntimeError(
            "shardloss does not support double backward; call backward without create_graph=True"
        )
    if _private.autograd.in_dual_level():
        _refuse_duals(grads)


def refuse_to_spread(grad: Tensor | None) -> None:
    """For a sum's gradient as it reaches one rank's term. Its own would lack the other terms."""
    if grad is not None and grad.requires_grad:
        refuse_double_backward()


def allow_first_order_only(tensor: Tensor) -> None:
    """For a result of plain torch, made so that only its first derivatives are right."""
    if not torch.compiler.is_compiling() and tensor.requires_grad:
        tensor.register_hook(refuse_double_backward)


def _refuse_duals(tensors: Iterable[Tensor | None]) -> None:
    if torch.compiler.is_compiling():  # which hides tangents
        raise NotImplementedError(_FORWARD_MODE)
    for tensor in tensors:
        if tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None:
            raise NotImplementedError(_FORWARD_MODE)
