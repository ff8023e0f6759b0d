"""A head that is a sum of layers, as LoRA makes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import shardloss as sl
from shardloss.linear import plan
from tests.support.devices import also_on_triton, half_operands
from tests.support.models import Lora, assert_gradients, expected
from tests.support.reference import assert_near
from tests.support.schedules import schedules


class Head(nn.Module):
    def __init__(self, head, tokens, features, reduction="sum"):
        super().__init__()
        self.hidden = nn.Parameter(torch.randn(tokens, features))
        self.lm_head, self.reduction = head, reduction

    def forward(self, labels):
        return F.cross_entropy(self.lm_head(self.hidden).float(), labels, reduction=self.reduction)


class Allocations(TorchDispatchMode):
    """The most bytes in a result that shares no argument's memory."""

    most = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        def sizes(values):
            plain = [x for x in tree_leaves(values) if type(x) in (torch.Tensor, nn.Parameter)]
            return {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in plain}

        result, given = function(*args, **kwargs or {}), sizes((args, kwargs))
        new = [size for address, size in sizes(result).items() if address and address not in given]
        self.most = max([self.most, *new])
        return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nothing_has_the_size_of_a_frozen_weight(dtype):
    model = Head(Lora(nn.Linear(512, 40_000, dtype=dtype)), 4, 512).to(dtype)
    with half_operands(), Allocations() as seen:
        sl.fuse_head(model, strict=True)(torch.arange(4)).backward()
    assert model.lm_head.up.weight.grad.any()
    assert 0 < seen.most < model.lm_head.base.weight.nbytes / 4


class Three(nn.Module):
    """The widest layer is in the middle, and trains."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(width, 301) for width in (3, 16, 5)])

    def forward(self, hidden):
        first, wide, last = (layer(hidden[:, : layer.in_features]) for layer in self.layers)
        return first * 2 + wide + last * -0.5


@also_on_triton(dtype=[torch.bfloat16])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("strategy", "workspace_bytes"),
    [(plan.SAVE_LOGITS, 10**6), (plan.GRAD_IN_FORWARD, 10_000), (plan.RECOMPUTE, 18_450)],
)
def test_each_schedule(device, dtype, strategy, workspace_bytes):
    model = Head(Three(), 24, 16, "none" if strategy == plan.RECOMPUTE else "sum").to(dtype)
    model.register_forward_hook(lambda _, args, losses: losses.sum())
    labels = torch.randint(301, (24,)).index_fill(0, torch.tensor([2, 7]), -100)
    loss, gradients = expected(model, labels)
    sl.fuse_head(model.to(device), workspace_bytes=workspace_bytes, strict=True)
    with half_operands(), schedules() as made:
        actual = model(labels.to(device))
        actual.backward()
    assert {schedule.strategy for schedule in made} == {strategy}
    assert_near(actual, loss, 1e-5)
    assert_gradients(model, gradients, torch.finfo(dtype).eps)
