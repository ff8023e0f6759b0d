"""The tensor that a fused head returns."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardloss import _private
from shardloss.fusion import folding
from shardloss.fusion.loss_call import call_loss
from shardloss.fusion.recipe import Recipe
from shardloss.losses.call import Call
from shardloss.losses.entry import LazyLogits
from shardloss.patching.torch_losses import exact_loss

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
    link: Any  # its node in the graph, as it was made

    # Dynamo would trace these with the logits' state as a constant, and lose their graph.

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _apply(function, args, kwargs or {})

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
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
    def run_loss(self, run: Callable[[Call], Any], call: Call) -> Any:
        _replace(_check_history, call)
        return call_loss(run, call, computed)


class LazyDTensor(LazyTensor, DTensor):
    """Tensor-parallel wrappers ask whether a head's output is a DTensor."""

    @property
    def device_mesh(self) -> Any:
        return self.recipe.folded.mesh

    @property
    def placements(self) -> Any:
        return self.recipe.folded.shown_placements()

    def redistribute(self, *args: object, **kwargs: object) -> Any:
        return _apply(DTensor.redistribute, (self, *args), kwargs)

    def to_local(self, **kwargs: object) -> Any:
        return _apply(DTensor.to_local, (self,), kwargs)

    def full_tensor(self, **kwargs: object) -> Any:
        return _apply(DTensor.full_tensor, (self,), kwargs)

    def __getattr__(self, name: str) -> Any:
        if not _private.dtensor.is_slot(name):
            raise AttributeError(name)
        return getattr(self.recipe.compute(), name)


def hand_out(recipe: Recipe) -> LazyTensor:
    tensor: LazyTensor = _Link.apply(recipe, *recipe.operands)
    with _private.tensors.without_subclass_overrides():
        tensor.link, recipe.needs_gradient = tensor.grad_fn, tensor.requires_grad
    recipe.scope.handed_out.append(weakref.ref(tensor))
    return tensor


def alias(value: Any) -> Any:
    """A tensor's own node in the graph, to which hooks and `_Link` can refer."""
    is_operand = isinstance(value, Tensor) and not isinstance(value, LazyLogits)
    return value.view_as(value) if is_operand else value


def _snapshot(value: Any) -> Any:
    """Factors, biases and indices are small, and the model may write to them before its loss."""
    if isinstance(value, tuple):
        return tuple(map(_snapshot, value))
    is_operand = isinstance(value, Tensor) and not isinstance(value, LazyLogits)
    return value.clone() if is_operand else value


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

    def __getattr__(self, name: str) -> Any:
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


def _replace(function: Callable[[LazyTensor], Any], tree: object) -> Any:
    return _private.tensors.map_instances(LazyTensor, function, tree)


def _apply(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name = getattr(function, "__name__", "")
    if name == "__get__":  # a property
        name = getattr(function.__self__, "__name__", "")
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
            with (
                _private.tensors.without_subclass_overrides()
            ):  # the loss has one too, which will run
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


def _is_torchs(function: Any, name: str) -> bool:
    """Whether this is the operation that its name suggests."""
    function = function.__self__ if getattr(function, "__name__", "") == "__get__" else function
    return any(getattr(owner, name, None) is function for owner in (Tensor, torch, DTensor))


def is_pending(value: object) -> bool:
    return isinstance(value, LazyTensor) and value.recipe.tensor is None


def _record(name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The lazy result, if the operation can be folded into logits that a loss can use."""
    lazy = [x for x in (*args, *kwargs.values()) if isinstance(x, LazyTensor)]
    scope = _check_history(lazy[0]).recipe.scope
    if not all(is_pending(x) and x.recipe.scope is scope for x in lazy):
        return None
    if not (scope.over or scope.can_put_off):
        return None
    if any(isinstance(x, Tensor) for x in kwargs.values()):
        return None
    args = [(alias if name in folding.CASTS else _snapshot)(x) for x in args]
    first, *rest = [x.recipe.folded if isinstance(x, LazyTensor) else x for x in args]
    folded = folding.after(name, first, rest, kwargs)
    if folded is None:
        return None
    call = (function, [x.recipe if isinstance(x, LazyTensor) else x for x in args], kwargs)
    tracked = torch.is_grad_enabled() and name != "detach"
    tracked = tracked and any(isinstance(x, Tensor) and x.requires_grad for x in args)
    with torch.set_grad_enabled(tracked):
        return hand_out(Recipe(scope, folded if tracked else folding.detached(folded), call))


def _add_fsdp_hook(recipe: Recipe, hook: Callable[[Tensor], Any]) -> None:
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
    def forward(ctx: Any, recipe: Recipe, *operands: Tensor) -> Any:
        ctx.recipe = recipe
        ctx.set_materialize_grads(False)
        cls = LazyTensor if recipe.folded.placements is None else LazyDTensor
        tensor = _private.tensors.tensor_without_values(
            cls, recipe.folded.meta, recipe.folded.device
        )
        tensor.recipe = recipe
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        recipe, wanted = ctx.recipe, ctx.needs_input_grad[1:]
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        if not recipe.has_graph:
            raise RuntimeError(_ESCAPED)
        operands = [x for x, want in zip(recipe.operands, wanted, strict=True) if want]
        if recipe.lent_at not in (None, _private.autograd.version_of(recipe.tensor)):
            raise RuntimeError(_TWO_WAYS)
        options: Any = {"retain_graph": True, "allow_unused": True}
        try:
            found = iter(torch.autograd.grad(recipe.tensor, operands, gradient, **options))
        except RuntimeError as error:  # another use's backward has freed their graph
            raise RuntimeError(_TWO_WAYS) from error
        return None, *[next(found) if want else None for want in wanted]


class _Escaped(torch.autograd.Function):
    """Logits that were computed after the forward. They serve for metrics, not for a gradient."""

    @staticmethod
    def forward(ctx: Any, logits: LazyTensor) -> Any:
        return logits.recipe.compute().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        raise RuntimeError(_ESCAPED)
