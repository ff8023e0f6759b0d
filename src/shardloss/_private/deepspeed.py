"""DeepSpeed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

ZERO_MARKS = ("ds_id", "_hp_mapping")  # on a parameter: of stage 3, and of the others
ZERO_OUTPUTS, ZERO_INPUTS = "pre_bwd_fn", "post_bwd_fn"  # on a module: what stage 3 wraps them in


def zero_gradients(engine: Any) -> Callable[[], list[Tensor]] | None:
    """Reads the reduced gradients that the engine's optimizer keeps, or None if parameters do."""
    optimizer = engine.optimizer
    if hasattr(optimizer, "fp32_groups_gradients_flat"):
        return lambda: list(optimizer.fp32_groups_gradients_flat)
    if hasattr(optimizer, "averaged_gradients"):
        return lambda: [x for group in optimizer.averaged_gradients.values() for x in group or ()]
    return None


def linear_before_zero() -> Callable[..., Tensor] | None:
    """torch's own `F.linear` if ZeRO-3's has taken its place, and otherwise None."""
    replaced = getattr(torch.nn.functional.linear, "__name__", "") == "zero3_linear_wrap"
    return torch._C._nn.linear if replaced else None


def is_output_hook(hook: object) -> bool:
    """Whether this is the hook that an engine puts on each output, to hear of backward."""
    return getattr(hook, "__qualname__", "").startswith("OutputBackwardHookManager.")
