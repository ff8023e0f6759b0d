"""`LinearLogits` on real ranks."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import shardloss as sl
from shardloss.kernels.token_contract import HEADER_SIZE
from tests.support import reference
from tests.support.devices import also_on_triton, current_device
from tests.support.harness import check, expected
from tests.support.placing import OnMesh, distribute, place
from tests.support.problems import check_loss, linear_problem
from tests.support.ranks import mesh
from tests.support.reference import assert_near
from tests.support.traffic import Traffic

NAME = "linear_cross_entropy"
R, P = Replicate(), Partial()


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_tensor_parallel_collectives(ranks, reduction):
    def run():
        group = mesh(2).get_group()
        call = linear_problem((12, 16), reduction=reduction, workspace_bytes=4 * 80)
        call["target"][3:] = -100  # skipped tokens change no message
        shard = {"linear_weight": call["linear_weight"].chunk(2)[group.rank()]}
        plain = call | shard | {"vocab": sl.Vocab(16, group)}
        placed = call | {
            "input": distribute(call["input"], mesh(2), [R]),
            "linear_weight": distribute(call["linear_weight"], mesh(2), [Shard(0)]),
        }
        for sharded in (plain, placed):
            with Traffic() as traffic:
                sl.linear_cross_entropy(**sharded).sum().backward()
            gathers = [("all_gather", HEADER_SIZE + values) for values in (4 * 12, 3 * 4, 3 * 4)]
            assert traffic.sent == [*gathers, ("all_reduce", 12 * 6)]

    ranks.run(run)


def test_a_partial_hidden_gradient_sums_to_the_whole(ranks):
    def run():
        call = linear_problem((4, 16), features=8)
        _, (upstream,), gradients = expected(reference.linear_cross_entropy, call)
        call["linear_weight"] = call["linear_weight"].chunk(4)[dist.get_rank()]
        with Traffic() as traffic:
            loss = sl.linear_cross_entropy(
                **call, vocab=sl.Vocab(16, mesh(4)), hidden_grad="partial"
            )
            loss.backward(upstream.float())
        assert set(traffic.kinds) == {"all_gather"}
        dist.all_reduce(call["input"].grad)
        assert_near(call["input"].grad, gradients["input"])

    ranks.run(run)


@also_on_triton(shards=[2], tokens=[8])
@pytest.mark.parametrize("shards", [1, 2, 4])
@pytest.mark.parametrize(("tokens", "classes"), [(8, 400), (400, 8)])
def test_sequence_parallel_gathers_the_smaller_operand(ranks, shards, tokens, classes):
    def run():
        call = linear_problem((1, tokens, classes), workspace_bytes=None)
        with Traffic() as traffic:
            sharded = place(call) | {
                "input": distribute(call["input"], mesh(shards), [Shard(1)]),
                "linear_weight": distribute(call["linear_weight"], mesh(shards), [Shard(0)]),
            }
            sl.linear_cross_entropy(**sharded).backward()
        assert all(sent.elements <= HEADER_SIZE + 8 * 6 for sent in traffic.sent)
        assert traffic.kinds.count("reduce_scatter") == (shards > 1)
        check_loss(NAME, call, OnMesh(mesh(shards), [Shard(1)], {"linear_weight": [Shard(0)]}))

    ranks.run(run)


@also_on_triton()
def test_data_ranks_with_no_and_five_scored_tokens(ranks):
    def run():
        call = linear_problem((16, 16), workspace_bytes=4 * 80)
        call["target"][:11] = -100
        check_loss(NAME, call, OnMesh(mesh(2, 2), [Shard(0), R], {"linear_weight": [R, Shard(0)]}))

    ranks.run(run)


@also_on_triton(tensor_parallel=[True])
@pytest.mark.parametrize("tensor_parallel", [False, True])
def test_an_fsdp_weight_at_rest(ranks, tensor_parallel):
    def run():
        call = linear_problem((6, 16), ("bias", "ignored"))
        head, grid = torch.nn.Linear(6, 16).to(current_device()), mesh(2, 2, names=("dp", "tp"))
        head.load_state_dict({"weight": call["linear_weight"], "bias": call["linear_bias"]})
        if tensor_parallel:
            parallelize_module(head, grid["tp"], ColwiseParallel())
        fully_shard(head, mesh=grid["dp"])
        sharded = place(call) | {"linear_weight": head.weight, "linear_bias": head.bias}
        with pytest.raises(ValueError, match=r"ambiguous.*DTensor\.from_local"):
            sl.linear_cross_entropy(**sharded)
        placed = head.weight.device_mesh
        sharded["input"] = distribute(call["input"], placed, [Shard(0), R][: placed.ndim])
        check_loss(NAME, call, given=sharded)
        assert head.weight.grad.placements == head.weight.placements

    ranks.run(run)


def test_a_spatial_weight(ranks):
    def exact(input, linear_weight, target):
        return F.cross_entropy(torch.einsum("nf,cdf->ncd", input, linear_weight), target)

    def run():
        call = {"input": torch.randn(3, 6, requires_grad=True)}
        call["linear_weight"] = torch.randn(5, 2, 6, requires_grad=True)
        call["target"] = torch.randint(5, (3, 2))
        layout = OnMesh(mesh(2, 2), [Shard(0), R], {"linear_weight": [R, Shard(0)]})
        check(sl.linear_cross_entropy, exact, call, layout)

    ranks.run(run)


@pytest.mark.parametrize("fault", ["target 99 is out", "target differs", "bias|wrong shape"])
def test_a_fault_on_one_rank_raises_on_all(ranks, fault):
    def run():
        call = linear_problem((12, 4), ("bias",), workspace_bytes=200)
        call["target"][:8] = -100
        if dist.get_rank() == 1 and fault.startswith("target"):
            call["target"][:8] = 99 if "99" in fault else 0  # so it skips no token
        elif dist.get_rank() == 1:
            call["linear_bias"] = torch.zeros(3)
        with pytest.raises(ValueError, match=fault):
            sl.linear_cross_entropy(**call, vocab=sl.Vocab(16, mesh(4)))

    ranks.run(run)
