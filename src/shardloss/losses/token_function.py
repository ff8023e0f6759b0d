"""Per-token maths that is given as a function: for all tokens, or for one chunk's gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardloss.kernels.token_contract import NO_TARGET
from shardloss.linear.loop import Take
from shardloss.losses.arguments import Call, Tokens, only_scored
from shardloss.sharding.layout import Layout
from shardloss.softmax.statistics import DIFFERENTIABLE, VISIBLE, Stats


def visible(stats: Any, targets: Tensor, scored: Tensor | None) -> Stats:
    """Copies for a caller. Selection keeps whatever ignored tokens hold out of the gradients."""
    others = Stats(None, *stats[1 : len(VISIBLE)])
    logprob = None if stats.logprob is None else stats.logprob.where(targets != NO_TARGET, 0)
    others = others.map(torch.clone if scored is None else lambda x: only_scored(x, scored))
    return others._replace(logprob=logprob)


def _all_tokens(tensor: Tensor) -> Tensor:
    return tensor


class TokenFunction:
    """A `Take` cuts its inputs to match the statistics. Only the default one keeps their graph."""

    def __init__(self, call: Call, tokens: Tokens, layout: Layout) -> None:
        self.maths: Callable[..., Tensor] = call.maths  # type: ignore[assignment]
        self._tokens, self._needs = tokens, call.needs
        # Each with whether it has a value for each token.
        self._extras = [(extra, True) for extra in tokens.extras]
        self._extras += [_read(layout, f"extra {i}", x) for i, x in enumerate(call.extras)]

    def losses(self, stats: Stats, take: Take = _all_tokens, maths: Any = None) -> Tensor:
        """Each token's weighted loss. The maths gets copies, since it may write to them."""
        share, scored = take(self._tokens.share), self._tokens.scored
        scored = None if scored is None else take(scored)
        stats = visible(stats, take(self._tokens.targets), scored)
        result = (maths or self.maths)(stats, *[_cut(*x, take, scored) for x in self._extras])
        if not isinstance(result, Tensor) or result.shape != share.shape:
            got = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise ValueError(
                f"fn must return one loss for each token, shape {tuple(share.shape)}, "
                f"got {got}; leave the reduction to token_loss"
            )
        return only_scored(result.to(share.dtype), scored) * share

    def upstream(self, stats: Stats, take: Take) -> Stats:
        return self.losses_and_upstream(stats, take)[1]

    def losses_and_upstream(self, stats: Stats, take: Take) -> tuple[Tensor, Stats]:
        """The losses and their sum's gradient for `stats`, with no link to the caller's graph."""
        if "entropy" not in self._needs:  # it may have been read for a temperature's gradient
            stats = stats._replace(entropy=None)
        # Under activation checkpointing, this small graph must not join the checkpointed one.
        own_graph = torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda saved: saved)
        with own_graph, torch.enable_grad():
            leaves = Stats(*stats[: len(DIFFERENTIABLE)]).map(lambda x: x.detach().requires_grad_())
            losses = self.losses(leaves._replace(argmax=stats.argmax), take)
            if not losses.requires_grad:
                return losses, leaves.map(torch.zeros_like)
            inputs = [x for x in leaves if x is not None]
            found = iter(torch.autograd.grad(losses.sum(), inputs, materialize_grads=True))
        return losses.detach(), leaves.map(lambda _: next(found))


def _read(layout: Layout, name: str, extra: Any) -> tuple[Any, bool]:
    if not isinstance(extra, Tensor):
        return extra, False
    if extra.dim() == 0:
        return layout.shared_by_tokens(name, extra), False
    tokens = layout.token_shape
    leading, trailing = tuple(extra.shape[: len(tokens)]), tuple(extra.shape[len(tokens) :])
    broadcasts = all(size in (1, full) for size, full in zip(leading, tokens, strict=False))
    if len(leading) == len(tokens) and broadcasts and leading != tokens:
        extra = layout.whole(name, extra).expand(*tokens, *trailing)
    return layout.per_token(name, extra, trailing=len(trailing)), True


def _cut(extra: Any, per_token: bool, take: Take, scored: Tensor | None) -> Any:
    if not isinstance(extra, Tensor):
        return extra
    if not per_token:
        return (extra if take is _all_tokens else extra.detach()).clone()
    part = take(extra)
    if scored is None or not extra.is_floating_point():
        return part.clone()
    # An ignored token's NaN must not reach the gradients of the extras or of fn's parameters.
    return only_scored(part, scored.reshape(*scored.shape, *[1] * (part.dim() - scored.dim())), 1)
