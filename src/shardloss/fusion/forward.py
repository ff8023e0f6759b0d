"""The `forward` of a fused model.

Users' pickles name `Plan`, `FusedForward` and their attributes, so those cannot change.
"""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from shardloss import _private
from shardloss.linear.logits import LinearLogits

_ATTRIBUTE = "_shardloss_forward"  # other libraries may wrap `forward` again, and so hide it


class Plan:
    """Which module to fuse, and on which calls."""

    returns_logits = False

    def __init__(self, head: str, strict: bool, **options: Any) -> None:
        LinearLogits(torch.empty(1), torch.empty(1, 1), **options)  # checks them
        self.head = head
        self.strict = strict
        self.options = options

    def find_head(self, model: Any) -> nn.Module:
        return model.get_submodule(self.head)  # type: ignore[no-any-return]

    def expects_loss(self, arguments: dict[str, Any]) -> bool:
        return True


def set_plan(model: nn.Module, plan: Plan | None) -> None:
    """Fuse `model` by `plan`, or with None undo that."""
    attributes, forward = vars(model), _installed(model)
    if forward is None:
        attributes.pop(_ATTRIBUTE, None)
        if plan is not None:
            attributes["forward"] = attributes[_ATTRIBUTE] = FusedForward(model, plan)
    elif plan is not None or attributes["forward"] is not forward:
        forward.plan = plan
    else:
        del attributes["forward"], attributes[_ATTRIBUTE]
        if forward.previous is not None:
            attributes["forward"] = forward.previous


def is_fused(model: nn.Module) -> bool:
    forward = _installed(model)
    return forward is not None and forward.plan is not None


def _installed(model: nn.Module) -> "FusedForward | None":
    """None also if another library has since put the class's own forward back."""
    forward: FusedForward | None = vars(model).get(_ATTRIBUTE)
    if forward is None:
        return None
    innermost = inspect.unwrap(model.forward, stop=lambda wrapped: wrapped is forward)
    innermost = innermost.__func__ if inspect.ismethod(innermost) else innermost
    return None if innermost is inspect.unwrap(type(model).forward) else forward


class FusedForward:
    """Stands in for one model's `forward`. Hooks would not do: PEFT calls `forward` directly.

    It is neither a closure nor a bound method, so that `deepcopy` and pickle give a fused copy.
    """

    def __init__(self, model: nn.Module, plan: Plan) -> None:
        self.model = model
        self.plan: Plan | None = plan
        self.previous: Any = vars(model).get("forward")  # as another library had set it
        self.parameters = list(self.__signature__.parameters)

    # What trainers, `generate` and torch.export read of a method.

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.previous or type(self.model).forward.__get__(self.model))

    @property
    def __code__(self) -> Any:
        return type(self.model).forward.__code__

    @property
    def __wrapped__(self) -> Any:
        if self.previous is None:
            raise AttributeError("__wrapped__")
        return self.previous

    @property
    def __func__(self) -> Callable[..., Any]:
        """accelerate wraps this for autocast. Copies share the wrapper, so it holds no model."""

        def forward(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
            return vars(model)[_ATTRIBUTE](*args, **kwargs)

        forward.__signature__ = inspect.signature(type(self.model).forward)  # type: ignore[attr-defined]
        return forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        plan, name = self.plan, type(self.model).__name__
        if plan is None:
            return self._run(args, kwargs, None)
        loss_fn = None if "loss_fn" in self.parameters else kwargs.pop("loss_fn", None)
        arguments = {**dict(zip(self.parameters, args, strict=False)), **kwargs}
        if loss_fn is None and not plan.expects_loss(arguments):
            return self._run(args, kwargs, None)
        training = torch.is_grad_enabled()
        if _private.is_transforming():
            if training:
                report_unfused(name, "torch.compile or a tracer runs the whole model", plan.strict)
            return self._run(args, kwargs, loss_fn)

        from shardloss.fusion.capture import run_with_lazy_head
        from shardloss.fusion.recipe import Scope

        # An evaluation that returns its logits would otherwise run the head twice.
        fusing = training or loss_fn is not None or not plan.returns_logits
        scope = Scope(plan.options if fusing else None)
        run = functools.partial(self._run, args, kwargs, loss_fn)
        output = run_with_lazy_head(self.model, plan.find_head(self.model), scope, run)
        if training and (scope.computed or not scope.fused) and _needs_gradient(output):
            report_unfused(name, scope.obstacle, plan.strict)
        return output

    def _run(self, args: Any, kwargs: Any, loss_fn: Callable[[Any], Any] | None) -> Any:
        if self.previous is None:
            output = type(self.model).forward(self.model, *args, **kwargs)
        else:
            output = self.previous(*args, **kwargs)
        return output if loss_fn is None else loss_fn(output)


@_private.runs_while_tracing
def report_unfused(name: str, obstacle: str, strict: bool) -> None:
    message = f"shardloss cannot fuse the head of {name}: {obstacle}"
    if strict:
        raise ValueError(f"{message}. With strict=False, the model runs unfused")
    warnings.warn(f"{message}. It runs unfused, with the same results", stacklevel=2)


def _needs_gradient(output: Any) -> bool:
    """True also for an output in which no tensor can be found."""
    found: list[Tensor] = []
    _private.map_instances(Tensor, lambda x: found.append(x) or x, output)  # type: ignore[func-returns-value]
    return not found or any(tensor.requires_grad for tensor in found)
