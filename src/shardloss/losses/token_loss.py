"""A loss that the caller writes, as a function of each token's statistics."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardloss.losses import arguments
from shardloss.losses.deferred import takes_deferred
from shardloss.losses.reduction import Normalizer, check_reduction, reduce
from shardloss.losses.step_mean import Counting
from shardloss.losses.token_function import PerTokenFunction
from shardloss.losses.token_stats import Picks, TokenStats, read_scale
from shardloss.losses.typecheck import typechecked
from shardloss.sharding.layout import Layout
from shardloss.sharding.vocab import Vocab
from shardloss.softmax.differentiated import all_tokens
from shardloss.softmax.inputs import open_logits
from shardloss.softmax.linear_logits import LinearLogits
from shardloss.softmax.source import Take, only_scored
from shardloss.softmax.statistics import Query, Summary


@takes_deferred
@typechecked
def token_loss(
    input: Tensor | LinearLogits,
    target: Tensor | None,
    fn: Callable[..., Tensor],
    *extras: Any,
    entropy: bool = False,
    argmax: bool = False,
    ignore_index: int = -100,
    reduction: str = "mean",
    token_weight: Tensor | None = None,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    vocab: Vocab | None = None,
    normalizer: Normalizer = None,
) -> Tensor:
    """Reduces ``fn(token_stats(input, target, ...), *extras)``, a loss for each token.

    For `LinearLogits`, `fn` also runs inside each chunk, so a mean or sum takes three matmuls where
    `token_stats` takes four. `fn` may be called several times, on plain tensors that may hold any
    subset of the tokens, so it must be deterministic and treat each token alone. That is checked.

    Args:
        fn: Takes a `TokenStats` and `extras`, and returns a tensor shaped like its `logsumexp`.
        extras: Tensors whose leading dimensions are the tokens' (or 1, to broadcast) are cut like
            the tokens. 0-dim tensors and other values pass through. Any may require grad.

    A token whose targets are all ignored is not scored. The other arguments are as in
    `token_stats` and `cross_entropy`.

    >>> def policy(stats, advantage):
    ...     return -advantage * stats.logprob - 0.5 * stats.entropy
    >>> logits, actions = torch.zeros(2, 2), torch.tensor([0, 1])
    >>> shardloss.token_loss(logits, actions, policy, torch.tensor([1.0, 2.0]), entropy=True)
    tensor(0.6931)
    """
    check_reduction(reduction, normalizer)
    if not callable(fn):
        raise TypeError(f"fn must be callable, got {type(fn).__name__}")
    softcap = arguments.read_softcap(softcap)
    source = open_logits(input, -1, vocab)
    layout = source.layout
    picks = Picks.read(source, target, ignore_index)
    has_target = None if target is None else picks.used.any(-1)
    tokens = arguments.read_token_weight(source, token_weight, has_target)
    used = picks.used if tokens.scored is None else picks.used & tokens.scored.unsqueeze(-1)
    targets = arguments.checked_indices(source.layout.classes, picks.indices, used)
    scale = read_scale(source, temperature, tokens.scored, entropy)
    local_extras = [_read_extra(layout, f"extra {i}", extra) for i, extra in enumerate(extras)]

    def losses(fn: Callable[..., Tensor], summary: Summary, take: Take) -> Tensor:
        scored = None if tokens.scored is None else take(tokens.scored)
        stats = picks.present(summary, take(targets), entropy, scored)
        if scored is None:  # otherwise they are copies already, which fn may write to
            stats = TokenStats(*[None if x is None else x.clone() for x in stats])  # type: ignore[arg-type]
        result = fn(stats, *[_cut(extra, take, scored) for extra in local_extras])
        if not isinstance(result, Tensor) or result.shape != stats.logsumexp.shape:
            got = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise ValueError(
                f"fn must return one loss for each token, shape {tuple(stats.logsumexp.shape)}, "
                f"got {got}; leave the reduction to token_loss"
            )
        return only_scored(result.to(source.dtype), scored) * take(tokens.weight)

    query = Query(targets, tokens.scored, softcap, scale, entropy=entropy, argmax=argmax)
    objective = PerTokenFunction(fn, losses, source)
    return reduce(
        layout,
        reduction,
        normalizer,
        tokens.weight,
        Counting(ignore_index if picks.dims == 0 else None, None, token_weight is not None),
        lambda: source.losses(query, objective),
        lambda: source.summed_losses(query, objective),
    )


class _Shared(NamedTuple):
    """A 0-dim extra."""

    value: Tensor


def _read_extra(layout: Layout, name: str, extra: Any) -> Any:
    if not isinstance(extra, Tensor):
        return extra
    if extra.dim() == 0:
        return _Shared(layout.shared_by_tokens(name, extra))
    tokens = layout.token_shape
    leading, trailing = tuple(extra.shape[: len(tokens)]), tuple(extra.shape[len(tokens) :])
    broadcasts = all(size in (1, full) for size, full in zip(leading, tokens, strict=False))
    if len(leading) == len(tokens) and broadcasts and leading != tokens:
        extra = layout.whole(name, extra).expand(*tokens, *trailing)
    return layout.per_token(name, extra, trailing=len(trailing))


def _cut(extra: Any, take: Take, scored: Tensor | None) -> Any:
    """A tensor comes as a copy, since `fn` may write to it and may run again."""
    if isinstance(extra, _Shared):
        return (extra.value if take is all_tokens else extra.value.detach()).clone()
    if not isinstance(extra, Tensor):
        return extra
    part = take(extra)
    if scored is None or not extra.is_floating_point():
        return part.clone()
    # An ignored token's NaN must not reach the gradients of the extras or of fn's parameters.
    keep = scored.reshape(*scored.shape, *[1] * (part.dim() - scored.dim()))
    return torch.where(keep, part, 1)
