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
    rounds_bias: bool = True

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor | None]:
        return self.hidden, self.weight, self.bias  # type: ignore[return-value]

    def rounded_bias(self) -> Tensor | None:
        """Without a graph."""
        if self.bias is None:
            return None
        return self.bias.detach().to(self.precision) if self.rounds_bias else self.bias.detach()


NO_LAYER = Layer(None)  # type: ignore[arg-type]
