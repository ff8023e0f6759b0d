"""The strategies: in float32 and on ranks, under the compiler, and what they cost."""

import contextlib
import itertools
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import assume, given, seed, settings
from hypothesis import strategies as st
from torch.distributed.tensor import Replicate, Shard
from torch.utils._python_dispatch import TorchDispatchMode

import shardloss as sl
from shardloss.linear.plan import GRAD_IN_FORWARD, RECOMPUTE, SAVE_LOGITS
from tests.support import reference
from tests.support.devices import half_operands
from tests.support.harness import check, evaluate, expected
from tests.support.placing import ClassShards, OnMesh, place
from tests.support.problems import OPTIONS, check_loss, linear_problem
from tests.support.ranks import mesh
from tests.support.reference import assert_near
from tests.support.schedules import SPANS, STRATEGIES, scheduled, schedules
from tests.support.traffic import Traffic

NAME = "linear_cross_entropy"
CASES = [(strategy, torch.bfloat16) for strategy in STRATEGIES] + [
    (x, torch.float32) for x in (GRAD_IN_FORWARD, RECOMPUTE)
]
each_case = pytest.mark.parametrize(("strategy", "dtype"), CASES, ids=str)


@seed(0)  # or any edit of this test would draw other cases
@settings(max_examples=60)
@given(
    case=st.sampled_from(CASES),
    tokens=st.sampled_from([(2,), (7,), (3, 4)]),
    classes=st.sampled_from([9, 256, 389]),
    options=st.sets(st.sampled_from([*OPTIONS, "bias"])),
    half=st.booleans(),
    skip=st.booleans(),
    seed=st.sampled_from(range(1000)),  # `integers` would draw the source's constants
    per_token=st.booleans(),
)
def test_any_combination(case, tokens, classes, options, half, skip, seed, per_token):
    settings = {"dtype": case[1], "skip": skip, "seed": seed}
    settings["reduction"] = "none" if per_token and case[0] == SAVE_LOGITS else "mean"
    half = case[1] == torch.bfloat16 and (half or case[0] == SAVE_LOGITS)
    # Half operands round twice, which on two tokens can exceed the bound of one rounding. The
    # stress run has such cases, with a bound for each rounding.
    assume(not (half and tokens == (2,)))
    with half_operands() if half else contextlib.nullcontext():
        check_loss(NAME, scheduled(case[0], (*tokens, classes), options, **settings))


@each_case
def test_on_shards(ranks, strategy, dtype):
    def run():
        group, layer = mesh(4).get_group(), {"linear_weight": [Replicate(), Shard(0)]}
        for skip in (False, True):
            options = ("bias", "ignored", "weight", "softcap")
            call = scheduled(strategy, (9, 1101), options, shards=4, dtype=dtype, skip=skip)
            with half_operands(), schedules() as made:
                check_loss(NAME, call, ClassShards(group, SPANS[group.rank()]))
            assert made[-1].strategy == strategy
            if dtype == torch.float32:  # data ranks would round a weight's gradient twice
                check_loss(NAME, call, OnMesh(mesh(2, 2), [Shard(0), Replicate()], layer))

    ranks.run(run)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_one_class_shard_may_be_frozen(ranks, strategy):
    def run():
        call, layout = scheduled(strategy, (9, 600), shards=2), ClassShards(mesh(2))
        gradients = expected(reference.linear_cross_entropy, call).gradients
        placed = place(call, layout)
        placed["linear_weight"].requires_grad_(dist.get_rank() % 2 == 0)
        with half_operands():
            found = evaluate(sl.linear_cross_entropy, placed).gradients
        assert_near(found["input"], gradients["input"])

    ranks.run(run)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_hidden_gradient_is_summed_beside_a_later_matmul(ranks, strategy):
    class Order(Traffic):
        steps = ""

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            name = function.overloadpacket.__name__
            letters = {"mm": "m", "addmm": "m", "all_reduce_": "r", "all_gather_into_tensor": "g"}
            self.steps += "w" if name == "wait_tensor" else letters.get(name, "")
            return super().__torch_dispatch__(function, types, args, kwargs)

    def run():
        dtype = torch.bfloat16 if strategy == SAVE_LOGITS else torch.float32
        call = scheduled(strategy, (8, 768), shards=2, dtype=dtype, skip=False)
        placed = place(call, ClassShards(mesh(2)))
        with half_operands(), Order() as seen:
            sl.linear_cross_entropy(**placed).sum().backward()
        steps = seen.steps.replace("gw", "")  # each message is waited for at once
        # Saved logits are summed in two halves, and only the second has no matmul after it.
        assert re.fullmatch("m+rm+rm*w" if strategy == SAVE_LOGITS else "m+(rm+)+w", steps), steps

    ranks.run(run)


@each_case
def test_compiled(strategy, dtype):
    torch.compiler.reset()
    compiled = torch.compile(sl.linear_cross_entropy, backend="aot_eager", fullgraph=True)
    with half_operands(), schedules() as made:
        check_loss(
            NAME, scheduled(strategy, (9, 301), ("bias", "ignored"), dtype=dtype), None, compiled
        )
    assert made[0].strategy == strategy


def test_a_workspace_smaller_than_a_half_precision_weight_gets_no_float32_copy_of_it():
    call = linear_problem((4, 1024), features=16, dtype=torch.bfloat16, skip=False)
    for workspace_bytes, strategy in ((4 * 1024, RECOMPUTE), (2 * 16 * 1024, GRAD_IN_FORWARD)):
        with schedules() as made:
            check_loss(NAME, call | {"workspace_bytes": workspace_bytes})
        assert made[0].strategy == strategy


@half_operands()
def test_saved_logits_need_their_operands_unchanged():
    def loss_of_copies():
        hidden, weight = call["input"] * 1, call["linear_weight"] * 1
        return hidden, weight, sl.linear_cross_entropy(hidden, weight, call["target"])

    call = linear_problem((9, 30), dtype=torch.bfloat16, workspace_bytes=None)
    for changed in range(2):
        *operands, loss = loss_of_copies()
        operands[changed].detach().zero_()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    _, weight, loss = loss_of_copies()
    weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="weight's memory has been freed"):
        loss.backward()


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_gradient_error_is_under_half_that_of_bf16_logits(strategy):
    call = scheduled(strategy, (128, 8192), features=128, skip=False)
    call["input"] = (call["input"].detach() * 5 / 128**0.5).requires_grad_()  # logits of spread 5
    gradients = expected(reference.linear_cross_entropy, call).gradients

    def with_bf16_logits(input, linear_weight, target, reduction, **_):
        return F.cross_entropy(F.linear(input, linear_weight).float(), target, reduction=reduction)

    with half_operands():
        ours = evaluate(sl.linear_cross_entropy, place(call)).gradients
    theirs = evaluate(with_bf16_logits, place(call)).gradients
    for key, exact in gradients.items():
        assert (ours[key] - exact).norm() < 0.5 * (theirs[key] - exact).norm()


class Matmuls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket.__name__ in ("mm", "addmm"):
            self.calls.append((*[x for x in args if torch.is_tensor(x)][-2:], kwargs["out"]))
            return kwargs["out"]  # torch has no meta kernel for out= with out_dtype=
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(("rows", "strategy"), list(itertools.product([50257, 50304], STRATEGIES)))
def test_an_odd_vocabulary_is_multiplied_in_aligned_parts(rows, strategy):
    tokens = {SAVE_LOGITS: 1024, GRAD_IN_FORWARD: 8192, RECOMPUTE: 32768}[strategy]
    hidden, weight = (
        torch.empty(n, 1024, dtype=torch.bfloat16, device="meta", requires_grad=True)
        for n in (tokens, rows)
    )
    target = torch.empty(tokens, dtype=torch.int64, device="meta")
    options = {"vocab": sl.Vocab(50257), "reduction": "none" if strategy == RECOMPUTE else "sum"}
    with half_operands(), schedules() as made, Matmuls() as seen:
        sl.linear_cross_entropy(hidden, weight, target, **options).sum().backward()
    assert made[0].strategy == strategy
    capacity, ragged = made[0].capacity, []
    for operands in seen.calls:
        assert all(max(x.stride()) % 8 == 0 and x.storage_offset() % 8 == 0 for x in operands)
        sizes = {*operands[0].shape, *operands[1].shape} - {capacity, capacity - 1}
        ragged += [(size, operands[0].shape[1]) for size in sizes if size % 8]
    # With padding, the last class goes alone only where a NaN in the padding could spread.
    assert {size for size, _ in ragged} == {1}
    assert all(depth == 1 for _, depth in ragged) == (rows == 50304)


@pytest.mark.parametrize("strategy", STRATEGIES)
@half_operands()
def test_skipping_asks_the_device_once(strategy):
    call = scheduled(strategy, (9, 301), ("ignored",), skip=True)
    with mock.patch.object(torch, "nonzero", wraps=torch.nonzero) as nonzero:
        check_loss(NAME, call)
    assert nonzero.call_count == 1


@pytest.mark.parametrize("strategy", [SAVE_LOGITS, GRAD_IN_FORWARD])
def test_one_class_shard_may_be_all_that_trains(ranks, strategy):
    def run():
        call, layout = scheduled(strategy, (9, 600), shards=2), ClassShards(mesh(2))
        answer, _, gradients = expected(reference.linear_cross_entropy, call)
        placed = place(call | {"input": call["input"].detach()}, layout)
        trains = placed["linear_weight"].requires_grad_(dist.get_rank() % 2 == 0).requires_grad
        with half_operands():
            loss, _, found = evaluate(sl.linear_cross_entropy, placed)
        assert_near(loss, answer)
        if trains:
            assert_near(found["linear_weight"], gradients["linear_weight"][:300])

    ranks.run(run)


def test_in_float32_the_weight_is_free_once_a_mean_has_returned():
    call = linear_problem((9, 30), workspace_bytes=None)
    gradients = expected(
        reference.linear_cross_entropy, call, lambda x, _: torch.ones(())
    ).gradients
    loss = sl.linear_cross_entropy(**call)
    with torch.no_grad():
        call["linear_weight"].zero_().untyped_storage().resize_(0)
    loss.backward()
    for key, gradient in gradients.items():
        assert_near(call[key].grad, gradient)


@pytest.mark.parametrize("strategy", [SAVE_LOGITS, GRAD_IN_FORWARD])
def test_a_function_that_uses_no_statistic_gives_zero_gradients(strategy):
    call = scheduled(strategy, (9, 300))
    leaves = call["input"], call["linear_weight"]
    logits = sl.LinearLogits(*leaves, workspace_bytes=call["workspace_bytes"])
    with half_operands(), schedules() as made:
        loss = sl.token_loss(logits, call["target"], lambda stats: torch.ones_like(stats.logprob))
        assert not any(x.any() for x in torch.autograd.grad(loss, leaves))
    assert (loss, made[0].strategy) == (1, strategy)


@pytest.mark.parametrize("strategy", [GRAD_IN_FORWARD, RECOMPUTE])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_float32_head_takes_half_precision_states(ranks, strategy, dtype):
    def run():
        group = mesh(4).get_group()
        call = scheduled(strategy, (9, 1101), ("bias", "ignored"), shards=4, dtype=torch.float32)
        call["input"] = call["input"].detach().to(dtype).requires_grad_()
        layout = ClassShards(group, SPANS[group.rank()])
        # The loss and the head's gradients are float32, and so have its tolerance.
        with half_operands(), schedules() as made:
            check(sl.linear_cross_entropy, reference.linear_cross_entropy, call, layout, floor=0.01)
        assert made[-1].strategy == strategy

    ranks.run(run)


@pytest.mark.parametrize("skip", [False, True])
def test_every_statistic_has_its_gradient_from_saved_logits(ranks, skip):
    def ours(input, linear_weight, linear_bias, target, workspace_bytes, vocab, **_):
        logits = sl.LinearLogits(input, linear_weight, linear_bias, workspace_bytes=workspace_bytes)
        options = {"entropy": True, "temperature": 0.7, "skip_ignored": skip}
        stats = sl.token_stats(logits, target, vocab=vocab, **options)
        return stats.logprob, stats.logsumexp, stats.entropy

    def exact(input, linear_weight, linear_bias, target, **_):
        logits = F.linear(input, linear_weight, linear_bias) / 0.7
        logs = logits.log_softmax(-1)
        found = -F.nll_loss(logs, target, reduction="none"), logits.logsumexp(-1)
        return [x * ((target >= 0) | (not skip)) for x in (*found, -(logs.exp() * logs).sum(-1))]

    def run():
        group = mesh(4).get_group()
        call = scheduled(SAVE_LOGITS, (24, 1101), ("bias", "ignored"), shards=4)
        with half_operands(), schedules() as made:
            check(ours, exact, call, ClassShards(group, SPANS[group.rank()]), floor=0.1)
            with torch.no_grad():
                assert ours(**place(call, ClassShards(group)))[0].grad_fn is None
        assert made[0].strategy == SAVE_LOGITS != made[-1].strategy

    ranks.run(run)
