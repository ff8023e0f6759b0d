"""Turns a trainer's micro-batch means into the step's mean, by what each was seen to score."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from shardloss._checks import is_dtensor
from shardloss.means.data_parallel import read_data_ranks
from shardloss.means.gradients import gradients_of
from shardloss.means.step_mean import size_of
from shardloss.sharding import collectives
from shardloss.sharding.collectives import usable_device


class Weighing:
    """For a trainer that averages over ranks. Each step takes one all-reduce, and the first two.

    A micro-batch is weighed against the total of the step before, which keeps the scale near 1.
    `finish` corrects the gradients for the real total.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules = modules
        ranks = read_data_ranks(modules, None, None, None, False)
        # Ranks with copies of the same tokens change no average, so all can be counted alike.
        self._world = collectives.world_beyond(())
        self._summed = ranks.divisor / size_of(ranks.axes)
        self._expected: Tensor | None = None  # a rank's average count in a step
        self._sums: Tensor | None = None  # this step's, of losses and of counts
        self._totals: Tensor | None = None  # their averages over the ranks, once they are known
        self._used: Tensor | None = None  # what this step's weights were divided by, unless exact

    def weigh(self, mean: Tensor, count: Tensor | float, parts: int, last: bool) -> Tensor:
        """The factor for a micro-batch's whole loss, in a step of at most `parts` of them."""
        device = usable_device(self._world, mean.device)
        if not isinstance(count, Tensor):
            count = torch.full((), count, dtype=torch.float64, device=device)
        count = count.detach().to(device, torch.float64, non_blocking=count.is_cpu).reshape(())
        # Selection, since a mean over nothing is NaN.
        total = torch.where(count == 0, 0, mean.detach().to(count).reshape(()) * count)
        first, sums = self._sums is None, torch.stack([total, count])
        self._sums = sums if self._sums is None else self._sums + sums
        if last:
            self._totals = self._average(self._sums)
        if first and self._totals is not None:
            return _ratio(count, self._totals[1]) * self._summed
        if self._expected is None:
            guess = self._average(count) * parts
            self._expected = guess.where(guess != 0, 1)
        self._used = self._expected
        return count / self._used * self._summed

    @torch.no_grad()
    def finish(self) -> Tensor | None:
        """Call it after the step's last backward, and before clipping. Gives the step's loss."""
        if self._sums is None:
            return None
        total, count = self._average(self._sums) if self._totals is None else self._totals
        if self._used is not None:
            factor = _ratio(self._used, count)
            for gradient in gradients_of(self._modules)[0]:
                local = gradient.to_local() if is_dtensor(gradient) else gradient  # type: ignore[attr-defined]
                local.mul_(factor.to(local.device))
        self._expected = count.where(count != 0, 1 if self._expected is None else self._expected)
        self._sums = self._totals = self._used = None
        return _ratio(total, count).float()

    def _average(self, values: Tensor) -> Tensor:
        return collectives.all_reduce(values, self._world) / size_of(self._world)


def _ratio(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(b == 0, 0, a / b)
