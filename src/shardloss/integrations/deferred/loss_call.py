"""Calls a loss with `LinearLogits` in place of deferred logits."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from shardloss import _torch_private
from shardloss.integrations.deferred.form import Form
from shardloss.integrations.deferred.value import Value
from shardloss.losses.deferred import Deferred
from shardloss.softmax.linear_logits import LinearLogits

_signature = functools.cache(inspect.signature)


def call_loss(
    loss: Callable[..., Any], args: Any, kwargs: Any, computed: Callable[[Any], Tensor]
) -> Any:
    """Logits that cannot be fused into this call are passed as what `computed` returns."""
    bound = _signature(loss).bind(*args, **kwargs)
    bound.apply_defaults()
    call = bound.arguments
    name = "student" if "student" in call else "input"
    value = call[name].value if isinstance(call[name], Deferred) else None
    with value.scope.as_at_the_head(value.form.device) if value else contextlib.nullcontext():
        form = _fuse(call, name, "softcap", call.get("class_dim", -1))
        teacher: Any = call.get("teacher")
        if isinstance(teacher, Deferred):
            student = call[name].hidden if isinstance(call[name], LinearLogits) else call[name]
            if teacher.value.form.mesh is None or isinstance(student, DTensor):  # type: ignore[attr-defined]
                _fuse(call, "teacher", "teacher_softcap", -1)
        if form is not None and "class_dim" in call:
            call["class_dim"] = -1
            if isinstance(call["target"], Tensor) and call["target"].dim() == form.meta.dim():
                call["target"] = call["target"].movedim(form.class_dim, -1)
        args, kwargs = _torch_private.map_instances(Deferred, computed, (bound.args, bound.kwargs))
        result = loss(*args, **kwargs)
    if form is None or form.placements is not None:
        return result
    # The model saw whole, plain logits, so it gets plain results. They are replicated.
    return _torch_private.map_instances(DTensor, DTensor.to_local, result)


def _fuse(call: dict[str, Any], name: str, softcap: str, class_dim: Any) -> Form | None:
    """Rewrite the argument `name` and its `softcap`, if that keeps their meaning."""
    if not isinstance(call[name], Deferred):
        return None
    value: Value = call[name].value
    form, scope, ndim = value.form, value.scope, value.form.meta.dim()
    if value.tensor is not None or scope.over or scope.options is None:
        return None
    class_dim = min(1, ndim - 1) if class_dim is None else class_dim
    if class_dim not in (form.class_dim, form.class_dim - ndim):
        scope.obstacle = "the loss reads another dimension as the classes"
        return None
    if form.cap is not None and call[softcap] is not None:
        scope.obstacle = "both the model and the loss apply a softcap"
        return None
    value.check_operands()
    # As for F.linear, a plain class shard gives a part of the hidden gradient.
    call[name] = LinearLogits(*form.scaled_layer(), hidden_grad="partial", **scope.options)
    if form.cap is not None:
        call[softcap] = abs(form.cap)
    scope.fused = True
    return form
