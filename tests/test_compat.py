import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import loss_parallel

from shardloss.compat import loss_parallel_cross_entropy
from tests.support.placing import ClassShards, distribute
from tests.support.problems import check_loss, problem
from tests.support.ranks import mesh
from tests.support.traffic import Traffic


@pytest.mark.parametrize("shards", [2, 4])
@pytest.mark.parametrize("reduction", ["sum", "none"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("autocast", [False, True])
def test_the_bits_are_those_of_loss_parallel(ranks, shards, reduction, dtype, autocast):
    def run():
        with torch.autocast("cpu", enabled=autocast):
            compare()

    def compare():
        for classes, group in [(64, mesh(shards)), (1003, mesh(shards).get_group())]:
            call = problem((3, 11, classes), ("ignored",), dtype=dtype)
            upstream = torch.rand(33 if reduction == "none" else ()).to(dtype)
            stock = distribute(call["input"].flatten(0, 1), mesh(shards), [Shard(1)])
            with loss_parallel():
                theirs = F.cross_entropy(stock, call["target"].flatten(), reduction=reduction)
                theirs.to_local().backward(upstream)
            shard = stock.to_local().detach().view(3, 11, -1).requires_grad_()
            with Traffic() as forward:
                ours = loss_parallel_cross_entropy(shard, call["target"], group, classes, reduction)
            with Traffic() as backward:
                ours.backward(upstream.view(ours.shape))
            assert torch.equal(ours.view(theirs.shape), theirs.to_local())
            assert torch.equal(shard.grad.flatten(0, 1), stock.grad.to_local())
            assert (forward.kinds, backward.kinds) == (["all_reduce"] * 3, [])

    ranks.run(run)


@pytest.mark.parametrize("classes", [2, 5, 16])
def test_against_float64_with_uneven_and_empty_shards(ranks, classes):
    def compat(input, target, vocab, reduction, class_dim):
        return loss_parallel_cross_entropy(input, target, vocab.group, vocab.size, reduction)

    def run():
        call = problem((9, classes), ("ignored",), reduction="none", dtype=torch.float64)
        check_loss("cross_entropy", call, ClassShards(dist.group.WORLD), function=compat)

    ranks.run(run)


def test_bad_input_raises_on_every_rank(ranks):
    def run():
        odd = dist.get_rank() == 1
        for width, label in [(2, 8 if odd else 0), (3 if odd else 2, 0)]:
            with pytest.raises(
                ValueError, match="target 8|has 3 classes" if odd else "another rank"
            ):
                loss_parallel_cross_entropy(
                    torch.zeros(1, width), torch.tensor([label]), mesh(4), 8
                )
        with pytest.raises(ValueError, match="reduction must be one of"):
            loss_parallel_cross_entropy(torch.zeros(1, 2), torch.tensor([0]), mesh(4), 8, "mean")

    ranks.run(run)
