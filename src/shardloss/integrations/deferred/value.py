"""`Value`: what stands behind deferred logits, and how they are computed if they must be."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardloss import _torch_private
from shardloss.integrations.deferred.form import Form


@dataclasses.dataclass(eq=False)
class Scope:
    """One forward of a model with a fused head."""

    options: dict[str, Any]  # for `LinearLogits`
    obstacle: str = "the head was not called"  # why no loss was fused, if none was
    fused: bool = False
    closed: bool = False
    weights_released: bool = False
    handed_out: list[weakref.ref[Any]] = dataclasses.field(default_factory=list)
    # The target and the ignored index of each `F.cross_entropy` on the logits.
    targets: list[tuple[Tensor, int]] = dataclasses.field(default_factory=list)

    @property
    def over(self) -> bool:
        """Checkpointing may run a part of the forward again, during backward."""
        return self.closed and not _torch_private.in_backward()


class Value:
    """The result of ``function(*args, **kwargs)``, whose arguments may be other values."""

    def __init__(
        self,
        scope: Scope,
        form: Form,
        call: tuple[Callable[..., Tensor], Sequence[Any], dict[str, Any]],
    ) -> None:
        self.scope = scope
        self.form = form
        self.tensor: Tensor | None = None  # once computed
        self.has_graph = False
        self._call = call
        self._grad_enabled = torch.is_grad_enabled()
        self._derived: weakref.WeakSet[Value] = weakref.WeakSet()
        self._versions: dict[Tensor, int] = {}
        indices = [x for argument in call[1] if isinstance(argument, tuple) for x in argument]
        for argument in (*call[1], *indices):
            if isinstance(argument, Value):
                argument._derived.add(self)
                self._versions |= argument._versions
            elif isinstance(argument, Tensor):
                self._versions[argument] = _torch_private.version_of(argument)

    @property
    def operands(self) -> list[Tensor]:
        """The real tensors that it depends on."""
        return list(self._versions)

    def compute(self) -> Tensor:
        """The tensor that the model would have had without fusing."""
        if self.tensor is not None:
            return self.tensor
        self.check_operands()
        function, args, kwargs = self._call
        args = [x.compute() if isinstance(x, Value) else x for x in args]
        if self.tensor is None:  # else an argument has just computed it, in the loop below
            self.has_graph = not self.scope.over
            grad = torch.set_grad_enabled(self._grad_enabled and self.has_graph)
            with grad, autocast_off(self.form.device):
                self.tensor = function(*args, **kwargs)
            # Or a later write to this tensor would reach what was derived from it earlier.
            for derived in list(self._derived):
                derived.compute()
        return self.tensor

    def check_operands(self) -> None:
        for operand, version in self._versions.items():
            local = operand.to_local() if isinstance(operand, DTensor) else operand
            freed = local.numel() and not local.untyped_storage().size()
            if freed or self.scope.weights_released:
                raise RuntimeError(
                    "the logits of a fused head were never computed, and FSDP has released its "
                    "weights; read the logits inside forward or loss_fn=, or under torch.no_grad()"
                )
            if _torch_private.version_of(operand) != version:
                raise RuntimeError(
                    "the logits of a fused head were never computed, and its input or weights have "
                    "since been changed in place; use the logits before that"
                )


def autocast_off(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Operands were cast when the head ran, whatever the setting is now."""
    if not torch.is_autocast_enabled(device.type):
        return contextlib.nullcontext()
    return torch.autocast(device.type, enabled=False)
