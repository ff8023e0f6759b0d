"""One class shard makes another plan, or gets bad input. All raise, and stay in step."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard
from torch.utils.checkpoint import checkpoint

import shardloss as sl
from tests.support.devices import half_operands
from tests.support.placing import ClassShards, OnMesh, place
from tests.support.problems import check_loss, linear_problem
from tests.support.ranks import mesh
from tests.support.traffic import Traffic

NAME = "linear_cross_entropy"
ELSEWHERE = "another rank got an argument"


def is_odd():
    return dist.get_rank() % 2 == 1


def shard(options=(), shape=(12, 10), **settings):
    return place(linear_problem(shape, options, **settings), ClassShards(mesh(2)))


def in_step():
    check_loss(
        NAME, linear_problem((12, 10), ("ignored",), workspace_bytes=200), ClassShards(mesh(2))
    )


def test_only_one_skips_ignored_tokens(ranks):
    def run():
        hidden, weight = torch.tensor([[1.0], [2.0]]), torch.tensor([[-1.0 if is_odd() else 1.0]])

        def loss(skip):
            logits = sl.LinearLogits(hidden, weight, skip_ignored=skip)
            return sl.cross_entropy(logits, torch.tensor([-100, 1]), vocab=sl.Vocab(2, mesh(2)))

        with pytest.raises(ValueError, match="pass the same skip_ignored"):
            loss(is_odd())
        assert [loss(skip).item() for skip in (False, True)] == pytest.approx([4.01815] * 2)

    ranks.run(run)


def _token_loss(input, linear_weight, target, vocab, workspace_bytes, fn=None, **options):
    logits = sl.LinearLogits(input, linear_weight, workspace_bytes=workspace_bytes)
    fn, reduction = fn or (lambda stats: -stats.logprob), options["reduction"]
    return sl.token_loss(logits, target, fn, vocab=vocab, reduction=reduction)


def _autocast():
    with half_operands(), torch.autocast("cpu", enabled=is_odd()):
        return sl.linear_cross_entropy(**shard())


def _learned_probabilities():
    call = shard(("probabilities",))
    call["target"].requires_grad_(is_odd())
    return sl.linear_cross_entropy(**call)


PLANS = {
    "autocast": (_autocast, "autocast"),
    "learned probabilities": (_learned_probabilities, "learn probability targets on all"),
    "workspace": (
        lambda: sl.linear_cross_entropy(**shard(workspace_bytes=200 if is_odd() else 10**6)),
        "different chunks.*workspace_bytes",
    ),
    "workspace, with a frozen head": (
        lambda: sl.linear_cross_entropy(
            **shard(reduction="none", workspace_bytes=200 if is_odd() else 10**6)
            | {"linear_weight": torch.ones(5, 6)}
        ),
        "different chunks",
    ),
    "features": (
        lambda: sl.linear_cross_entropy(**shard(features=6 + is_odd())),
        "number of hidden features differs",
    ),
}


@pytest.mark.parametrize("name", PLANS)
def test_another_plan(ranks, name):
    def run():
        loss, message = PLANS[name]
        with pytest.raises(ValueError, match=message), Traffic() as traffic:
            loss()
        assert traffic.kinds == ["all_gather"]
        in_step()

    ranks.run(run)


def test_only_one_is_compiled(ranks):
    def run():
        torch.compiler.reset()
        call, compiled = (
            shard(workspace_bytes=10**6),
            torch.compile(_token_loss, backend="eager", fullgraph=True),
        )
        if dist.get_rank() < 2:  # compiling costs each rank seconds
            with pytest.raises(ValueError, match=r"autocast and torch\.compile"):
                (compiled if is_odd() else _token_loss)(**call)
        in_step()

    ranks.run(run)


def test_another_workspace_that_gives_the_same_chunks_is_exact(ranks):
    def run():
        call = linear_problem((12, 10), ("ignored",), workspace_bytes=10**6 * (1 + is_odd()))
        check_loss(NAME, call, ClassShards(mesh(2)))

    ranks.run(run)


# What the odd rank alone passes, and its own error.
BAD = [
    ({"linear_weight": torch.ones(5, 7)}, ValueError, r"weight has shape \(5, 7\)"),
    ({"linear_weight": torch.ones(5, 6).double()}, TypeError, "must share a dtype"),
    ({"linear_weight": torch.ones(5, 6, device="meta")}, ValueError, "layer is on meta"),
    ({"normalizer": 0}, ValueError, "normalizer must be positive"),
    ({"temperature": 0}, ValueError, "temperature must be positive"),
    ({"z_loss": -1}, ValueError, "z_loss must be at least 0"),
    ({"token_weight": [1]}, TypeError, "token_weight must be a Tensor"),
    ({"weight": torch.ones(10, requires_grad=True)}, ValueError, "weight requires grad"),
]


def raises(error, message, elsewhere=ELSEWHERE):
    own = pytest.raises(error, match=message)
    return own if is_odd() else pytest.raises(ValueError, match=elsewhere)


@pytest.mark.parametrize("workspace_bytes", [200, 10**6])
def test_a_bad_argument(ranks, workspace_bytes):
    def run():
        for change, error, message in BAD:
            call = shard(("ignored", "normalizer"), workspace_bytes=workspace_bytes)
            with raises(error, message):
                sl.linear_cross_entropy(**call | (change if is_odd() else {}))
        in_step()

    ranks.run(run)


def test_other_token_shards_hear_of_a_bad_normalizer(ranks):
    def run():
        layout = OnMesh(
            mesh(2, 2), [Shard(0), Replicate()], {"linear_weight": [Replicate(), Shard(0)]}
        )
        call = place(linear_problem((12, 10), workspace_bytes=200), layout)
        with pytest.raises(ValueError, match="another rank" if dist.get_rank() else "normalizer"):
            sl.linear_cross_entropy(**call, normalizer=5 if dist.get_rank() else 0)
        in_step()

    ranks.run(run)


@pytest.mark.parametrize("fused", [False, True])
def test_a_bad_k_or_learned_temperature(ranks, fused):
    def run():
        call = shard(workspace_bytes=200)
        hidden, weight, vocab = call["input"], call["linear_weight"], call["vocab"]
        logits = (
            sl.LinearLogits(hidden, weight, workspace_bytes=200) if fused else hidden @ weight.T
        )
        for k, message in ((11, "k is 11"), (0, "k must be at least 1")):
            with raises(ValueError, message):
                sl.top_k(logits, k if is_odd() else 3, vocab=vocab)
        options = {"temperature": torch.tensor(2.0, requires_grad=is_odd()), "vocab": vocab}
        with raises(ValueError, "temperature requires grad"):
            sl.token_stats(logits, entropy=True, **options)
        with raises(ValueError, "temperature requires grad"):
            sl.distillation_loss(logits, torch.ones(12, 5), **options)
        in_step()

    ranks.run(run)


def _raising(when):
    def fn(stats):
        if is_odd() and when(stats):
            raise KeyError("advantage")
        return -stats.logprob

    return fn


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("workspace_bytes", [200, 10**6])
def test_a_function_that_raises(ranks, reduction, workspace_bytes):
    def run():
        call = shard(workspace_bytes=workspace_bytes, reduction=reduction)
        fn = _raising(lambda stats: True)
        with raises(KeyError, "advantage", "fn raises on only some"):
            _token_loss(**call, fn=fn)
        with raises(KeyError, "advantage", "fn raises on only some"):
            sl.token_loss(torch.ones(12, 5), call["target"], fn, vocab=call["vocab"])
        in_step()

    ranks.run(run)


def test_a_function_that_raises_only_on_values(ranks):
    def run():
        fn = _raising(lambda stats: (stats.logprob < 0).any())
        with raises(KeyError, "advantage"):  # the next chunk's message tells the others
            _token_loss(**shard(workspace_bytes=200), fn=fn)
        call = shard(workspace_bytes=10**6)
        with pytest.raises(KeyError) if is_odd() else contextlib.nullcontext():
            _token_loss(**call, fn=fn).backward()
        assert is_odd() or call["input"].grad.isnan().all()  # no message was left
        in_step()

    ranks.run(run)


def test_a_function_need_not_take_an_empty_batch(ranks):
    def run():
        call = shard()
        logits, target, vocab = torch.ones(12, 5), call["target"], call["vocab"]

        def fn(stats):
            assert stats.logprob.max() <= 0
            return -stats.logprob

        found = sl.token_loss(logits, target, fn, vocab=vocab)
        torch.testing.assert_close(found, torch.tensor(10.0).log())

    ranks.run(run)


def test_trying_a_function_adds_nothing_to_a_checkpoint(ranks):
    def run():
        call, gain = shard(), torch.tensor(2.0, requires_grad=True)

        def loss(logits):
            options = {"fn": lambda stats: -gain * stats.logprob, "vocab": call["vocab"]}
            return sl.token_loss(logits, call["target"], **options)

        checkpoint(loss, torch.ones(12, 5, requires_grad=True), use_reentrant=False).backward()
        torch.testing.assert_close(gain.grad, torch.tensor(10.0).log())

    ranks.run(run)


def test_a_device_asserts_before_it_sends_a_second_message(ranks):
    def run():
        hidden, weight = (torch.empty(n, 6, device="meta", requires_grad=True) for n in (12, 5))
        target = torch.empty(12, dtype=torch.long, device="meta")
        options = {"vocab": sl.Vocab(10, mesh(2)), "workspace_bytes": 200}
        # On the meta device an op has only shapes, so this looks at the ops themselves.
        with _Ops() as seen:
            sl.linear_cross_entropy(hidden, weight, target, **options)
        names = [x for x in seen.names if x.startswith(("all_", "raise"))]
        assert names[:3] == ["all_gather_into_tensor", "raise_fault", "all_reduce_"]

    ranks.run(run)


class _Ops(Traffic):
    names = ()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names += (function.overloadpacket.__name__,)
        return super().__torch_dispatch__(function, types, args, kwargs)
