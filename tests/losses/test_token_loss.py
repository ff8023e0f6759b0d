import contextlib
import functools
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Shard
from torch.utils.checkpoint import checkpoint

import shardloss as sl
from shardloss.losses import mixing
from tests.support import reference
from tests.support.devices import also_on_triton
from tests.support.heads import LAYOUTS, check_head, computed, described, entropy_of, head
from tests.support.placing import distribute
from tests.support.ranks import mesh
from tests.support.reference import assert_near
from tests.support.traffic import Traffic

SHAPE = (3, 5, 11)


def clipped_policy(stats, old_logprob, advantage, bonus, clip):
    ratio = (stats.logprob - old_logprob).exp()
    gain = torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)
    return -gain - bonus * stats.entropy + 0.01 * stats.logsumexp**2


def picked(logits, target):
    return logits.log_softmax(-1).gather(-1, target.clamp(min=0)[..., None])[..., 0]


def check(fused, reduction, layout=None, token_loss=sl.token_loss):
    call, target = head(SHAPE, fused), torch.randint(SHAPE[-1], SHAPE[:-1])
    target[torch.rand(target.shape) < 0.3] = -100
    scored, weights = target >= 0, torch.rand(target.shape)
    old = picked(computed(dict(call)).detach() / 0.8, target) + 0.3 * torch.randn(target.shape)
    call |= {"target": target, "token_weight": weights, "old": old.where(scored, math.nan)}
    call["advantage"] = torch.randn(3, 1, requires_grad=True)
    call["bonus"] = torch.tensor(0.1, requires_grad=True)

    def ours(logits, target, old, advantage, bonus, **options):
        options |= {"entropy": True, "temperature": 0.8, "reduction": reduction}
        return token_loss(logits, target, clipped_policy, old, advantage, bonus, 0.2, **options)

    def exact(logits, target, token_weight, old, advantage, bonus):
        z = logits / 0.8
        entropy = entropy_of(z.log_softmax(-1))
        stats = sl.TokenStats(picked(z, target), z.logsumexp(-1), entropy, None)
        losses = clipped_policy(stats, old.nan_to_num(), advantage, bonus, 0.2) * token_weight
        return reference.reduced(losses.where(scored, 0), token_weight * scored, reduction)

    check_head(ours, exact, call, layout)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_every_backend(device, fused, reduction):
    check(fused, reduction)


@also_on_triton(layout=["batch x classes"])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_sharded(ranks, fused, layout):
    ranks.run(lambda: [check(fused, reduction, layout) for reduction in ("mean", "sum", "none")])


@also_on_triton()
def test_under_activation_checkpointing():
    check(True, "mean", None, functools.partial(checkpoint, sl.token_loss, use_reentrant=False))


def test_three_matmuls():
    logits, target = described(head(SHAPE, True)), torch.zeros(SHAPE[:-1], dtype=torch.long)
    with Traffic() as traffic:
        sl.token_loss(
            logits, target, lambda s: s.logprob.exp() - s.entropy, entropy=True
        ).backward()
    assert 0 < traffic.multiplications <= 3 * math.prod(SHAPE) * 5


@pytest.mark.parametrize("fused", [False, True])
def test_a_function_with_its_own_parameters(fused):
    def ours(logits, target, weight, bias):
        return sl.token_loss(
            logits, target, lambda s: F.linear(s.logprob, weight, bias)[..., 0] ** 2
        )

    def exact(logits, target, weight, bias):
        return F.linear(logits.log_softmax(-1).gather(-1, target), weight, bias).square().mean()

    call, own = head(SHAPE, fused), dict(torch.nn.Linear(2, 1).named_parameters())
    call["target"] = torch.randint(SHAPE[-1], (*SHAPE[:-1], 2))
    check_head(ours, exact, call | own, floors=dict.fromkeys(own, 0.0))


def test_own_parameters_are_refused_on_token_shards(ranks):
    def run():
        logits, scale = (
            distribute(torch.randn(2, 4), mesh(4), [Shard(0)]),
            torch.nn.Parameter(torch.ones(())),
        )
        with pytest.raises(ValueError, match="pass it to token_loss as an extra"):
            sl.token_loss(logits, torch.arange(2), lambda stats: scale * stats.logprob)

    ranks.run(run)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    "fn",
    [
        lambda s: (s.logprob - s.logprob.mean()) ** 2,
        lambda s: s.logprob.cumsum(-1),
        lambda s: s.logprob * torch.rand_like(s.logprob),
        lambda s: (
            s.logsumexp.detach() * (s.logprob - s.logprob.detach()).mean(-1, keepdim=True).exp()
        ),
    ],
    ids=["centred", "cumulative", "random", "in the gradient only"],
)
def test_a_function_that_mixes_tokens_is_refused(fused, fn):
    with pytest.raises(ValueError, match="fn mixes tokens"):
        sl.token_loss(described(head(SHAPE, fused)), torch.randint(SHAPE[-1], SHAPE[:-1]), fn)


class _MixesInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient * len(gradient.flatten())


def _centre_in_place(stats):
    losses = stats.logprob * 1
    losses.view(-1).sub_(losses.detach().mean())
    return losses


@pytest.mark.parametrize(
    "fn",
    [
        lambda s: s.logprob - s.logprob.max(),
        lambda s: s.logprob / s.logprob.numel(),
        lambda s: s.logprob * s.logprob.sum().item(),
        lambda s: s.logprob + s.logprob.flip(0),
        lambda s: _MixesInBackward.apply(s.logprob),
        _centre_in_place,
        torch.compile(lambda s: s.logprob - s.logprob.mean(), backend="eager"),
    ],
    ids=["max", "count", "item", "flip", "custom backward", "through a view", "compiled"],
)
def test_mixing_is_not_taken_for_pointwise(fn):
    with pytest.raises(ValueError, match="fn mixes tokens"):
        sl.token_loss(torch.randn(6, 6, requires_grad=True), torch.arange(6), fn)


@pytest.mark.parametrize(("fused", "once"), [(False, True), (True, False)])
def test_a_pointwise_function_of_stored_logits_runs_once(fused, once):
    calls = []

    def counted(input, target, fn, *extras, **options):
        return sl.token_loss(
            input, target, lambda *args: calls.append(0) or fn(*args), *extras, **options
        )

    check(fused, "mean", token_loss=counted)
    assert (len(calls) == 1) == once


def test_a_function_is_probed_when_it_first_appears_and_when_it_changes():
    calls = []

    def fn(stats, mixes):
        calls.append(0)
        pair = torch.stack([stats.logprob, stats.logsumexp], -1).sum(-1)
        return pair - pair.mean() if mixes else pair

    def calls_in_a_loss(tokens, mixes=False):
        calls.clear()
        sl.token_loss(
            torch.randn(tokens, 6, requires_grad=True), torch.arange(tokens) % 6, fn, mixes
        )
        return len(calls)

    with mock.patch.dict(mixing._calls_left, clear=True):
        assert calls_in_a_loss(6) > 1
        assert calls_in_a_loss(6) == calls_in_a_loss(9) == 1
        for _ in range(2):  # a refusal is not remembered as a pass
            with pytest.raises(ValueError, match="fn mixes tokens"):
                calls_in_a_loss(6, mixes=True)


@pytest.mark.parametrize("blank", ["targets", "extra"])
def test_a_first_batch_of_blanks_does_not_let_mixing_pass(blank):
    def fn(stats, advantage):
        return stats.logprob * (advantage - advantage.mean())

    def loss(first):
        target = torch.full((6,), -100) if first and blank == "targets" else torch.arange(6)
        advantage = torch.zeros(6) if first and blank == "extra" else torch.randn(6)
        return sl.token_loss(torch.randn(6, 6, requires_grad=True), target, fn, advantage)

    with mock.patch.dict(mixing._calls_left, clear=True):
        with contextlib.suppress(ValueError):
            loss(first=True)
        with pytest.raises(ValueError, match="fn mixes tokens"):
            loss(first=False)


def test_a_function_compiled_as_one_graph():
    fn = torch.compile(clipped_policy, backend="aot_eager", fullgraph=True)
    check(
        False,
        "mean",
        token_loss=lambda x, t, _, *rest, **more: sl.token_loss(x, t, fn, *rest, **more),
    )


def test_mixing_through_a_per_sequence_extra_is_refused(ranks):
    def run():
        logits, target, advantage = (
            torch.randn(4, 2, 8),
            torch.ones(4, 2).long(),
            torch.rand(4, 1) + 1,
        )
        for input in (logits, distribute(logits, mesh(4), [Shard(0)])):  # one sequence a rank
            with pytest.raises(ValueError, match="fn mixes tokens"):
                sl.token_loss(input, target, lambda s, a: s.logprob * a / a.mean(), advantage)

    ranks.run(run)


def test_a_function_may_write_to_its_statistics():
    check_head(
        lambda logits: sl.token_loss(logits, None, lambda s: s.logsumexp.mul_(2)),
        lambda logits: 2 * logits.logsumexp(-1).mean(),
        head(SHAPE, True),
    )


def test_a_function_may_write_to_its_extras(ranks):
    def fn(stats, count, factor):
        count += 1
        factor *= 3
        return -stats.logprob * factor / count

    def run():
        logits, target, extras = (
            torch.randn(4, 6),
            torch.arange(4),
            (torch.arange(4), torch.ones(())),
        )
        picked = logits.double().log_softmax(-1).diagonal()
        loss = sl.token_loss(distribute(logits, mesh(2), [Shard(0)]), target, fn, *extras)
        assert_near(loss, (-3 * picked / torch.arange(1, 5)).mean())
        assert [extra.tolist() for extra in extras] == [[0, 1, 2, 3], 1]

    ranks.run(run)


def test_bad_input():
    logits, target = torch.zeros(2, 3), torch.arange(2)
    with pytest.raises(ValueError, match=r"one loss for each token, shape \(2,\), got \(\)"):
        sl.token_loss(logits, target, lambda stats: stats.logprob.sum())
    with pytest.raises(ValueError, match=r"extra 0 has shape \(5,\)"):
        sl.token_loss(logits, target, lambda stats, extra: extra, torch.zeros(5))
    with pytest.raises(TypeError, match="fn must be callable"):
        sl.token_loss(logits, target, None)
