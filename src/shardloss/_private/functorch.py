"""`torch.func`, and the vmap that came before it."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor

from shardloss._private.compiler import runs_while_tracing

# `is_grads_batched` runs under the vmap that came before `torch.func`'s. This is its dispatch key.
LEGACY_BATCHING = "Batched"
_LEGACY_LEVEL = 1  # only a second derivative would nest it


def is_batched(gradient: Tensor | None) -> bool:
    """Whether autograd is running several upstream gradients at once, as for a Jacobian."""
    if gradient is None or torch.compiler.is_compiling():
        return False
    return is_legacy_batched(gradient) or torch._C._functorch.is_batchedtensor(gradient)


def is_legacy_batched(tensor: Tensor) -> bool:
    return torch._C._functorch.is_legacy_batchedtensor(tensor)


def without_legacy_batch(tensor: Tensor) -> Tensor:
    """With the batch, if it has one, as its first dimension."""
    if not is_legacy_batched(tensor):
        return tensor
    return torch._remove_batch_dim(tensor, _LEGACY_LEVEL, 0, 0)


def with_legacy_batch(tensor: Tensor) -> Tensor:
    return torch._add_batch_dim(tensor, 0, _LEGACY_LEVEL)


@runs_while_tracing
def transforms() -> tuple[str, ...]:
    """Those of `torch.func` that are running this code: grad, jvp, vmap or functionalize."""
    if not torch._C._are_functorch_transforms_active():  # Dynamo may also compile this by itself
        return ()
    stack = torch._C._functorch.get_interpreter_stack()
    return tuple(level.key().name.lower() for level in stack) if stack else ()


def outside_transforms() -> AbstractContextManager[object]:
    """A block in which `torch.func` wraps no new tensor."""
    from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

    return temporarily_clear_interpreter_stack()
