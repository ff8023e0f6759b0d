"""`LinearLogits`: logits described by the output layer that would make them."""

import dataclasses
from typing import ClassVar, TypedDict

from torch import Tensor

from shardloss._checks import as_integer, check_choice, check_floats, wants_gradient
from shardloss.linear.buffer import GradBuffer
from shardloss.linear.layer import Layer


class LayerOptions(TypedDict):
    """Those of `LinearLogits` that a fused head passes on."""

    workspace_bytes: int | None
    skip_ignored: bool | None


@dataclasses.dataclass(frozen=True, eq=False)
class LinearLogits:
    """Stands for ``F.linear(hidden, weight, bias)``. A loss makes it a chunk of tokens at a time.

    Args:
        hidden: ``[..., features]``.
        weight: ``[classes, features]``, or this rank's shard of the classes. It may be float32
            beside a half-precision `hidden`, and the matmuls then run in float32.
        bias: ``[classes]``, sharded like `weight`.
        hidden_grad: For plain class shards. ``"reduce"`` sums the gradient of `hidden` over the
            vocab group; ``"partial"`` leaves that to the caller.
        workspace_bytes: Memory for the logits: by default 128 MiB on a CPU, and on a GPU from 256
            MiB to 3.25 GiB, by the sizes. It must be the same on all ranks of a vocab group.
        skip_ignored: Whether ignored tokens skip the matmuls. On by default on a CPU; on a GPU it
            costs one host sync.

    >>> logits = shardloss.LinearLogits(torch.ones(3, 8), torch.zeros(4, 8))
    >>> shardloss.cross_entropy(logits, torch.tensor([0, 1, 2]))
    tensor(1.3863)
    """

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None = None
    _: dataclasses.KW_ONLY
    hidden_grad: str = "reduce"
    workspace_bytes: int | None = None
    skip_ignored: bool | None = None

    _spatial: ClassVar[bool] = False
    _rounds_bias: ClassVar[bool] = True
    _converts_weight: ClassVar[bool] = False  # to the dtype of `hidden`, a block at a time

    def __post_init__(self) -> None:
        check_floats("hidden", self.hidden)
        check_floats("the linear weight", self.weight)
        if self.bias is not None:
            check_floats("the linear bias", self.bias)
        check_choice("hidden_grad", self.hidden_grad, ("reduce", "partial"))
        if self.workspace_bytes is not None:
            size = as_integer("workspace_bytes", self.workspace_bytes, least=1)
            object.__setattr__(self, "workspace_bytes", size)
        if self.skip_ignored is not None and not isinstance(self.skip_ignored, bool):
            raise TypeError(f"skip_ignored must be a bool or None, got {self.skip_ignored!r}")
        if not self.hidden.dim() or (self.weight.dim() != 2 and not self._spatial):
            raise self._shape_error()

    def _check_sizes(self) -> None:
        """The loss calls this, since only it can tell the other class shards."""
        expected, adapter = tuple(self.weight.shape[:-1]), self._layer().adapter
        features = self.weight.shape[-1] + (0 if adapter is None else adapter.shape[-1])
        if features != self.hidden.shape[-1]:
            raise self._shape_error()
        if self.bias is not None and tuple(self.bias.shape) != expected:
            raise ValueError(
                f"the linear bias has shape {tuple(self.bias.shape)}; it must be {expected}"
            )

    def _shape_error(self) -> ValueError:
        return ValueError(
            f"the linear weight has shape {tuple(self.weight.shape)} and hidden "
            f"{tuple(self.hidden.shape)}; they must be [classes, features] and [..., features]"
        )

    def _layer(self) -> Layer:
        return Layer(self.hidden, self.weight, self.bias)

    def _grad_buffer(self) -> GradBuffer | None:
        return None


class SpatialLinearLogits(LinearLogits):
    """With the weight ``[classes, d1, ..., features]`` of `F.linear_cross_entropy`."""

    _spatial = True


@dataclasses.dataclass(frozen=True, eq=False)
class FoldedLinearLogits(LinearLogits):
    """A fused head's. A float32 bias beside half-precision operands stays so."""

    adapter: Tensor | None = None  # as in `Layer`

    _rounds_bias, _converts_weight = False, True

    def _layer(self) -> Layer:
        return Layer(self.hidden, self.weight, self.bias, self.adapter)


@dataclasses.dataclass(frozen=True, eq=False)
class FrameworkLinearLogits(LinearLogits):
    """A framework's head, in the dtype of `hidden`. `weight` may be a view of the buffer's."""

    buffer: GradBuffer | None = None

    _converts_weight = True

    def _grad_buffer(self) -> GradBuffer | None:
        return self.buffer if wants_gradient(self.weight) else None
