"""From a class shard to per-token statistics of the whole softmax, and back."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from shardloss.kernels import ops
from shardloss.kernels.contract import Dense, Logits
from shardloss.sharding.classes import ClassShard


class Query(NamedTuple):
    """What to read from the logits. Per-token tensors are local."""

    targets: Tensor  # [..., K] classes, -1 for none
    scored: Tensor | None = None  # rows that are not scored are never read
    softcap: float | None = None
    scale: Tensor | None = None  # 1 / temperature
    dense: Dense = Dense()
    entropy: bool = False
    argmax: bool = False
    logsumexp: bool = True

    def logits(self, values: Tensor | None, start: int, size: int) -> Logits:
        scale = None if self.scale is None else self.scale.detach()
        return Logits(values, start, size, self.softcap, scale)  # type: ignore[arg-type]


class Stats(NamedTuple):
    """The differentiable statistics, or the gradients that arrive for them."""

    logprob: Tensor  # [..., K]; of a target of -1, finite or -inf but meaningless
    logsumexp: Tensor | None = None
    entropy: Tensor | None = None
    dense: Tensor | None = None  # the sum of r * log p, with the r of `Dense`


class Summary(NamedTuple):
    """All that is known of each token. Every shard holds the same bits."""

    stats: Stats
    peak: Tensor  # log p = (y - peak) * scale - log_sum
    log_sum: Tensor
    mass: Tensor | None  # the sum of r
    argmax: Tensor | None


class _Sums(NamedTuple):
    """`RowStats`, with None for what was not asked."""

    peak: Tensor
    rest: Tensor
    picked: Tensor
    moment: Tensor | None
    dense: Tensor | None
    mass: Tensor | None
    argmax: Tensor | None


def summarize(values: Tensor, query: Query, classes: ClassShard, backend: str) -> Summary:
    """One pass over the local shard and one exchange. Nothing here is differentiable."""
    sums = read_shard(values, query, classes, backend)
    if classes.axes:
        (sums,) = merge_shards([sums], query, classes)
    return normalize(sums, query)


def read_shard(values: Tensor, query: Query, classes: ClassShard, backend: str) -> _Sums:
    probs = query.dense.probs
    sums, picked, argmax = ops.row_stats(
        *query.logits(values.detach(), classes.start, classes.size),
        *query.dense._replace(probs=None if probs is None else probs.detach()),
        query.targets,
        query.scored,
        query.entropy,
        query.argmax,
        backend,
    )
    peak, rest, moment, dense, mass = sums.unbind(-1)
    return _Sums(
        peak,
        rest,
        picked,
        moment if query.entropy else None,
        dense if query.dense.used else None,
        mass if query.dense.used else None,
        argmax if query.argmax else None,
    )


def merge_shards(local: list[_Sums], query: Query, classes: ClassShard) -> list[_Sums]:
    """The sums of whole rows, for one or more sets of logits in a single exchange."""
    sent = [field for sums in local for field in sums if field is not None]
    received = classes.exchange(sent, query.targets)
    merged = []
    for sums in local:
        fields = [None if field is None else received.pop(0) for field in sums]
        merged.append(_merge(_Sums(*fields), query))  # type: ignore[arg-type]
    return merged


def _merge(shards: _Sums, query: Query) -> _Sums:
    peak = shards.peak.amax(0)
    at_peak = shards.peak == peak
    holds_top = at_peak & (at_peak.cumsum(0) == 1)
    shift = _scaled(shards.peak - peak, query)
    factor = shift.exp()
    exps = (shards.rest + 1) * factor
    rest = add_shards(torch.where(holds_top, shards.rest, exps))
    moment = dense = mass = argmax = None
    if shards.moment is not None:
        moment = add_shards(shards.moment * factor + product(exps, shift))
    if shards.dense is not None and shards.mass is not None:
        centre = shards.peak.masked_fill(shards.peak == -math.inf, 0)
        dense = add_shards(shards.dense + shards.mass * _scaled(centre - peak, query))
        mass = add_shards(shards.mass)
    if shards.argmax is not None:
        argmax = shards.argmax.masked_fill(~at_peak, 2**62).amin(0)
        argmax = argmax.masked_fill(argmax == 2**62, 0)  # a row with a NaN
    return _Sums(peak, rest, shards.picked.sum(0), moment, dense, mass, argmax)


def add_shards(parts: Tensor) -> Tensor:
    # sum(0) picks its order by the number of tokens, so a token's bits would depend on the others.
    while parts.shape[0] > 1:
        half = parts.shape[0] // 2
        pairs = parts.narrow(0, 0, half) + parts.narrow(0, half, half)
        parts = torch.cat([pairs, parts.narrow(0, -1, 1)]) if parts.shape[0] % 2 else pairs
    return parts.squeeze(0)


def normalize(sums: _Sums, query: Query) -> Summary:
    # The peak and the sum stay apart: their total would round away a small loss at large logits.
    log_sum = sums.rest.log1p()
    centred = sums.picked - sums.peak.unsqueeze(-1)
    if query.scale is not None:
        centred = centred * query.scale.detach().unsqueeze(-1)
    entropy = dense = None
    if sums.moment is not None:
        entropy = log_sum - sums.moment / (sums.rest + 1)
    if sums.dense is not None and sums.mass is not None:
        dense = sums.dense - sums.mass * log_sum
    logsumexp = _scaled(sums.peak, query) + log_sum if query.logsumexp else None
    stats = Stats(centred - log_sum.unsqueeze(-1), logsumexp, entropy, dense)
    return Summary(stats, sums.peak, log_sum, sums.mass, sums.argmax)


def coefficients(
    peak: Tensor, log_sum: Tensor, mass: Tensor | None, entropy: Tensor | None, upstream: Stats
) -> Tensor:
    """The gradient kernel's five numbers a token, for the gradients in `upstream`."""
    zero = torch.zeros_like(peak)
    a = zero if upstream.logsumexp is None else upstream.logsumexp
    b = c = zero
    if upstream.entropy is not None and entropy is not None:
        a, b = a - product(upstream.entropy, entropy), -upstream.entropy
    if upstream.dense is not None and mass is not None:
        a, c = a - product(upstream.dense, mass), upstream.dense
    return torch.stack([peak, log_sum, a, b, c], -1)


def probs_gradient(logits: Logits, dense: Dense, numbers: Tensor) -> Tensor:
    """The gradient for probability targets, which few callers want, so it has no kernel."""
    peak, log_sum, _, _, factor = numbers.unsqueeze(-2).unbind(-1)
    y = logits.values.to(numbers.dtype)
    if logits.softcap is not None:
        y = (y / logits.softcap).tanh() * logits.softcap
    logp = (y - peak) * (1 if logits.scale is None else logits.scale.unsqueeze(-1)) - log_sum
    classes = torch.arange(logits.start, logits.start + y.shape[-1], device=y.device)
    factor = factor * (classes < logits.size) * dense.keep
    if dense.class_weight is not None:
        factor = factor * dense.class_weight[classes.clamp(max=logits.size - 1)]
    return product(factor, logp)


def with_temperature_gradient(summary: Summary, scale: Tensor) -> Stats:
    """The statistics but entropy, made differentiable in `scale`. Needs their entropy."""
    logprob, logsumexp, entropy, dense = summary.stats
    if logsumexp is None or entropy is None:
        raise RuntimeError("the temperature's gradient needs the entropy")
    change = scale / scale.detach() - 1  # zero, with the derivative of log(scale)

    def moved(value: Tensor, extra: Tensor, change: Tensor) -> Tensor:
        slope = (value + extra).detach()
        return value + change * slope.nan_to_num(0, 0, 0)

    logprob = moved(logprob, entropy.unsqueeze(-1), change.unsqueeze(-1))
    if dense is not None and summary.mass is not None:
        dense = moved(dense, summary.mass * entropy, change)
    return Stats(logprob, moved(logsumexp, -entropy, change), None, dense)


def product(weight: Tensor, value: Tensor) -> Tensor:
    """``weight * value``, but zero wherever `weight` is, even against NaN or infinity."""
    return weight * torch.where(weight == 0, 0, value)


def _scaled(value: Tensor, query: Query) -> Tensor:
    return value if query.scale is None else value * query.scale.detach()
