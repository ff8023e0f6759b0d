"""`fuse_head` and `unfuse_head`."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from shardloss import _torch_private
from shardloss.softmax.linear_logits import LinearLogits

_Model = TypeVar("_Model", bound=nn.Module)
_ATTRIBUTE = "_shardloss_forward"  # other libraries may wrap `forward` again, and so hide it


def fuse_head(
    model: _Model,
    head: str = "lm_head",
    *,
    strict: bool = False,
    workspace_bytes: int | None = None,
    skip_ignored: bool | None = None,
) -> _Model:
    """Fuses the output module of `model` with the losses that its forward computes, in place.

    The head runs with all its hooks, but returns logits that are not yet computed.
    `F.cross_entropy`, `cross_entropy`, `token_stats`, `token_loss` and `distillation_loss` treat
    them as `LinearLogits`, also after casts, reshapes, scales and a softcap. Anything else computes
    them, as if nothing were fused.

    A model that returns its logits now takes ``loss_fn=``, and returns what that makes of its
    output. The loss must run there, inside DDP's and FSDP's forward.

    Args:
        model: The module whose forward calls the head, wrapped or not.
        head: The name of the output module in `model`. It is looked up on each forward.
        strict: Raise, rather than warn, when a forward with gradients could not be fused.
        workspace_bytes, skip_ignored: As in `LinearLogits`.

    >>> model = torch.nn.Sequential(torch.nn.Embedding(4, 8), torch.nn.Linear(8, 4))
    >>> model, tokens = shardloss.fuse_head(model, "1"), torch.tensor([0, 1, 2])
    >>> loss = model(tokens, loss_fn=lambda logits: shardloss.cross_entropy(logits, tokens))
    >>> loss.backward()
    """
    if not isinstance(model, nn.Module) or not isinstance(head, str):
        raise TypeError(
            "fuse_head takes a module and the name of its head, "
            f"got {type(model).__name__} and {type(head).__name__}"
        )
    inner = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
    if not head or head not in dict(inner.named_modules(remove_duplicate=False)):
        names = [name for name, module in inner.named_modules() if isinstance(module, nn.Linear)]
        hint = f"; its last linear layer is {names[-1]!r}" if names else ""
        raise ValueError(f"head is {head!r}, but {type(inner).__name__} has no such module{hint}")
    FusedForward(inner, head, strict, workspace_bytes, skip_ignored).install()
    return model


def unfuse_head(model: _Model) -> _Model:
    """Undoes any `fuse_head` or `fuse_loss` in `model` and its submodules."""
    for module in model.modules():
        if is_fused(module):
            vars(module)[_ATTRIBUTE].remove()
    return model


def is_fused(model: nn.Module) -> bool:
    return _ATTRIBUTE in vars(model)


class FusedForward:
    """Stands in for one model's `forward`. Hooks would not do: PEFT calls `forward` directly.

    It holds no closure, so that `deepcopy` and pickle give a fused copy with its own weights.
    Users' pickles name this class, its subclasses and their attributes, so those cannot change.
    """

    def __init__(
        self,
        model: nn.Module,
        head: str,
        strict: bool,
        workspace_bytes: int | None,
        skip_ignored: bool | None,
    ) -> None:
        self._options: Any = {"workspace_bytes": workspace_bytes, "skip_ignored": skip_ignored}
        LinearLogits(torch.empty(1), torch.empty(1, 1), **self._options)  # checks them
        self._model = model
        self._head = head
        self._strict = strict
        self._previous: Any = None  # a forward that another library had set on the instance
        self._active = True

    def install(self) -> None:
        attributes = vars(self._model)
        if _ATTRIBUTE in attributes:
            attributes[_ATTRIBUTE].remove()
        self._previous = attributes.get("forward")
        self._has_own_loss_fn = "loss_fn" in self.__signature__.parameters
        attributes["forward"] = attributes[_ATTRIBUTE] = self

    def remove(self) -> None:
        attributes, self._active = vars(self._model), False
        del attributes[_ATTRIBUTE]
        if attributes.get("forward") is self:
            del attributes["forward"]
            if self._previous is not None:
                attributes["forward"] = self._previous

    @property
    def __signature__(self) -> inspect.Signature:
        """Trainers and `generate` read which arguments a model takes."""
        return inspect.signature(self._previous or type(self._model).forward.__get__(self._model))

    def find_head(self) -> nn.Module:
        return self._model.get_submodule(self._head)

    def expects_loss(self, args: Any, kwargs: Any) -> bool:
        return True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._active:
            return self._run(args, kwargs, None)
        loss_fn = None if self._has_own_loss_fn else kwargs.pop("loss_fn", None)
        if loss_fn is None and not self.expects_loss(args, kwargs):
            return self._run(args, kwargs, None)
        name = type(self._model).__name__
        if torch.compiler.is_compiling():
            if torch.is_grad_enabled():
                report_unfused(name, "torch.compile traces the whole model", self._strict)
            return self._run(args, kwargs, loss_fn)

        from shardloss.integrations.deferred.capture import run_deferring
        from shardloss.integrations.deferred.value import Scope

        scope = Scope(self._options)
        run = functools.partial(self._run, args, kwargs, loss_fn)
        output = run_deferring(self._model, self.find_head(), scope, run)
        if not scope.fused and torch.is_grad_enabled() and _needs_gradient(output):
            report_unfused(name, scope.obstacle, self._strict)
        return output

    def _run(self, args: Any, kwargs: Any, loss_fn: Callable[[Any], Any] | None) -> Any:
        if self._previous is None:
            output = type(self._model).forward(self._model, *args, **kwargs)
        else:
            output = self._previous(*args, **kwargs)
        return output if loss_fn is None else loss_fn(output)


@_torch_private.runs_while_tracing
def report_unfused(name: str, obstacle: str, strict: bool) -> None:
    message = f"shardloss cannot fuse the head of {name}: {obstacle}"
    if strict:
        raise ValueError(f"{message}. With strict=False, the model runs unfused")
    warnings.warn(f"{message}. It runs unfused, with the same results", stacklevel=2)


def _needs_gradient(output: Any) -> bool:
    found: list[bool] = []
    _torch_private.map_instances(Tensor, lambda x: found.append(x.requires_grad) or x, output)  # type: ignore[func-returns-value]
    return any(found) or not found
