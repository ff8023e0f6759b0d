"""A training step for each kind of loss."""

import functools
from types import SimpleNamespace

import torch

import shardloss as sl
from tests.support.harness import evaluate
from tests.support.placing import place


def make_batch(device):
    """Every tensor that a step may read."""
    tokens, features, classes = (256, 64, 50257) if device == "cuda" else (4, 8, 131)

    def normal(*shape, gain=1.0):
        return (gain * torch.randn(shape)).bfloat16()

    batch = {
        "logits": normal(tokens, classes, gain=3).requires_grad_(),
        "hidden": normal(tokens, features).requires_grad_(),
        "weight": normal(classes, features, gain=0.3).requires_grad_(),
        "teacher": normal(tokens, classes),
        "teacher_weight": normal(classes, features),
        "class_weight": torch.rand(classes) + 0.5,
        "temperature": torch.rand(tokens) + 0.5,
        "target": torch.randint(classes, (tokens,)),
        "mask": torch.ones(tokens),
    }
    return SimpleNamespace(**place(batch, device=device))


def redraw(batch, kept):
    """New targets in the same memory, with this share of them scored."""
    tokens, classes = batch.logits.shape
    scored = torch.randperm(tokens) < kept * tokens
    batch.mask.copy_(scored)
    batch.target.copy_(torch.randint(classes, (tokens,)).where(scored, -100))


def fused(batch):
    return sl.LinearLogits(batch.hidden, batch.weight)


def policy(stats, advantage):
    return -stats.logprob.exp() * advantage - 0.01 * stats.entropy


def stats_sum(batch):
    stats = sl.token_stats(batch.logits, batch.target, entropy=True, argmax=True)
    return policy(stats, batch.temperature).sum()


def support(batch):
    support = sl.top_k(fused(batch), 5).indices
    stats = sl.token_stats(fused(batch), batch.target, support=support, log_sum_squares=True)
    return (stats.logprob * stats.log_sum_squares).sum()


LOSSES = {
    "cross_entropy": lambda b: sl.cross_entropy(b.logits, b.target),
    "with options": lambda b: sl.cross_entropy(
        b.logits,
        b.target,
        b.class_weight,
        label_smoothing=0.1,
        token_weight=b.mask,
        softcap=30.0,
        temperature=b.temperature,
        z_loss=1e-4,
    ),
    "GlobalMean": lambda b: sl.cross_entropy(
        b.logits, b.target, normalizer=sl.GlobalMean(b.target)
    ),
    "token_stats": stats_sum,
    "jsd": lambda b: sl.distillation_loss(
        b.logits, b.teacher, divergence="jsd", token_weight=b.mask
    ),
    "fused": lambda b: sl.linear_cross_entropy(b.hidden, b.weight, b.target),
    "fused token_loss": lambda b: sl.token_loss(
        fused(b), b.target, policy, b.temperature, entropy=True
    ),
    "fused support": support,
    "fused kl": lambda b: sl.distillation_loss(
        fused(b), sl.LinearLogits(b.hidden.detach(), b.teacher_weight), token_weight=b.mask
    ),
}


def step(name, batch):
    """The loss and its gradients. Nothing comes from the host, and nothing is left in `batch`."""
    loss, _, gradients = evaluate(
        lambda **tensors: LOSSES[name](SimpleNamespace(**tensors)),
        vars(batch),
        lambda loss, _: torch.ones_like(loss),
        functools.partial(torch.autograd.grad, allow_unused=True),
    )
    assert list(gradients) == (["hidden", "weight"] if name.startswith("fused") else ["logits"])
    return loss.detach(), *gradients.values()
