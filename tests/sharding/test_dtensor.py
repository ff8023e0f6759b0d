from contextlib import nullcontext

import pytest
import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import shardloss as sl
from shardloss.kernels.token_contract import HEADER_SIZE
from tests.support import reference
from tests.support.devices import also_on_triton, sized
from tests.support.placing import ClassShards, OnMesh, distribute, place
from tests.support.problems import OPTIONS, check_loss, linear_problem, problem
from tests.support.ranks import mesh
from tests.support.traffic import Traffic

R, P = Replicate(), Partial()
REDUCTIONS = ["mean", "sum", "none"]
INDEX_OPTIONS = tuple(set(OPTIONS) - {"probabilities", "normalizer", "learned"})


LAYOUTS = {
    "batch": ((4,), [Shard(0)]),
    "classes": ((4,), [Shard(1)]),
    "space": ((4,), [Shard(2)]),
    "batch and classes": ((2, 2), [Shard(0), Shard(1)]),
    "classes twice": ((2, 2), [Shard(1), Shard(1)]),
    "batch twice": ((2, 2), [Shard(0), Shard(0)]),
    "batch and space": ((2, 2), [Shard(0), Shard(3)]),
    "partial and classes": ((2, 2), [P, Shard(1)]),
}


@also_on_triton(
    layout=["batch and classes", "classes twice", "partial and classes"], shape=[(5, 7, 5, 3)]
)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(4, 8, 4, 2), (5, 7, 5, 3), (1, 2, 1, 1)], ids=str)
def test_even_uneven_and_empty_shards(ranks, layout, shape):
    mesh_shape, placements = LAYOUTS[layout]
    shape = sized(shape, (3, shape[1], 1, 1))

    def run():
        for reduction in REDUCTIONS:
            for name, options in [
                ("cross_entropy", INDEX_OPTIONS),
                ("cross_entropy", OPTIONS),
                ("nll_loss", ("weight", "ignored")),
            ]:
                call = problem(shape, options, class_dim=1, reduction=reduction)
                check_loss(name, call, OnMesh(mesh(*mesh_shape), placements))

    ranks.run(run)


def test_result_placements(ranks):
    def run():
        placed = {"mean": (R, R), "sum": (P, R), "none": (Shard(1), R)}
        for reduction, placements in placed.items():
            call = problem((3, 7, 5), class_dim=1, reduction=reduction)
            result = check_loss("cross_entropy", call, OnMesh(mesh(2, 2), [Shard(2), Shard(1)]))
            assert result.placements == placements

    ranks.run(run)


@also_on_triton()
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_backward_straight_from_the_dtensor(ranks, reduction):
    def run():
        call = place(problem((5, 7), ("weight",), reduction=reduction))
        logits = distribute(call["input"], mesh(2, 2), [Shard(0), Shard(1)])
        for input in (call["input"], logits):
            loss = sl.cross_entropy(**call | {"input": input})
            (loss.sum() if reduction == "none" else loss).backward()
        torch.testing.assert_close(logits.grad.full_tensor(), call["input"].grad)

    ranks.run(run)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_strided_shards(ranks, dim, reduction):
    def run():
        call = problem((8, 12), ("weight", "ignored", "token_weight"), reduction=reduction)
        for shape, placements in [
            ((2, 2), [_StridedShard(dim, split_factor=2), Shard(dim)]),
            ((2, 2), [_StridedShard(dim, split_factor=2), Shard(1 - dim)]),
            ((2,), [_StridedShard(dim, split_factor=2)]),
        ]:
            # Cut by hand, so that the test does not lean on the conversion it checks.
            grid = mesh(*shape)
            halves = call["input"].detach().chunk(2, dim)
            local = torch.cat([half.chunk(2, dim)[grid.get_local_rank(0)] for half in halves], dim)
            if len(shape) == 2:
                local = local.chunk(2, placements[1].dim)[grid.get_local_rank(1)]
            logits = DTensor.from_local(
                local.clone(), grid, placements, shape=(8, 12), stride=(12, 1)
            )
            # torch 2.11 can convert only the strided shards that stand for an order of mesh axes.
            unreadable = torch.__version__ < "2.12" and placements[1:] != [Shard(dim)]
            with pytest.raises(ValueError, match="shard_order") if unreadable else nullcontext():
                check_loss("cross_entropy", call, given={"input": logits.requires_grad_()})

    ranks.run(run)


@pytest.mark.parametrize("name", ["cross_entropy", "nll_loss"])
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_collectives(ranks, name, reduction):
    def run():
        options = ("weight", "ignored") if name == "nll_loss" else INDEX_OPTIONS
        for mesh_shape, placements in list(LAYOUTS.values())[:-1]:
            call = problem((4, 1000, 4, 2), options, class_dim=1, reduction=reduction)
            logits = distribute(call["input"], mesh(*mesh_shape), placements)
            with Traffic() as forward:
                loss = getattr(sl, name)(**call | {"input": logits})
            with Traffic() as backward:
                loss.backward(torch.ones_like(loss))
            class_axes = placements.count(Shard(1))
            token_axes = len(placements) - class_axes if reduction == "mean" else 0
            assert forward.kinds == ["all_gather"] * class_axes + ["all_reduce"] * token_axes
            tokens = logits.to_local()[:, 0].numel()
            message = HEADER_SIZE + tokens * (1 if name == "nll_loss" else 6)
            sizes = [message, 2 * message][:class_axes] + [6] * token_axes
            assert [sent.elements for sent in forward.sent] == sizes
            assert backward.sent == []

    ranks.run(run)


def test_the_traffic_recorder_sees_a_gather(ranks):
    def run():
        with Traffic() as traffic:
            distribute(torch.zeros(8, 4), mesh(4), [Shard(0)]).full_tensor()
        assert traffic.sent == [("all_gather", 8)]

    ranks.run(run)


def test_a_dtensor_normalizer(ranks):
    def run():
        call = problem((6, 5), ("ignored",))
        target = distribute(call["target"], mesh(4), [Shard(0)])
        logits = distribute(call["input"], mesh(4), [Shard(0)])
        sharded = {"input": logits, "target": target, "normalizer": (target != -100).sum()}
        check_loss("cross_entropy", call, given=sharded)

    ranks.run(run)


def _rows_with_losses(losses, classes):
    logprobs = torch.zeros(len(losses), 2)
    logprobs[range(len(losses)), classes] = -torch.tensor(losses)
    return logprobs.requires_grad_()


@also_on_triton(shards=[4])
@pytest.mark.parametrize(
    ("shards", "losses", "target", "weight", "mean"),
    [
        (2, [1.0, 1.0, 3.0, 3.0], [0, 0, 1, 1], [1.0, 3.0], 2.5),
        (2, [1.0, 2.0, 6.0], [0, 0, 0], None, 3),
        (2, [5.0], [1], None, 5),
        (4, [1.0, 3.0] + [9.0] * 6, [0, 0] + [-100] * 6, None, 2),
    ],
)
def test_the_mean_is_not_a_mean_of_means(ranks, shards, losses, target, weight, mean):
    def run():
        call = {"input": _rows_with_losses(losses, [max(t, 0) for t in target])}
        call |= {"target": torch.tensor(target), "weight": weight and torch.tensor(weight)}
        assert check_loss("nll_loss", call, OnMesh(mesh(shards), [Shard(0)])).item() == mean

    ranks.run(run)


def test_one_scored_token_on_four_sequence_shards(ranks):
    def run():
        call = problem((1, 8, 5))
        call["target"][0, torch.arange(8) != 5] = -100
        check_loss("cross_entropy", call, OnMesh(mesh(4), [Shard(1)]))

    ranks.run(run)


@also_on_triton()
def test_a_world_of_one_rank(lone_rank):
    stored, fused = problem((5, 7), INDEX_OPTIONS), linear_problem((5, 7), ("ignored",))
    for layout in (OnMesh(lone_rank, [Shard(1)]), ClassShards(lone_rank)):
        check_loss("cross_entropy", stored, layout)
    check_loss("linear_cross_entropy", fused, OnMesh(lone_rank, [R], {"linear_weight": [Shard(0)]}))


def test_in_place_backward_makes_a_later_use_of_the_dtensor_raise(ranks):
    def run():
        logits = distribute(torch.randn(4, 6, requires_grad=True), mesh(2), [Shard(1)]).tanh()
        loss = sl.cross_entropy(logits, torch.arange(4), inplace_backward=True)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    ranks.run(run)


@pytest.mark.parametrize("rows", [5, 6, 9])
def test_uneven_nested_shards_on_a_flattened_mesh(ranks, rows):
    """torch's own gather is wrong here, so only local tensors are compared."""

    def run():
        grid, nested = mesh(2, 2, names=("outer", "inner")), [Shard(0), Shard(0)]
        grid._flatten()
        logits, target = torch.randn(rows, rows).double(), torch.randint(rows, (rows,))
        weight, token_weight = torch.rand(2, rows).double()
        call = {"input": logits.requires_grad_(), "token_weight": token_weight.requires_grad_()}
        expected = reference.cross_entropy(target=target, weight=weight, **call)
        expected.backward()
        for placed in (nested, [R, R], [Shard(0), Shard(1)]):
            input = distribute(logits, grid, placed)
            per_token = distribute(token_weight, grid, [R, R] if placed is nested else nested)
            others = [distribute(x, grid, nested) for x in (target, weight)]
            loss = sl.cross_entropy(input, *others, token_weight=per_token)
            loss.backward()
            reference.assert_near(loss.to_local(), expected)
            for ours, exact in ((input, logits), (per_token, token_weight)):
                part = distribute(exact.grad, grid, ours.placements).to_local()
                reference.assert_near(ours.grad.to_local(), part)

    ranks.run(run)
