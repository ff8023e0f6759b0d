"""Runs one forward of a model with `F.linear` put off inside its head."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from shardloss import _private
from shardloss._checks import FLOATS
from shardloss.fusion import zero
from shardloss.fusion.folding import detached, of_layer
from shardloss.fusion.recipe import Recipe, Scope
from shardloss.fusion.report import report_unfused
from shardloss.fusion.tensor import LazyTensor, alias, computed, hand_out
from shardloss.linear.layer import Layer
from shardloss.linear.logits import LayerOptions


class Plan(Protocol):
    options: LayerOptions
    returns_logits: bool
    strict: bool

    def find_head(self, model: nn.Module) -> nn.Module: ...


@_private.compiler.breaks_graph
def run_fused(
    model: nn.Module,
    plans: Sequence[Plan],
    loss_fn: Callable[[object], object] | None,
    forward: Callable[..., object],
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> object:
    """What `loss_fn` makes of the output of `forward`. A compiler runs that as far as a head."""
    compiler = _private.compiler.swap_compiler(None)
    try:
        scopes: list[Scope] = []
        try:
            with contextlib.ExitStack() as stack:
                for plan in plans:
                    # An evaluation that returns its logits would otherwise run the head twice.
                    fusing = (
                        torch.is_grad_enabled() or loss_fn is not None or not plan.returns_logits
                    )
                    scopes.append(Scope(plan.options if fusing else None))
                    head = plan.find_head(model)
                    mode = _PutOffLinear(scopes[-1], _resharded_early(model, head))
                    stack.enter_context(_inside(head, mode, bool(compiler)))
                stack.enter_context(zero.passing_lazy_logits(model))
                _private.compiler.swap_compiler(compiler)
                try:
                    output = forward(*args, **kwargs)
                finally:
                    _private.compiler.swap_compiler(None)
                output = output if loss_fn is None else loss_fn(output)
            for scope in scopes:
                output = _finished(output, scope)
        finally:
            for scope in scopes:
                scope.closed = True
        any_fused = any(scope.fused for scope in scopes)
        for plan, scope in zip(plans, scopes, strict=True):
            idle = any_fused and not scope.called  # a forward may choose among its heads
            unfused = scope.computed or not (scope.fused or idle)
            if unfused and torch.is_grad_enabled() and _needs_gradient(output):
                report_unfused(type(model).__name__, scope.obstacle, plan.strict)
        return output
    finally:
        _private.compiler.swap_compiler(compiler)


def _finished(output: object, scope: Scope) -> object:
    """Logits that no loss used are computed while their weights are there."""
    alive = [x for reference in scope.handed_out if isinstance(x := reference(), LazyTensor)]
    if not alive or (scope.fused and torch.is_grad_enabled()):
        for logits in alive:
            logits.recipe.sample_operands()
        return output
    if any(logits.recipe.tensor is None for logits in alive):
        scope.obstacle = "its logits left the forward, and no cross entropy had used them"
    for logits in alive:
        logits.recipe.compute()

    def if_own(logits: LazyTensor) -> Tensor:
        return computed(logits) if logits.recipe.tensor is not None else logits

    return _private.tensors.map_instances(LazyTensor, if_own, output)


def _needs_gradient(output: object) -> bool:
    """True also for an output in which no tensor can be found."""
    found = _private.tensors.instances_in(Tensor, output)
    return not found or any(tensor.requires_grad for tensor in found)


@contextlib.contextmanager
def _inside(head: nn.Module, mode: TorchFunctionMode, compiled: bool) -> Iterator[None]:
    """Turn `mode` on for the head's own forward, between its other hooks, in this thread."""
    thread = threading.get_ident()
    calls = contextlib.ExitStack()

    @_private.compiler.breaks_graph
    def start() -> None:
        if threading.get_ident() == thread:
            if compiled:  # lazy logits could not enter a graph, so the rest runs without one
                _private.compiler.swap_compiler(None)
            calls.enter_context(zero.plain_linear())
            calls.enter_context(mode)

    @_private.compiler.starts_no_graph
    def enter(*_: object) -> None:
        if not torch.compiler.is_compiling() or (compiled and _private.compiler.can_break_graph()):
            start()

    def leave(*_: object) -> None:
        if not torch.compiler.is_compiling() and threading.get_ident() == thread:
            calls.close()

    with contextlib.ExitStack() as stack:
        stack.enter_context(calls)
        stack.enter_context(head.register_forward_pre_hook(enter))
        stack.enter_context(head.register_forward_hook(leave, prepend=True, always_call=True))
        if compiled and "forward" not in vars(head):
            # Dynamo's guards see no hooks, and would reuse the graph of an unfused twin.
            vars(head)["forward"] = head.forward
            stack.callback(vars(head).pop, "forward", None)
        yield


def _resharded_early(model: nn.Module, head: nn.Module) -> bool:
    """Whether FSDP or ZeRO-3 may free the head's weights before the model's forward returns."""
    path = next((name for name, module in model.named_modules() if module is head), "")
    parts = path.split(".")
    above = [model.get_submodule(".".join(parts[:i])) for i in range(1, len(parts))]
    return any(
        isinstance(module, (FSDPModule, FullyShardedDataParallel))
        or _private.deepspeed.ZERO_OUTPUTS in vars(module)
        for module in (*above, *head.modules())
    )


class _PutOffLinear(TorchFunctionMode):
    def __init__(self, scope: Scope, copy_weights: bool) -> None:
        super().__init__()
        self._scope = scope
        self._copy_weights = copy_weights

    def __enter__(self) -> object:
        self._scope.obstacle = "the head does not end in F.linear on ordinary tensors"
        self._scope.called, self._computed = True, self._scope.computed
        return super().__enter__()

    def __exit__(self, *error: object) -> None:
        self._scope.computed = self._computed  # a head may have inner layers
        super().__exit__(*error)

    def __torch_function__(
        self, function: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        if function is F.linear and not torch.compiler.is_compiling():
            logits = self._linear(*args, **kwargs)
            if logits is not None:
                return logits
        return function(*args, **kwargs)

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        if not self._scope.can_put_off:
            self._scope.obstacle = "the head is checkpointed, offloaded or in a custom function"
            return None
        if (
            type(weight) not in (Tensor, nn.Parameter, DTensor)
            or weight.dim() != 2
            or weight.is_meta
        ):
            return None
        hidden = computed(input) if isinstance(input, LazyTensor) else input
        given = [hidden, weight] if bias is None else [hidden, weight, bias]
        dtypes = {_autocast_dtype(tensor) for tensor in given}
        dtype = dtypes.pop()
        fits = hidden.shape[-1:] == weight.shape[1:] and not hidden.is_nested
        if dtypes or dtype not in FLOATS or not fits:
            return None
        if bias is not None and bias.shape != weight.shape[:1]:
            return None
        # The copy lives only as long as the logits, and spares a second all-gather.
        copies = self._copy_weights
        if copies or isinstance(weight, DTensor):  # otherwise autocast's rounding needs no copy
            weight = weight.to(dtype, copy=copies)
        bias = None if bias is None else bias.to(dtype, copy=copies)
        layer = Layer(alias(hidden.to(dtype)), alias(weight), alias(bias))
        folded = of_layer(layer)
        if folded is None:
            self._scope.obstacle = "the head's DTensors are not sharded by class or by token"
            return None
        folded = folded if torch.is_grad_enabled() else detached(folded)
        return hand_out(
            Recipe(self._scope, folded, (_logits, (layer.hidden, layer.weight, layer.bias), {}))
        )


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(hidden, weight.to(hidden.dtype), bias)


def _autocast_dtype(tensor: Tensor) -> torch.dtype:
    device = tensor.device.type
    narrow = tensor.is_floating_point() and tensor.dtype != torch.float64
    casts = narrow and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if casts else tensor.dtype
