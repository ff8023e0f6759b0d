"""The short path of `cross_entropy` and `nll_loss` must give the bits of the general one."""

import contextlib
import itertools
import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import shardloss as sl
from tests.support.problems import copied, distribute, problem
from tests.support.ranks import mesh
from tests.support.reference import whole

NAMES = ["cross_entropy", "nll_loss"]
DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
REDUCTIONS = ["mean", "sum", "none"]
OPTIONS = [(), ("ignored",), ("weight",), ("ignored", "weight")]


def general(wanted=True):
    """Under saved-tensor hooks, no step takes a shortcut, so it is all as on a GPU."""
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x)
    return hooks if wanted else contextlib.nullcontext()


def is_short(loss):
    return loss.grad_fn.name() == "_LossBackward"


def outcome(name, call, short, upstream=None):
    with general(not short):
        loss = getattr(sl, name)(**call)
    assert is_short(loss) == short
    result = whole(loss)
    if upstream is None:
        upstream = torch.linspace(-1.3, 2, result.numel()).view(result.shape)
    (gradient,) = torch.autograd.grad(result, call["input"], upstream.to(result.dtype))
    placements = [getattr(x, "placements", None) for x in (loss, gradient)]
    return (result.detach(), whole(gradient)), placements


def assert_same(name, call, short=True, upstream=None):
    ours, theirs = outcome(name, call, short, upstream), outcome(name, call, False, upstream)
    torch.testing.assert_close(ours[0], theirs[0], rtol=0, atol=0, equal_nan=True)
    assert ours[1] == theirs[1]


def extreme(options, reduction):
    """A confident row, ties, -inf classes, a large offset, and rows that are not finite."""
    call = problem((9, 8), options, reduction=reduction)
    logits, call["target"] = call["input"].detach(), torch.tensor([3, 1, 7, 2, 0, 5, 5, 4, 6])
    logits[0, 3], logits[1], logits[2, :6] = 60, 2, -math.inf
    logits[3] += 1e4
    yield copied(call)
    logits[5, 2], logits[6], logits[7, 1] = math.nan, -math.inf, math.inf
    logits[8, 6] = -math.inf
    yield copied(call)
    call["target"][5:] = -100
    yield copied(call)
    call["target"][:] = -100
    yield copied(call)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(1, 1), (32, 10), (3, 5, 17), (1, 50257), (256, 1000)], ids=str)
def test_the_bits_are_those_of_the_general_path(name, dtype, shape):
    for options, reduction in itertools.product(OPTIONS, REDUCTIONS):
        call = problem(shape, options, dtype=dtype, reduction=reduction)
        assert_same(name, call)
        assert_same(name, call | {"ignore_index": 0, "target": call["target"].clamp(min=0)})


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_extreme_rows(name, reduction):
    for call in [*extreme((), reduction), *extreme(("weight",), reduction)]:
        assert_same(name, call)
        if reduction == "none":
            for masked in (0, math.nan):
                upstream = torch.tensor([1.0] * 5 + [masked] * 4)
                assert_same(name, call, upstream=upstream)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "placements",
    [[Shard(0)], [Shard(1)], [Replicate()], [Shard(0), Shard(1)], [Shard(1), Shard(1)]],
    ids=str,
)
def test_ranks_may_take_different_paths(ranks, name, placements):
    def run():
        grid = mesh(4) if len(placements) == 1 else mesh(2, 2)
        for reduction, options in zip(REDUCTIONS * 2, OPTIONS, strict=False):
            # Some ranks hold nothing of the first, and so take the general path.
            shapes = [(3, 3), (13, 37)]
            calls = [problem(shape, options, reduction=reduction) for shape in shapes]
            for call in (*calls, *extreme(options, reduction)):
                call["input"] = distribute(call["input"], grid, placements)
                holds = call["input"].to_local().numel() > 0
                assert_same(name, call, holds)
            call["target"] = distribute(torch.arange(9) % 8, grid, [Shard(0)] * grid.ndim)
            assert_same(name, call, holds and dist.get_rank() % 2 == 0)

    ranks.run(run)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("general_ranks", [(), (1,), (0, 2, 3)], ids=str)
def test_a_bad_target_on_one_rank_raises_on_all(ranks, name, dim, general_ranks):
    def run():
        logits = distribute(torch.zeros(4, 8), mesh(4), [Shard(dim)])
        odd = dist.get_rank() == 1
        with general(dist.get_rank() in general_ranks):
            with pytest.raises(ValueError, match="target 8 is out of range"):
                getattr(sl, name)(logits, torch.tensor([0, 8 if odd else 1, 2, 3]))
            if dim == 1:
                with pytest.raises(ValueError, match="target differs between the ranks"):
                    getattr(sl, name)(logits, torch.tensor([0, 7 if odd else 1, 2, 3]))

    ranks.run(run)


def test_neutral_options_may_be_ints():
    assert is_short(sl.cross_entropy(**problem((4, 5)), temperature=1, label_smoothing=0, z_loss=0))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("upstream", [math.inf, math.nan, 0])
def test_an_ignored_token_gets_no_gradient_under_any_loss_scale(name, upstream):
    for options in (("ignored",), ("ignored", "weight")):
        call = problem((9, 8), options)
        (_, gradient), _ = outcome(name, call, True, torch.tensor(upstream))
        assert not gradient[call["target"] == -100].any()


def test_a_chosen_backend_is_used():
    with sl.use_backend("torch"):
        assert not is_short(sl.cross_entropy(**problem((4, 5))))


def test_pending_sums_take_the_general_path(ranks):
    def run():
        logits = distribute(torch.zeros(4, 8, requires_grad=True), mesh(4), [Partial()])
        assert not is_short(sl.cross_entropy(logits, torch.arange(4)))

    ranks.run(run)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_the_caller_may_change_the_targets_and_the_result_before_backward(name, reduction):
    call = problem((6, 5), reduction=reduction)
    (exact,) = torch.autograd.grad(2 * getattr(sl, name)(**call).sum(), call["input"])
    loss = getattr(sl, name)(**call).mul_(2)
    call["target"].zero_()
    assert torch.equal(*torch.autograd.grad(loss.sum(), call["input"]), exact)


def test_a_call_in_inference_mode_leaves_later_ones_differentiable():
    call = problem((23, 5))
    with torch.inference_mode():
        sl.cross_entropy(**call)
    assert_same("cross_entropy", call)


def test_a_traced_graph_serves_other_targets():
    logits, target = torch.randn(4, 6), torch.arange(4)
    graph = make_fx(lambda x, y: sl.cross_entropy(x, y))(logits, target)
    target[1] = -100
    assert torch.equal(graph(logits, target), sl.cross_entropy(logits, target))


def test_a_checkpoint_may_run_again_under_another_backend():
    logits, target = torch.randn(4, 6, requires_grad=True), torch.arange(4)
    with sl.use_backend("torch"):
        loss = checkpoint(sl.cross_entropy, logits, target, use_reentrant=False)
    exact = torch.autograd.grad(sl.cross_entropy(logits, target), logits)
    assert torch.equal(*torch.autograd.grad(loss, logits), *exact)
