"""A framework's float32 buffer for the weight's gradient."""

import pytest
import torch

import shardloss as sl
from shardloss.linear.buffer import GradBuffer
from shardloss.linear.logits import FrameworkLinearLogits
from tests.support import reference
from tests.support.devices import half_operands
from tests.support.harness import expected
from tests.support.placing import ClassShards, place
from tests.support.problems import linear_problem
from tests.support.ranks import mesh
from tests.support.reference import TOLERANCE, assert_near
from tests.support.schedules import SPANS, STRATEGIES, scheduled, schedules


def buffered(call, name="main_grad"):
    weight = call["linear_weight"]
    logits = FrameworkLinearLogits(
        call["input"],
        weight,
        call.get("linear_bias"),
        workspace_bytes=call["workspace_bytes"],
        skip_ignored=call["skip_ignored"],
        buffer=GradBuffer(weight, name),
    )
    options = {key: call[key] for key in ("reduction", "vocab") if key in call}
    return sl.cross_entropy(logits, call["target"], **options)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_micro_batches_add_up_in_the_buffer_of_each_shard(ranks, strategy, dtype):
    def run():
        group = mesh(4).get_group()
        layout = ClassShards(group, SPANS[group.rank()])
        for skip in (False, True):
            options = ("bias", "ignored")
            call = scheduled(strategy, (9, 1101), options, shards=4, dtype=dtype, skip=skip)
            _, (upstream,), gradients = expected(reference.linear_cross_entropy, call)
            exact, placed = layout.cut(call, gradients)[0], place(call, layout)
            weight, hooks = placed["linear_weight"], []
            buffer = weight.main_grad = torch.zeros(weight.shape)
            weight.register_post_accumulate_grad_hook(lambda x, seen=hooks: seen.append(x.grad))
            with half_operands(), schedules() as made:
                for _ in range(2):
                    buffered(placed).backward(upstream.float())
            assert made[-1].strategy == strategy
            assert weight.main_grad is buffer
            assert [x.is_sparse and not x.coalesce().values().numel() for x in hooks] == [True] * 2
            assert_near(buffer, 2 * exact["linear_weight"], TOLERANCE[dtype], floor=0.01)
            assert_near(placed["input"].grad, 2 * exact["input"])

    ranks.run(run)


@pytest.mark.parametrize("reduction", ["sum", "none"])
@pytest.mark.parametrize("name", ["main_grad", "grad"])
def test_the_gradient_is_never_rounded(name, reduction):
    """A CPU multiplies in float32, so any rounding to bf16 would show."""
    call = linear_problem((9, 30), dtype=torch.bfloat16, reduction=reduction)
    exact = expected(reference.linear_cross_entropy, call, lambda x, _: torch.ones_like(x))
    weight = call["linear_weight"]
    weight.main_grad, weight.grad_dtype = None, torch.float32
    for _ in range(3):
        buffered(call, name).sum().backward()
    assert getattr(weight, name).dtype == torch.float32
    assert_near(getattr(weight, name), 3 * exact.gradients["linear_weight"])


@pytest.mark.parametrize("strategy", STRATEGIES)
@half_operands()
def test_whoever_asks_to_see_the_gradient_gets_it_and_the_buffer_does_not(strategy):
    call = scheduled(strategy, (9, 600))
    exact = expected(reference.linear_cross_entropy, call, lambda x, _: torch.ones_like(x))
    weight, seen = call["linear_weight"], []
    weight.main_grad = torch.zeros(weight.shape)
    seen += torch.autograd.grad(buffered(call).sum(), weight)
    buffered(call).sum().backward(inputs=[call["input"]])
    weight.register_hook(seen.append)
    buffered(call).sum().backward()
    assert not weight.main_grad.any()
    assert len(seen) == 2
    for found in seen:
        assert_near(found, exact.gradients["linear_weight"])
