"""An output layer's tensors, and the two sources of logits."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from shardloss.sharding.collectives import Axes


class Layer(NamedTuple):
    """Stands for ``F.linear(hidden, weight, bias)``."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None = None
    adapter: Tensor | None = None  # the weight's columns for the last features, kept apart from it

    def by_class(self, change: Callable[[Tensor], Tensor]) -> "Layer":
        """With `change` applied to each tensor that has a row for each class."""
        bias, adapter = (None if x is None else change(x) for x in (self.bias, self.adapter))
        return Layer(self.hidden, change(self.weight), bias, adapter)

    def detached(self) -> "Layer":
        return self.by_class(Tensor.detach)._replace(hidden=self.hidden.detach())

    def terms(self) -> list["Layer"]:
        """Layers without an adapter, whose logits add up to this one's."""
        if self.adapter is None:
            return [self]
        first, last = self.hidden.split([self.weight.shape[-1], self.adapter.shape[-1]], -1)
        return [Layer(first, self.weight, self.bias), Layer(last, self.adapter)]


class Stored(NamedTuple):
    """This rank's logits, with their classes last."""

    logits: Tensor


class Linear(NamedTuple):
    """This rank's part of a layer, and how to run it."""

    layer: Layer
    precision: torch.dtype  # to which `F.linear` would round its two matrices
    workspace_bytes: int | None  # None leaves it to the plan
    skip_ignored: bool
    reduce_axes: Axes  # over which to sum the hidden gradient
    has_grad_buffer: bool = False  # then the weight's gradient takes no memory
    may_save: bool = True  # False for statistics that seldom get a gradient


Source = Stored | Linear


def rows_of(source: Source) -> Tensor:
    """Its tensor that has a row for each token."""
    return source.logits if isinstance(source, Stored) else source.layer.hidden
