"""Random calls of the softmax losses, and their check against the reference."""

import torch

import shardloss as sl
from tests.support import reference
from tests.support.harness import check

OPTIONS = (
    "weight",
    "ignored",
    "label_smoothing",
    "probabilities",
    "token_weight",
    "softcap",
    "temperature",
    "token_temperature",
    "z_loss",
    "padding",
    "normalizer",
    "inplace_backward",
    "learned",  # temperature, token weights and probabilities want gradients too
)
NLL_OPTIONS = ("weight", "ignored", "token_weight", "padding", "normalizer", "learned")


def problem(shape, options=(), *, class_dim=-1, dtype=torch.float32, reduction="mean", seed=0):
    """The keyword arguments of a `cross_entropy` call on whole tensors."""
    torch.manual_seed(seed)
    logits = (3 * torch.randn(shape)).to(dtype)
    tokens, size = logits.movedim(class_dim, -1).shape[:-1], shape[class_dim]
    floats = torch.promote_types(dtype, torch.float32)
    learned = "learned" in options
    call = {"input": logits.requires_grad_(), "class_dim": class_dim, "reduction": reduction}
    if "padding" in options and size > 1:
        size = size * 2 // 3
        call["vocab"] = sl.Vocab(size)
    if "probabilities" in options:
        call["target"] = torch.randn(shape).softmax(class_dim).to(floats).requires_grad_(learned)
    else:
        call["target"] = torch.randint(size, tokens)
        if "ignored" in options:
            call["target"][torch.rand(tokens) < 0.4] = -100
    if "weight" in options:
        call["weight"] = torch.rand(size, dtype=floats) + 0.2
    if "token_weight" in options:
        weights = torch.rand(tokens, dtype=floats) * (torch.rand(tokens) < 0.8)
        call["token_weight"] = weights.requires_grad_(learned)
    if "temperature" in options:
        call["temperature"] = (
            torch.tensor(0.7, dtype=floats, requires_grad=True) if learned else 0.7
        )
    if "token_temperature" in options:
        call["temperature"] = (torch.rand(tokens, dtype=floats) + 0.5).requires_grad_(learned)
    if "normalizer" in options and reduction == "mean":
        call["normalizer"] = torch.tensor(7) if seed % 2 else 7.5
    values = {"label_smoothing": 0.1, "softcap": 4.0, "z_loss": 0.01, "inplace_backward": True}
    return call | {name: value for name, value in values.items() if name in options}


def linear_problem(shape, options=(), *, features=6, workspace_bytes=600, skip=None, **settings):
    """`problem`, for `linear_cross_entropy`. The small workspace makes several chunks."""
    call = problem(shape, options, **settings)
    dtype = call["input"].dtype
    call |= {"workspace_bytes": workspace_bytes, "skip_ignored": skip}
    operands = {"input": (*shape[:-1], features), "linear_weight": (shape[-1], features)}
    if "bias" in options:
        operands["linear_bias"] = shape[-1:]
    return call | {
        key: torch.randn(size).to(dtype).requires_grad_() for key, size in operands.items()
    }


def check_loss(name, call, layout=None, function=None, given=None):
    """`check`, for the loss with this name, or for a `function` that stands for it."""
    # The floor is the size of the terms that cancel: p against a soft target in one row, or
    # whole losses against their mean in a temperature's or a token weight's gradient.
    soft = call["target"].is_floating_point() or "label_smoothing" in call
    floors = dict.fromkeys(call, 0.1 if soft else 0.01) | {"temperature": 3.0, "token_weight": 3.0}
    functions = function or getattr(sl, name), getattr(reference, name)
    result = check(*functions, call, layout, given=given, floor=0.1, floors=floors)
    assert result.dtype == torch.promote_types(call["input"].dtype, torch.float32)
    return result
