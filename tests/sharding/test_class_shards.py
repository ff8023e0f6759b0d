import math

import pytest
import torch
import torch.distributed as dist

import shardloss as sl
from shardloss.kernels.token_contract import HEADER_SIZE
from tests.support.devices import also_on_triton
from tests.support.placing import ClassShards
from tests.support.problems import check_loss, problem
from tests.support.ranks import mesh
from tests.support.traffic import Traffic


def test_shards_in_any_order_on_a_device_mesh(ranks):
    def run():
        logits, target = torch.randn(5, 8), torch.randint(8, (5,))
        start = 2 * (3 - dist.get_rank())
        vocab = sl.Vocab(8, mesh(4), start)
        loss = sl.cross_entropy(logits[:, start : start + 2], target, vocab=vocab)
        torch.testing.assert_close(loss, torch.nn.functional.cross_entropy(logits, target))

    ranks.run(run)


@also_on_triton()
def test_smoothing_spreads_over_the_whole_vocabulary(ranks):
    def run():
        logits = torch.tensor([[0.5, 0.25, 0.125, 0.125]]).log().requires_grad_()
        call = {
            "input": logits,
            "target": torch.tensor([0]),
            "class_dim": 1,
            "label_smoothing": 0.1,
        }
        return check_loss("cross_entropy", call, ClassShards(mesh(2).get_group())).item()

    assert ranks.run(run) == pytest.approx([0.7798] * 4, abs=5e-5)


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_a_shard_of_minus_infinity_and_a_shard_with_nan(ranks, backend):
    def run():
        group = mesh(2).get_group()
        logits = torch.tensor([[0, 0, -math.inf, -math.inf]], requires_grad=True)
        call = {"input": logits, "target": torch.tensor([0]), "class_dim": 1}
        with sl.use_backend(backend):
            assert check_loss("cross_entropy", call, ClassShards(group)).item() == pytest.approx(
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


@also_on_triton()
@pytest.mark.parametrize("name", ["cross_entropy", "nll_loss"])
def test_uneven_and_empty_shards(ranks, name):
    call = problem((3, 5), ("weight", "ignored"))
    ranks.run(lambda: check_loss(name, call, ClassShards(mesh(4))).item())


def test_one_collective_forward_and_none_backward(ranks):
    def run():
        shard = torch.randn(64, 500, requires_grad=True)
        with Traffic() as traffic:
            sl.cross_entropy(shard, torch.arange(64), vocab=sl.Vocab(2000, mesh(4))).backward()
        assert traffic.sent == [("all_gather", HEADER_SIZE + 4 * 64)]

    ranks.run(run)
