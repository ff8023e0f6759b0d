"""torch.compile with inductor and ``fullgraph=True``."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import shardloss as sl
from shardloss.compat import loss_parallel_cross_entropy
from tests.support import reference
from tests.support.placing import ClassShards, OnMesh
from tests.support.problems import OPTIONS, check_loss, linear_problem, problem
from tests.support.ranks import mesh
from tests.support.reference import assert_near

INDEX_OPTIONS = set(OPTIONS) - {"probabilities", "normalizer", "learned"}
# Every rank compiles on two cores, so inductor runs on a few cases and the rest stop before it.
TRACED = "aot_eager"


def compiled(function, backend="inductor", compiles=1, **options):
    """`function` in one graph. After its first `compiles` calls, a recompile is an error."""
    torch.compiler.reset()
    graph, calls = (
        torch.compile(function, backend=backend, fullgraph=True, **options),
        itertools.count(),
    )

    def call(*args, **kwargs):
        with torch.compiler.set_stance(
            "default" if next(calls) < compiles else "fail_on_recompile"
        ):
            return graph(*args, **kwargs)

    return call


def on_two_ranks(ranks, function):
    """Compiling costs each rank seconds, so the other pair sits out."""
    ranks.run(lambda: function(mesh(2)) if mesh(2).get_rank() < 2 else None)


def test_new_masks_and_token_counts_do_not_recompile():
    loss = compiled(sl.cross_entropy, dynamic=True)
    for seed, tokens in enumerate([6, 6, 9, 20]):
        check_loss("cross_entropy", problem((tokens, 33), INDEX_OPTIONS, seed=seed), function=loss)
    bad = problem((6, 33), INDEX_OPTIONS)
    with pytest.raises(ValueError, match="target 99 is out of range"):
        loss(**bad | {"target": torch.full((6,), 99)})


@pytest.mark.parametrize(("reduction", "backend"), [("mean", "inductor"), ("none", TRACED)])
def test_linear_logits(reduction, backend):
    loss = compiled(sl.linear_cross_entropy, backend, dynamic=True)
    for seed, tokens in enumerate([7, 12]):
        options = {*INDEX_OPTIONS, "bias"}
        call = linear_problem((tokens, 33), options, reduction=reduction, seed=seed)
        check_loss("linear_cross_entropy", call, function=loss)


@pytest.mark.parametrize("name", ["cross_entropy", "nll_loss"])
def test_spatial_input(name):
    options = OPTIONS if name == "cross_entropy" else ("weight", "ignored")
    call = problem((2, 5, 3), options, class_dim=1, reduction="none")
    check_loss(name, call, function=compiled(getattr(sl, name), TRACED))


@pytest.mark.parametrize("kind", ["group", "dtensor"])
def test_class_shards_with_a_warm_cache_shared_by_ranks(ranks, kind):
    def run(grid):
        from torch._dynamo.utils import counters  # this rank's, not a pickled copy

        for _ in ("perhaps cold", "warm"):
            counters.clear()
            loss = compiled(sl.cross_entropy)
            for seed in range(2):
                call = problem((6, 16), ("ignored",), seed=seed)  # shards of one shape
                if kind == "group":
                    check_loss("cross_entropy", call, ClassShards(grid.get_group()), function=loss)
                else:
                    check_loss("cross_entropy", call, OnMesh(grid, [Shard(1)]), function=loss)
            dist.barrier(grid.get_group())
        assert counters["inductor"]["fxgraph_cache_hit"]

    on_two_ranks(ranks, run)


@pytest.mark.parametrize(
    ("name", "reduction"),
    [("cross_entropy", "mean"), ("cross_entropy", "none"), ("nll_loss", "sum")],
)
def test_uneven_token_shards(ranks, name, reduction):
    def run(grid):
        loss = compiled(getattr(sl, name), TRACED)
        for seed in range(2):
            call = problem((5, 7), ("ignored", "weight"), reduction=reduction, seed=seed)
            check_loss(name, call, OnMesh(grid, [Shard(0)]), function=loss)

    on_two_ranks(ranks, run)


@pytest.mark.parametrize("kind", ["group", "dtensor"])
def test_sharded_dynamic_token_counts(ranks, kind):
    def run(grid):
        loss = compiled(sl.cross_entropy, TRACED, compiles=2)
        for tokens in (6, 10, 14, 22):  # the second compile makes the count dynamic
            call = problem((tokens, 7), ("ignored",))
            if kind == "group":
                check_loss("cross_entropy", call, ClassShards(grid.get_group()), function=loss)
            else:
                check_loss(
                    "cross_entropy", call, OnMesh(grid, [Shard(0)], {"target": [Shard(0)]}), loss
                )

    on_two_ranks(ranks, run)


@pytest.mark.parametrize(
    ("reduction", "hidden"), [("none", None), ("mean", Replicate()), ("sum", Shard(0))], ids=str
)
def test_sharded_linear_logits(ranks, reduction, hidden):
    def run(grid):
        name, loss = "linear_cross_entropy", compiled(sl.linear_cross_entropy, TRACED)
        call = linear_problem(
            (6, 15), ("ignored", "bias"), reduction=reduction, workspace_bytes=200
        )
        if hidden is None:
            check_loss(name, call, ClassShards(grid.get_group()), function=loss)
        else:
            check_loss(name, call, OnMesh(grid, [hidden], {"linear_weight": [Shard(0)]}), loss)

    on_two_ranks(ranks, run)


def test_compat_on_a_device_mesh(ranks):
    def run(grid):
        loss = compiled(
            lambda input, target, **_: loss_parallel_cross_entropy(input, target, grid, 7), TRACED
        )
        call = problem((6, 7), ("ignored",), reduction="sum")
        check_loss("cross_entropy", call, ClassShards(grid.get_group()), function=loss)

    on_two_ranks(ranks, run)


@pytest.mark.parametrize("checkpointed", ["no", "inside", "outside"])
def test_global_mean(checkpointed):
    def step(logits, target, mean):
        return sl.cross_entropy(logits.tanh(), target, normalizer=mean)

    def inside(*args):
        return checkpoint(step, *args, use_reentrant=False)

    loss = compiled(
        inside if checkpointed == "inside" else step,
        "inductor" if checkpointed == "inside" else TRACED,
    )
    for seed in range(2):
        call = problem((8, 5), ("ignored",), seed=seed)
        exact = reference.double(call["input"])
        answer = reference.cross_entropy(exact.tanh(), call["target"])
        answer.backward()
        mean = sl.GlobalMean(call["target"].chunk(2))
        for args in zip(call["input"].chunk(2), call["target"].chunk(2), strict=True):
            if checkpointed == "outside":
                checkpoint(loss, *args, mean, use_reentrant=False).backward()
            else:
                loss(*args, mean).backward()
        assert_near(mean.value(), answer)
        assert_near(call["input"].grad, exact.grad)


def _post_training(hidden, weight, teacher, target):
    fused, logits = sl.LinearLogits(hidden, weight), hidden @ weight.T
    stats = sl.token_stats(fused, target, entropy=True, argmax=True)
    top = teacher.topk(3)
    return (
        sl.reduce_sequences(stats.logprob + stats.entropy, reduction="mean")
        + sl.token_loss(fused, target, lambda s, w: s.logprob * w, hidden[:, 0])
        + sl.distillation_loss(logits, teacher, divergence="jsd", temperature=2)
        + sl.distillation_loss(fused, sl.TopK(top.indices, top.values))
        + sl.nll_loss(logits, target)
    )


def _post_training_inputs():
    operands = [torch.randn(size, requires_grad=True) for size in [(6, 4), (9, 4)]]
    return (*operands, torch.randn(6, 9), torch.tensor([0, 1, -100, 3, 4, 8]))


def test_post_training_losses():
    args = _post_training_inputs()
    losses = [function(*args) for function in (compiled(_post_training, TRACED), _post_training)]
    torch.testing.assert_close(*[(loss, torch.autograd.grad(loss, args[:2])) for loss in losses])


def test_fused_distillation():
    def loss(hidden, weight, teacher, _):
        return sl.distillation_loss(sl.LinearLogits(hidden, weight), teacher)

    args = _post_training_inputs()
    losses = [function(*args) for function in (compiled(loss, TRACED), loss)]
    torch.testing.assert_close(*[(loss, torch.autograd.grad(loss, args[:2])) for loss in losses])


class _Calls(TorchDispatchMode):
    """Keeps the arguments of the first call to each op of ours."""

    def __init__(self):
        super().__init__()
        self.first = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "shardloss":
            self.first.setdefault(
                op, tree_map_only(torch.Tensor, lambda x: x.detach().clone(), args)
            )
        return op(*args, **(kwargs or {}))


def test_every_op_passes_opcheck(ranks):
    def run():
        from shardloss import _private
        from shardloss.means import loops
        from shardloss.patching import ctc

        args = _post_training_inputs()
        with _Calls() as calls, pytest.MonkeyPatch.context() as patch:
            _post_training(*args).backward()
            sl.distillation_loss(sl.LinearLogits(*args[:2]), args[2])
            options = {"vocab": sl.Vocab(18, mesh(2)), "normalizer": sl.GlobalMean(args[3])}
            sl.cross_entropy(args[2].requires_grad_(), args[3], **options).backward()
            sl.cross_entropy(args[2] * 1, args[3], z_loss=0.1, inplace_backward=True).backward()
            sl.top_k(args[2], 3)
            kept = sl.token_stats(sl.LinearLogits(*args[:2]), args[3], support=args[3][:, None] % 9)
            kept.logprob.sum().backward()
            loops.corrected_in_graph(torch.ones((), requires_grad=True), 2.0).backward()
            lengths = torch.tensor([5, 4]), torch.tensor([2, 1])
            ctc._losses_and_gradient(
                torch.randn(5, 2, 3).log_softmax(-1), torch.ones(2, 2).long(), *lengths, 0, False
            )
            patch.setattr(
                _private.compiler, "is_traced", lambda tensor: True
            )  # so each pass runs as an op
            # These logits fill the buffer that keeps them, whose padding would hold anything.
            sl.linear_cross_entropy(args[0], args[1].repeat(8, 1)[:64], args[3] % 9, z_loss=0.1)
            sl.linear_cross_entropy(*args[:2], args[3], reduction="none").sum().backward()
        names = [name for name in torch._C._dispatch_get_all_op_names() if "shardloss::" in name]
        names = [name for name in names if "." not in name]  # an overload shares its op's code
        assert sorted(op.name() for op in calls.first) == sorted(names)
        for op, example in list(calls.first.items())[dist.get_rank() :: 4]:
            torch.library.opcheck(op, tuple(example))

    ranks.run(run)


@pytest.mark.xfail(torch.__version__ < "2.12", reason="Dynamo cannot rebuild a replaced NamedTuple")
@pytest.mark.parametrize("fused", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_token_function_may_break_the_graph(fused):
    def fn(stats):
        torch._dynamo.graph_break()
        return -stats.logprob

    def loss(hidden, weight, _, target):
        logits = sl.LinearLogits(hidden, weight) if fused else hidden @ weight.T
        return sl.token_loss(logits, target, fn)

    args = _post_training_inputs()
    losses = [function(*args) for function in (torch.compile(loss, backend="eager"), loss)]
    torch.testing.assert_close(*[(loss, torch.autograd.grad(loss, args[:2])) for loss in losses])
