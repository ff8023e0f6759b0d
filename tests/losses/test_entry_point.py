"""The one entry point, through the manual's example of a new loss."""

import functools
import pathlib
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Replicate, Shard

import shardloss as sl
from tests.support.devices import also_on_triton
from tests.support.harness import check
from tests.support.placing import ClassShards, OnMesh
from tests.support.problems import linear_problem, problem
from tests.support.ranks import mesh
from tests.support.reference import assert_near

MANUAL = pathlib.Path(__file__).parents[2] / "docs/contributing.md"
(EXAMPLE,) = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
OPTIONS = ("ignored", "weight")


def from_the_manual():
    exec(EXAMPLE, names := {"__name__": __name__})
    return names["focal_loss"]


def ours(input, target, linear_weight=None, workspace_bytes=None, skip_ignored=None, **options):
    if linear_weight is not None:
        input = sl.LinearLogits(input, linear_weight, workspace_bytes=workspace_bytes)
    return from_the_manual()(input, target, **options)


def exact(input, target, weight, reduction="mean", linear_weight=None, **_):
    logits = input if linear_weight is None else F.linear(input, linear_weight)
    logprob = -F.cross_entropy(logits, target, reduction="none")
    share = weight[target.clamp(min=0)] * (target != -100)
    losses = -((1 - logprob.exp()) ** 2) * logprob * share
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / share.sum()}[reduction]


@also_on_triton(reduction=["mean"])
@pytest.mark.parametrize("draw", [problem, linear_problem])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_the_example_in_one_process(draw, reduction):
    check(ours, exact, draw((9, 11), OPTIONS, reduction=reduction), floor=0.1)


@pytest.mark.parametrize("draw", [problem, linear_problem])
@pytest.mark.parametrize("shape", [(9, 11), (1, 3)], ids=["uneven", "empty"])
def test_the_example_on_shards(ranks, draw, shape):
    def run():
        call = draw(shape, OPTIONS)
        call["target"][0] = 1
        on_mesh = OnMesh(mesh(2, 2), [Shard(0), Shard(1)])
        if draw is linear_problem:
            layer = {"linear_weight": [Replicate(), Shard(0)]}
            on_mesh = OnMesh(mesh(2, 2), [Shard(0), Replicate()], layer)
        for layout in (ClassShards(mesh(4)), on_mesh):
            check(ours, exact, call, layout, floor=0.1)

    ranks.run(run)


@pytest.mark.parametrize("draw", [problem, linear_problem])
def test_the_example_compiles(draw):
    focal_loss = torch.compile(from_the_manual(), backend="aot_eager", fullgraph=True)

    def compiled(input, target, weight, linear_weight=None, **_):
        logits = input if linear_weight is None else sl.LinearLogits(input, linear_weight)
        return focal_loss(logits, target, weight=weight)

    check(compiled, exact, draw((9, 11), OPTIONS), floor=0.1)


def test_the_example_takes_a_fused_head_and_a_step_mean():
    call = linear_problem((9, 11), OPTIONS)
    hidden, target, weight = call["input"], call["target"], call["weight"]
    model = nn.Sequential(nn.Linear(6, 11, bias=False))
    sl.fuse_head(model, "0", strict=True)
    mean = sl.GlobalMean(target.split(5), weight=weight)
    for rows, labels in zip(hidden.detach().split(5), target.split(5), strict=True):
        loss_fn = functools.partial(
            from_the_manual(), target=labels, weight=weight, normalizer=mean
        )
        model(rows, loss_fn=loss_fn).backward()
    head = model[0].weight.detach().double().requires_grad_()
    loss = exact(hidden.detach().double(), target, weight.double(), linear_weight=head)
    assert_near(mean.value(), loss)
    assert_near(model[0].weight.grad, torch.autograd.grad(loss, head)[0])
