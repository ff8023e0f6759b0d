"""Log-probabilities from a frozen head take two matmuls, whatever the objective."""

import math

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import shardloss as sl
from tests.support import reference
from tests.support.harness import evaluate, expected
from tests.support.heads import LAYOUTS, check_head, computed, described, entropy_of, head
from tests.support.placing import ClassShards, place
from tests.support.ranks import mesh
from tests.support.reference import assert_near
from tests.support.traffic import Traffic


def frozen(shape, dtype=torch.float32):
    call = head(shape, True, dtype) | {"target": torch.randint(shape[-1], shape[:-1])}
    call["target"].view(-1)[1::3] = -100
    return call | {name: call[name].detach() for name in ("linear_weight", "linear_bias")}


def mixed(logprob, entropy, bonus):
    """An objective in which each token's gradient depends on the others."""
    return logprob.sum(-1).mul(0.1).exp() + (entropy.sum(-1) if bonus else 0)


def ours(logits, target, bonus=False, **options):
    stats = sl.token_stats(logits, target, entropy=True, **options)
    return mixed(stats.logprob, stats.entropy, bonus)


def exact(logits, target, bonus=False, skip_ignored=False, **transform):
    logp = reference.transformed(logits, **transform).log_softmax(-1)
    picked = logp.gather(-1, target.clamp(min=0).unsqueeze(-1)).squeeze(-1).where(target >= 0, 0)
    return mixed(picked, entropy_of(logp) * (target >= 0 if skip_ignored else 1), bonus)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("bonus", [False, True])
def test_every_backend(device, dtype, bonus):
    options = {"bonus": bonus, "softcap": 6.0, "temperature": torch.rand(2, 2) + 0.5}
    check_head(ours, exact, frozen((2, 2, 19), dtype) | options)


@pytest.mark.parametrize("skip_ignored", [False, True])
@pytest.mark.parametrize("shape", [(3, 5, 37), (1, 2, 3)], ids=["uneven", "empty"])
def test_on_shards(ranks, shape, skip_ignored):
    def run():
        for layout in LAYOUTS[:3]:
            for bonus in (False, True):
                options = {"bonus": bonus, "skip_ignored": skip_ignored}
                check_head(ours, exact, frozen(shape) | options, layout)

    ranks.run(run)


@pytest.mark.parametrize("skip_ignored", [False, True])
@pytest.mark.parametrize("workspace", [700, 6000, 10**6])
def test_one_class_shard_may_train(ranks, workspace, skip_ignored):
    def run():
        call = frozen((3, 3, 600)) | {"skip_ignored": skip_ignored}
        gradients = expected(lambda **x: exact(computed(x), **x), call).gradients
        placed, trains = place(call, ClassShards(mesh(2))), dist.get_rank() % 2
        placed["linear_weight"].requires_grad_(bool(trains))
        with Traffic() as traffic:
            found = evaluate(lambda **x: ours(described(x, workspace_bytes=workspace), **x), placed)
        assert_near(found.gradients["input"], gradients["input"], floor=0.1)
        tokens = 6 if skip_ignored else 9
        assert 0 < traffic.multiplications <= (4 if trains else 2) * tokens * 300 * 5

    ranks.run(run)


def none(logits, target, **options):
    return sl.cross_entropy(logits, target, reduction="none", **options)


@pytest.mark.parametrize(
    ("loss", "options", "matmuls"),
    [
        (ours, {}, 2),
        (ours, {"skip_ignored": True}, 2 * 2 / 3),
        (ours, {"bonus": True}, 4),
        (none, {}, 2),
        (none, {"z_loss": 0.1}, 3),
    ],
)
def test_matmuls(loss, options, matmuls):
    call = frozen((9, 19))
    with Traffic() as traffic:
        loss(described(call, skip_ignored=False), **call, **options).sum().backward()
    assert 0 < traffic.multiplications <= matmuls * 9 * 19 * 5


def test_a_masked_token_may_hold_nan(device):
    call = place(frozen((3, 19)))
    hidden = call["input"]
    hidden.data[:2] = math.nan  # one is ignored, and the other is only left out afterwards
    sl.token_stats(described(call), **call).logprob[2].backward()
    assert not hidden.grad[:2].any()
    assert hidden.grad[2].isfinite().all()


def test_a_second_backward_a_checkpoint_and_batched_gradients():
    call = frozen((4, 19))
    hidden, logits = call["input"], described(dict(call))
    answer = expected(lambda **x: exact(computed(x), **x), call, lambda x, _: torch.ones_like(x))
    loss = ours(logits, call["target"])
    found = [torch.autograd.grad(loss, hidden, retain_graph=True)[0] for _ in range(2)]
    found += torch.autograd.grad(loss, hidden, torch.ones(2), is_grads_batched=True)[0].unbind()
    again = checkpoint(ours, logits, call["target"], use_reentrant=False)
    for gradient in (*found, *torch.autograd.grad(again, hidden)):
        assert_near(gradient, answer.gradients["input"])
