"""`per_token`: the one entry point of every softmax loss."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from shardloss import _private
from shardloss._checks import wants_gradient
from shardloss.kernels import backends
from shardloss.kernels.contract import SoftTargets
from shardloss.linear import autograd as linear
from shardloss.linear.layer import NO_LAYER
from shardloss.losses import arguments, mixing
from shardloss.losses.arguments import Call, Tokens, only_scored
from shardloss.losses.token_function import TokenFunction, visible
from shardloss.losses.typecheck import typechecked
from shardloss.means.step_mean import Counting, StepMean
from shardloss.sharding.layout import Layout
from shardloss.softmax import gradient, statistics
from shardloss.softmax.statistics import Request, Stats


class LazyLogits(Tensor):
    """Logits that a fused head, in a higher layer, has not computed."""

    def run_loss(self, run: Callable[[Call], Any], call: Call) -> Any:
        """``run(call)``, with no lazy logits left in `call`."""
        raise NotImplementedError


def per_token(input: Any, target: Any, maths: Any, *extras: Any, **options: Any) -> Any:
    """The weighted and reduced `maths` of each token's statistics, for any kind of input.

    `maths` is a function of a `Stats` and the `extras`. A loss that is linear in the statistics
    gives a dict of their factors instead, which is quicker and keeps three matmuls under
    torch.compile. With None, the result is the statistics. `options` are the fields of `Call`.
    """
    call = Call(input, target, maths, extras, **options)
    run = _run if _private.spmd_checker() is None else functools.partial(typechecked, _run)
    for value in (*call, *extras):
        if isinstance(value, LazyLogits):
            return value.run_loss(run, call)
    return run(call)


def _run(call: Call) -> Any:
    # 1. Check the arguments, and take this rank's part of each.
    arguments.check_options(call)
    student, layout = arguments.open_input(call.input, call.class_dim, call.vocab)
    tokens = arguments.read_tokens(call, layout)
    scale = arguments.read_scale(call.temperature, layout, tokens.scored)
    teacher = NO_LAYER if call.teacher is None else arguments.open_teacher(call.teacher, layout)
    factors: Any = _factors(call.maths, tokens) if isinstance(call.maths, dict) else None
    function = None if factors or call.maths is None else TokenFunction(call, tokens, layout)

    # 2. Read the statistics: from stored logits at once, or from a layer in chunks.
    learns_scale = scale is not None and wants_gradient(scale)
    request = _request(call, layout, tokens, scale, learns_scale)
    stored, zero_with_gradients = student.weight is None and teacher.weight is None, None
    if call.read_stats is not None:
        stats = call.read_stats(student.hidden, request, layout.faults)
    elif stored:
        logits = student.hidden
        stats = statistics.read(logits, teacher.hidden, request, layout.faults)
        if wants_gradient(logits) or wants_gradient(tokens.probs):
            in_place = call.inplace_backward and arguments.claim_for_gradient(call.input, logits)
            stats = gradient.attach_to_stored(stats, logits, teacher.hidden, request, in_place)
    else:
        of_sum = factors if function is None else function.upstream
        upstream = None if call.reduction == "none" else of_sum
        stats, zero_with_gradients = linear.read(student, teacher, request, layout.faults, upstream)
    if learns_scale:
        stats = gradient.with_temperature_gradient(stats, scale)  # type: ignore[arg-type]

    # 3. Apply the per-token maths.
    if factors is not None:
        terms = []
        for value, factor in zip(stats, factors, strict=True):
            if factor is not None:
                terms.append(value * factor)
        losses = only_scored(sum(terms[1:], terms[0]), tokens.scored)
    elif function is None:
        return visible(stats, tokens.targets, None).map(layout.token_result)
    elif call.check_maths:
        losses = mixing.checked_losses(function, stats, layout, stored)
    else:
        losses = function.losses(stats)

    # 4. Reduce, and place the result. That raises any fault, now that all ranks know of it.
    if call.reduction == "none":
        return layout.token_result(losses)
    total = losses.sum() if zero_with_gradients is None else losses.sum() + zero_with_gradients
    if call.reduction == "sum":
        return layout.partial_result(total)
    return _mean(call, layout, tokens, total)


def _request(
    call: Call, layout: Layout, tokens: Tokens, scale: Tensor | None, learns_scale: bool
) -> Request:
    needs = (*call.needs, *call.maths) if isinstance(call.maths, dict) else call.needs
    if learns_scale and "entropy" in needs:
        raise ValueError(
            "temperature requires grad, but entropy has no gradient for it; "
            "pass temperature.detach(), or divide the logits by it yourself"
        )
    soft, classes = SoftTargets(), layout.classes
    backend = backends.requested_backend(layout.device)
    if "soft_logprob" in needs:
        smoothing = float(call.label_smoothing)
        class_weight = None if tokens.class_weight is None else tokens.class_weight.contiguous()
        soft = SoftTargets(class_weight, tokens.probs, 1 - smoothing, smoothing / classes.size)
    if call.maths is None:  # `token_stats` promises a token the same bits in any company
        backend = backends.for_any_rows(backend, layout.device, classes.size)
    return Request(
        classes=classes,
        backend=backend,
        targets=tokens.targets,
        scored=tokens.scored,
        softcap=None if call.softcap is None else float(call.softcap),
        scale=None if scale is None else scale.detach(),
        soft=soft,
        teacher_softcap=None if call.teacher_softcap is None else float(call.teacher_softcap),
        beta=call.beta,
        needs=(*needs, "entropy") if learns_scale else needs,
    )


def _factors(maths: dict[str, float], tokens: Tokens) -> Stats:
    """Each token's factor for each statistic, which is also that statistic's gradient."""
    factors = {}
    for name, factor in maths.items():
        # Soft targets hold the class weights themselves.
        weight = tokens.weight if name == "soft_logprob" else tokens.share
        factors[name] = weight if factor == 1 else weight * factor
    return Stats(**factors)


def _mean(call: Call, layout: Layout, tokens: Tokens, total: Tensor) -> Tensor:
    """Numerator and denominator are summed apart, and meet once."""
    normalizer = call.normalizer
    if normalizer is None or isinstance(normalizer, StepMean):
        total, count = layout.sum_over(layout.token_axes, [total, tokens.share.sum()])
        if normalizer is not None:
            one_index = tokens.targets.dim() == len(layout.token_shape)
            ignored = call.ignore_index if one_index else None
            counting = Counting(ignored, tokens.class_weight, call.token_weight is not None)
            return normalizer._finish(layout, counting, total, count)
    else:
        (total,) = layout.sum_over(layout.token_axes, [total])
        if not isinstance(normalizer, Tensor):
            return layout.replicated_result(total / normalizer)
        count = layout.whole("normalizer", normalizer).reshape(()).to(total)
    # As in torch, a mean over nothing is NaN and its gradient is zero.
    some = count.bool()
    count = count.where(some, count.detach()) if count.requires_grad else count
    return layout.replicated_result(total.where(some, total.detach()) / count)
