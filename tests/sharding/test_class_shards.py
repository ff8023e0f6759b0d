import math

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

import shardloss as sl
from tests.support.problems import NLL_OPTIONS, OPTIONS, check_class_shards, problem
from tests.support.ranks import mesh
from tests.support.traffic import Traffic


@given(
    name=st.sampled_from(["cross_entropy", "cross_entropy", "nll_loss"]),
    classes=st.sampled_from([1, 2, 3, 7, 16, 41]),
    cuts=st.none() | st.lists(st.integers(0, 41), min_size=3, max_size=3),
    shards=st.sampled_from([2, 4]),
    options=st.sets(st.sampled_from(OPTIONS)),
    dtype=st.sampled_from([torch.float64, torch.float32, torch.bfloat16, torch.float16]),
    reduction=st.sampled_from(["mean", "sum", "none"]),
    backend=st.sampled_from(["torch", "numba"]),
    seed=st.integers(0, 999),
)
def test_any_bounds_and_options(
    ranks, name, classes, cuts, shards, options, dtype, reduction, backend, seed
):
    bounds = cuts and [0, *sorted(cut % (classes + 1) for cut in cuts[: shards - 1]), classes]
    options = options & set(NLL_OPTIONS) if name == "nll_loss" else options

    def run():
        call = problem((2, 3, classes), options, dtype=dtype, reduction=reduction, seed=seed)
        with sl.use_backend(backend):
            loss = check_class_shards(name, call, mesh(shards).get_group(), bounds)
        return loss.detach().numpy().tobytes()

    assert len(set(ranks.run(run))) == 1, "all ranks hold the same bits"


def test_shards_in_any_order_on_a_device_mesh(ranks):
    def run():
        logits, target = torch.randn(5, 8), torch.randint(8, (5,))
        start = 2 * (3 - dist.get_rank())
        vocab = sl.Vocab(8, mesh(4), start)
        loss = sl.cross_entropy(logits[:, start : start + 2], target, vocab=vocab)
        torch.testing.assert_close(loss, torch.nn.functional.cross_entropy(logits, target))

    ranks.run(run)


def test_smoothing_spreads_over_the_whole_vocabulary(ranks):
    def run():
        logits = torch.tensor([[0.5, 0.25, 0.125, 0.125]]).log().requires_grad_()
        call = {
            "input": logits,
            "target": torch.tensor([0]),
            "class_dim": 1,
            "label_smoothing": 0.1,
        }
        return check_class_shards("cross_entropy", call, mesh(2).get_group()).item()

    assert ranks.run(run) == pytest.approx([0.7798] * 4, abs=5e-5)


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_a_shard_of_minus_infinity_and_a_shard_with_nan(ranks, backend):
    def run():
        group = mesh(2).get_group()
        logits = torch.tensor([[0, 0, -math.inf, -math.inf]], requires_grad=True)
        call = {"input": logits, "target": torch.tensor([0]), "class_dim": 1}
        with sl.use_backend(backend):
            assert check_class_shards("cross_entropy", call, group).item() == pytest.approx(
                math.log(2)
            )
            for poisoned in ([math.nan], [math.nan, -math.inf], [-math.inf, math.nan]):
                shard = torch.tensor([poisoned if group.rank() else [0.0, 0.0]])
                vocab = sl.Vocab(2 + len(poisoned), group)
                assert sl.cross_entropy(shard, torch.tensor([0]), vocab=vocab).isnan()

    ranks.run(run)


def test_a_confident_token_keeps_its_precision_across_shards(ranks):
    def run():
        shard = torch.zeros(1, 5)
        shard[0, 0] = 40.0 * (dist.get_rank() == 2)
        return sl.cross_entropy(shard, torch.tensor([10]), vocab=sl.Vocab(20, mesh(4))).item()

    assert ranks.run(run) == pytest.approx([19 * math.exp(-40)] * 4, rel=1e-5, abs=0)


def test_one_collective_forward_and_none_backward(ranks):
    def run():
        shard = torch.randn(64, 500, requires_grad=True)
        with Traffic() as traffic:
            sl.cross_entropy(shard, torch.arange(64), vocab=sl.Vocab(2000, mesh(4))).backward()
        assert traffic.sent == [("all_gather", 8 + 3 * 64)]

    ranks.run(run)
