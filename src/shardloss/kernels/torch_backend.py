"""The kernels in plain torch, for any device and dtype. Callers keep the blocks small."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from shardloss.kernels.contract import (
    HEIGHT_UNIT,
    TILE,
    Bags,
    Coefficients,
    Logits,
    SoftTargets,
    locate,
)
from shardloss.kernels.merge import product
from shardloss.kernels.statistics import RowStats


def row_stats(
    logits: Logits, soft: SoftTargets, targets: Tensor, scored: Tensor | None, out: RowStats
) -> None:
    width, zero = logits.width, out.peak.new_zeros(())
    found: dict[str, Tensor] = {}
    if width == 0:
        for field in out:
            if field is not None:
                field.zero_()
        found["peak"] = zero - math.inf
    else:
        y = capped(logits, width, zero.dtype)
        peak, top = y.max(1, keepdim=True)
        found["peak"] = peak.squeeze(1)
        columns, held = locate(targets, logits.start, width)
        held = held if scored is None else held.logical_and_(scored.unsqueeze(1))
        torch.where(held, y.gather(1, columns), zero, out=out.picked)
        if out.argmax is not None:
            found["argmax"] = top.squeeze(1) + logits.start
        d = _centred(logits, y, peak.nan_to_num(math.nan, math.inf, 0))
        if out.soft_sum is not None:
            r = _soft_targets(logits, soft, d)
            found["soft_sum"], found["soft_mass"] = _row_sums(product(r, d)), _row_sums(r)
        exps = (d.exp_() if out.moment is None else d.exp()).scatter_(1, top, 0)
        # A NaN is its row's peak, and so spoils the sum, unless it is the only element.
        found["rest"] = _row_sums(exps) if width > 1 else found["peak"].clamp(0, 0)
        if out.squares is not None:
            found["squares"] = _row_sums(exps.square())
        if out.moment is not None:
            found["moment"] = _row_sums(product(exps, d))
    for name, value in found.items():
        field, nothing = getattr(out, name), zero.long() if name == "argmax" else zero
        field.copy_(value) if scored is None else torch.where(scored, value, nothing, out=field)


def logit_grad(
    logits: Logits, soft: SoftTargets, targets: Tensor, rows: Coefficients, out: Tensor
) -> None:
    width, sparse = logits.width, rows.sparse
    if width == 0:
        out.zero_()
        return
    y = capped(logits, width, sparse.dtype)
    logp = _centred(logits, y, rows.peak.unsqueeze(1)).sub_(rows.log_sum.unsqueeze(1))
    columns, held = locate(targets, logits.start, width)
    picked = logp.gather(1, columns)
    p = logp.exp_() if rows.b is None else logp.exp()
    if targets.shape[1] == 1:
        at_targets = torch.where(held, picked.expm1(), picked.exp())
        dz, idle = p.scatter(1, columns, at_targets).mul_(sparse.neg()), sparse.logical_not()
    else:  # a repeated target gets the sum of its terms
        total = sparse.sum(1, keepdim=True)
        own = torch.zeros_like(p).scatter_add_(1, columns, sparse.where(held, 0)).gather(1, columns)
        at_targets = (own - total) * picked.exp() - own * picked.expm1()
        dz, idle = (p * -total).scatter_(1, columns, at_targets), ~sparse.any(1, keepdim=True)
    if rows.a is not None:
        dz.addcmul_(p, rows.a.unsqueeze(1))
    if rows.b is not None:
        dz.addcmul_(product(p, logp), rows.b.unsqueeze(1))
    if rows.c is not None:
        dz.addcmul_(_soft_targets(logits, soft, dz), rows.c.unsqueeze(1))
    for factor in (rows.a, rows.b, rows.c):
        if factor is not None:
            idle &= factor.unsqueeze(1) == 0
    _write_gradient(logits, y, dz, idle, out)


def divergence_terms(
    student: Logits,
    teacher: Logits,
    norms: Tensor,
    scored: Tensor | None,
    beta: float,
    out: Tensor,
) -> None:
    _, logp, logq = _log_probabilities(student, teacher, norms)
    logm = _log_mixture(logp, logq, beta)
    out.zero_()
    if beta < 1:
        torch.sum(product(logq.exp(), logq - logm), 1, out=out[:, 0])
    if beta > 0:
        torch.sum(product(logp.exp(), logp - logm), 1, out=out[:, 1])
    if scored is not None:
        out.masked_fill_(~scored[:, None], 0)


def divergence_grad(
    student: Logits, teacher: Logits, coefficients: Tensor, beta: float, out: Tensor
) -> None:
    y, logp, logq = _log_probabilities(student, teacher, coefficients)
    factor, student_term = coefficients[:, 4:5], coefficients[:, 5:6]
    if beta == 0:
        dz = logp.exp_().sub_(logq.exp_())
    else:
        dz = product(logp.exp(), logp - _log_mixture(logp, logq, beta) - student_term)
    _write_gradient(student, y, dz.mul_(factor), factor == 0, out)


def row_top(logits: Logits, sums: RowStats, values: Tensor, columns: Tensor) -> None:
    row_stats(logits, SoftTargets(), columns[:, :0], None, sums)
    _largest_columns(logits.values[:, : logits.width], values, columns)


def _largest_columns(logits: Tensor, values: Tensor, columns: Tensor) -> None:
    """The k largest lie in the k runs with the largest peaks, so only those are sorted."""
    width, k = logits.shape[1], values.shape[1]
    length = math.isqrt(width // k)
    runs = width // length
    offsets = torch.arange(length, device=logits.device)
    tail = torch.arange(runs * length, width, device=logits.device)
    for rows in _slices(len(logits), runs, logits):
        part = logits[rows]
        peaks = part[:, : runs * length].unflatten(1, (runs, length)).amax(2)
        best = peaks.argsort(dim=1, descending=True, stable=True)[:, :k].sort().values
        candidates = torch.add(offsets, best.unsqueeze(2), alpha=length).flatten(1)
        candidates = torch.cat([candidates, tail.expand(len(part), -1)], 1)
        found, order = part.gather(1, candidates).sort(dim=1, descending=True, stable=True)
        values[rows], columns[rows] = found[:, :k], candidates.gather(1, order[:, :k])


def row_dots(hidden: Tensor, weight: Tensor, columns: Tensor, out: Tensor) -> None:
    flat, picks = columns.flatten(), columns.shape[1]
    out.zero_()
    for part in _slices(len(flat) if len(weight) else 0, weight.shape[1], weight):
        tokens = torch.arange(part.start, part.stop, device=out.device) // picks
        rows = weight[flat[part].clamp(min=0)].to(hidden.dtype).to(out.dtype)
        out.view(-1)[part] = rows.mul_(hidden[tokens]).sum(1).where(flat[part] >= 0, 0)


def row_sums(table: Tensor, precision: torch.dtype, bags: Bags, out: Tensor) -> None:
    rows, factors, bounds = bags
    sums = out.zero_().to(factors.dtype)
    for part in _slices(len(rows) if len(table) and len(out) else 0, table.shape[1], table):
        places = torch.arange(part.start, part.stop, device=out.device)
        bag = torch.searchsorted(bounds, places, right=True) - 1
        counts = (rows[part] >= 0) & (factors[part] != 0) & (bag >= 0)
        terms = table[rows[part].clamp(min=0)].to(precision) * factors[part, None]
        sums.index_add_(0, bag.clamp_(min=0), terms.masked_fill_(~counts[:, None], 0))
    out.copy_(sums)


def _slices(count: int, each: int, like: Tensor) -> Iterator[slice]:
    """Of `count` rows, so that temporaries with `each` elements a row stay small."""
    step = max(1, (2**18 if like.is_cpu else 2**23) // max(1, each))
    return (slice(first, min(first + step, count)) for first in range(0, count, step))


def capped(logits: Logits, width: int, dtype: torch.dtype) -> Tensor:
    """``y``, which may be the input itself."""
    x = logits.values
    x = (x if width == x.shape[1] else x[:, :width]).to(dtype)
    if logits.peaks is not None:
        y = x + logits.peaks.repeat_interleave(TILE, 1)[:, :width]
        if logits.softcap is None:
            return y
        return torch.where(x > 0, (x / HEIGHT_UNIT - 1) * logits.softcap, y)
    return x if logits.softcap is None else (x / logits.softcap).tanh_().mul_(logits.softcap)


def _centred(logits: Logits, y: Tensor, peak: Tensor) -> Tensor:
    d = y - peak
    return d if logits.scale is None else d.mul_(logits.scale[:, None])


def _soft_targets(logits: Logits, soft: SoftTargets, like: Tensor) -> Tensor:
    if soft.probs is None:
        r = like.new_full((1, logits.width), soft.uniform)
    else:
        r = (soft.probs[:, : logits.width].to(like.dtype) * soft.confidence).add_(soft.uniform)
    if soft.class_weight is not None:
        r.mul_(soft.class_weight.narrow(0, logits.start, logits.width))
    return r.expand_as(like)


def _row_sums(rows: Tensor) -> Tensor:
    # torch splits a lone row over threads, which would give it other bits than it gets in company.
    return rows.sum(1) if len(rows) > 1 else torch.cat([rows, rows]).sum(1)[:1]


def _log_probabilities(
    student: Logits, teacher: Logits, norms: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    y = capped(student, student.width, norms.dtype)
    logp = _centred(student, y, norms[:, 0:1]).sub_(norms[:, 1:2])
    other = capped(teacher, student.width, norms.dtype)
    logq = _centred(teacher, other, norms[:, 2:3]).sub_(norms[:, 3:4])
    return y, logp, logq


def _log_mixture(logp: Tensor, logq: Tensor, beta: float) -> Tensor:
    if beta in (0, 1):
        return logq if beta else logp
    return torch.logaddexp(logq + math.log(beta), logp + math.log1p(-beta))


def _write_gradient(logits: Logits, y: Tensor, dz: Tensor, idle: Tensor, out: Tensor) -> None:
    """Take `dz` back through the transform."""
    if logits.scale is not None:
        dz.mul_(logits.scale[:, None])
    if logits.softcap is not None:
        dz.mul_(y.div_(logits.softcap).square_().neg_().add_(1).clamp_(min=0))
    width = dz.shape[1]
    if width < out.shape[1]:
        out[:, width:] = 0
        out = out[:, :width]
    out.copy_(dz.masked_fill_(idle, 0))
