"""The `forward` of a fused model.

Users' pickles name `Plan`, `FusedForward` and their attributes, so those cannot change.
"""

import inspect
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch import nn

from shardloss import _private
from shardloss.fusion.report import report_unfused
from shardloss.linear.logits import LayerOptions, LinearLogits

_ATTRIBUTE = "_shardloss_forward"  # other libraries may wrap `forward` again, and so hide it


class Plan:
    """Which module to fuse, and on which calls."""

    returns_logits = False
    beside: tuple["Plan", ...] = ()  # the plans of the model's other fused heads

    def __init__(self, head: str, strict: bool, options: LayerOptions) -> None:
        LinearLogits(torch.empty(1), torch.empty(1, 1), **options)  # checks them
        self.head = head
        self.strict = strict
        self.options = options

    def find_head(self, model: nn.Module) -> nn.Module:
        return model.get_submodule(self.head)

    def expects_loss(self, arguments: dict[str, object]) -> bool:
        return True

    def run(self, forward: Callable[[], object], kwargs: dict[str, object]) -> object:
        """Around each call. It may take keywords of its own out of `kwargs`."""
        return forward()

    def attach(self, model: nn.Module) -> None:
        """Called when it becomes the plan of `model`."""

    def detach(self) -> None:
        """Undoes `attach`."""


def add_plan(model: nn.Module, plan: Plan) -> None:
    """Fuses one more head of `model`, or the same one anew."""
    forward = _installed(model)
    earlier = [] if forward is None else forward.plans
    plans = [plan, *(x for x in earlier if x.find_head(model) is not plan.find_head(model))]
    # Only the first takes keywords, and one that finds its head for itself has some.
    first, *rest = sorted(plans, key=lambda each: bool(each.head))
    for each in rest:
        each.beside = ()
    first.beside = tuple(rest)
    set_plan(model, first)


def set_plan(model: nn.Module, plan: Plan | None) -> None:
    """Fuse `model` by `plan` alone, or with None undo that."""
    attributes, forward, last = vars(model), _installed(model), last_installed(model)
    if last is not None and last.plan is not None:
        last.plan.detach()
    if plan is not None:
        plan.attach(model)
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


def last_installed(model: nn.Module) -> "FusedForward | None":
    return vars(model).get(_ATTRIBUTE)


def _installed(model: nn.Module) -> "FusedForward | None":
    """None also if another library has since put the class's own forward back."""
    forward = last_installed(model)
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
        # As another library had set it.
        self.previous: Callable[..., object] | None = vars(model).get("forward")
        self.parameters = list(self.__signature__.parameters)

    @property
    def plans(self) -> list[Plan]:
        return [] if self.plan is None else [self.plan, *self.plan.beside]

    # What trainers, `generate` and torch.export read of a method.

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.previous or type(self.model).forward.__get__(self.model))

    @property
    def __code__(self) -> CodeType:
        return type(self.model).forward.__code__

    @property
    def __wrapped__(self) -> Callable[..., object]:
        if self.previous is None:
            raise AttributeError("__wrapped__")
        return self.previous

    @property
    def __func__(self) -> Callable[..., object]:
        """accelerate wraps this for autocast. Copies share the wrapper, so it holds no model."""

        def forward(model: nn.Module, *args: object, **kwargs: object) -> object:
            return vars(model)[_ATTRIBUTE](*args, **kwargs)

        forward.__signature__ = inspect.signature(type(self.model).forward)  # type: ignore[attr-defined]
        return forward

    def __call__(self, *args: object, **kwargs: object) -> object:
        if self.plan is None:
            return self._call(args, kwargs)
        return self.plan.run(lambda: self._call(args, kwargs), kwargs)

    def _call(self, args: tuple[object, ...], kwargs: dict[str, Any]) -> object:
        plan = self.plan
        loss_fn = (
            None if plan is None or "loss_fn" in self.parameters else kwargs.pop("loss_fn", None)
        )
        forward, first = (
            (self.previous, ())
            if self.previous is not None
            else (type(self.model).forward, (self.model,))
        )
        arguments = {**dict(zip(self.parameters, args, strict=False)), **kwargs}
        plans = [x for x in self.plans if loss_fn is not None or x.expects_loss(arguments)]
        if plans:
            # Liger-Kernel's forward then leaves the loss to us.
            if "skip_logits" in self.parameters:
                kwargs = {"skip_logits": False} | kwargs
            if not _private.compiler.is_transforming() or _private.compiler.can_break_graph():
                from shardloss.fusion.capture import run_fused

                return run_fused(self.model, plans, loss_fn, forward, (*first, *args), kwargs)
            if torch.is_grad_enabled():
                obstacle = "torch.compile with fullgraph=True, or a tracer, runs the whole model"
                report_unfused(type(self.model).__name__, obstacle, any(x.strict for x in plans))
        output = forward(*first, *args, **kwargs)
        return output if loss_fn is None else loss_fn(output)
