"""`contrastive_loss`, against one float64 process on the whole batch."""

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

import shardloss as sl
from tests.support.batch_terms import check_contrastive, exact_contrastive, first_ranks
from tests.support.devices import also_on_triton
from tests.support.harness import check
from tests.support.ranks import mesh
from tests.support.reference import assert_near
from tests.support.traffic import Largest

WORLD = {"grad_reduction": "sum"}


def problem(rows, negatives=0, dtype=torch.float32, learned=True):
    queries, keys = (torch.randn(n, 8).to(dtype).requires_grad_() for n in (rows, rows + negatives))
    scale = torch.tensor(0.7, requires_grad=True) if learned else 0.7
    return {"queries": queries, "keys": keys, "scale": scale, "symmetric": not negatives}


@given(
    st.integers(1, 9),
    st.integers(0, 3),
    st.sampled_from([torch.float32, torch.bfloat16]),
    st.booleans(),
)
def test_one_process(rows, negatives, dtype, learned):
    check(
        sl.contrastive_loss, exact_contrastive, problem(rows, negatives, dtype, learned), floor=1.0
    )


@also_on_triton()
def test_half_precision():
    check(sl.contrastive_loss, exact_contrastive, problem(5, dtype=torch.bfloat16), floor=1.0)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2", "sum"])
def test_three_uneven_ranks(ranks, wrapper):
    def run():
        if grid := first_ranks(3):
            check_contrastive(grid, wrapper, [4, 1, 2])
            check_contrastive(grid, wrapper, [3, 0, 2], frozen=True)
            check_contrastive(grid, wrapper, [0, 3, 2], negatives=[2, 0, 1])

    ranks.run(run)


def test_an_empty_rank_with_constant_features_takes_part_in_backward(ranks):
    def run():
        call, rank = problem(6, learned=False), dist.get_rank()
        rows = [slice(0, 0), slice(0, 1), slice(1, 4), slice(4, 6)][rank]
        own = [call[x][rows].detach().requires_grad_(rank > 0) for x in ("queries", "keys")]
        sl.contrastive_loss(*own, scale=0.7, group=mesh(4), **WORLD).backward()
        exact_contrastive(**call).backward()
        if rank:
            assert_near(own[1].grad, call["keys"].grad[rows].double(), 1e-5)

    ranks.run(run)


def test_no_rows_at_all_give_zero():
    call = problem(0)
    (loss := sl.contrastive_loss(**call)).backward()
    assert loss == call["scale"].grad == 0


def test_the_logits_are_not_stored(monkeypatch):
    monkeypatch.setattr("shardloss.losses.contrastive._WORKSPACE_BYTES", 2**16)
    with Largest() as largest:
        sl.contrastive_loss(**problem(512)).backward()
    assert largest.elements < 512**2 / 8


def test_ranks_that_are_not_named_must_hold_the_same_rows(ranks):
    def run():
        check(sl.contrastive_loss, exact_contrastive, call := problem(3), floor=1.0)
        call["keys"] = call["keys"] + (dist.get_rank() == 2)
        with pytest.raises(ValueError, match=r"model=, group= .* or local=True"):
            sl.contrastive_loss(**call)
        assert_near(
            sl.contrastive_loss(**call, local=True), exact_contrastive(**call).double(), 1e-5
        )

    ranks.run(run)


@pytest.mark.parametrize(
    ("change", "own", "others"),
    [
        (lambda: {"keys": torch.ones(3, 7)}, "the same features", "another rank"),
        (lambda: {"keys": torch.ones(2, 8)}, "3 queries and 2 keys", "another rank"),
        (lambda: {"keys": torch.ones(4, 8)}, "need symmetric=False", "another rank"),
        (lambda: {"keys": torch.ones(3, 8).double()}, "differ in dtype", None),
        (lambda: {"scale": torch.ones(2)}, "one element", "another rank"),
        (lambda: dict.fromkeys(("queries", "keys"), torch.ones(3, 7)), "differ in features", None),
        (lambda: {"symmetric": False}, "differ in symmetric", None),
        (lambda: {"scale": 2.0}, "differ in scale", None),
    ],
)
def test_bad_input_on_one_rank_raises_on_all(ranks, change, own, others):
    def run():
        is_bad = dist.get_rank() == 1
        with pytest.raises((TypeError, ValueError), match=own if is_bad else others or own):
            sl.contrastive_loss(**problem(3) | (change() if is_bad else {}), group=mesh(4), **WORLD)

    ranks.run(run)


@pytest.mark.parametrize("scale", [0, -1.0, torch.tensor(-1.0), torch.tensor(torch.nan)], ids=str)
def test_a_scale_must_be_positive(scale):
    with pytest.raises(ValueError, match="scale"):
        sl.contrastive_loss(**problem(2) | {"scale": scale})
