import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard

import shardloss as sl
from tests.support.placing import distribute
from tests.support.ranks import mesh
from tests.support.reference import assert_near, whole
from tests.support.traffic import Traffic

IDS = torch.tensor([[0, 0, 0, 1, 1, 1, -1], [2, 2, 2, 2, 2, 4, 4], [5, 5, 5, 5, 5, 5, 5]])


def case(packed, reduction):
    """Arguments, the answer, and the gradient of its sum of squares."""
    values, weights = torch.randn(IDS.shape), torch.rand(IDS.shape) * (torch.rand(IDS.shape) < 0.8)
    exact = values.double().requires_grad_()
    ids, count = (IDS, 6) if packed else (torch.arange(3)[:, None].expand_as(IDS), 3)
    masks = [weights.double() * (ids == i) for i in range(count)]
    divisors = [mask.sum().item() or 1 if reduction == "mean" else 1 for mask in masks]
    answer = torch.stack([(exact * m).sum() / d for m, d in zip(masks, divisors, strict=True)])
    answer.square().sum().backward()
    call = {"values": values.where(weights != 0, math.nan), "token_weight": weights}
    return call | ({"sequence_ids": IDS} if packed else {}), answer, exact.grad


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("reduction", ["sum", "mean"])
@pytest.mark.parametrize("layout", ["whole", "dtensor", "sum", "mean"])
def test_against_float64(ranks, packed, reduction, layout):
    def run():
        call, answer, gradient = case(packed, reduction)
        options = {"reduction": reduction, "sequences": 6 if packed else None}
        if layout == "dtensor":
            call["values"] = distribute(call["values"], mesh(2, 2), [Shard(0), Shard(1)])
        elif layout != "whole":
            call = {key: value.chunk(4, 1)[dist.get_rank()] for key, value in call.items()}
            gradient = gradient.chunk(4, 1)[dist.get_rank()] * (4 if layout == "mean" else 1)
            options |= {"group": mesh(4), "grad_reduction": layout}
        call["values"].requires_grad_()
        with Traffic() as traffic:
            result = sl.reduce_sequences(**call, **options)
        assert len(traffic.sent) == {"whole": 0, "dtensor": 1 + packed}.get(layout, 1)
        assert_near(result, answer)
        whole(result).square().sum().backward()
        assert_near(call["values"].grad, gradient)

    ranks.run(run)


def test_bad_input(ranks):
    def run():
        values, ids = torch.zeros(2), torch.tensor([0, 3 if dist.get_rank() == 1 else 1])
        with pytest.raises(ValueError, match="sequence_ids holds 3, but there are only 2"):
            sl.reduce_sequences(values, ids, 2, group=mesh(4), grad_reduction="sum")
        with pytest.raises(ValueError, match="pass both or neither"):
            sl.reduce_sequences(values, ids)
        with pytest.raises(ValueError, match="group needs grad_reduction"):
            sl.reduce_sequences(values, group=mesh(4))

    ranks.run(run)


def test_shift_labels():
    assert sl.shift_labels(torch.tensor([[1, 2, 3]]), ignore_index=-1).tolist() == [[2, 3, -1]]
    with pytest.raises(TypeError, match="plain integer tensor"):
        sl.shift_labels(torch.zeros(3))
    with pytest.raises(ValueError, match=r"sequence_ids has shape \(3, 7\)"):
        sl.shift_labels(IDS[0], sequence_ids=IDS)
