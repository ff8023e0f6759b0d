"""Notices a write to a DTensor whose local tensor backward will read.

Autograd checks the version of what it saved, but a DTensor counts its own writes apart from that.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from shardloss import _private
from shardloss._checks import is_dtensor


def guard(results: Iterable[object], arguments: Iterable[object]) -> None:
    """Makes the backward of `results` raise if a DTensor among `arguments` has changed since."""
    if _private.compiler.is_transforming() or not torch.is_grad_enabled():
        return
    if _private.autograd.saved_tensors_are_hooked():  # where autograd checks no version either
        return
    outputs = [x for x in results if isinstance(x, Tensor) and x.requires_grad]
    floats = [x for x in arguments if isinstance(x, Tensor) and x.is_floating_point()]
    counters = [_private.dtensor.version_counter(x) for x in floats if outputs and is_dtensor(x)]
    versions = [read() for read in counters]

    def check(gradient: Tensor) -> None:
        if [read() for read in counters] != versions:
            raise RuntimeError(
                "a DTensor that this loss needs for its gradient has been modified by an inplace "
                "operation; change it after backward, or change a clone"
            )

    for output in outputs if counters else ():
        output.register_hook(check)
