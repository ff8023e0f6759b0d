"""The tensor that a fused head returns."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeGuard, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import Node
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from shardloss import _private
from shardloss._autograd import Context
from shardloss._records import present
from shardloss.fusion import folding
from shardloss.fusion.loss_call import call_loss
from shardloss.fusion.recipe import Recipe
from shardloss.losses.call import Call
from shardloss.losses.entry import LazyLogits, Result
from shardloss.patching.torch_losses import exact_loss

_Value = TypeVar("_Value")
_Function = Callable[..., Any]  # any of torch's

# What can be answered without values.
_METADATA = frozenset(
    """
    shape size dim ndim ndimension numel nelement __len__ stride is_contiguous
    dtype element_size itemsize nbytes is_floating_point is_complex layout is_sparse is_nested
    is_quantized device get_device is_cpu is_cuda is_meta is_inference
    requires_grad grad_fn is_leaf output_nr _base _version
    """.split()  # noqa: SIM905
)
_COMMUTATIVE = ("add", "mul")


class LazyTensor(LazyLogits):
    recipe: Recipe
    link: Node | None  # its node in the graph, as it was made

    # Dynamo would trace these with the logits' state as a constant, and lose their graph.

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, function: _Function, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        return _apply(function, args, kwargs or {})

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: _Function, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        """Reached only from C++, where autograd has already recorded the call against `_Link`."""

        def values(logits: LazyTensor) -> Tensor:
            if is_pending(_check_history(logits)):
                logits.recipe.scope.obstacle = f"{function} needs the values of its logits"
                logits.recipe.scope.computed = True
            with torch.overrides.enable_reentrant_dispatch():  # autograd is off down here
                tensor = logits.recipe.compute()
            logits.recipe.lend()
            return tensor.detach()

        args, kwargs = _replace(values, (args, kwargs or {}))
        return function(*args, **kwargs)

    @torch.compiler.disable
    def run_loss(self, run: Callable[[Call], Result], call: Call) -> Result:
        _replace(_check_history, call)
        return call_loss(run, call, lambda rest: _replace(computed, rest))


class LazyDTensor(LazyTensor, DTensor):
    """Tensor-parallel wrappers ask whether a head's output is a DTensor."""

    @property
    def device_mesh(self) -> DeviceMesh:
        return present(self.recipe.folded.mesh)

    @property
    def placements(self) -> tuple[Placement, ...]:
        return self.recipe.folded.shown_placements()

    def redistribute(self, *args: object, **kwargs: object) -> Any:
        return _apply(DTensor.redistribute, (self, *args), kwargs)

    def to_local(self, **kwargs: object) -> Any:
        return _apply(DTensor.to_local, (self,), kwargs)

    def full_tensor(self, **kwargs: object) -> Any:
        return _apply(DTensor.full_tensor, (self,), kwargs)

    def __getattr__(self, name: str) -> object:
        if not _private.dtensor.is_slot(name):
            raise AttributeError(name)
        return getattr(self.recipe.compute(), name)


def hand_out(recipe: Recipe) -> LazyTensor:
    tensor: LazyTensor = _Link.apply(recipe, *recipe.operands)
    with _private.tensors.without_subclass_overrides():
        tensor.link, recipe.needs_gradient = tensor.grad_fn, tensor.requires_grad
    recipe.scope.handed_out.append(weakref.ref(tensor))
    return tensor


def alias(value: _Value) -> _Value:
    """A tensor's own node in the graph, to which hooks and `_Link` can refer."""
    return cast(_Value, value.view_as(value)) if _is_operand(value) else value


def _snapshot(value: object) -> object:
    """Factors, biases and indices are small, and the model may write to them before its loss."""
    if isinstance(value, tuple):
        return tuple(map(_snapshot, value))
    return value.clone() if _is_operand(value) else value


def _is_operand(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and not isinstance(value, LazyLogits)


def _check_history(logits: LazyTensor) -> LazyTensor:
    with _private.tensors.without_subclass_overrides():
        rewritten = logits.grad_fn is not logits.link
    # After the forward, wrappers give it a history of their own, and a gradient raises anyway.
    if rewritten and (logits.recipe.has_graph or not logits.recipe.scope.closed):
        raise RuntimeError(
            "a custom function or a view has written to the logits of a fused head, and its "
            "backward would be skipped; give it logits + 0, or leave the head unfused"
        )
    return logits


def _refuse_after_a_fused_loss(name: str, recipe: Recipe) -> None:
    if recipe.scope.fused:
        raise RuntimeError(
            f"{name} would miss the gradient of a fused loss, which never passes through the "
            "logits; call it before the loss, or leave the head unfused"
        )


class _GradFn:
    """Wrappers only ask whether there is one. Any other use gets that of the computed logits."""

    def __init__(self, logits: LazyTensor) -> None:
        self._logits = logits

    def __getattr__(self, name: str) -> object:
        if "hook" in name:
            _refuse_after_a_fused_loss(f"grad_fn.{name}", self._logits.recipe)
        return getattr(_needed("grad_fn", self._logits).grad_fn, name)


def _needed(name: str, logits: LazyTensor) -> Tensor:
    if name not in _METADATA and not name.endswith("__set__"):  # as when autograd rewrites it
        _check_history(logits)
    if is_pending(logits):
        logits.recipe.scope.obstacle = f"{name} needs the values of its logits"
    tensor = computed(logits)
    if _private.autograd.in_function_forward():
        logits.recipe.lend()
    return tensor


def computed(logits: LazyTensor) -> Tensor:
    logits.recipe.scope.computed |= logits.recipe.tensor is None
    tensor = logits.recipe.compute()
    if logits.recipe.has_graph:
        return tensor
    late: Tensor = _Escaped.apply(logits)
    return late


def _replace(function: Callable[[LazyTensor], object], tree: _Value) -> _Value:
    return _private.tensors.map_instances(LazyTensor, function, tree)


def _apply(function: _Function, args: Sequence[Any], kwargs: Mapping[str, object]) -> Any:
    name = getattr(_member(function), "__name__", "")
    if function in (torch.autograd.grad, torch.autograd.backward, Tensor.backward):
        asked = args[1] if function is torch.autograd.grad else kwargs.get("inputs")
        _replace(lambda x: _refuse_after_a_fused_loss(f"{name} for them", x.recipe), asked)
    if not _is_torchs(function, name):
        name = f"{getattr(function, '__module__', '')}.{name}"  # so that no rule takes it
    if name in _COMMUTATIVE and len(args) == 2 and not kwargs and is_pending(args[1]):
        args = args if is_pending(args[0]) else args[::-1]
        function = getattr(torch, name)
    if args and isinstance(args[0], LazyTensor):
        recipe = args[0].recipe
        if function is F.cross_entropy:
            return exact_loss("cross_entropy", {"input": args[0], "target": args[1], **kwargs})
        if name == "register_hook" and _private.wrappers.is_fsdp_hook(args[1]):
            return _add_fsdp_hook(recipe, args[1])
        if (
            name == "register_hook"
            and _private.deepspeed.is_output_hook(args[1])
            and recipe.scope.fused
        ):
            # The loss has one too, which will run.
            with _private.tensors.without_subclass_overrides():
                return function(*args, **kwargs)
        if name in ("register_hook", "retain_grad"):
            _refuse_after_a_fused_loss(name, recipe)
        if (
            name == "grad_fn"
            and recipe.needs_gradient
            and (recipe.scope.fused or not recipe.has_graph)
        ):
            return _GradFn(args[0])
        if name in _METADATA and not recipe.has_graph:
            with _private.tensors.without_subclass_overrides():
                return function(*args, **kwargs)
        if folding.has_rule(name) and (result := _record(name, function, args, kwargs)) is not None:
            return result
    args, kwargs = _replace(functools.partial(_needed, name), (args, kwargs))
    return function(*args, **kwargs)


def _member(function: Any) -> object:
    """The function itself, or the property that it reads."""
    return function.__self__ if getattr(function, "__name__", "") == "__get__" else function


def _is_torchs(function: _Function, name: str) -> bool:
    """Whether this is the operation that its name suggests."""
    member = _member(function)
    return any(getattr(owner, name, None) is member for owner in (Tensor, torch, DTensor))


def is_pending(value: object) -> TypeGuard[LazyTensor]:
    return isinstance(value, LazyTensor) and value.recipe.tensor is None


def _record(
    name: str, function: _Function, args: Sequence[object], kwargs: Mapping[str, object]
) -> LazyTensor | None:
    """The lazy result, if the operation can be folded into logits that a loss can use."""
    lazy = [x for x in (*args, *kwargs.values()) if isinstance(x, LazyTensor)]
    scope = _check_history(lazy[0]).recipe.scope
    if not all(is_pending(x) and x.recipe.scope is scope for x in lazy):
        return None
    if not (scope.over or scope.can_put_off):
        return None
    if any(isinstance(x, Tensor) for x in kwargs.values()):
        return None
    args = [alias(x) if name in folding.CASTS else _snapshot(x) for x in args]
    first, *rest = [x.recipe.folded if isinstance(x, LazyTensor) else x for x in args]
    folded = folding.after(name, cast(folding.FoldedLogits, first), rest, kwargs)
    if folded is None:
        return None
    call = (function, [x.recipe if isinstance(x, LazyTensor) else x for x in args], kwargs)
    tracked = torch.is_grad_enabled() and name != "detach"
    tracked = tracked and any(isinstance(x, Tensor) and x.requires_grad for x in args)
    with torch.set_grad_enabled(tracked):
        return hand_out(Recipe(scope, folded if tracked else folding.detached(folded), call))


def _add_fsdp_hook(recipe: Recipe, hook: Callable[[Tensor], Tensor | None]) -> None:
    """A fused loss sends its gradient straight to the operands, so FSDP must listen there too."""
    for tensor in (recipe.tensor, *recipe.operands):
        if tensor is not None and tensor.requires_grad:
            tensor.register_hook(hook)


_ESCAPED = (
    "the logits of a fused head were used for a gradient after its model's forward returned, where "
    "DDP and FSDP cannot reduce it; compute that loss inside forward, pass it as loss_fn=, or "
    "leave the head unfused"
)
_TWO_WAYS = (
    "the logits of a fused head went to a custom function, vmap or as_subclass, and were also used "
    "or written to directly; make them ordinary first, as in logits = logits + 0"
)


class _Link(torch.autograd.Function):
    """The logits' place in the graph. Only a custom function or C++ code sends it a gradient."""

    @staticmethod
    def forward(ctx: Context[Recipe], recipe: Recipe, *operands: Tensor) -> LazyTensor:
        ctx.state = recipe
        ctx.set_materialize_grads(False)
        cls = LazyTensor if recipe.folded.placements is None else LazyDTensor
        tensor = _private.tensors.tensor_without_values(
            cls, recipe.folded.meta, recipe.folded.device
        )
        tensor.recipe = recipe
        return tensor

    @staticmethod
    def backward(ctx: Context[Recipe], gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        recipe, wanted = ctx.state, ctx.needs_input_grad[1:]
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        if not recipe.has_graph:
            raise RuntimeError(_ESCAPED)
        operands = [x for x, want in zip(recipe.operands, wanted, strict=True) if want]
        logits = present(recipe.tensor)
        if recipe.lent_at not in (None, _private.autograd.version_of(logits)):
            raise RuntimeError(_TWO_WAYS)
        try:
            grads = torch.autograd.grad(
                logits, operands, gradient, retain_graph=True, allow_unused=True
            )
        except RuntimeError as error:  # another use's backward has freed their graph
            raise RuntimeError(_TWO_WAYS) from error
        found = iter(grads)
        return None, *[next(found) if want else None for want in wanted]


class _Escaped(torch.autograd.Function):
    """Logits that were computed after the forward. They serve for metrics, not for a gradient."""

    @staticmethod
    def forward(ctx: Context[None], logits: LazyTensor) -> Tensor:
        return logits.recipe.compute().detach()

    @staticmethod
    def backward(ctx: Context[None], gradient: Tensor) -> Tensor:
        raise RuntimeError(_ESCAPED)
