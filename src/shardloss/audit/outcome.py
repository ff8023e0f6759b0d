"""What became of a case."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

Verdict = Literal["right", "gathers", "wrong", "raises", "hangs", "crashes"]
# In rising order. A rank that raises or dies leaves its peers hanging, so those two come last.
VERDICTS: tuple[Verdict, ...] = ("right", "gathers", "wrong", "hangs", "raises", "crashes")
IMPLEMENTATIONS = ("stock", "shardloss")


class Outcome(NamedTuple):
    verdict: Verdict
    detail: str = ""
    error: float = 0.0  # the largest relative error of the loss and the gradients

    @property
    def exact(self) -> bool:
        return self.verdict in ("right", "gathers")

    @property
    def finished(self) -> bool:
        """Whether the rank made all of the case's collectives."""
        return self.exact or self.verdict == "wrong"


def worst(outcomes: Sequence[Outcome]) -> Outcome:
    return max(outcomes, key=lambda outcome: (VERDICTS.index(outcome.verdict), outcome.error))
