"""A training step for each kind of loss."""

import torch

import shardloss as sl


class Batch:
    """Every tensor that a step may read."""

    def __init__(self, device):
        tokens, features, classes = (256, 64, 50257) if device == "cuda" else (4, 8, 131)

        def normal(*shape, gain=1.0):
            return (gain * torch.randn(shape)).to(device, torch.bfloat16)

        self.logits = normal(tokens, classes, gain=3).requires_grad_()
        self.hidden = normal(tokens, features).requires_grad_()
        self.weight = normal(classes, features, gain=0.3).requires_grad_()
        self.teacher, self.teacher_weight = normal(tokens, classes), normal(classes, features)
        self.class_weight = torch.rand(classes, device=device) + 0.5
        self.temperature = torch.rand(tokens, device=device) + 0.5
        self.target = torch.empty(tokens, dtype=torch.long, device=device)
        self.mask = torch.empty(tokens, device=device)
        self.redraw(1.0)

    def redraw(self, kept):
        """New targets in the same memory, with this share of them scored."""
        tokens, classes = self.logits.shape
        scored = torch.randperm(tokens) < kept * tokens
        self.mask.copy_(scored)
        self.target.copy_(torch.randint(classes, (tokens,)).where(scored, -100))

    @property
    def fused(self):
        return sl.LinearLogits(self.hidden, self.weight)


def policy(stats, advantage):
    return -stats.logprob.exp() * advantage - 0.01 * stats.entropy


def stats_sum(batch):
    stats = sl.token_stats(batch.logits, batch.target, entropy=True, argmax=True)
    return policy(stats, batch.temperature).sum()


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
        b.fused, b.target, policy, b.temperature, entropy=True
    ),
    "fused kl": lambda b: sl.distillation_loss(
        b.fused, sl.LinearLogits(b.hidden.detach(), b.teacher_weight), token_weight=b.mask
    ),
}


def step(name, batch):
    """The loss and its gradients."""
    loss = LOSSES[name](batch)
    leaves = (batch.hidden, batch.weight) if name.startswith("fused") else (batch.logits,)
    return loss.detach(), *torch.autograd.grad(loss, leaves)
