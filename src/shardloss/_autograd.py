"""What our autograd functions share."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from shardloss._records import Record, filled, hollow, tensors_in

_State = TypeVar("_State")


class Context(Protocol[_State]):
    """A function's ``ctx``. All that backward needs beside the saved tensors is its `state`."""

    state: _State
    saved_tensors: Sequence[Tensor]
    needs_input_grad: Sequence[bool]

    def save_for_backward(self, *tensors: Tensor) -> None: ...

    def set_materialize_grads(self, value: bool) -> None: ...


def save(ctx: Context[Record], record: Record) -> None:
    """Autograd holds the record's tensors, so that it can check, offload and free them."""
    ctx.save_for_backward(*[_savable(x) for x in tensors_in(record)])
    ctx.state = hollow(record)


def restore(ctx: Context[Record]) -> Record:
    saved = [x.detach() if x.requires_grad else x for x in ctx.saved_tensors]
    return filled(ctx.state, iter(saved))


def _savable(tensor: Tensor) -> Tensor:
    """An inference tensor has no version to check, so it is copied."""
    copies = not torch.compiler.is_compiling() and tensor.is_inference()
    return tensor.clone() if copies else tensor
