"""A random call of each loss, on whole float64 tensors."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_FRAMES, _LABELS = 5, 2  # of a ctc_loss sequence
_HIDDEN = 3  # the width of linear_cross_entropy's input


class Argument(NamedTuple):
    """A tensor. In `dims`, ``n`` is the batch and ``c`` the classes or features."""

    value: Tensor
    dims: str
    learned: bool = False


Call = dict[str, Any]


class _Draw:
    def __init__(self, rows: int, columns: int) -> None:
        self.columns = columns
        self._sizes = {"n": rows, "c": columns, "t": _FRAMES, "s": _LABELS, "h": _HIDDEN}
        self._generator = torch.Generator().manual_seed(0)

    def _uniform(self, dims: str) -> Tensor:
        shape = [self._sizes[dim] for dim in dims]
        return torch.rand(shape, dtype=torch.float64, generator=self._generator)

    def real(self, dims: str = "nc") -> Argument:
        return Argument(4 * self._uniform(dims) - 2, dims, learned=True)

    def fraction(self, dims: str = "nc", learned: bool = False) -> Argument:
        return Argument(0.1 + 0.8 * self._uniform(dims), dims, learned)

    def logprobs(self, dims: str = "nc") -> Argument:
        return Argument(self.real(dims).value.log_softmax(-1), dims, learned=True)

    def probabilities(self) -> Argument:
        return Argument(self.logprobs().value.exp(), "nc")

    def integers(self, dims: str, low: int, high: int) -> Argument:
        return Argument((self._uniform(dims) * (high - low)).long() + low, dims)

    def signs(self, dims: str = "nc") -> Argument:
        return Argument(self.integers(dims, 0, 2).value.double() * 2 - 1, dims)

    def classes(self, ignored: bool = False) -> Argument:
        target = self.integers("n", 0, self.columns)
        if ignored:
            target.value[1::5] = -100  # so that ranks score different numbers of tokens
        return target

    def label_sets(self) -> Argument:
        labels = self._uniform("nc").argsort(-1)
        counts = self.integers("n", 1, 4).value.unsqueeze(-1)
        return Argument(labels.where(torch.arange(self.columns) < counts, -1), "nc")


def _pair(draw: _Draw) -> Call:
    return {"input": draw.real(), "target": draw.real()}


def _triplet(draw: _Draw) -> Call:
    return {"anchor": draw.real(), "positive": draw.real(), "negative": draw.real()}


def _weighted_classes(draw: _Draw) -> Call:
    return {"target": draw.classes(ignored=True), "weight": draw.fraction("c")}


# The first argument is the one that a layout shards. After a space comes the name of a variant.
_CALLS: dict[str, Callable[[_Draw], Call]] = {
    "cross_entropy": lambda d: {"input": d.real(), **_weighted_classes(d)},
    "cross_entropy probabilities": lambda d: {
        "input": d.real(),
        "target": d.probabilities(),
        "label_smoothing": 0.1,
    },
    "linear_cross_entropy": lambda d: {
        "input": d.real("nh"),
        "linear_weight": d.real("ch"),
        **_weighted_classes(d),
    },
    "nll_loss": lambda d: {"input": d.logprobs(), **_weighted_classes(d)},
    "kl_div": lambda d: {"input": d.logprobs(), "target": d.probabilities()},
    "l1_loss": _pair,
    "mse_loss": _pair,
    "mse_loss weighted": lambda d: {**_pair(d), "weight": d.fraction()},
    "huber_loss": _pair,
    "smooth_l1_loss": lambda d: {**_pair(d), "beta": 0.5},
    "binary_cross_entropy": lambda d: {
        "input": d.fraction(learned=True),
        "target": d.fraction(),
        "weight": d.fraction("c"),
    },
    "binary_cross_entropy_with_logits": lambda d: {
        "input": d.real(),
        "target": d.fraction(),
        "pos_weight": d.fraction("c"),
    },
    "poisson_nll_loss": lambda d: {"input": d.real(), "target": d.fraction()},
    "gaussian_nll_loss": lambda d: {**_pair(d), "var": d.fraction(learned=True)},
    "soft_margin_loss": lambda d: {"input": d.real(), "target": d.signs()},
    "hinge_embedding_loss": lambda d: {"input": d.real(), "target": d.signs()},
    "margin_ranking_loss": lambda d: {"input1": d.real(), "input2": d.real(), "target": d.signs()},
    "multilabel_soft_margin_loss": lambda d: {
        "input": d.real(),
        "target": d.fraction(),
        "weight": d.fraction("c"),
    },
    "multi_margin_loss": lambda d: {
        "input": d.real(),
        "target": d.classes(),
        "weight": d.fraction("c"),
    },
    "multilabel_margin_loss": lambda d: {"input": d.real(), "target": d.label_sets()},
    "cosine_embedding_loss": lambda d: {
        "input1": d.real(),
        "input2": d.real(),
        "target": d.signs("n"),
        "margin": -0.5,
    },
    "triplet_margin_loss": lambda d: {**_triplet(d), "margin": 3.0},
    "triplet_margin_with_distance_loss": lambda d: {**_triplet(d), "margin": 3.0, "swap": True},
    "ctc_loss": lambda d: {
        "log_probs": d.logprobs("tnc"),
        "targets": d.integers("ns", 1, d.columns),
        "input_lengths": d.integers("n", _FRAMES - 1, _FRAMES + 1),
        "target_lengths": d.integers("n", 1, _LABELS + 1),
    },
}


def loss_of(variant: str) -> str:
    return variant.partition(" ")[0]


def variants() -> list[str]:
    """The calls whose loss this torch has."""
    return [variant for variant in _CALLS if hasattr(F, loss_of(variant))]


def draw_call(variant: str, rows: int, columns: int) -> Call:
    """The same keyword arguments on every rank. Tensors are `Argument`s."""
    return _CALLS[variant](_Draw(rows, columns))
