"""Which cases there are: each call, under each layout, with each reduction."""

from collections.abc import Collection
from typing import NamedTuple

from shardloss.audit import calls

# Wide enough that a few statistics a token are far less than a shard of the input.
_COLUMNS_A_RANK = 32
PARTIAL = "+"


class Layout(NamedTuple):
    # For each mesh axis, the dimension it shards (see `calls.Argument`), or `PARTIAL`.
    axes: str
    split: str = "even"  # or "uneven" or "empty"

    def sizes(self, ranks: int) -> tuple[int, int]:
        """The rows and columns of the input."""
        rows = {"even": 2 * ranks, "uneven": 2 * ranks - 1, "empty": ranks - 1}[self.split]
        return rows, _COLUMNS_A_RANK * ranks - (self.split == "uneven")

    def mesh_shape(self, ranks: int) -> tuple[int, ...] | None:
        """None if the ranks form no such mesh."""
        if len(self.axes) == 1:
            return (ranks,)
        return next(((n, ranks // n) for n in range(2, ranks) if ranks % n == 0), None)


LAYOUTS = {
    "batch": Layout("n"),
    "batch, uneven": Layout("n", "uneven"),
    "batch, empty shard": Layout("n", "empty"),
    "features": Layout("c"),
    "features, uneven": Layout("c", "uneven"),
    "partial": Layout(PARTIAL),
    "batch x features, uneven": Layout("nc", "uneven"),
}


class Case(NamedTuple):
    variant: str
    layout: str
    reduction: str

    @property
    def loss(self) -> str:
        return calls.loss_of(self.variant)


def loss_names() -> list[str]:
    return list(dict.fromkeys(map(calls.loss_of, calls.variants())))


def select_cases(losses: Collection[str], ranks: int) -> list[Case]:
    return [
        Case(variant, name, reduction)
        for variant in calls.variants()
        if calls.loss_of(variant) in losses
        for name, layout in LAYOUTS.items()
        if layout.mesh_shape(ranks)
        for reduction in ("mean", "sum", "none", *["batchmean"] * (variant == "kl_div"))
    ]
