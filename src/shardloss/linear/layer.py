"""`Layer`: the tensors of an output layer, and how to run it."""

from typing import NamedTuple

import torch
from torch import Tensor

from shardloss.sharding.collectives import Axes


class Layer(NamedTuple):
    """Stands for ``F.linear(hidden, weight, bias)``. With no weight, `hidden` is the logits."""

    hidden: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    precision: torch.dtype = torch.float32  # to which `F.linear` would round the three
    workspace_bytes: int = 0  # 0 leaves it to the plan
    skip_ignored: bool = True
    reduce_axes: Axes = ()  # over which to sum the hidden gradient

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor | None]:
        return self.hidden, self.weight, self.bias  # type: ignore[return-value]


NO_LAYER = Layer(None)  # type: ignore[arg-type]
