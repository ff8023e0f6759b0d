"""torch.compile and torch's other tracers."""

import sys
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

_Function = TypeVar("_Function", bound=Callable[..., object])
# Sets what compiles this thread's Python frames, or None, and returns what did so before.
swap_compiler = torch._C._dynamo.eval_frame.set_eval_frame


def runs_while_tracing(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, which would import all of Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_traced(tensor: Tensor) -> bool:
    """Whether `tensor` has no values yet, under torch.compile or another tracer."""
    if torch.compiler.is_compiling():
        return True
    return type(tensor) is not Tensor and torch._subclasses.fake_tensor.is_fake(tensor)


def is_transforming() -> bool:
    """Whether torch.compile, export, `torch.jit.trace` or `torch.func` is running this code."""
    return (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def is_eager() -> bool:
    """Whether ops simply run: nothing transforms them, and no mode is watching."""
    return not (
        is_transforming()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
    )


def dynamo_is_capturing() -> bool:
    """Whether Dynamo is at work in this thread, if only to run a function on fake tensors."""
    module = sys.modules.get("torch._dynamo.symbolic_convert")
    return module is not None and getattr(module.tls, "current_tx", None) is not None


def after_each_compilation(callback: Callable[[object], None]) -> None:
    """Register `callback`, unless it still is. `torch.compiler.reset` forgets it."""
    from torch._dynamo.callback import callback_handler

    if callback not in callback_handler.end_callbacks:
        callback_handler.register_end_callback(callback)


def load() -> None:
    """Load now what `watch_collectives` and DTensor would load on first use."""
    import torch._dynamo  # noqa: F401


def starts_no_graph(function: _Function) -> _Function:
    """Dynamo may trace it as part of a caller, but never compiles it by itself."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(function.__code__)
    return function


def breaks_graph(function: _Function) -> _Function:
    """Like `torch.compiler.disable`, but it leaves the compiler as the function sets it."""
    from torch._dynamo.decorators import skip

    return skip(function)  # type: ignore[return-value]


@runs_while_tracing
def can_break_graph() -> bool:
    """Whether Dynamo is tracing, and may end its graph here."""
    from torch._dynamo import symbolic_convert, utils

    tracer = getattr(symbolic_convert.tls, "current_tx", None)
    return tracer is not None and not (tracer.one_graph or utils._get_error_on_graph_break())


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether by `torch.compile`, or in place."""
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None
