"""`expert_load` and `balance_loss`, against one float64 process on the whole batch."""

import math

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.tensor import Replicate, Shard
from torch.utils.checkpoint import checkpoint

import shardloss as sl
from tests.support.batch_terms import check_balance, exact_balance, first_ranks
from tests.support.harness import check
from tests.support.placing import OnMesh
from tests.support.ranks import mesh
from tests.support.reference import assert_near
from tests.support.traffic import Traffic


def problem(shape, weighted=False, dtype=torch.float32):
    weights = (torch.arange(math.prod(shape)).view(shape) % 3 != 1).float()
    probs = torch.randn(*shape, 5).softmax(-1).to(dtype).requires_grad_()
    return {"probs": probs, "weights": weights * (torch.rand(shape) + 0.5) if weighted else weights}


def ours(probs, weights):
    load = sl.expert_load(probs.topk(2).indices, 5, token_weight=weights)
    return sl.balance_loss(probs, load, token_weight=weights)


@given(
    st.lists(st.integers(1, 4), min_size=1, max_size=3),
    st.booleans(),
    st.sampled_from([torch.float32, torch.float64]),
)
def test_one_process(shape, weighted, dtype):
    check(ours, exact_balance, problem(shape, weighted, dtype))


def test_perfect_balance_is_one_also_under_autocast():
    probs = torch.rand(7, 3).softmax(-1)
    with torch.autocast("cpu", torch.bfloat16):
        loss = sl.balance_loss(probs, sl.expert_load(torch.arange(6).view(3, 2) % 3, 3))
    assert_near(loss, torch.ones((), dtype=torch.float64))


def test_padding_may_hold_anything():
    probs = torch.tensor([[0.75, 0.25], [torch.nan, torch.inf]], requires_grad=True)
    mask = torch.tensor([True, False])
    load = sl.expert_load(torch.tensor([[0], [-1]]), 2, token_weight=mask).requires_grad_()
    sl.balance_loss(probs, load, token_weight=mask).backward()
    assert (probs.grad.tolist(), load.grad.tolist()) == ([[2, 0], [0, 0]], [1.5, 0.5])
    assert sl.expert_load(torch.tensor([[0], [-1]]), 2, token_weight=mask * 0).tolist() == [0, 0]


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2", "sum"])
def test_micro_batches_on_three_uneven_ranks(ranks, wrapper):
    def run():
        if grid := first_ranks(3):
            check_balance(grid, wrapper, [[3, 1], [0, 0], [2, 4]])
            check_balance(grid, wrapper, [[1], [4], [2]], checkpointed=True)

    ranks.run(run)


@pytest.mark.parametrize("placements", [[Shard(0), Shard(1)], [Shard(1), Replicate()]], ids=str)
@pytest.mark.parametrize("shape", [(5, 3), (1, 1)], ids=["uneven", "empty"])
def test_dtensors(ranks, shape, placements):
    ranks.run(
        lambda: (
            check(ours, exact_balance, problem(shape, True), OnMesh(mesh(2, 2), placements))
            and None
        )
    )


def test_inside_a_checkpoint_with_one_all_reduce_a_call(ranks):
    def run():
        call, group, rank = problem((8, 3)), mesh(4), dist.get_rank()
        probs, weights = (x.tensor_split([1, 1, 5])[rank] for x in call.values())

        def loss_of(probs):
            load = sl.expert_load(probs.topk(2).indices, 5, token_weight=weights, group=group)
            return sl.balance_loss(
                probs, load, token_weight=weights, normalizer=call["weights"].sum()
            )

        with Traffic() as traffic:
            loss = checkpoint(loss_of, probs, use_reentrant=False)
        assert traffic.kinds == ["all_reduce"]
        (found,) = torch.autograd.grad(loss, call["probs"])
        dist.all_reduce(found)
        assert_near(found, torch.autograd.grad(exact_balance(**call), call["probs"])[0].double())

    ranks.run(run)


def test_compiled():
    check(torch.compile(ours, fullgraph=True, backend="aot_eager"), exact_balance, problem((3, 4)))


def test_ranks_that_are_not_named_must_hold_the_same_tokens(ranks):
    def run():
        chosen = torch.tensor([[0, 1]])
        assert sl.expert_load(chosen, 3).tolist() == [0.5, 0.5, 0]
        chosen = chosen + (dist.get_rank() == 2)
        with pytest.raises(ValueError, match=r"model=, .* group=, or local=True"):
            sl.expert_load(chosen, 3)
        assert sl.expert_load(chosen, 3, local=True)[2] == 0.5 * (dist.get_rank() == 2)

    ranks.run(run)


@pytest.mark.parametrize(
    ("change", "own", "others"),
    [
        ({"chosen": torch.tensor([[0, 4]])}, "holds 4, but there are only 4 experts", None),
        ({"chosen": torch.tensor([[-1, 0]])}, "holds -1", None),
        ({"chosen": torch.ones(1, 2)}, "must hold int64", "another rank"),
        ({"token_weight": torch.ones(2)}, "token_weight has shape", "another rank"),
        ({"token_weight": []}, "token_weight has 0", "another rank"),
    ],
)
def test_bad_input_on_one_rank_raises_on_all(ranks, change, own, others):
    def run():
        is_bad = dist.get_rank() == 1
        call = {"chosen": torch.tensor([[0, 1]]), "experts": 4} | (change if is_bad else {})
        with pytest.raises((TypeError, ValueError), match=own if is_bad else others or own):
            sl.expert_load(**call, group=mesh(4))

    ranks.run(run)


def test_a_load_of_the_wrong_length_raises_on_all_shards(ranks):
    def run():
        probs = torch.distributed.tensor.ones(8, 4, device_mesh=mesh(4), placements=[Shard(0)])
        is_bad = dist.get_rank() == 1
        with pytest.raises(ValueError, match="probs has 4 experts" if is_bad else "another rank"):
            sl.balance_loss(probs, torch.ones(4 + is_bad))
        with pytest.raises(ValueError, match=r"load has shape \(3,\), but probs has 4 experts"):
            sl.balance_loss(probs.to_local(), torch.ones(3))

    ranks.run(run)
