"""What our autograd functions share."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from shardloss._records import Record, filled, take_apart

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
    ctx.state, tensors = take_apart(record)
    if not torch.compiler.is_compiling():  # an inference tensor has no version to check
        tensors = [x.clone() if x.is_inference() else x for x in tensors]
    ctx.save_for_backward(*tensors)


def restore(ctx: Context[Record]) -> Record:
    saved = [x.detach() if x.requires_grad else x for x in ctx.saved_tensors]
    return filled(ctx.state, iter(saved))
