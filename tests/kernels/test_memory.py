import pytest
import torch

from shardloss.kernels import memory


@pytest.mark.parametrize("rows", [3, 4096])  # the second gets huge pages
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T, lambda x: x[:, 1:]])
def test_empty_like_has_the_layout_that_torch_gives(rows, view):
    like = view(torch.empty(rows, 2050))
    found = memory.empty_like(like)
    assert (found.shape, found.stride()) == (like.shape, torch.empty_like(like).stride())
    assert found.fill_(1).sum(dtype=torch.float64) == like.numel()
