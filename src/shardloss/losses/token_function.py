"""Checks on the function that a caller gives to `token_loss`."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from shardloss import _torch_private
from shardloss.losses.pointwise import PointwiseWatch
from shardloss.softmax.differentiated import Differentiated, all_tokens
from shardloss.softmax.source import Source, Take
from shardloss.softmax.statistics import Stats, Summary
from shardloss.softmax.stored import StoredLogits


class PerTokenFunction(Differentiated):
    """Refuses a function whose result would depend on how the tokens are chunked or sharded."""

    def __init__(
        self, fn: Callable[..., Tensor], losses: Callable[..., Tensor], source: Source
    ) -> None:
        """``losses(fn, summary, take)`` calls `fn`, which is the caller's, once."""
        super().__init__(functools.partial(losses, fn))
        self._fn, self._losses, self._layout = fn, losses, source.layout
        # Chunks call `fn` again, and watching one call cannot show that the next is the same.
        self._watch = isinstance(source, StoredLogits) and _torch_private.is_eager()

    def losses(self, summary: Summary) -> Tensor:
        if self._layout.token_axes and torch.is_grad_enabled():
            self._check_for_own_parameters(summary)
        watch = PointwiseWatch(self._fn) if self._watch else None
        losses = self._losses(self._fn if watch is None else watch, summary, all_tokens)
        if not ((watch is not None and watch.proven) or _torch_private.is_simulated()):
            self._check_tokens_are_separate(summary)
        return losses

    def _check_tokens_are_separate(self, summary: Summary) -> None:
        """Two unequal runs of tokens must give the same losses and gradients as all at once.

        Each run gets a decoy token, since this rank's own might all look alike.
        """
        dims, count = summary.peak.dim(), math.prod(summary.peak.shape)
        whole, cut = self._probe(summary, _detach), (count + 2) // 3
        for start, stop in ((0, cut), (cut, count)):

            def take(tensor: Tensor, start: int = start, stop: int = stop) -> Tensor:
                run = tensor.detach().reshape(count, *tensor.shape[dims:])[start:stop]
                # Halving keeps a probability or its log in range.
                return torch.cat([run, run[:1] / 2 if run.is_floating_point() else run[:1]])

            if stop > start:
                part = self._probe(_map(summary, take), take)
                for mine, theirs in zip(part, whole, strict=True):
                    self._compare(mine[:-1], take(theirs)[:-1])

    def _probe(self, summary: Summary, take: Take) -> list[Tensor]:
        if _torch_private.is_traced(summary.peak) or not torch.is_grad_enabled():
            return [self._function(_map(summary, _detach), take).detach()]
        losses, upstream = self.evaluate(summary, take)
        return [losses, *(gradient for gradient in upstream if gradient is not None)]

    def _compare(self, mine: Tensor, theirs: Tensor) -> None:
        size = theirs.nan_to_num(0, 0, 0).abs()
        differs = (mine - theirs).abs() > 1e-5 * (size + size.mean())
        self._layout.faults.check("mixing", differs, mine, theirs)

    def _check_for_own_parameters(self, summary: Summary) -> None:
        if self._function(_map(summary, _detach), _detach).requires_grad:
            raise ValueError(
                "fn uses a tensor that requires grad, and input is sharded by token, so it would "
                "get only this rank's part of its gradient; pass it to token_loss as an extra"
            )


def _map(summary: Summary, function: Take) -> Summary:
    stats = Stats(*[None if x is None else function(x) for x in summary.stats])  # type: ignore[arg-type]
    return Summary(stats, *[None if x is None else function(x) for x in summary[1:]])  # type: ignore[arg-type]


def _detach(tensor: Tensor) -> Tensor:
    return tensor.detach()
