"""What the frameworks' tests share."""

import contextlib
from unittest import mock

import torch


@contextlib.contextmanager
def patched(adapter):
    """Gives a spy on the adapter's `token_stats`, and fails unless that was called."""
    adapter.patch()
    try:
        with mock.patch.object(adapter, "token_stats", wraps=adapter.token_stats) as spy:
            yield spy
    finally:
        adapter.unpatch()
    assert spy.called, "the framework went round shardloss"


def error_of(found, exact):
    assert found.shape == exact.shape
    return ((found.double() - exact.double()).norm() / exact.double().norm()).item()


def snapshot(model):
    return {name: x.detach().clone() for name, x in model.named_parameters() if x.requires_grad}


def step_error(start, ours, theirs):
    """The worst parameter's difference, over the distance it moved. A wrong scale shows in full."""
    assert start.keys() == ours.keys() == theirs.keys()
    assert all(not torch.equal(theirs[name], x) for name, x in start.items()), "not all moved"
    errors = [error_of(ours[name] - x, theirs[name] - x) for name, x in start.items()]
    worst = torch.tensor(errors).max().item()  # Python's max could pass over a NaN
    print(f"step error {worst:.1e}")
    return worst


def gradients(outputs, leaves):
    """Of a fixed random mix of the outputs."""
    generator = torch.Generator().manual_seed(1)
    total = sum((x * torch.randn(x.shape, generator=generator)).sum() for x in outputs)
    return torch.autograd.grad(total, leaves)


def in_float64(*tensors):
    return [x if x is None else x.detach().double().requires_grad_() for x in tensors]
