"""Runs an objective that is given as a function: on all tokens, or for one chunk's gradient."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from shardloss._records import map_tensors, tensors_in, with_tensors
from shardloss.kernels.statistics import StatGrads, Stats
from shardloss.kernels.token_contract import NO_TARGET
from shardloss.linear.passes import Take
from shardloss.losses.call import Function
from shardloss.losses.prepare import Inputs
from shardloss.losses.statistics import only, visible
from shardloss.losses.tokens import Weights, only_scored
from shardloss.sharding.layout import Layout


def _all_tokens(tensor: Tensor) -> Tensor:
    return tensor


class _PerToken(NamedTuple):
    """An extra that is cut like the tokens."""

    values: Tensor


class TokenFunction:
    """A `Take` cuts its inputs to match the statistics. Only the default one keeps their graph."""

    def __init__(self, function: Function, inputs: Inputs, weights: Weights) -> None:
        self.compute, self._needs = function.compute, inputs.call.needs
        self._tokens, self._share, layout = inputs.tokens, weights.share, inputs.layout
        self._extras = [_read(layout, f"extra {i}", x) for i, x in enumerate(function.extras)]
        logq = inputs.tokens.teacher_logprobs
        if logq is not None:
            self._extras += [_PerToken(logq), _PerToken(inputs.tokens.targets != NO_TARGET)]

    def losses(
        self, stats: Stats, take: Take = _all_tokens, compute: Callable[..., Tensor] | None = None
    ) -> Tensor:
        """Each token's weighted loss. The function gets copies, since it may write to them."""
        share, scored = take(self._share), self._tokens.scored
        scored = None if scored is None else take(scored)
        stats = visible(only(stats, self._needs), take(self._tokens.targets), scored)
        result = (compute or self.compute)(stats, *[_cut(x, take, scored) for x in self._extras])
        if not isinstance(result, Tensor) or result.shape != share.shape:
            got = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise ValueError(
                f"fn must return one loss for each token, shape {tuple(share.shape)}, "
                f"got {got}; leave the reduction to token_loss"
            )
        return only_scored(result.to(share.dtype), scored) * share

    def losses_and_grads(
        self, stats: Stats, take: Take, compute: Callable[..., Tensor] | None = None
    ) -> tuple[Tensor, StatGrads]:
        """The losses and their sum's gradient for `stats`, with no link to the caller's graph."""
        stats = only(stats, self._needs)
        # Under activation checkpointing, this small graph must not join the checkpointed one.
        own_graph = torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda saved: saved)
        with own_graph, torch.enable_grad():
            values = StatGrads._make(getattr(stats, name) for name in StatGrads._fields)
            leaves = map_tensors(values, lambda x: x.detach().requires_grad_())
            losses = self.losses(stats._replace(**leaves._asdict()), take, compute)
            if not losses.requires_grad:
                return losses, map_tensors(leaves, torch.zeros_like)
            found = torch.autograd.grad(losses.sum(), tensors_in(leaves), materialize_grads=True)
        return losses.detach(), with_tensors(leaves, found)

    @torch.no_grad()
    def raises_on_no_tokens(self) -> bool:
        """That takes no statistic and launches no kernel. It is no fault if all ranks say so."""
        dims, dtype = self._share.dim(), self._share.dtype

        def none_of(like: Tensor, dtype: torch.dtype) -> Tensor:
            return like.new_empty((0, *like.shape[dims:]), dtype=dtype)

        found = {
            x: none_of(self._share, torch.long if x == "argmax" else dtype) for x in self._needs
        }
        stats = Stats(logprob=none_of(self._tokens.targets, dtype), **found)
        try:
            self.compute(
                stats, *[_cut(x, lambda x: none_of(x, x.dtype), None) for x in self._extras]
            )
        except Exception:
            return True
        return False


def _read(layout: Layout, name: str, extra: object) -> object:
    if not isinstance(extra, Tensor):
        return extra
    if extra.dim() == 0:
        return layout.shared_by_tokens(name, extra)
    tokens = layout.token_shape
    leading, trailing = tuple(extra.shape[: len(tokens)]), tuple(extra.shape[len(tokens) :])
    broadcasts = all(size in (1, full) for size, full in zip(leading, tokens, strict=False))
    if len(leading) == len(tokens) and broadcasts and leading != tokens:
        extra = layout.whole(name, extra).expand(*tokens, *trailing)
    return _PerToken(layout.per_token(name, extra, trailing=len(trailing)))


def _cut(extra: object, take: Take, scored: Tensor | None) -> object:
    if isinstance(extra, Tensor):
        return (extra if take is _all_tokens else extra.detach()).clone()
    if not isinstance(extra, _PerToken):
        return extra
    part = take(extra.values)
    if scored is None or not part.is_floating_point():
        return part.clone()
    # An ignored token's NaN must not reach the gradients of the extras or of fn's parameters.
    return only_scored(part, scored.reshape((*scored.shape, *[1] * (part.dim() - scored.dim()))), 1)
