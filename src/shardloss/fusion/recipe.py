"""`Recipe`: what stands behind lazy logits, and how they are computed if they must be."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardloss import _private
from shardloss._private.autograd import SavedTensorHooks
from shardloss.fusion.folding import FoldedLogits
from shardloss.linear.logits import LayerOptions

_SAMPLES = 4096


@dataclasses.dataclass(eq=False)
class Scope:
    """One forward of a model with a fused head."""

    options: LayerOptions | None  # None if no loss is to be fused
    called: bool = False  # whether the head has run
    fused: bool = False  # whether a loss was fused
    computed: bool = False  # whether the head's output was needed after all
    obstacle: str = "the head was not called, or is compiled"
    closed: bool = False
    saved_tensor_hooks: SavedTensorHooks | None = dataclasses.field(
        default_factory=_private.autograd.saved_tensor_hooks
    )
    in_inference: bool = dataclasses.field(default_factory=torch.is_inference_mode_enabled)
    handed_out: list[weakref.ref[Tensor]] = dataclasses.field(default_factory=list)
    # Some values of each operand, as they were when the forward returned.
    samples: dict[Tensor, Tensor] = dataclasses.field(default_factory=dict)

    @property
    def over(self) -> bool:
        """Checkpointing may run a part of the forward again, during backward."""
        return self.closed and not _private.autograd.in_backward()

    @property
    def can_put_off(self) -> bool:
        """A loss would skip a custom function's backward, and a checkpoint must repeat itself."""
        hooked = _private.autograd.saved_tensor_hooks() != self.saved_tensor_hooks
        other_mode = torch.is_inference_mode_enabled() != self.in_inference
        return not (
            hooked
            or other_mode
            or _private.autograd.in_function_forward()
            or _private.compiler.is_transforming()
        )

    @contextlib.contextmanager
    def as_at_the_head(self, device: torch.device) -> Iterator[None]:
        """For the work that was put off."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(_private.functorch.outside_transforms())
            if torch.is_inference_mode_enabled() != self.in_inference:
                grad = torch.is_grad_enabled()
                stack.enter_context(torch.inference_mode(self.in_inference))
                stack.enter_context(torch.set_grad_enabled(grad))  # which that has changed
            if torch.is_autocast_enabled(device.type):  # the operands have been cast
                stack.enter_context(torch.autocast(device.type, enabled=False))
            # A checkpointed region must save the same tensors twice, but a result is kept.
            if _private.autograd.saved_tensor_hooks() != self.saved_tensor_hooks:
                hooks = None if self.closed else self.saved_tensor_hooks
                hooks = hooks or (Tensor.detach, Tensor.detach)
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*hooks))
            yield


class Recipe:
    """The result of ``function(*args, **kwargs)``, whose arguments may be other recipes."""

    def __init__(
        self,
        scope: Scope,
        folded: FoldedLogits,
        call: tuple[Callable[..., Tensor], Sequence[object], Mapping[str, object]],
    ) -> None:
        self.scope = scope
        self.folded = folded
        self.tensor: Tensor | None = None  # once computed
        self.has_graph = False
        self.needs_gradient = False  # whether the tensor that stands for it does
        self.lent_at: int | None = None
        self._call = call
        self._grad_enabled = torch.is_grad_enabled()
        self._derived: weakref.WeakSet[Recipe] = weakref.WeakSet()
        self._versions: dict[Tensor, int] = {}
        indices = [x for argument in call[1] if isinstance(argument, tuple) for x in argument]
        for argument in (*call[1], *indices):
            if isinstance(argument, Recipe):
                argument._derived.add(self)
                self._versions |= argument._versions
            elif isinstance(argument, Tensor):
                self._versions[argument] = _private.autograd.version_of(argument)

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
        args = [x.compute() if isinstance(x, Recipe) else x for x in args]
        if self.tensor is None:  # else an argument has just computed it, in the loop below
            self.has_graph = not self.scope.over
            tracked = self._grad_enabled and self.has_graph
            with self.scope.as_at_the_head(self.folded.device), torch.set_grad_enabled(tracked):
                tensor = function(*args, **kwargs)
            if tracked and self.needs_gradient and not tensor.requires_grad:
                raise RuntimeError(
                    "the logits of a fused head are needed where autograd cannot record them; "
                    "use them once outside, as in logits.sum(), or leave the head unfused"
                )
            self.tensor = tensor
            # Or a later write to this tensor would reach what was derived from it earlier.
            for derived in list(self._derived):
                derived.compute()
        return self.tensor

    def lend(self) -> None:
        """Note the version of values whose gradient will come back by way of the lazy tensor."""
        if self.lent_at is None and self.tensor is not None:
            self.lent_at = _private.autograd.version_of(self.tensor)

    def sample_operands(self) -> None:
        """Fused optimizers and FSDP write to weights without changing their version."""
        for operand in self._versions:
            if operand.is_floating_point() and operand not in self.scope.samples:
                self.scope.samples[operand] = _sample(operand).clone()

    def check_operands(self) -> None:
        for operand, version in self._versions.items():
            local = _local(operand)
            if local.numel() and not local.untyped_storage().size():
                raise RuntimeError(
                    "the logits of a fused head were never computed, and FSDP has released its "
                    "weights; read the logits inside forward or loss_fn=, or under torch.no_grad()"
                )
            before = self.scope.samples.get(operand)
            alike = before is None or before.allclose(_sample(operand), 0, 0, equal_nan=True)
            if not alike or _private.autograd.version_of(operand) != version:
                raise RuntimeError(
                    "the logits of a fused head were never computed, and its input or weights have "
                    "since been changed in place; use the logits before that"
                )


def _local(tensor: Tensor) -> Tensor:
    with torch.no_grad():
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor.detach()


def _sample(tensor: Tensor) -> Tensor:
    values = _local(tensor).flatten()
    return values[:: len(values) // _SAMPLES | 1]
