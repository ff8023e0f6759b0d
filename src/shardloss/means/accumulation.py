"""Has accelerate end an optimizer step with the last micro-batch that was counted for it.

`accumulate()` syncs on every batch once its loader has ended, and never on a short last window
after that loader has closed. Reading a step's batches ahead, to count them, brings both about.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from shardloss import _frames, _private


class Window:
    """Stands in for accelerate's active loader until `accumulate()` has had these micro-batches."""

    def __init__(self, state: Any, micro_batches: int) -> None:
        self._state, self._left = state, micro_batches
        self.remainder, self.begun = state.remainder, False
        _private.accelerate.add_loader(state, self)

    @property
    def end_of_dataloader(self) -> bool:
        if not _frames.accelerate_is_choosing_to_sync():
            return False
        if self._left == 1:
            self.close()
        else:
            self._left, self.begun = self._left - 1, True
        return not self._left

    def close(self) -> None:
        if self._left:
            self._left = 0
            _private.accelerate.remove_loader(self._state, self)


def window_for(modules: Sequence[nn.Module], micro_batches: int) -> Window | None:
    """None where accelerate will end the step rightly by itself. It lasts while it is kept."""
    if not (torch.is_grad_enabled() and any(map(_private.accelerate.is_prepared, modules))):
        return None
    state = sys.modules["accelerate.state"].GradientState()
    if not (state.sync_gradients and state.num_steps > 1 and micro_batches <= state.num_steps):
        return None
    # With no loader in sight, a single batch is more likely a mean made for each micro-batch.
    closed = not state.in_dataloader and 1 < micro_batches < state.num_steps
    return (
        Window(state, micro_batches)
        if closed or (micro_batches and state.end_of_dataloader)
        else None
    )
