"""The code around the kernels reads no tensor's value. This needs no GPU."""

import pytest
import torch

from tests.gpu.steps import LOSSES, Batch, step


@pytest.mark.parametrize("name", LOSSES)
def test_a_step_runs_on_tensors_that_hold_no_values(name, monkeypatch):
    # Like a GPU, the meta device takes the paths that are not for the CPU. It has no autocast.
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda device=None: False)
    loss, *gradients = step(name, Batch("meta"))
    assert all(tensor.is_meta for tensor in (loss, *gradients))
    with pytest.raises(RuntimeError, match="meta"):
        loss.item()
