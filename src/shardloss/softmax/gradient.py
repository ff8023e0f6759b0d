"""From the gradients of the statistics to that of a tile of logits. It sends nothing."""

import torch
from torch import Tensor

from shardloss._derivatives import allow_first_order_only
from shardloss._records import present
from shardloss.kernels import ops
from shardloss.kernels.contract import Coefficients, Logits
from shardloss.kernels.merge import product
from shardloss.kernels.statistics import Softmax, StatGrads, Stats
from shardloss.softmax.statistics import Request, like_targets


def of_logits(
    logits: Logits,
    teacher: Tensor | None,
    request: Request,
    softmax: Softmax,
    grads: StatGrads,
    out: Tensor | None,
) -> Tensor:
    """Written to `out`, which may hold `logits`, or else to a new tensor."""
    if teacher is not None:
        return _of_student(logits, teacher, request, softmax, grads, out)
    rows = coefficients(request, softmax, grads)
    if out is None:
        return ops.logit_grad(logits, request.soft, request.targets, rows, request.backend)
    ops.logit_grad_(out, logits, request.soft, request.targets, rows, request.backend)
    return out


def coefficients(request: Request, softmax: Softmax, grads: StatGrads) -> Coefficients:
    stats, state = softmax
    a, b, c = grads.logsumexp, None, grads.soft_logprob
    if not (grads.squared_logsumexp is None and grads.entropy is None and c is None):
        a, b = ops.softmax_factors(request.backend, softmax, grads)
    sparse = torch.zeros_like(present(stats.logprob)) if grads.logprob is None else grads.logprob
    return Coefficients(present(state.peak), present(state.log_sum), sparse, a, b, c)


def _of_student(
    logits: Logits,
    teacher_logits: Tensor,
    request: Request,
    softmax: Softmax,
    grads: StatGrads,
    out: Tensor | None,
) -> Tensor:
    teacher = request.teacher(teacher_logits, logits.values)
    factor = present(grads.divergence).unsqueeze(-1)
    factor = factor * (1 - teacher.beta) if 0 < teacher.beta < 1 else factor
    norms, _, reverse_kl = present(softmax.state.comparison).split([4, 1, 1], -1)
    rows = torch.cat([norms, factor, reverse_kl], -1)
    if out is None:
        return ops.divergence_grad(logits, teacher, rows, request.backend)
    ops.divergence_grad_(out, logits, teacher, rows, request.backend)
    return out


def largest_of_logits(request: Request, softmax: Softmax, grads: StatGrads) -> Tensor:
    """For each row of a matrix, a bound on the size of what `of_logits` writes."""
    if softmax.state.comparison is not None:
        # A class's p * log(p / m) lies between -1 / e and the divergence plus 1.
        reverse_kl = softmax.state.comparison[:, -1]
        size = present(grads.divergence).abs() * (1 + 2 * reverse_kl.abs())
    else:
        rows = coefficients(request, softmax, grads)
        c, class_weight = rows.c, request.soft.class_weight
        if c is not None and class_weight is not None:
            c = c * class_weight.abs().amax()
        size = rows.sparse.abs().sum(1) if rows.sparse.dim() > 1 else rows.sparse.abs()
        size = sum((x.abs() for x in (rows.a, rows.b, c) if x is not None), size)
    return size if request.scale is None else size * request.scale


def of_probs(logits: Tensor, request: Request, softmax: Softmax, grads: StatGrads) -> Tensor:
    """The gradient for probability targets, which few callers want, so it has no kernel."""
    soft, start, size = request.soft, request.classes.start, request.classes.size
    peak = present(softmax.state.peak).unsqueeze(-1)
    y = logits.to(peak.dtype)
    if request.softcap is not None:
        y = (y / request.softcap).tanh() * request.softcap
        # A kernel's tanh rounds unlike torch's, which would swamp a confident class's tiny log p.
        y = torch.where(y.isclose(peak, 4 * torch.finfo(y.dtype).eps, 0), peak, y)
    scale = 1 if request.scale is None else request.scale.unsqueeze(-1)
    logp = (y - peak) * scale - present(softmax.state.log_sum).unsqueeze(-1)
    classes = torch.arange(start, start + y.shape[-1], device=y.device)
    factor = present(grads.soft_logprob).unsqueeze(-1) * (classes < size) * soft.confidence
    if soft.class_weight is not None:
        factor = factor * soft.class_weight[classes.clamp(max=size - 1)]
    return product(factor, logp)


def with_temperature_gradient(stats: Stats, scale: Tensor) -> Stats:
    """Made differentiable in `scale` by way of their slopes, which are then dropped."""
    change = scale / scale.detach() - 1  # zero, with the derivative of log(scale)
    allow_first_order_only(change)
    slopes = {
        "logprob": stats.logprob_slope,
        "logsumexp": stats.logsumexp_slope,
        "soft_logprob": stats.soft_logprob_slope,
    }
    if stats.squared_logsumexp is not None:
        slopes["squared_logsumexp"] = 2 * present(stats.logsumexp) * present(stats.logsumexp_slope)
    moved = {
        name: getattr(stats, name) + like_targets(change, x) * x.detach().nan_to_num(0, 0, 0)
        for name, x in slopes.items()
        if x is not None
    }
    return stats._replace(
        **moved, logprob_slope=None, logsumexp_slope=None, soft_logprob_slope=None
    )
