"""What each loss needs in order to run on shards: its dimensions and its mean's denominator."""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from torch import Tensor

from shardloss.patching import ctc, special
from shardloss.patching.special import Call
from shardloss.sharding.alignment import ShapeRule
from shardloss.sharding.layout import Shape


class Loss(NamedTuple):
    # Each tensor argument, the input first. ``...`` may stay sharded; a letter is needed whole.
    dims: Mapping[str, str]
    # What ``reduction="mean"`` divides by: the number of losses; the sum of `weight`, if given; or
    # each loss by its target length and then by the number of losses.
    denominator: Literal["count", "weight", "target_lengths"] = "count"
    # Shapes that torch restricts beyond broadcasting. Its own check would see only a shard.
    shapes: Mapping[str, ShapeRule] = {}
    # Whether a loss is the mean over input's last dimension, which may stay sharded too.
    averages_classes: bool = False
    # Rewrites the whole call, for arguments that have more than one form.
    prepare: Callable[[Call], Call] | None = None
    # The unreduced losses of plain tensors, if torch's own function cannot give them.
    unreduced: Callable[..., Tensor] | None = None


def _same(shape: Shape, input: Shape) -> bool:
    return shape == input


def _within(shape: Shape, input: Shape) -> bool:
    pairs = zip(shape[::-1], input[::-1], strict=False)
    return len(shape) <= len(input) and all(size in (1, full) for size, full in pairs)


def _same_but_for_a_one(shape: Shape, input: Shape) -> bool:
    others = [size for size, full in zip(shape, input, strict=False) if size != full]
    return len(shape) == len(input) and others in ([], [1])


_PAIR = {"input": "...", "target": "..."}
_WEIGHTED = {**_PAIR, "weight": "..."}
_TRIPLET = {"anchor": "...f", "positive": "...f", "negative": "...f"}

LOSSES = {
    "l1_loss": Loss(_WEIGHTED, "weight", {"weight": _same}, unreduced=special.absolute_errors),
    "mse_loss": Loss(_WEIGHTED, "weight", {"weight": _same}),
    "huber_loss": Loss(_WEIGHTED, shapes={"weight": _same}),
    "smooth_l1_loss": Loss(_PAIR),
    "binary_cross_entropy": Loss(_WEIGHTED, shapes={"target": _same, "weight": _within}),
    "binary_cross_entropy_with_logits": Loss(
        {**_WEIGHTED, "pos_weight": "..."},
        shapes={"target": _same, "weight": _within, "pos_weight": _within},
    ),
    "kl_div": Loss(_PAIR),
    "poisson_nll_loss": Loss(_PAIR),
    "gaussian_nll_loss": Loss(
        {**_PAIR, "var": "..."},
        shapes={"var": _same_but_for_a_one},
        prepare=special.variance_like_input,
        unreduced=special.gaussian_losses,
    ),
    "soft_margin_loss": Loss(_PAIR, shapes={"target": _within}),
    "hinge_embedding_loss": Loss(_PAIR),
    "margin_ranking_loss": Loss({"input1": "...", "input2": "...", "target": "..."}),
    "multilabel_soft_margin_loss": Loss(
        _WEIGHTED, averages_classes=True, unreduced=special.soft_margin_of_each_label
    ),
    "multi_margin_loss": Loss(
        {"input": "...c", "target": "...", "weight": "c"}, shapes={"target": _same}
    ),
    "multilabel_margin_loss": Loss({"input": "...c", "target": "...c"}, shapes={"target": _same}),
    "cosine_embedding_loss": Loss({"input1": "...f", "input2": "...f", "target": "..."}),
    "triplet_margin_loss": Loss(_TRIPLET),
    "triplet_margin_with_distance_loss": Loss(
        {**_TRIPLET, "to_positive": "...", "to_negative": "...", "between": "..."},
        prepare=special.custom_distances,
        unreduced=special.triplet_losses,
    ),
    "ctc_loss": Loss(
        {"log_probs": "t...c", "targets": "...s", "input_lengths": "...", "target_lengths": "..."},
        "target_lengths",
        {"targets": _same, "input_lengths": _same, "target_lengths": _same},
        prepare=ctc.one_row_a_sequence,
        unreduced=ctc.ctc_losses,
    ),
}
