"""Calls of torch's losses in all their forms, and a check of one on DTensors against float64."""

import warnings

import torch
import torch.nn.functional as F

import shardloss as sl
from tests.support.harness import check


def real(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def fraction(*shape, learned=False):
    return (0.1 + 0.8 * torch.rand(shape, dtype=torch.float64)).requires_grad_(learned)


def signs(*shape):
    return torch.randint(2, shape).double() * 2 - 1


def pair(*shape, **more):
    return {"input": real(*shape), "target": real(*shape), **more}


def triplet(*shape, **more):
    return {name: real(*shape) for name in ("anchor", "positive", "negative")} | more


def sequences(n, c, concatenated=False, **more):
    lengths, targets = torch.randint(4, (n,)), torch.randint(1, c + 1, (n, 3))
    frames = torch.randint(1 if more.get("zero_infinity") else 5, 7, (n,))
    if concatenated:
        targets = targets[torch.arange(3) < lengths[:, None]]
        frames, lengths = tuple(frames.tolist()), tuple(lengths.tolist())
    log_probs = real(6, n, c + 1).detach().log_softmax(-1).requires_grad_()
    rest = {"targets": targets, "input_lengths": frames, "target_lengths": lengths}
    return {"log_probs": log_probs, **rest, **more}


def squared_distance(left, right):
    return (left - right).square().sum(-1)


# By "<loss> <form>": the keyword arguments for n rows and c columns.
CALLS = {
    "l1_loss": pair,
    "l1_loss weight": lambda n, c: pair(n, c, weight=fraction(n, c, learned=True)),
    "mse_loss": lambda n, c: pair(n, c, 2),
    "mse_loss broadcast": lambda n, c: {"input": real(n, 1), "target": real(c)},
    "mse_loss weight": lambda n, c: {
        "input": real(n, 1),
        "target": real(n, c),
        "weight": fraction(n, 1, learned=True),
    },
    "mse_loss scalar": lambda n, c: pair(),
    "huber_loss": lambda n, c: pair(n, c, delta=0.4, weight=fraction(n, c)),
    "smooth_l1_loss": lambda n, c: {"input": real(n, c), "target": real(1, c), "beta": 0.3},
    "binary_cross_entropy": lambda n, c: {
        "input": fraction(n, c, learned=True),
        "target": fraction(n, c, learned=True),
        "weight": fraction(n, 1),
    },
    "binary_cross_entropy_with_logits": lambda n, c: {
        "input": real(n, c),
        "target": fraction(n, c, learned=True),
        "weight": fraction(n, 1),
        "pos_weight": fraction(c),
    },
    "kl_div": lambda n, c: {"input": real(n, c), "target": fraction(n, c, learned=True)},
    "kl_div log": lambda n, c: {"input": real(1, c), "target": real(n, c), "log_target": True},
    "poisson_nll_loss": lambda n, c: {
        "input": fraction(n, c, learned=True),
        "target": 4 * fraction(n, c),
        "log_input": False,
        "full": True,
    },
    "gaussian_nll_loss": lambda n, c: pair(n, c, var=fraction(n, c, learned=True), eps=0.3),
    "gaussian_nll_loss rows": lambda n, c: pair(n, c, var=fraction(n, learned=True), full=True),
    "gaussian_nll_loss columns": lambda n, c: pair(n, c, var=fraction(1, c, learned=True)),
    "gaussian_nll_loss number": lambda n, c: pair(n, c, var=0.7),
    "soft_margin_loss": lambda n, c: {"input": real(n, c), "target": signs(n, c)},
    "hinge_embedding_loss": lambda n, c: {"input": real(n, c), "target": signs(c), "margin": 0.5},
    "margin_ranking_loss": lambda n, c: {
        "input1": real(n, c),
        "input2": real(1, c),
        "target": signs(n, 1),
        "margin": 0.5,
    },
    "multilabel_soft_margin_loss": lambda n, c: {
        "input": real(n, c),
        "target": fraction(n, c),
        "weight": fraction(c, learned=True),
    },
    "multilabel_soft_margin_loss unbatched": lambda n, c: {"input": real(c), "target": fraction(c)},
    "multi_margin_loss": lambda n, c: {
        "input": real(n, c),
        "target": torch.randint(c, (n,)),
        "p": 2,
        "weight": fraction(c),
    },
    "multi_margin_loss unbatched": lambda n, c: {
        "input": real(c),
        "target": torch.randint(c, (1,)),
    },
    "multilabel_margin_loss": lambda n, c: {
        "input": real(n, c),
        "target": torch.rand(n, c).argsort(-1) - 1,
    },
    "cosine_embedding_loss": lambda n, c: {
        "input1": real(n, c + 1),
        "input2": real(1, c + 1),
        "target": signs(n),
        "margin": -0.3,
    },
    "cosine_embedding_loss unbatched": lambda n, c: {
        "input1": real(c + 1),
        "input2": real(c + 1),
        "target": torch.tensor(1.0),
    },
    "triplet_margin_loss": lambda n, c: triplet(n, c, 3, p=3, swap=True),
    "triplet_margin_with_distance_loss": lambda n, c: triplet(n, c, margin=2.0),
    "triplet_margin_with_distance_loss custom": lambda n, c: triplet(
        n, c, distance_function=squared_distance, swap=True
    ),
    "ctc_loss": sequences,
    "ctc_loss infinite": lambda n, c: sequences(n, c, zero_infinity=True),
    "ctc_loss concatenated": lambda n, c: sequences(n, c, concatenated=True),
    "ctc_loss unbatched": lambda n, c: (
        {
            key: value.detach().squeeze(1).requires_grad_() if key == "log_probs" else value[0]
            for key, value in sequences(1, c).items()
        }
        | {"target_lengths": torch.tensor(3)}
    ),
}


def function_of(form):
    return getattr(F, form.partition(" ")[0])


def check_patched(function, call, layout, patched=None, given=None):
    """`check`, for one of torch's losses under the patch, or for what `patched` makes of it."""

    def ours(**placed):
        with sl.patch():
            return (function if patched is None else patched)(**placed)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=UserWarning)  # torch's, about broadcasting
        return check(ours, function, call, layout, given=given, floor=0.1)
