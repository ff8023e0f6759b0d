"""The three schedules: in float32 and on ranks, under the compiler, and what they cost."""

import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.tensor import Replicate, Shard
from torch.utils._python_dispatch import TorchDispatchMode

import shardloss as sl
from shardloss.linear.plan import AGAIN, AT_ONCE, KEPT
from tests.support import reference
from tests.support.harness import evaluate, expected
from tests.support.placing import ClassShards, OnMesh, place
from tests.support.problems import OPTIONS, check_loss, linear_problem
from tests.support.ranks import mesh
from tests.support.reference import assert_near
from tests.support.schedules import MODES, half_operands, scheduled, schedules
from tests.support.traffic import Traffic

NAME = "linear_cross_entropy"


@settings(max_examples=60)
@given(
    mode=st.sampled_from(MODES),
    tokens=st.sampled_from([(2,), (7,), (3, 4)]),
    classes=st.sampled_from([9, 256, 389]),
    options=st.sets(st.sampled_from([*OPTIONS, "bias"])),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    skip=st.booleans(),
    seed=st.integers(0, 999),
)
def test_any_combination(mode, tokens, classes, options, dtype, skip, seed):
    settings = {"dtype": dtype, "skip": skip, "seed": seed}
    check_loss(NAME, scheduled(mode, (*tokens, classes), options, **settings))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_on_shards(ranks, mode, dtype):
    def run():
        group, layer = mesh(4).get_group(), {"linear_weight": [Replicate(), Shard(0)]}
        spans = [(0, 600), (600, 0), (600, 500), (1100, 1)]
        for skip in (False, True):
            options = ("bias", "ignored", "weight", "softcap")
            call = scheduled(mode, (9, 1101), options, shards=4, dtype=dtype, skip=skip)
            with half_operands(), schedules() as made:
                check_loss(NAME, call, ClassShards(group, spans[group.rank()]))
            assert made[-1].mode == mode
            if dtype == torch.float32:  # data ranks would round a weight's gradient twice
                check_loss(NAME, call, OnMesh(mesh(2, 2), [Shard(0), Replicate()], layer))

    ranks.run(run)


@pytest.mark.parametrize("mode", MODES)
def test_one_class_shard_may_be_frozen(ranks, mode):
    def run():
        call, layout = (
            scheduled(mode, (9, 600), shards=2, dtype=torch.float32),
            ClassShards(mesh(2)),
        )
        gradients = expected(reference.linear_cross_entropy, call).gradients
        placed = place(call, layout)
        placed["linear_weight"].requires_grad_(dist.get_rank() % 2 == 0)
        found = evaluate(sl.linear_cross_entropy, placed).gradients
        assert_near(found["input"], gradients["input"])

    ranks.run(run)


@pytest.mark.parametrize(
    ("mode", "order"),
    [(KEPT, "mgmrm"), (AT_ONCE, "mgmrmmgmrm"), (AGAIN, "mgmgmgmgmmmmmmmmrm")],
)
def test_the_hidden_gradient_is_summed_beside_a_later_matmul(ranks, mode, order):
    class Order(Traffic):
        steps = ""

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            name = function.overloadpacket.__name__
            letters = {"mm": "m", "addmm": "m", "all_reduce_": "r", "all_gather_into_tensor": "g"}
            self.steps += "w" if name == "wait_tensor" else letters.get(name, "")
            return super().__torch_dispatch__(function, types, args, kwargs)

    def run():
        call = scheduled(mode, (8, 768), shards=2, dtype=torch.float32, skip=False)
        placed = place(call, ClassShards(mesh(2)))
        with Order() as seen:
            sl.linear_cross_entropy(**placed).sum().backward()
        assert seen.steps.replace("gw", "g") == order + "w"

    ranks.run(run)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_compiled(mode, dtype):
    torch.compiler.reset()
    compiled = torch.compile(sl.linear_cross_entropy, backend="aot_eager", fullgraph=True)
    with half_operands(), schedules() as made:
        check_loss(
            NAME, scheduled(mode, (9, 301), ("bias", "ignored"), dtype=dtype), None, compiled
        )
    assert made[0].mode == mode


def test_a_workspace_smaller_than_a_half_precision_weight_takes_four_matmuls():
    call = linear_problem((4, 1024), features=16, dtype=torch.bfloat16, skip=False)
    for workspace_bytes, matmuls in ((4 * 1024, 4), (2 * 16 * 1024, 3)):
        with Traffic() as traffic:
            sl.linear_cross_entropy(**call | {"workspace_bytes": workspace_bytes}).backward()
        assert traffic.multiplications == matmuls * 4 * 1024 * 16
        check_loss(NAME, call | {"workspace_bytes": workspace_bytes})


def test_kept_logits_need_the_weight_but_not_the_hidden_states():
    def loss_of_copies():
        hidden, weight = call["input"] * 1, call["linear_weight"] * 1
        return hidden, weight, sl.linear_cross_entropy(hidden, weight, call["target"])

    call = linear_problem((9, 30))
    hidden, _, loss = loss_of_copies()
    hidden.detach().zero_()
    loss.backward()
    exact = call["linear_weight"].detach().double().requires_grad_()
    F.cross_entropy(call["input"].detach().double() @ exact.T, call["target"]).backward()
    assert_near(call["linear_weight"].grad, exact.grad)

    _, weight, loss = loss_of_copies()
    weight.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    _, weight, loss = loss_of_copies()
    weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="weight's memory has been freed"):
        loss.backward()


@pytest.mark.parametrize("mode", MODES)
def test_the_gradient_error_is_under_half_that_of_bf16_logits(mode):
    call = scheduled(mode, (128, 8192), features=128, skip=False)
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


@pytest.mark.parametrize(("rows", "mode"), list(itertools.product([50257, 50304], MODES)))
def test_an_odd_vocabulary_is_multiplied_in_aligned_parts(rows, mode):
    tokens = 8192 if mode == AT_ONCE else 1024
    hidden, weight = (
        torch.empty(n, 1024, dtype=torch.bfloat16, device="meta", requires_grad=True)
        for n in (tokens, rows)
    )
    target = torch.empty(tokens, dtype=torch.int64, device="meta")
    options = {"vocab": sl.Vocab(50257), "reduction": "none" if mode == AGAIN else "sum"}
    with half_operands(), schedules() as made, Matmuls() as seen:
        sl.linear_cross_entropy(hidden, weight, target, **options).sum().backward()
    assert made[0].mode == mode
    capacity, ragged = made[0].capacity, []
    for operands in seen.calls:
        assert all(max(x.stride()) % 8 == 0 and x.storage_offset() % 8 == 0 for x in operands)
        sizes = {*operands[0].shape, *operands[1].shape} - {capacity, capacity - 1}
        ragged += [(size, operands[0].shape[1]) for size in sizes if size % 8]
    # With padding, the last class goes alone only where a NaN in the padding could spread.
    assert {size for size, _ in ragged} == {1}
    assert all(depth == 1 for _, depth in ragged) == (rows == 50304)


@pytest.mark.parametrize("mode", MODES)
def test_skipping_asks_the_device_once(mode):
    call = scheduled(mode, (9, 301), ("ignored",), skip=True)
    with mock.patch.object(torch, "nonzero", wraps=torch.nonzero) as nonzero:
        check_loss(NAME, call)
    assert nonzero.call_count == 1
