"""Every collective, on a real group of one rank: NCCL on a GPU, which allows one card no more."""

import sys

import pytest
import torch
from torch.distributed.tensor import Shard

import shardloss as sl
from shardloss import _private
from shardloss.compat import loss_parallel_cross_entropy
from shardloss.sharding import collectives, dtensors
from tests.gpu.steps import make_batch, redraw
from tests.support import reference
from tests.support.devices import also_on_triton, only_on_triton
from tests.support.harness import check
from tests.support.placing import ClassShards, OnMesh
from tests.support.problems import check_loss, linear_problem, problem
from tests.support.traffic import Traffic


@pytest.fixture
def grid(lone_rank, monkeypatch):
    """Its rank exchanges with itself. shardloss would otherwise send a group of one nothing."""
    stock = dtensors.axes_of_group
    for name, module in list(sys.modules.items()):
        if name.startswith("shardloss.") and getattr(module, "axes_of_group", None) is stock:
            monkeypatch.setattr(
                module, "axes_of_group", lambda x: (collectives.Axis(x.group_name, 1, (0,)),)
            )
    return lone_rank


def stored(grid):
    check_loss("cross_entropy", problem((4, 131), ("ignored", "z_loss")), ClassShards(grid))


def fused(grid):
    call = linear_problem((4, 131), workspace_bytes=1500)
    check_loss("linear_cross_entropy", call, ClassShards(grid))


def support(grid):
    def ours(input, linear_weight, target, vocab, **_):
        layer = sl.LinearLogits(input, linear_weight)
        support = torch.arange(7, device=target.device).expand(4, 7)
        return -sl.token_stats(layer, target, support=support, vocab=vocab).logprob.mean()

    check_loss("linear_cross_entropy", linear_problem((4, 7)), ClassShards(grid), ours)


def spatial(grid):
    def ours(input, linear_weight, target, vocab, **_):
        return sl.linear_cross_entropy(input, linear_weight[:, None], target[:, None], vocab=vocab)

    check_loss("linear_cross_entropy", linear_problem((4, 7)), ClassShards(grid), ours)


def token_shards(grid):
    check_loss("cross_entropy", problem((4, 7), ("ignored",)), OnMesh(grid, [Shard(0)]))


def compat(grid):
    def ours(input, target, **_):
        return loss_parallel_cross_entropy(input, target, grid, 7)

    check_loss("cross_entropy", problem((4, 7), reduction="sum"), function=ours)


def global_mean(grid):
    call = problem((4, 7), ("ignored",))
    mean = sl.GlobalMean(call["target"], group=grid, grad_reduction="mean")  # counted on the host
    loss = check_loss("cross_entropy", call, given={"normalizer": mean})
    reference.assert_near(mean.value(), loss.cpu().double())


def deferred_mean(grid):
    logits = torch.zeros(4, 2, device=grid.device_type, requires_grad=True)
    mean = sl.DeferredMean(group=grid, grad_reduction="mean")
    sl.nll_loss(logits, logits.new_zeros(4).long(), normalizer=mean).backward()
    mean.scale_gradients([logits])
    assert logits.grad.tolist() == [[-0.25, 0]] * 4


def sequences(grid):
    call = {"values": torch.randn(3, 5, requires_grad=True)}
    options = {"group": grid, "grad_reduction": "sum"}
    check(lambda values: sl.reduce_sequences(values, **options), lambda values: values.sum(1), call)


USES = {
    stored: {"all_gather"},
    fused: {"all_gather", "all_reduce"},
    support: {"all_gather", "all_reduce"},
    spatial: {"all_gather", "all_reduce"},
    token_shards: {"all_reduce"},
    compat: {"all_reduce"},
    global_mean: {"all_reduce"},
    deferred_mean: {"all_reduce"},
    sequences: {"all_reduce"},
}


@also_on_triton()
@pytest.mark.parametrize("use", USES)
def test_a_use_is_exact_through_the_groups_own_backend(grid, device, use):
    with Traffic() as traffic:
        use(grid)
    assert (set(traffic.kinds), set(traffic.devices)) == (USES[use], {device})
    backend = _private.collectives.backend_of(grid.get_group().group_name, device)
    assert backend == ("nccl" if device == "cuda" else "gloo")


@only_on_triton
def test_a_graph_replays_a_class_shards_collectives(grid, device):
    if device != "cuda":
        pytest.skip("needs a GPU")
    batch, graph, stream = make_batch(device), torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def step(vocab):
        loss = sl.linear_cross_entropy(batch.hidden, batch.weight, batch.target, vocab=vocab)
        return loss.detach(), *torch.autograd.grad(loss, (batch.hidden, batch.weight))

    vocab = sl.Vocab(len(batch.weight), grid)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(vocab)  # compiles, and makes the communicator
    with torch.cuda.graph(graph, stream=stream):
        results = step(vocab)
    redraw(batch, 0.5)
    graph.replay()
    for replayed, expected in zip(results, step(None), strict=True):
        reference.assert_near(replayed, expected.cpu().double())
    graph.reset()  # NCCL cannot end a group that a graph still uses
