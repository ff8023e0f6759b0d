"""The checker's verdicts on a dp x cp x tp mesh of fake ranks, and its use on real ones."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardloss as sl
from shardloss.compat import loss_parallel_cross_entropy
from tests.support import reference
from tests.support.harness import expected
from tests.support.problems import problem
from tests.support.ranks import mesh
from tests.support.reference import assert_near

spmd = pytest.importorskip("spmd_types")

from spmd_types.checker import typecheck  # noqa: E402
from spmd_types.runtime import get_partition_spec  # noqa: E402

I, P, R, V, S = spmd.I, spmd.P, spmd.R, spmd.V, spmd.S  # noqa: E741


@pytest.fixture(scope="module")
def groups():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    grid = init_device_mesh("cpu", (2, 2, 2))
    yield [grid.get_group(axis) for axis in range(3)]
    dist.destroy_process_group()


@pytest.fixture
def typed(groups, monkeypatch):
    # A fake all-gather repeats this rank's bounds, which would be a fault.
    monkeypatch.setattr("shardloss.sharding.faults.Faults.settle", lambda self, result: result)

    def give(tensor, *types):
        spmd.assert_type(tensor, dict(zip(groups, types, strict=True)))
        return tensor

    return give


def logits():
    return torch.randn(2, 3, 4, requires_grad=True)


def labels():
    return torch.zeros(2, 3, dtype=torch.long)


LOSSES = {
    "cross_entropy": lambda x, t, v, r: sl.cross_entropy(x, t, class_dim=-1, vocab=v, reduction=r),
    "nll_loss": lambda x, t, v, r: sl.nll_loss(x, t, class_dim=-1, vocab=v, reduction=r),
    "compat": lambda x, t, v, r: loss_parallel_cross_entropy(x, t, v.group, v.size, r),
    "token_loss": lambda x, t, v, r: sl.token_loss(x, t, lambda s: s.logprob, vocab=v, reduction=r),
    "distillation": lambda x, t, v, r: sl.distillation_loss(
        x, x, token_weight=t, vocab=v, reduction=r
    ),
}


def types_of(tensor, groups):
    return [spmd.get_axis_local_type(tensor, group) for group in groups]


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("target_type", [I, R])
@pytest.mark.parametrize("local", [True, False])
def test_token_axes_carry_through(groups, typed, loss, target_type, local):
    x, t = typed(logits(), S(0), S(1), S(2)), typed(labels(), S(0), S(1), target_type)
    with typecheck(local=local):
        each, total = (LOSSES[loss](x, t, sl.Vocab(8, groups[2]), r) for r in ("none", "sum"))
    assert types_of(each, groups) == [V, V, I]
    assert get_partition_spec(each) == get_partition_spec(t)
    assert types_of(total, groups) == [P, P, I]


WRONG = {
    "targets not sharded": ((S(0), S(1), S(2)), (S(0), R, I), "is not sharded, but"),
    "swapped axes": ((S(0), S(1), S(2)), (S(1), S(0), I), "shard them alike"),
    "partial logits": ((S(0), P, S(2)), (S(0), R, I), "is partial"),
    "partial on the vocab axis": ((S(0), S(1), P), (S(0), S(1), I), "is partial"),
    "whole logits": ((S(0), S(1), R), (S(0), S(1), I), "must be sharded on its class dimension"),
    "tokens on the vocab axis": ((S(0), R, S(1)), (S(0), R, I), "sharded on its class dimension"),
    "targets on the vocab axis": ((S(0), R, S(2)), (S(0), R, S(1)), "invariant or replicated"),
}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("case", WRONG)
def test_wrong_layouts_are_rejected(groups, typed, loss, case):
    of_logits, of_labels, message = WRONG[case]
    x, t = typed(logits(), *of_logits), typed(labels(), *of_labels)
    with typecheck(local=False), pytest.raises(spmd.SpmdTypeError, match=message):
        LOSSES[loss](x, t, sl.Vocab(8, groups[2]), "sum")


@pytest.mark.parametrize("loss", LOSSES)
def test_an_undeclared_second_vocab_axis_is_rejected(groups, typed, loss):
    dp, cp, tp = groups
    x = logits()
    spec = spmd.PartitionSpec(dp, None, (cp, tp))
    spmd.assert_type(x, dict.fromkeys(groups, V), partition_spec=spec)
    t = typed(labels(), S(0), R, I)
    with typecheck(local=False), pytest.raises(spmd.SpmdTypeError, match="not the vocab's group"):
        LOSSES[loss](x, t, sl.Vocab(8, tp), "sum")


def test_means(groups, typed):
    x, t = typed(logits(), S(0), R, S(2)), typed(labels(), S(0), R, I)
    options = {"class_dim": -1, "vocab": sl.Vocab(8, groups[2])}
    with typecheck(local=False):
        mean = sl.GlobalMean(t, group=groups[0], grad_reduction="sum")
        assert types_of(sl.cross_entropy(x, t, normalizer=mean, **options), groups) == [P, R, I]
        with pytest.raises(spmd.SpmdTypeError, match="each rank's own mean"):
            sl.cross_entropy(x, t, **options)
    with typecheck(local=True):
        assert types_of(sl.cross_entropy(x, t, **options), groups) == [V, R, I]


@pytest.mark.parametrize(("hidden_grad", "right", "wrong"), [("reduce", I, R), ("partial", R, I)])
def test_linear_logits(groups, typed, hidden_grad, right, wrong):
    def loss(hidden_type, weight_type=R):
        hidden = typed(torch.randn(2, 3, 5, requires_grad=True), S(0), S(1), hidden_type)
        weight = typed(torch.randn(4, 5, requires_grad=True), weight_type, R, S(0))
        t = typed(labels(), S(0), S(1), I)
        options = {"vocab": sl.Vocab(8, groups[2]), "hidden_grad": hidden_grad, "reduction": "sum"}
        with typecheck(local=False):
            return sl.linear_cross_entropy(hidden, weight, t, **options)

    assert types_of(loss(right), groups) == [P, P, I]
    with pytest.raises(spmd.SpmdTypeError, match="hidden gets"):
        loss(wrong)
    with pytest.raises(spmd.SpmdTypeError, match="linear weight gets a partial gradient"):
        loss(right, I)


def test_token_stats_top_k_and_sequences(groups, typed):
    x, t = typed(logits(), S(0), S(1), S(2)), typed(labels(), S(0), S(1), I)
    parts = [typed(part, S(0), S(1), I) for part in (labels()[..., None], torch.zeros(2, 3, 1))]
    vocab = sl.Vocab(8, groups[2])
    with typecheck(local=False):
        stats = sl.token_stats(x, t, entropy=True, argmax=True, vocab=vocab)
        sums = sl.reduce_sequences(stats.logprob, group=groups[1], grad_reduction="sum")
        distilled = sl.distillation_loss(x, sl.TopK(*parts), vocab=vocab, reduction="sum")
    assert all(types_of(field, groups) == [V, V, I] for field in stats[:4])
    assert types_of(sums, groups) == [V, I, I]
    assert types_of(distilled, groups) == [P, P, I]


def test_an_untyped_target_is_rejected_in_strict_mode(groups, typed):
    x, t = typed(logits(), S(0), S(1), S(2)), labels()
    with typecheck(), pytest.raises(spmd.SpmdTypeError, match="target has no type"):
        LOSSES["cross_entropy"](x, t, sl.Vocab(8, groups[2]), "sum")


def test_loss_and_gradient_under_the_checker_on_real_ranks(ranks):
    def run():
        dp, tp = (mesh(2, 2).get_group(axis) for axis in (0, 1))
        call = problem((4, 7), ("ignored", "label_smoothing"), reduction="sum")
        answer, (upstream,), gradients = expected(reference.cross_entropy, call)
        shard = call["input"].detach().chunk(2)[dp.rank()].chunk(2, 1)[tp.rank()].requires_grad_()
        target = call["target"].chunk(2)[dp.rank()]
        with typecheck(local=False):
            spmd.assert_type(shard, {dp: spmd.S(0), tp: spmd.S(1)})
            spmd.assert_type(target, {dp: spmd.S(0), tp: spmd.I})
            local = {"input": shard, "target": target, "vocab": sl.Vocab(7, tp)}
            loss = spmd.all_reduce(sl.cross_entropy(**call | local), dp, src=spmd.P, dst=spmd.I)
            loss.backward()
        assert_near(loss, answer)
        gradient = gradients["input"].chunk(2)[dp.rank()].chunk(2, 1)[tp.rank()]
        assert_near(shard.grad, gradient / upstream)

    ranks.run(run)
