"""Calls a loss with `LinearLogits` in place of lazy logits."""

import contextlib
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from shardloss import _private
from shardloss.fusion.folding import FoldedLogits
from shardloss.linear.logits import FoldedLinearLogits, LinearLogits
from shardloss.losses.arguments import Call
from shardloss.losses.distillation import TopK
from shardloss.losses.per_token import LazyLogits
from shardloss.sharding import versions


def call_loss(run: Callable[[Call], Any], call: Call, computed: Callable[[Any], Tensor]) -> Any:
    """Logits that cannot be fused into this call are passed as what `computed` returns."""
    recipe = call.input.recipe if isinstance(call.input, LazyLogits) else None  # type: ignore[attr-defined]
    with recipe.scope.as_at_the_head(recipe.folded.device) if recipe else contextlib.nullcontext():
        call = _fuse(call, "input", "softcap", call.class_dim)
        student = call.input.hidden if isinstance(call.input, LinearLogits) else call.input
        teacher: Any = call.teacher
        if isinstance(teacher, LazyLogits) and (
            teacher.recipe.folded.mesh is None or isinstance(student, DTensor)  # type: ignore[attr-defined]
        ):
            call = _fuse(call, "teacher", "teacher_softcap", -1)
        folded = recipe.folded if recipe and isinstance(call.input, LinearLogits) else None
        if folded is not None:
            target = call.target
            if isinstance(target, Tensor) and target.dim() == folded.meta.dim():
                target = target.movedim(folded.class_dim, -1)
            call = call._replace(target=target, class_dim=-1)
        result = run(_private.map_instances(LazyLogits, computed, call))
    if recipe and folded is not None and folded.mesh is None:  # it may have taken local parts
        versions.guard(result if isinstance(result, tuple) else [result], recipe.operands)
    if folded is None or folded.placements is not None:
        return result
    # The model saw whole, plain logits, so it gets plain results. They are replicated.
    return _private.map_instances(DTensor, DTensor.to_local, result)


def _fuse(call: Any, name: str, softcap: str, class_dim: int | None) -> Any:
    """Rewrite the field `name` and its `softcap`, if that keeps their meaning."""
    if not isinstance(getattr(call, name), LazyLogits):
        return call
    recipe = getattr(call, name).recipe
    folded, scope, ndim = recipe.folded, recipe.scope, recipe.folded.meta.dim()
    if recipe.tensor is not None or scope.over or scope.options is None:
        return call
    class_dim = min(1, ndim - 1) if class_dim is None else class_dim
    if call.read_stats is not None:
        scope.obstacle = "the loss takes no softmax of its logits"
    elif class_dim not in (folded.class_dim, folded.class_dim - ndim):
        scope.obstacle = "the loss reads another dimension as the classes"
    elif folded.cap is not None and getattr(call, softcap) is not None:
        scope.obstacle = "both the model and the loss apply a softcap"
    else:
        recipe.check_operands()
        scope.fused = True
        if _takes_the_factor(call, folded):
            layer, size = folded.unscaled_layer(), abs(folded.factor)
            cap = call.softcap if folded.cap is None else abs(folded.cap)
            changes = {"softcap": cap and cap / size, "temperature": call.temperature / size}
        else:
            layer = folded.scaled_layer()
            changes = {} if folded.cap is None else {softcap: abs(folded.cap)}
        # As for F.linear, a plain class shard gives a part of the hidden gradient.
        fused = FoldedLinearLogits(*layer.tensors, hidden_grad="partial", **scope.options)
        return call._replace(**{name: fused}, **changes)
    return call


def _takes_the_factor(call: Call, folded: FoldedLogits) -> bool:
    """Whether the temperature can apply it, which rounds no operand."""
    if call.teacher is not None or isinstance(call.target, TopK):  # they share the temperature
        return False
    if not isinstance(folded.factor, Tensor):
        return True
    learns_entropy = folded.factor.requires_grad and "entropy" in call.needs
    plain = folded.cap is None and call.softcap is None and not learns_entropy
    return plain and folded.scaled_wide and folded.layer().weight.dtype.itemsize == 2
