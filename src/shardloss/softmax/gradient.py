"""From the gradients that arrive for the statistics to that of a tile of logits. It sends nothing.

Here `upstream` is a `Stats` of those gradients.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardloss import _private
from shardloss._derivatives import allow_first_order_only, refuse_double_backward, savable
from shardloss._ops import FlatArguments, parameters_of
from shardloss.kernels import ops
from shardloss.kernels.contract import Coefficients, Logits
from shardloss.kernels.merge import product
from shardloss.kernels.token_contract import SoftmaxTerms
from shardloss.softmax.statistics import DIFFERENTIABLE, Request, Stats, as_precise_as, like_targets


def of_logits(
    logits: Logits, teacher: Any, request: Request, stats: Any, upstream: Any, out: Tensor | None
) -> Tensor:
    """Written to `out`, which may hold `logits`, or else to a new tensor."""
    if teacher is None:
        new, into = ops.logit_grad, ops.logit_grad_
        rest: Any = (request.soft, request.targets, coefficients(request, stats, upstream))
    else:
        new, into = ops.divergence_grad, ops.divergence_grad_
        beta, factor = request.beta, upstream.divergence.unsqueeze(-1)
        norms, _, reverse = stats.comparison.split([4, 1, 1], -1)
        norms = torch.cat([norms, factor * (1 - beta) if 0 < beta < 1 else factor, reverse], -1)
        rest = (as_precise_as(logits.values, teacher), request.teacher_softcap, norms, beta)
    if out is None:
        return new(logits, *rest, request.backend)  # type: ignore[no-any-return]
    into(out, logits, *rest, request.backend)
    return out


def coefficients(request: Request, stats: Any, upstream: Any) -> Coefficients:
    sparse = torch.zeros_like(stats.logprob) if upstream.logprob is None else upstream.logprob
    a, b, c = upstream.logsumexp, None, upstream.soft_logprob
    if not (upstream.squared_logsumexp is None and upstream.entropy is None and c is None):
        arrived = (a, upstream.squared_logsumexp, upstream.entropy, c)
        terms = SoftmaxTerms(*arrived, stats.logsumexp, stats.entropy, stats.soft_mass)
        a, b = ops.softmax_factors(stats.peak, terms, request.backend)
    return Coefficients(stats.peak, stats.log_sum, sparse, a, b, c)


def largest_of_logits(request: Request, stats: Any, upstream: Any) -> Tensor:
    """For each row of a matrix, a bound on the size of what `of_logits` writes."""
    if stats.comparison is not None:
        # A class's p * log(p / m) lies between -1 / e and the divergence plus 1.
        size = upstream.divergence.abs() * (1 + 2 * stats.comparison[:, 5].abs())
    else:
        _, _, sparse, a, b, c = coefficients(request, stats, upstream)
        if c is not None and request.soft.class_weight is not None:
            c = c * request.soft.class_weight.abs().amax()
        size = sparse.abs().sum(1) if sparse.dim() > 1 else sparse.abs()
        size = sum((x.abs() for x in (a, b, c) if x is not None), size)
    return size if request.scale is None else size * request.scale  # type: ignore[no-any-return]


def of_probs(logits: Tensor, request: Request, stats: Any, upstream: Any) -> Tensor:
    """The gradient for probability targets, which few callers want, so it has no kernel."""
    soft, (start, _, size, _) = request.soft, request.classes
    y, peak = logits.to(stats.peak.dtype), stats.peak.unsqueeze(-1)
    if request.softcap is not None:
        y = (y / request.softcap).tanh() * request.softcap
        # A kernel's tanh rounds unlike torch's, which would swamp a confident class's tiny log p.
        y = torch.where(y.isclose(peak, 4 * torch.finfo(y.dtype).eps, 0), peak, y)
    scale = 1 if request.scale is None else request.scale.unsqueeze(-1)
    logp = (y - peak) * scale - stats.log_sum.unsqueeze(-1)
    classes = torch.arange(start, start + y.shape[-1], device=y.device)
    factor = upstream.soft_logprob.unsqueeze(-1) * (classes < size) * soft.confidence
    if soft.class_weight is not None:
        factor = factor * soft.class_weight[classes.clamp(max=size - 1)]
    return product(factor, logp)


def with_temperature_gradient(stats: Any, scale: Tensor) -> Stats:
    """`stats`, made differentiable in `scale` by way of their entropy, which is then dropped."""
    change = scale / scale.detach() - 1  # zero, with the derivative of log(scale)
    allow_first_order_only(change)
    logprob, logsumexp, entropy = stats.logprob, stats.logsumexp, stats.entropy
    slopes = {"logprob": logprob + like_targets(entropy, logprob)}
    if logsumexp is not None:
        slopes["logsumexp"] = logsumexp - entropy
    if stats.squared_logsumexp is not None:
        slopes["squared_logsumexp"] = 2 * logsumexp * (logsumexp - entropy)
    if stats.soft_logprob is not None:
        slopes["soft_logprob"] = stats.soft_logprob + stats.soft_mass * entropy
    moved = {
        name: getattr(stats, name) + like_targets(change, x) * x.detach().nan_to_num(0, 0, 0)
        for name, x in slopes.items()
    }
    return stats._replace(entropy=None, **moved)  # type: ignore[no-any-return]


def with_backward(backward: Callable[..., Sequence[Any]], *inputs: str) -> Callable[..., Stats]:
    """A function of ``(stats, *saved)`` that gives `stats` the gradients of their `inputs`.

    ``backward(upstream, wanted, stats, *saved)`` returns one for each of `inputs`, which name
    tensors in `saved`, as `FlatArguments` does. The forward pass has run outside autograd, so this
    holds no collective and no side effect, and torch.compile can trace it.
    """
    arguments = FlatArguments(dict(list(parameters_of(backward).items())[2:]))
    places = [arguments.names.index(name) for name in inputs]

    class Statistics(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *flat: Any) -> Any:
            tensors, others, results = [], [], []
            eager = not torch.compiler.is_compiling()
            for x in flat:
                saves = isinstance(x, Tensor)
                tensors.append(savable(x) if saves else None)
                others.append(None if saves else x)
            ctx.save_for_backward(*tensors)
            ctx.others = tuple(others)
            if eager:  # a statistic that is only logged then costs nothing in backward
                ctx.set_materialize_grads(False)
            for x in flat[: len(DIFFERENTIABLE)]:
                # Callers copy what they hand out. A compiler takes no alias of an input.
                results.append(None if x is None else x.detach() if eager else x.clone())
            return tuple(results)

        @staticmethod
        def backward(ctx: Any, *upstream: Tensor) -> Any:
            refuse_double_backward(*upstream)
            flat, wanted, results = list(ctx.others), [], [None] * len(arguments.names)
            if upstream[0] is None and all([x is None for x in upstream]):  # noqa: C419
                return tuple(results)
            for place, x in enumerate(ctx.saved_tensors):
                if x is not None:
                    flat[place] = x.detach() if place in places else x
            for place in places:
                wanted.append(ctx.needs_input_grad[place])
            of_saved = functools.partial(backward, Stats(*upstream), wanted)
            gradients = arguments.call_with_records(of_saved, *flat)
            for place, gradient in zip(places, gradients, strict=True):
                results[place] = gradient
            return tuple(results)

    def attach(stats: Stats, *saved: Any) -> Stats:
        # The caller may write to `argmax`, so it must not be saved.
        results = arguments.call_flat(Statistics.apply, stats._replace(argmax=None), *saved)
        return Stats(*results, *stats[len(DIFFERENTIABLE) :])

    return attach


def _of_stored(
    upstream: Stats,
    wanted: Sequence[bool],
    stats: Stats,
    logits: Tensor,
    teacher: Tensor | None,
    request: Request,
    in_place: bool,
) -> tuple[Tensor | None, Tensor | None]:
    for_probs = of_probs(logits, request, stats, upstream) if wanted[1] else None
    if not wanted[0]:
        return None, for_probs
    out = logits if in_place and not any(map(_private.is_batched, upstream)) else None
    return of_logits(request.logits(logits), teacher, request, stats, upstream, out), for_probs


attach_to_stored = with_backward(_of_stored, "logits", "request_soft_probs")
