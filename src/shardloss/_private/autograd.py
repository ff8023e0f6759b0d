"""torch's autograd: the running backward pass, a graph's nodes, saved tensors and versions."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch import Tensor

_Result = TypeVar("_Result")
SavedTensorHooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]  # pack and unpack


def in_backward() -> bool:
    """Whether autograd is running, as it is when a checkpointed forward runs again."""
    return torch._C._current_graph_task_id() != -1


def backward_id() -> int:
    """Each backward pass has its own."""
    return torch._C._current_graph_task_id()


def after_backward(callback: Callable[[], None]) -> None:
    """Call it as the running backward ends: after DDP and FSDP, which may queue theirs later."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(callback))


def metadata_of(node: Any) -> dict[str, Any]:
    """What anyone has noted on a node. torch annotates it as a method."""
    metadata: dict[str, Any] = node.metadata
    return metadata


def output_shapes(node: Any) -> list[Sequence[int]]:
    return [output.shape for output in node._input_metadata]


def has_reduction(node: Any) -> bool:
    """Whether this is the node of a native loss, such as `mse_loss`."""
    return hasattr(type(node), "_saved_reduction")


def count_of_mean(node: Any) -> Tensor | int | None:
    """What the node of `Tensor.mean` or of a native loss divides by. None if it is no mean."""
    if node.name().startswith("MeanBackward"):
        return math.prod(node._saved_self_sym_sizes)  # type: ignore[no-any-return]
    if not has_reduction(node) or node._saved_reduction != torch.nn._reduction.get_enum("mean"):
        return None
    if node.name().startswith("NllLoss"):
        total: Tensor = node._saved_total_weight
        if total.dtype.itemsize > 2 or node._saved_weight is not None:
            return total
        ignored = (node._saved_ignore_index + 2**63) % 2**64 - 2**63  # it comes unsigned
        return (node._saved_target != ignored).sum()  # type: ignore[no-any-return]
    shape = node._saved_self.shape
    by_row = node.name().startswith(("MultiMargin", "MultilabelMargin"))
    return math.prod(shape[:-1] if by_row else shape)


def saved_operand(node: Any, first: bool = False) -> Tensor | float:
    """The second of a product or a quotient, or else the first."""
    return node._saved_self if first else node._saved_other  # type: ignore[no-any-return]


def was_a_number(operand: Tensor | float) -> bool:
    """Whether a `saved_operand` was a Python number, whose dtype yields to any other."""
    if not isinstance(operand, Tensor):
        return True
    narrow = torch.half if operand.is_floating_point() else torch.int8
    return (
        operand.dtype.itemsize == 8
        and torch.result_type(operand, torch.zeros((), dtype=narrow)) == narrow
    )


def backward_keeps_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def accumulates_into(leaf: Tensor) -> bool:
    """Whether this is a plain ``backward()``, in which no hook sees or changes its gradient."""
    return torch.autograd._is_checkpoint_valid() and not leaf._backward_hooks


def saved_tensors_are_hooked() -> bool:
    """Whether checkpointing or offloading is on. Autograd then checks no version counter."""
    return saved_tensor_hooks() is not None


def outside_selective_checkpoint(function: Callable[..., _Result], *args: object) -> _Result:
    """Call it unseen by a checkpoint's policy, which could keep a buffer that is written again."""
    if torch.compiler.is_compiling() or not torch._C._len_torch_dispatch_stack():
        return function(*args)
    from torch.utils import _python_dispatch as modes
    from torch.utils import checkpoint

    hidden = (checkpoint._CachingTorchDispatchMode, checkpoint._CachedTorchDispatchMode)
    if not any(isinstance(x, hidden) for x in modes._get_current_dispatch_mode_stack()):
        return function(*args)
    with modes._disable_current_modes() as active, ExitStack() as stack:
        for mode in reversed(active):
            if not isinstance(mode, hidden):
                stack.enter_context(mode)
        return function(*args)


def in_dual_level() -> bool:
    """Whether forward-mode differentiation is on."""
    return torch.autograd.forward_ad._current_level >= 0


def run_backward_of(output: Tensor) -> None:
    """Call the backward of the custom function that made `output`, outside autograd."""
    output.grad_fn.apply(output.detach())  # type: ignore[union-attr]


def saved_tensor_hooks() -> SavedTensorHooks | None:
    """The pack and unpack hooks in force, or None. Each checkpointed region has its own."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def in_function_forward() -> bool:
    """Whether the forward of a `torch.autograd.Function` is running, as against mere `no_grad`."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def versions_of_unscaling(device: torch.device) -> int:
    """By how much a `GradScaler` raises the version of a gradient that it unscales."""
    gradient, overflow, factor = (torch.ones(1, dtype=torch.float32, device=device) for _ in "123")
    torch._amp_foreach_non_finite_check_and_unscale_([gradient], overflow, factor)
    return version_of(gradient)
