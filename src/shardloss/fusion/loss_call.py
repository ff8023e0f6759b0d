"""Calls a loss with `LinearLogits` in place of lazy logits."""

import contextlib
from collections.abc import Callable

from torch import Tensor
from torch.distributed.tensor import DTensor

from shardloss import _private
from shardloss._records import present, tensors_in
from shardloss.fusion.folding import FoldedLogits
from shardloss.fusion.recipe import Recipe
from shardloss.linear.layer import Layer
from shardloss.linear.logits import FoldedLinearLogits, LinearLogits
from shardloss.losses.call import Call
from shardloss.losses.entry import LazyLogits, Result
from shardloss.losses.sparse_teacher import TopK
from shardloss.sharding import versions


def call_loss(run: Callable[[Call], Result], call: Call, compute: Callable[[Call], Call]) -> Result:
    """Logits that cannot be fused into this call are left to `compute`."""
    recipe, folded = _recipe_of(call.input), None
    with recipe.scope.as_at_the_head(recipe.folded.device) if recipe else contextlib.nullcontext():
        if recipe and _claim(recipe, call, call.options.softcap, call.options.class_dim):
            call, folded = _with_student(call, recipe), recipe.folded
        student = call.input.hidden if isinstance(call.input, LinearLogits) else call.input
        teacher = _recipe_of(call.teacher)
        fits = teacher and (teacher.folded.mesh is None or isinstance(student, DTensor))
        if teacher and fits and _claim(teacher, call, call.options.teacher_softcap, -1):
            call = _with_teacher(call, teacher)
        result = run(compute(call))
    if recipe and folded is not None and folded.mesh is None:  # it may have taken local parts
        versions.guard(tensors_in([result]), recipe.operands)
    if folded is None or folded.placements is not None:
        return result
    # The model saw whole, plain logits, so it gets plain results. They are replicated.
    return _private.tensors.map_instances(DTensor, DTensor.to_local, result)


def _recipe_of(logits: object) -> Recipe | None:
    return getattr(logits, "recipe", None) if isinstance(logits, LazyLogits) else None


def _claim(recipe: Recipe, call: Call, softcap: float | None, class_dim: int | None) -> bool:
    """Marks the logits as fused, if a layer in their place keeps the call's meaning."""
    folded, scope, ndim = recipe.folded, recipe.scope, recipe.folded.meta.dim()
    if recipe.tensor is not None or scope.over or scope.options is None:
        return False
    class_dim = min(1, ndim - 1) if class_dim is None else class_dim
    if call.normalized:
        scope.obstacle = "the loss takes no softmax of its logits"
    elif class_dim not in (folded.class_dim, folded.class_dim - ndim):
        scope.obstacle = "the loss reads another dimension as the classes"
    elif folded.cap is not None and softcap is not None:
        scope.obstacle = "both the model and the loss apply a softcap"
    else:
        recipe.check_operands()
        scope.fused = True
        return True
    return False


def _with_student(call: Call, recipe: Recipe) -> Call:
    folded, target, temperature = recipe.folded, call.target, call.options.temperature
    cap = call.options.softcap if folded.cap is None else abs(folded.cap)
    if _takes_the_factor(call, folded):
        layer, size = folded.unscaled_layer(), _size_of(folded.factor)
        cap, temperature = cap and cap / float(size), temperature / size
    else:
        layer = folded.scaled_layer()
    if isinstance(target, Tensor) and target.dim() == folded.meta.dim():
        target = target.movedim(folded.class_dim, -1)
    options = call.options._replace(softcap=cap, temperature=temperature, class_dim=-1)
    return call._replace(input=_fused(layer, recipe), target=target, options=options)


def _with_teacher(call: Call, recipe: Recipe) -> Call:
    folded, options = recipe.folded, call.options
    if folded.cap is not None:
        options = options._replace(teacher_softcap=abs(folded.cap))
    return call._replace(teacher=_fused(folded.scaled_layer(), recipe), options=options)


def _fused(layer: Layer, recipe: Recipe) -> LinearLogits:
    # As for F.linear, a plain class shard gives a part of the hidden gradient.
    return FoldedLinearLogits(*layer, hidden_grad="partial", **present(recipe.scope.options))


def _takes_the_factor(call: Call, folded: FoldedLogits) -> bool:
    """Whether the temperature can apply it, which rounds no operand."""
    if call.teacher is not None or isinstance(call.target, TopK):  # they share the temperature
        return False
    if not isinstance(folded.factor, Tensor):
        return True
    learns_entropy = folded.factor.requires_grad and "entropy" in call.needs
    plain = folded.cap is None and call.options.softcap is None and not learns_entropy
    return plain and folded.scaled_wide and folded.layer().hidden.dtype.itemsize == 2


def _size_of(factor: float | Tensor) -> float | Tensor:
    return factor.abs() if isinstance(factor, Tensor) else abs(factor)
