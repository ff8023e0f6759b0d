"""The kernels in plain torch, for any device and dtype. Callers confidence the blocks small."""

import math

import torch
from torch import Tensor

from shardloss.kernels.contract import Logits, RowStats, SoftTargets, compute_dtype, locate


def row_stats(
    logits: Logits,
    soft: SoftTargets,
    targets: Tensor,
    scored: Tensor | None,
    entropy: bool,
    argmax: bool,
    out: RowStats,
) -> None:
    peak, rest, moment, soft_sum, mass = out.sums.unbind(1)
    if logits.width == 0:
        peak.fill_(-math.inf)
    else:
        y = _capped(logits, out.sums.dtype)
        if targets.shape[1]:
            columns, held = locate(targets, logits.start, logits.width)
            out.picked.copy_(y.gather(1, columns).masked_fill_(~held, 0))
        largest, top = y.max(1, keepdim=True)
        peak.copy_(largest.squeeze(1))
        if argmax:
            torch.add(top.squeeze(1), logits.start, out=out.argmax)
        d = _centred(logits, y, largest.masked_fill(largest == -math.inf, 0))
        if soft.used:
            r = _soft_targets(logits, soft, d)
            soft_sum.copy_(_row_sums(_product(r, d)))
            mass.copy_(_row_sums(r))
        exps = (d.exp() if entropy else d.exp_()).scatter_(1, top, 0)
        # max() returns a NaN if there is one, and it may be the row's only element.
        torch.where(peak.isnan(), peak, _row_sums(exps), out=rest)
        if entropy:
            moment.copy_(_row_sums(_product(exps, d)))
    if scored is not None:
        idle = ~scored
        out.sums.masked_fill_(idle[:, None], 0)
        out.picked.masked_fill_(idle[:, None], 0)
        out.argmax.masked_fill_(idle, 0)


def logit_grad(
    logits: Logits,
    soft: SoftTargets,
    targets: Tensor,
    sparse: Tensor,
    coefficients: Tensor,
    entropy: bool,
    out: Tensor,
) -> None:
    if logits.width == 0:
        out.zero_()
        return
    peak, log_sum, a, b, c = coefficients.unsqueeze(2).unbind(1)
    y = _capped(logits, coefficients.dtype)
    logp = _centred(logits, y, peak).sub_(log_sum)
    columns, held = locate(targets, logits.start, logits.width)
    logp_target = logp.gather(1, columns)
    total = sparse.sum(1, keepdim=True)
    own = sparse.where(held, 0)
    if targets.shape[1] > 1:  # a repeated target gets the sum of its terms
        own = torch.zeros_like(logp).scatter_add_(1, columns, own)
        own = own.gather(1, columns)
    # What a target column holds in place of -total * p.
    at_targets = (own - total) * logp_target.exp() - own * logp_target.expm1()

    p = logp.exp() if entropy else logp.exp_()
    dz = (p * -total).scatter_(1, columns, at_targets).addcmul_(p, a)
    if entropy:
        dz.addcmul_(_product(p, logp), b)
    if soft.used:
        dz.addcmul_(_soft_targets(logits, soft, dz), c)
    live = torch.cat([coefficients[:, 2:], sparse], dim=1).any(1, keepdim=True)
    _write_gradient(logits, y, dz, live, out)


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
    if beta < 1:
        torch.sum(_product(logq.exp(), logq - logm), 1, out=out[:, 0])
    if beta > 0:
        torch.sum(_product(logp.exp(), logp - logm), 1, out=out[:, 1])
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
        dz = _product(logp.exp(), logp - _log_mixture(logp, logq, beta) - student_term)
    _write_gradient(student, y, dz.mul_(factor), factor != 0, out)


def _capped(logits: Logits, dtype: torch.dtype) -> Tensor:
    """``y``, which may be a view of the input."""
    x = logits.values[:, : logits.width].to(compute_dtype(dtype))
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


def _row_sums(rows: Tensor, keepdim: bool = False) -> Tensor:
    # torch splits a lone row over threads, which would give it other bits than it gets in company.
    if rows.numel() == rows.shape[-1]:
        return torch.stack([rows, rows]).sum(-1, keepdim)[0]
    return rows.sum(-1, keepdim)


def _product(weights: Tensor, logs: Tensor) -> Tensor:
    """``weights * logs``, with ``0 * inf = 0``."""
    return (weights * logs).masked_fill_(weights == 0, 0)


def _log_probabilities(
    student: Logits, teacher: Logits, norms: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    y = _capped(student, norms.dtype)
    logp = _centred(student, y, norms[:, 0:1]).sub_(norms[:, 1:2])
    logq = _centred(teacher, _capped(teacher, norms.dtype), norms[:, 2:3]).sub_(norms[:, 3:4])
    return y, logp, logq


def _log_mixture(logp: Tensor, logq: Tensor, beta: float) -> Tensor:
    if beta in (0, 1):
        return logq if beta else logp
    return torch.logaddexp(logq + math.log(beta), logp + math.log1p(-beta))


def _write_gradient(logits: Logits, y: Tensor, dz: Tensor, live: Tensor, out: Tensor) -> None:
    """Take `dz` back through the transform."""
    if logits.scale is not None:
        dz.mul_(logits.scale[:, None])
    if logits.softcap is not None:
        dz.mul_(y.div_(logits.softcap).square_().neg_().add_(1))
    dz.masked_fill_(~live, 0)
    out[:, : logits.width] = dz
    if logits.width < out.shape[1]:
        out[:, logits.width :] = 0
