"""Follows a step's gradients from their first backward to the optimizer, with no host sync."""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer, optimizer
from torch.utils.hooks import RemovableHandle

from shardloss import _private
from shardloss._checks import is_dtensor
from shardloss._records import present

_WITNESSES = 4
_watches: list["Watch"] = []


class _Seen(NamedTuple):
    """One parameter's gradient, as a backward left it."""

    parameter: weakref.ref[Tensor]
    version: int
    size: Tensor | None  # of its largest element


class Watch:
    """It holds neither its mean nor the model, so it can outlive them.

    `at_step` is called when an optimizer takes a step on any of the parameters.
    """

    def __init__(
        self,
        mean: object,
        parameters: Iterable[Tensor],
        at_step: Callable[["Watch"], None],
        settled: bool,
        scales: bool,
    ) -> None:
        """`settled` says that the parameters hold their gradients as soon as backward returns.

        `scales` says that those are wrong until the mean has scaled them.
        """
        self.over = False
        self.passes = 0  # of backward
        self.stepped = False  # whether an optimizer has, with or without this mean's gradients
        self.shared = False  # whether another mean's unscaled gradients lie in the same parameters
        self._mean, self._at_step = weakref.ref(mean), at_step
        self._settled, self._scales = settled, scales
        self._parameters = {id(x): weakref.ref(x) for x in parameters if x.requires_grad}
        self._seen: list[_Seen] = []
        self._changed: Tensor | None = None
        self._task, self._given_up = -1, False
        self._added_to: set[int] = set()  # parameters that a backward has reached since `_look`
        self._hooks: list[RemovableHandle] = []
        weakref.finalize(self, _remove, self._hooks)
        _listen_to_optimizers()
        _watches[:] = [*(x for x in _watches if x._matters()), self]

    @property
    def knows_parameters(self) -> bool:
        return bool(self._parameters)

    def add_parameter(self, parameter: Tensor | None) -> None:
        if parameter is not None:
            self._parameters[id(parameter)] = weakref.ref(parameter)

    def note_backward(self) -> None:
        """Call it from a hook. Several losses may share one pass."""
        if self._task == (task := _private.autograd.backward_id()):
            return
        self._task, self.passes = task, self.passes + 1
        if self._scales:
            self._changed = self.changed()
        self._given_up = False
        for other in _watches:
            if other is self or other.over or not other._holds(self._alive()):
                continue
            if not other._has_gradients():
                other._given_up |= self.passes == 1
            elif self._scales and other._scales and not other._given_up:
                self.shared = other.shared = True
        if self._settled:
            _private.autograd.after_backward(self._look)

    def cleared(self) -> bool:
        """Whether gradients that backward left have been dropped, as by `zero_grad`."""
        return any(getattr(seen.parameter(), "grad", None) is None for seen in self._seen)

    def changed(self) -> Tensor | None:
        """Whether anything but backward, or the removal of a loss scale, has written to them."""
        found = self._changed
        for seen in self._seen:
            now = _size(getattr(seen.parameter(), "grad", None))
            if now is not None and seen.size is not None and not self._added_to:
                ratio = (now / seen.size).nan_to_num(1, 1, 1)  # an overflow is the loss scale's
                differs = torch.frexp(ratio).mantissa != 0.5
                found = differs if found is None else found | differs.to(found.device)
        return found

    def written(self) -> bool:
        """Like `changed`, but also for a write that has changed no value."""
        return not self._added_to and any(
            _private.autograd.version_of(x)
            > seen.version + _private.autograd.versions_of_unscaling(x.device)
            for seen in self._seen
            if (x := getattr(seen.parameter(), "grad", None)) is not None
        )

    def _look(self) -> None:
        having = [x for x in self._alive() if x.grad is not None]
        witnesses = sorted(having, key=Tensor.numel)[:_WITNESSES]
        self._seen = [
            _Seen(
                weakref.ref(x),
                _private.autograd.version_of(present(x.grad)),
                _size(x.grad) if self._scales else None,
            )
            for x in witnesses
        ]
        # The rest of a loss's graph may get its own backward, as behind a detached head.
        _remove(self._hooks)
        (added_to := self._added_to).clear()
        for x in witnesses if self._scales else ():
            if x.requires_grad:
                hook = x.register_post_accumulate_grad_hook(lambda each: added_to.add(id(each)))
                self._hooks.append(hook)

    def _alive(self) -> list[Tensor]:
        return [x for reference in self._parameters.values() if (x := reference()) is not None]

    def _holds(self, parameters: Iterable[Tensor]) -> bool:
        known = self._parameters
        return any(id(x) in known and known[id(x)]() is x for x in parameters)

    def _has_gradients(self) -> bool:
        """A step whose gradients were cleared, or zeroed in place, has been given up."""
        if not self.passes or self.cleared():
            return False
        if not self._seen:  # there is no way to tell, but for the mean's being kept
            return self._mean() is not None
        now = [present(present(x.parameter()).grad) for x in self._seen]  # none was cleared
        return list(map(_private.autograd.version_of, now)) == [x.version for x in self._seen]

    def _matters(self) -> bool:
        unscaled = self._scales and self._has_gradients() and not self.shared
        return not self.over and (self._mean() is not None or unscaled)


def _remove(hooks: list[RemovableHandle]) -> None:
    while hooks:
        hooks.pop().remove()


def _size(gradient: Tensor | None) -> Tensor | None:
    if gradient is None or gradient.is_sparse:
        return None
    local = _private.dtensor.local_tensor(gradient) if is_dtensor(gradient) else gradient
    return torch.linalg.vector_norm(local.detach(), torch.inf).double() if local.numel() else None


@functools.cache
def _listen_to_optimizers() -> None:
    optimizer.register_optimizer_step_pre_hook(functools.partial(_at_step, True))
    optimizer.register_optimizer_step_post_hook(functools.partial(_at_step, False))


def _at_step(
    before: bool, stepping: Optimizer, args: tuple[object, ...], kwargs: dict[str, object]
) -> None:
    """Before the step; or after it, if it has a closure, since backward then runs inside it."""
    if torch.compiler.is_compiling() or not _watches or _private.autograd.in_backward():
        return
    if before == any(map(callable, (*args[1:], kwargs.get("closure")))):
        return
    parameters = [x for group in stepping.param_groups for x in group["params"]]
    for watch in list(_watches):
        if watch._matters() and not watch._given_up and watch._holds(parameters):
            watch.stepped = True
            watch._at_step(watch)
