"""A framework's float32 gradient of the weight, to which backward adds its own unrounded."""

import dataclasses

import torch
from torch import Tensor

from shardloss import _private


@dataclasses.dataclass(frozen=True, eq=False)
class GradBuffer:
    """The attribute `name` of a leaf `parameter`. If that is None, backward fills it."""

    parameter: Tensor
    name: str

    @property
    def tensor(self) -> Tensor | None:
        found: Tensor | None = getattr(self.parameter, self.name)
        return found

    def is_open(self) -> bool:
        """Not to `autograd.grad`, nor past a hook that expects to see the gradient."""
        if not _private.autograd.accumulates_into(self.parameter):
            return False
        found = self.tensor
        return found is None or (found.dtype == torch.float32 and found.is_contiguous())

    def close(self, total: Tensor) -> Tensor:
        """What to give autograd, so that the hooks still run: `total`, or a zero with no memory."""
        if self.name == "grad":  # autograd puts it back, and FSDP may take `grad` before that
            self.parameter.grad = None
            return total
        setattr(self.parameter, self.name, total)
        return torch.zeros_like(self.parameter, layout=torch.sparse_coo)
