"""torch's tensors, modules and functions, and their overrides."""

import functools
import operator
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import TypeVar

import torch
from torch import Tensor

_Tensor = TypeVar("_Tensor", bound=Tensor)
_Leaf = TypeVar("_Leaf")
_Tree = TypeVar("_Tree")

# What a loss in `torch.nn.functional` calls first: the test for an override, then the hand-over.
OVERRIDE_STEPS = ("has_torch_function_variadic", "handle_torch_function")
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_USUAL = ("CPU", "CUDA", "ADInplaceOrView", "AutogradCPU", "AutocastCPU", "AutocastCUDA")
_UNUSUAL = ~functools.reduce(
    operator.or_, (torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, x)) for x in _USUAL)
).raw_repr()


def assert_on_device(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)


def are_plain(values: Iterable[object]) -> bool:
    """Whether each tensor among them, or in their tuples, is no more than its dense memory."""
    for value in values:
        if value is None:
            continue
        if isinstance(value, (tuple, list)):
            if not are_plain(value):
                return False
        elif isinstance(value, Tensor) and (
            type(value) not in _PLAIN_TYPES or torch._C._dispatch_keys(value).raw_repr() & _UNUSUAL
        ):
            return False
    return True


def as_inside_an_op() -> AbstractContextManager[object]:
    """A block in which autograd records nothing, and keeps no track of views or versions."""
    guard: AbstractContextManager[object] = torch._C._AutoDispatchBelowADInplaceOrView()
    return guard


def ctc_losses_and_gradient(
    log_probs: Tensor,
    targets: Tensor,
    frames: list[int],
    labels: list[int],
    blank: int,
    zero_infinity: bool,
) -> tuple[Tensor, Tensor]:
    """`ctc_loss` and its gradient, for use inside an op, where autograd is off."""
    call = (log_probs, targets, frames, labels)
    losses, alpha = torch._ctc_loss(*call, blank, zero_infinity)
    backward = torch.ops.aten._ctc_loss_backward
    gradient = backward(torch.ones_like(losses), *call, losses, alpha, blank, zero_infinity)
    return losses.masked_fill(losses == torch.inf, 0) if zero_infinity else losses, gradient


def output_hooks(module: torch.nn.Module) -> list[Callable[..., object]]:
    """Those that see the module's output, or its gradient."""
    kinds = (module._forward_hooks, module._backward_hooks, module._backward_pre_hooks)
    return [hook for hooks in kinds for hook in hooks.values()]


def legacy_reduction(size_average: bool | None, reduce: bool | None) -> str:
    """The reduction that the deprecated arguments stand for, with torch's warning."""
    return torch.nn._reduction.legacy_get_string(size_average, reduce)


def tensor_without_values(cls: type[_Tensor], like: Tensor, device: torch.device) -> _Tensor:
    return Tensor._make_wrapper_subclass(
        cls, like.shape, strides=like.stride(), dtype=like.dtype, device=device
    )


def innermost_function_mode() -> object:
    return torch.overrides._get_current_function_mode()


def without_subclass_overrides() -> AbstractContextManager[object]:
    return torch._C.DisableTorchFunctionSubclass()


def map_instances(cls: type[_Leaf], function: Callable[[_Leaf], object], tree: _Tree) -> _Tree:
    """`tree`, with `function` applied to each `cls` in its tuples, dicts and model outputs."""
    from torch.utils._pytree import tree_map_only

    mapped: _Tree = tree_map_only(cls, function, tree)
    return mapped


def instances_in(cls: type[_Leaf], tree: object) -> list[_Leaf]:
    """Those that `map_instances` would reach."""
    from torch.utils._pytree import tree_leaves

    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, cls)]
