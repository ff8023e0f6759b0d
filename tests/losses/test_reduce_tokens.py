import math

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.nn.parallel import DistributedDataParallel

import shardloss as sl
from tests.support.devices import also_on_triton
from tests.support.harness import check
from tests.support.placing import OnMesh
from tests.support.ranks import mesh
from tests.support.reference import assert_near, reduced
from tests.support.steps import manual_function

REDUCTIONS = ["mean", "sum", "none"]


def exact(values, token_weight=None, reduction="mean", normalizer=None):
    weights = torch.ones_like(values) if token_weight is None else token_weight.double()
    weights = weights.where(weights != 0, 0)  # an ignored token's weight gets no gradient
    return reduced(values.where(weights != 0, 0) * weights, weights, reduction, normalizer)


def problem(shape, reduction="mean", weights="mask", dtype=torch.float32):
    call = {"values": (torch.rand(shape) + 0.5).to(dtype), "reduction": reduction}
    if weights is not None:
        mask = torch.arange(math.prod(shape)).view(shape) % 3 != 1
        call["values"][~mask] = math.nan
        learned = (torch.rand(shape) * mask).requires_grad_()
        call["token_weight"] = mask if weights == "mask" else learned
    call["values"].requires_grad_()
    return call


@given(
    st.lists(st.integers(1, 4), max_size=3),
    st.sampled_from(REDUCTIONS),
    st.sampled_from([None, "mask", "learned"]),
    st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_one_process(shape, reduction, weights, dtype):
    call = problem(shape, reduction, weights, dtype)
    assert check(sl.reduce_tokens, exact, call, floors={"token_weight": 3.0}).dtype == torch.float32


@also_on_triton()
@pytest.mark.parametrize("normalizer", [None, 7, torch.tensor(7.0)], ids=str)
def test_a_normalizer(normalizer):
    check(sl.reduce_tokens, exact, problem((3, 5)) | {"normalizer": normalizer})


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("shape", [(5, 3), (1, 1)], ids=["uneven", "empty"])
def test_dtensors(ranks, shape, reduction):
    def run():
        for placed in ([Shard(0), Shard(1)], [Shard(0), Shard(0)], [Replicate(), Shard(-1)]):
            for others in ({}, {"token_weight": [Shard(1), Replicate()]}):
                layout = OnMesh(mesh(2, 2), placed, others)
                check(sl.reduce_tokens, exact, problem(shape, reduction), layout)
        layout = OnMesh(mesh(2, 2), [Partial(), Shard(0)])
        check(sl.reduce_tokens, exact, problem(shape, reduction, None), layout)

    ranks.run(run)


@pytest.mark.parametrize("kind", [None, "global", "deferred"])
def test_compiled(kind):
    call = problem((4, 3))
    values, mask = call["values"], call["token_weight"]
    torch.compiler.reset()
    compiled = torch.compile(sl.reduce_tokens, backend="aot_eager", fullgraph=True)
    if kind is None:
        check(compiled, exact, call)
        return
    for _ in range(2):
        values.grad, rows = None, list(zip(values.split(2), mask.split(2), strict=True))
        mean = (
            sl.DeferredMean()
            if kind == "deferred"
            else sl.GlobalMean(None, token_weight=mask.split(2))
        )
        for part, weights in rows:
            compiled(part, token_weight=weights, normalizer=mean).backward(retain_graph=True)
        if kind == "deferred":
            mean.scale_gradients([values])
        assert_near(mean.value(), exact(values.double(), mask))
        assert_near(values.grad, mask / mask.sum().double())


@pytest.mark.parametrize("name", ["dpo", "gspo"])
def test_the_manuals_losses_with_unequal_numbers_of_sequences(ranks, name):
    def run():
        model, tokens = nn.Embedding(7, 7), torch.randint(7, (6, 2, 5))
        old, advantage, mask = -torch.rand(6, 2, 5) - 1.5, torch.randn(6, 2), tokens > 1
        weight = model.weight.detach().double().requires_grad_()
        change = (weight[tokens].log_softmax(-1).gather(-1, tokens[..., None])[..., 0] - old) * mask
        if name == "dpo":
            loss = -(0.1 * (change[:, 0] - change[:, 1]).sum(1)).sigmoid().log().mean()
        else:
            ratio = (change.sum(2) / mask.sum(2).clamp(min=1)).exp()
            loss = -(ratio * advantage).minimum(ratio.clamp(0.9997, 1.0004) * advantage).mean()
        loss.backward()

        model = DistributedDataParallel(model)
        mine = [x.split([3, 1, 0, 2])[dist.get_rank()] for x in (tokens, old, mask, advantage)]
        counted = mine[3][:, 0] if name == "dpo" else mine[3]
        mean = sl.GlobalMean(None, token_weight=torch.ones_like(counted), model=model)
        change = sl.token_stats(model(mine[0]), mine[0]).logprob - mine[1]
        manual_function("post-training", name)(
            change, *mine[2 : 3 + (name == "gspo")], mean
        ).backward()
        assert_near(mean.value(), loss)
        assert_near(model.module.weight.grad, weight.grad, 1e-5)

    ranks.run(run)


def test_a_mean_over_nothing_is_nan_with_no_gradient():
    values = torch.ones(3, requires_grad=True)
    (loss := sl.reduce_tokens(values, token_weight=torch.zeros(3))).backward()
    assert loss.isnan()
    assert not values.grad.any()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ({"values": torch.arange(3)}, TypeError, "values must be float"),
        ({"token_weight": torch.ones(2)}, ValueError, r"token_weight has shape \(2,\)"),
        ({"reduction": "avg"}, ValueError, "reduction must be one of"),
        ({"reduction": "sum", "normalizer": 2}, ValueError, "drop normalizer"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        sl.reduce_tokens(**{"values": torch.ones(3)} | call)
