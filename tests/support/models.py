"""A tiny language model, and its gradients in float64 on one process."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only

from tests.support.devices import current_device, sized
from tests.support.reference import assert_near, whole

CLASSES, FEATURES = 37, 8


def stock_loss(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")


class Model(nn.Module):
    """Returns its logits, or with `labels` what `loss` makes of them."""

    def __init__(self, tied=False, bias=False, loss=stock_loss):
        super().__init__()
        self.embed = nn.Embedding(CLASSES, FEATURES)
        self.block = nn.Sequential(nn.Linear(FEATURES, FEATURES), nn.Tanh())
        self.norm = nn.LayerNorm(FEATURES)
        self.lm_head = nn.Linear(FEATURES, CLASSES, bias=bias)
        self.loss = loss
        if tied:
            self.lm_head.weight = self.embed.weight

    def forward(self, tokens, labels=None):
        logits = self.lm_head(self.norm(self.block(self.embed(tokens))))
        return logits if labels is None else self.loss(logits, labels)


class Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down = nn.Linear(base.in_features, 2, bias=False)
        self.up = nn.Linear(2, base.out_features, bias=False)

    def forward(self, hidden):
        return self.base(hidden) + self.up(self.down(hidden)) * 0.5


def batch(rows=8, length=8):
    """Rows have unequal numbers of labels, and the first two have none."""
    tokens, labels = torch.randint(CLASSES, (2, rows, length))
    labels[torch.rand(rows, length) < torch.linspace(0.7, 0, rows)[:, None]] = -100
    labels[:2] = labels[:, : -sized(length, 1)] = -100
    return tokens.to(current_device()), labels.to(current_device())


def expected(model, *inputs, divisor=1, **keywords):
    """The loss and the gradients by name of a float64 copy of `model`."""
    reference = copy.deepcopy(model).cpu().double()
    inputs, keywords = tree_map_only(torch.Tensor, torch.Tensor.cpu, (inputs, keywords))
    loss = reference(*inputs, **keywords)
    loss = (loss["loss"] if isinstance(loss, dict) else loss) / divisor
    loss.backward()
    return loss.detach(), {name: p.grad for name, p in reference.named_parameters()}


def gradient_error(model, gradients):
    """The sum of the parameters' relative errors."""
    pairs = zip(model.parameters(), gradients.values(), strict=True)
    return sum((whole(p.grad).cpu() - g).norm() / g.norm() for p, g in pairs if g is not None)


def assert_gradients(model, gradients, tolerance=1e-5):
    """`gradients` are in the order of the parameters, whatever wrappers did to their names."""
    largest = max(float(g.norm()) for g in gradients.values() if g is not None)
    for parameter, (name, gradient) in zip(model.parameters(), gradients.items(), strict=True):
        assert (parameter.grad is None) == (gradient is None), name
        if gradient is not None:
            assert_near(parameter.grad, gradient, tolerance, floor=largest / 100)
