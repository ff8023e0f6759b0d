"""A softmax over each token's support."""

import functools
import math

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

import shardloss as sl
from shardloss.kernels.token_contract import HEADER_SIZE
from shardloss.losses.support import logits_at
from tests.support import reference
from tests.support.heads import LAYOUTS, check_head, described, entropy_of, head
from tests.support.placing import ClassShards, place
from tests.support.ranks import mesh
from tests.support.reference import assert_near
from tests.support.traffic import Largest, Traffic

STORED_AND_FUSED = pytest.mark.parametrize("fused", [False, True], ids=["stored", "fused"])


def ours(logits, target, entropy=False, **options):
    stats = sl.token_stats(logits, target, entropy=entropy, argmax=entropy, **options)
    return [x for x in stats if x is not None]


def exact(logits, target, support, entropy=False, vocab=None, **transform):
    z = reference.transformed(logits, size=vocab and vocab.size, **transform)
    ids = torch.cat([target.unsqueeze(-1), support], -1)
    kept = (ids.unsqueeze(-1) == torch.arange(z.shape[-1])).any(-2)
    logsumexp = z.masked_fill(~kept, -math.inf).logsumexp(-1)
    picked = z.gather(-1, target.long().clamp(min=0).unsqueeze(-1)).squeeze(-1)
    whole = [entropy_of(z.log_softmax(-1)), z.argmax(-1)] if entropy else []
    return [(picked - logsumexp).where(target >= 0, 0), logsumexp, *whole]


def supports(shape, count, fused, dtype=torch.float32, features=5):
    """With repeats, padding anywhere, ignored targets, and a token that has padding alone."""
    call, (*tokens, classes) = head(shape, fused, dtype, features), shape
    target, support = torch.randint(classes, tokens), torch.randint(classes, (*tokens, count))
    support[..., 1:][torch.rand(support[..., 1:].shape) < 0.2] = -1
    if count:
        target.view(-1)[1::3] = -100
        support.view(-1, count)[:1] = -1
    return call | {"target": target, "support": support}


@pytest.mark.parametrize("transform", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@STORED_AND_FUSED
def test_every_backend(device, fused, dtype, transform):
    call = supports((2, 2, 19), 11, fused, dtype, features=21)
    if transform:
        call |= {"softcap": 9.0, "temperature": torch.rand(2, 2) + 0.5}
    check_head(ours, exact, call)


@STORED_AND_FUSED
def test_entropy_and_argmax_stay_those_of_all_classes(device, fused):
    check_head(ours, exact, supports((3, 19), 4, fused) | {"entropy": True, "softcap": 5.0})


@settings(max_examples=60)
@given(
    tokens=st.sampled_from([(), (0,), (1,), (7,), (2, 3)]),
    classes=st.sampled_from([1, 5, 300]),
    count=st.sampled_from([0, 1, 6, 40]),
    fused=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    options=st.sets(st.sampled_from(["entropy", "softcap", "temperature", "int32", "padding"])),
    seed=st.integers(0, 999),
)
def test_any_combination(tokens, classes, count, fused, dtype, options, seed):
    torch.manual_seed(seed)
    call = supports((*tokens, classes), count, fused, dtype)
    values = {"entropy": True, "softcap": 4.0}
    call |= {name: value for name, value in values.items() if name in options}
    if "temperature" in options:
        learned = "entropy" not in options
        call["temperature"] = (torch.rand(tokens, dtype=dtype) + 0.5).requires_grad_(learned)
    if "int32" in options:
        call |= {name: call[name].int() for name in ("target", "support")}
    if "padding" in options:
        call |= head((*tokens, classes + 3), fused, dtype) | {"vocab": sl.Vocab(classes)}
    check_head(ours, exact, call, floors={"temperature": 10.0})


@pytest.mark.parametrize("shape", [(3, 5, 37), (1, 2, 3)], ids=["uneven", "empty"])
@STORED_AND_FUSED
def test_on_shards(ranks, fused, shape):
    def run():
        for layout in LAYOUTS:
            for options in ({}, {"entropy": True, "softcap": 4.0, "temperature": 0.7}):
                check_head(ours, exact, supports(shape, 6, fused) | options, layout)

    ranks.run(run)


def policy(stats, advantage):
    bonus = 0 if stats.entropy is None else 0.1 * stats.entropy
    return -advantage * stats.logprob.exp() + 0.01 * stats.logsumexp**2 - bonus


@pytest.mark.parametrize("entropy", [False, True])
@STORED_AND_FUSED
def test_token_loss(ranks, fused, entropy):
    def loss(logits, target, advantage, **options):
        return sl.token_loss(logits, target, policy, advantage, entropy=entropy, **options)

    def exact_loss(logits, target, advantage, **options):
        *stats, _ = exact(logits, target, entropy=True, **options)
        stats = sl.TokenStats(*stats[:2], stats[2] if entropy else None, None)
        return policy(stats, advantage)[target >= 0].mean()

    def run():
        call = supports((3, 5, 37), 6, fused) | {"advantage": torch.randn(3, 5)}
        for layout in (None, "plain shards", "batch x classes"):
            check_head(loss, exact_loss, call, layout)

    ranks.run(run)


@STORED_AND_FUSED
def test_a_confident_token_and_one_with_no_rival(device, fused):
    logits = torch.tensor([[20.0, 0.0, 50.0]] * 2, device=device, requires_grad=True)
    input = sl.LinearLogits(logits, torch.eye(3, device=device)) if fused else logits
    support = torch.tensor([[0, 1], [-1, -1]], device=device)
    stats = sl.token_stats(input, torch.zeros(2, device=device).long(), support=support)
    stats.logprob.sum().backward()
    tiny = math.exp(-20)
    assert stats.logprob.tolist() == pytest.approx([-tiny, 0], rel=1e-5, abs=0)
    assert logits.grad.flatten().tolist() == pytest.approx([tiny, -tiny, 0, 0, 0, 0], 1e-5, 0)


@pytest.mark.parametrize("softcap", [None, 5.0])
@STORED_AND_FUSED
def test_ignored_tokens_and_other_classes_may_hold_nan(device, fused, softcap):
    call = place(head((3, 6), fused))
    with torch.no_grad():
        call["input"][1] = math.nan
        (call["linear_weight"] if fused else call["input"].T)[0] = math.nan
    leaves, target = list(call.values()), torch.tensor([1, -100, 2], device=device)
    support = torch.tensor([[3, 4, -1]] * 3, device=device)
    stats = sl.token_stats(described(call), target, support=support, softcap=softcap)
    assert stats.logsumexp.isnan().tolist() == [False, True, False]
    for gradient in torch.autograd.grad(stats.logprob.sum(), leaves):
        assert gradient.isfinite().all()
        assert gradient.any()


def test_with_no_target_the_set_is_the_support():
    logits, support = torch.randn(2, 5, requires_grad=True), torch.tensor([[4, 1, 4], [-1] * 3])
    stats = sl.token_stats(logits, support=support)
    assert stats.logprob is None
    assert_near(stats.logsumexp[0], logits[0, [1, 4]].double().logsumexp(0))
    assert stats.logsumexp[1] == -math.inf
    stats.logsumexp.sum().backward()
    assert not logits.grad[1].any()


def test_autocast_rounds_the_operands(device):
    call = place(supports((3, 19), 4, True, features=40))
    names = ("input", "linear_weight", "linear_bias")
    rounded = call | {name: call[name].detach().bfloat16().requires_grad_() for name in names}
    results = []
    for each in (call, rounded):
        leaves = [each[name] for name in names]
        with torch.autocast(device, torch.bfloat16):
            logprob = ours(described(each), **each)[0]
        gradients = torch.autograd.grad(logprob.sum(), leaves)
        results.append([logprob, *[x.bfloat16() for x in gradients]])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(("entropy", "matmuls"), [("none", 0), ("logged", 1), ("trained", 4)])
def test_dense_matmuls(entropy, matmuls):
    call = supports((8, 300), 6, True)
    with Traffic() as traffic:
        logprob, _, *whole = ours(described(call), **call, entropy=entropy != "none")
        (logprob + whole[0] if entropy == "trained" else logprob).sum().backward()
    assert traffic.multiplications <= matmuls * 8 * 300 * 5


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_the_kept_rows_are_never_held_together(backend):
    call = supports((512, 100), 64, True, features=128)
    with sl.use_backend(backend), Largest() as largest:
        ours(described(call), **call)[0].sum().backward()
    assert 0 < largest.elements <= 512 * 128


def test_what_class_shards_send_does_not_grow_with_the_sets(ranks):
    def run():
        call = place(supports((6, 40), 30, True), ClassShards(mesh(4)))
        with Traffic() as traffic:
            ours(described(call), **call)[0].sum().backward()
        assert traffic.sent == [("all_gather", HEADER_SIZE + 4 * 6), ("all_reduce", 6 * 5)]

    ranks.run(run)


BAD = {
    "support id 40 is out of range": {"support": torch.full((6, 2), 40)},
    "support id -100 is out of range": {"support": torch.full((6, 2), -100)},
    "with support a token has one target": {"target": torch.zeros(6, 2).long()},
    r"support has shape \(6,\)": {"support": torch.zeros(6).long()},
    r"support has shape \(5, 2\)": {"support": torch.zeros(5, 2).long()},
    "support must hold int64": {"support": torch.zeros(6, 2)},
}


@STORED_AND_FUSED
def test_bad_input_on_one_rank_raises_on_all(ranks, fused):
    def run():
        good = place(supports((6, 40), 2, fused), ClassShards(mesh(4)))
        logits = described(good)
        for message, change in BAD.items():
            guilty = dist.get_rank() == 2
            told = message if guilty or "range" in message else "another rank"
            with pytest.raises((ValueError, TypeError), match=told):
                ours(logits, **good | (change if guilty else {}), entropy=True)
        same_sum = torch.tensor([dist.get_rank(), 9 - dist.get_rank()]).expand(6, 2)
        with pytest.raises(ValueError, match="share the vocab, or support does"):
            ours(logits, **good | {"support": same_sum})

    ranks.run(run)


def test_hidden_states_from_inference_mode():
    call = supports((3, 19), 4, True)
    with torch.inference_mode():
        hidden = call["input"].clone()
    check_head(ours, exact, call | {"input": call["input"].detach()}, given={"input": hidden})


def test_a_weight_freed_before_backward_raises():
    call = supports((3, 300), 4, True)
    weight = call["linear_weight"]
    logprob = ours(described(call), **call)[0]
    weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="has been freed"):
        logprob.sum().backward()


@STORED_AND_FUSED
def test_compiled(fused):
    torch.compiler.reset()
    graph = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (3, 7):
        check_head(graph, exact, supports((tokens, 19), 4, fused) | {"entropy": True})


def test_logits_at_ids():
    def dense(logits, ids, **transform):
        z = reference.transformed(logits, **transform)
        return z.gather(-1, ids.clamp(min=0)).where(ids >= 0, 0)

    call = head((4, 9), True) | {"ids": torch.randint(-1, 9, (4, 12))}
    transform = {"softcap": 3.0, "temperature": 0.5}
    check_head(*[functools.partial(f, **transform) for f in (logits_at, dense)], call)
