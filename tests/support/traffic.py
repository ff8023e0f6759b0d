"""Records the collectives and matmuls that a block of code issues."""

from typing import NamedTuple

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_COLLECTIVES = ("all_gather", "all_reduce", "reduce_scatter", "all_to_all", "broadcast")


class Sent(NamedTuple):
    kind: str
    elements: int  # that this rank puts in


class Traffic(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sent = []
        self.bytes = []  # of each of `sent`
        self.devices = []  # of each of `sent`
        self.multiplications = 0  # in matmuls

    @property
    def kinds(self):
        return [sent.kind for sent in self.sent]

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # see what DTensor turns it into
        name = function.overloadpacket.__name__
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        if "c10d" in function.namespace:
            for kind in _COLLECTIVES:
                if kind.replace("_", "") in name.replace("_", ""):
                    self.sent.append(Sent(kind, tensors[-1].numel()))
                    self.bytes.append(tensors[-1].nbytes)
                    self.devices.append(tensors[-1].device.type)
        elif name in ("mm", "addmm", "addmm_"):
            self.multiplications += tensors[-2].numel() * tensors[-1].shape[1]
        return function(*args, **(kwargs or {}))


class Largest(Traffic):
    """Also records the size of the largest float tensor that an operation makes."""

    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(function, types, args, kwargs)
        for leaf in tree_leaves(result):
            if type(leaf) is torch.Tensor and leaf.is_floating_point() and not leaf.is_meta:
                self.elements = max(self.elements, leaf.numel())
        return result
