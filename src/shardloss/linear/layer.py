"""`Layer`: the tensors of an output layer, and how to run it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from shardloss.sharding.collectives import Axes


class Layer(NamedTuple):
    """Stands for ``F.linear(hidden, weight, bias)``. With no weight, `hidden` is the logits."""

    hidden: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    adapter: Tensor | None = None  # the weight's columns for the last features, kept apart from it
    precision: torch.dtype = torch.float32  # to which `F.linear` would round its two matrices
    workspace_bytes: int = 0  # 0 leaves it to the plan
    skip_ignored: bool = True
    reduce_axes: Axes = ()  # over which to sum the hidden gradient

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        return self.hidden, self.weight, self.bias, self.adapter  # type: ignore[return-value]

    def by_class(self, change: Callable[[Tensor], Tensor]) -> "Layer":
        """With `change` applied to each tensor that has a row for each class."""
        changed = [None if x is None else change(x) for x in self.tensors[1:]]
        return self._replace(weight=changed[0], bias=changed[1], adapter=changed[2])

    def detached(self) -> "Layer":
        return self.by_class(Tensor.detach)._replace(hidden=self.hidden.detach())

    def terms(self) -> list["Layer"]:
        """Layers without an adapter, whose logits add up to this one's."""
        hidden, weight, _, adapter = self.tensors
        if adapter is None:
            return [self]
        first, last = hidden.split([weight.shape[-1], adapter.shape[-1]], -1)
        alone = self._replace(adapter=None)
        return [
            alone._replace(hidden=first),
            alone._replace(hidden=last, weight=adapter, bias=None),
        ]


NO_LAYER = Layer(None)  # type: ignore[arg-type]
