"""The tensor that a fused head returns."""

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
from shardloss.losses.arguments import Call
from shardloss.losses.per_token import LazyLogits
from shardloss.patching.torch_losses import exact_loss

# What can be answered without values.
_METADATA = frozenset(
    """
    shape size dim ndim ndimension numel nelement __len__ stride is_contiguous storage_offset
    dtype element_size itemsize nbytes is_floating_point is_complex layout is_sparse is_nested
    is_quantized device get_device is_cpu is_cuda is_meta is_inference
    requires_grad grad_fn is_leaf output_nr _base _version
    """.split()  # noqa: SIM905
)
_COMMUTATIVE = ("add", "mul")


class LazyTensor(LazyLogits):
    recipe: Recipe

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _apply(function, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Reached only from C++, where autograd has already recorded the call against `_Link`."""
        args, kwargs = _replace(lambda x: x.recipe.compute().detach(), (args, kwargs or {}))
        return function(*args, **kwargs)

    def run_loss(self, run: Callable[[Call], Any], call: Call) -> Any:
        return call_loss(run, call, computed)


class LazyDTensor(LazyTensor, DTensor):
    """Tensor-parallel wrappers ask whether a head's output is a DTensor."""

    @property
    def device_mesh(self) -> Any:
        return self.recipe.folded.mesh

    @property
    def placements(self) -> Any:
        return self.recipe.folded.shown_placements()

    def redistribute(self, *args: Any, **kwargs: Any) -> Any:
        return _apply(DTensor.redistribute, (self, *args), kwargs)

    def to_local(self, **kwargs: Any) -> Any:
        return _apply(DTensor.to_local, (self,), kwargs)

    def full_tensor(self, **kwargs: Any) -> Any:
        return _apply(DTensor.full_tensor, (self,), kwargs)

    def __getattr__(self, name: str) -> Any:
        if not _private.is_dtensor_slot(name):
            raise AttributeError(name)
        return getattr(self.recipe.compute(), name)


def hand_out(recipe: Recipe) -> LazyTensor:
    tensor: LazyTensor = _Link.apply(recipe, *recipe.operands)
    recipe.scope.handed_out.append(weakref.ref(tensor))
    return tensor


def alias(value: Any) -> Any:
    """A tensor's own node in the graph, to which hooks and `_Link` can refer."""
    is_operand = isinstance(value, Tensor) and not isinstance(value, LazyLogits)
    return value.view_as(value) if is_operand else value


def computed(logits: LazyTensor) -> Tensor:
    logits.recipe.scope.computed |= logits.recipe.tensor is None
    tensor = logits.recipe.compute()
    if logits.recipe.has_graph:
        return tensor
    late: Tensor = _Escaped.apply(logits)
    return late


def _replace(function: Callable[[LazyTensor], Any], tree: Any) -> Any:
    return _private.map_instances(LazyTensor, function, tree)


def _apply(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name = getattr(function, "__name__", "")
    if name == "__get__":  # a property
        name = getattr(function.__self__, "__name__", "")
    if name in _COMMUTATIVE and len(args) == 2 and not kwargs and is_pending(args[1]):
        args = args if is_pending(args[0]) else args[::-1]
        function = getattr(torch, name)
    if args and isinstance(args[0], LazyTensor):
        recipe = args[0].recipe
        if function is F.cross_entropy:
            recipe.scope.targets.append((args[1], kwargs["ignore_index"]))
            return exact_loss("cross_entropy", {"input": args[0], "target": args[1], **kwargs})
        if name == "register_hook" and _private.is_fsdp_hook(args[1]):
            return _add_fsdp_hook(recipe, args[1])
        if name == "register_hook" and _private.is_deepspeed_hook(args[1]) and recipe.scope.fused:
            with _private.without_subclass_overrides():  # the loss has one too, which will run
                return function(*args, **kwargs)
        if name in ("register_hook", "retain_grad") and recipe.scope.fused:
            raise RuntimeError(
                f"{name} would miss the gradient of a fused loss, which never passes through the "
                "logits; call it before the loss, or leave the head unfused"
            )
        if name in _METADATA and not recipe.has_graph:
            with _private.without_subclass_overrides():
                return function(*args, **kwargs)
        if (result := _record(name, function, args, kwargs)) is not None:
            return result

    def needed(tensor: LazyTensor) -> Tensor:
        if is_pending(tensor):
            tensor.recipe.scope.obstacle = f"{name} needs the values of its logits"
        return computed(tensor)

    args, kwargs = _replace(needed, (args, kwargs))
    return function(*args, **kwargs)


def is_pending(value: Any) -> bool:
    return isinstance(value, LazyTensor) and value.recipe.tensor is None


def _record(name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The lazy result, if the operation can be folded into logits that a loss can use."""
    lazy = [x for x in (*args, *kwargs.values()) if isinstance(x, LazyTensor)]
    scope = lazy[0].recipe.scope
    if not all(is_pending(x) and x.recipe.scope is scope for x in lazy):
        return None
    if not (scope.over or scope.can_put_off):
        return None
    args = [alias(x) for x in args]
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


class _Link(torch.autograd.Function):
    """The logits' place in the graph. Only a custom function that took them sends it a gradient."""

    @staticmethod
    def forward(ctx: Any, recipe: Recipe, *operands: Tensor) -> Any:
        ctx.recipe = recipe
        ctx.set_materialize_grads(False)
        cls = LazyTensor if recipe.folded.placements is None else LazyDTensor
        tensor = _private.tensor_without_values(cls, recipe.folded.meta, recipe.folded.device)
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
        options: Any = {"retain_graph": True, "allow_unused": True}
        found = iter(torch.autograd.grad(recipe.tensor, operands, gradient, **options))
        return None, *[next(found) if want else None for want in wanted]


class _Escaped(torch.autograd.Function):
    """Logits that were computed after the forward. They serve for metrics, not for a gradient."""

    @staticmethod
    def forward(ctx: Any, logits: LazyTensor) -> Any:
        return logits.recipe.compute().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        raise RuntimeError(_ESCAPED)
