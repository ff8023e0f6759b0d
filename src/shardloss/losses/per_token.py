"""`per_token`: the one entry point of every softmax loss."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardloss import _private
from shardloss._checks import wants_gradient
from shardloss.kernels import backends
from shardloss.kernels.contract import SoftTargets
from shardloss.linear import autograd as linear
from shardloss.linear.layer import NO_LAYER
from shardloss.losses import agreement, arguments, mixing, support
from shardloss.losses.arguments import Call, Tokens, only_scored
from shardloss.losses.reduction import Term, reduce, token_losses
from shardloss.losses.token_function import TokenFunction, visible
from shardloss.losses.typecheck import typechecked
from shardloss.sharding import versions
from shardloss.sharding.layout import Layout
from shardloss.softmax import gradient, statistics
from shardloss.softmax.statistics import DIFFERENTIABLE, Request, Stats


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
    call = arguments.checked_options(Call(input, target, maths, extras, **options))
    run = _run if _private.spmd_checker() is None else functools.partial(typechecked, _run)
    if not torch.compiler.is_compiling() and _private.count_dispatch_modes():
        run = functools.partial(_private.outside_selective_checkpoint, run)
    for value in (*call, *extras):
        if isinstance(value, LazyLogits):
            return value.run_loss(run, call)
    return run(call)


def _run(call: Call) -> Any:
    # 1. Check the arguments, and take this rank's part of each.
    if _private.in_func_or_dual_level():
        arguments.check_transforms(call)
    student, layout = arguments.open_input(call.input, call.class_dim, call.vocab)
    tokens = arguments.read_tokens(call, layout)
    if call.support is not None:
        tokens = support.with_support(tokens, call.support, layout)
    if call.skip_ignored:
        student = student._replace(skip_ignored=True)
    temperature, scale = arguments.read_temperature(call.temperature, layout, tokens.scored)
    teacher = NO_LAYER if call.teacher is None else arguments.open_teacher(call.teacher, layout)
    linear_maths = isinstance(call.maths, dict)
    function = None if linear_maths or call.maths is None else TokenFunction(call, tokens, layout)
    # Soft targets hold the class weights themselves.
    weights = Stats(*[tokens.share] * len(DIFFERENTIABLE))._replace(soft_logprob=tokens.weight)

    # 2. Read the statistics: from stored logits at once, or from a layer in chunks.
    learns_scale = scale is not None and wants_gradient(scale)
    request = _request(call, layout, tokens, scale, learns_scale)
    if layout.classes.axes:
        layout.faults.alike = agreement.to_compare(call, tokens, temperature, request)
    zero_with_gradients = kept = None
    if tokens.support is not None:
        kept = support.read(student, tokens.support, request, layout, learns_scale)
        request = support.for_all_classes(request, call.needs, layout)
    if kept is not None and not request.needs:
        stats = kept
    elif call.read_stats is not None:
        stats = call.read_stats(student.hidden, request, layout.faults)
    elif student.weight is None and teacher.weight is None:
        logits = student.hidden
        stats = statistics.read(logits, teacher.hidden, request, layout.faults)
        if wants_gradient(logits) or wants_gradient(tokens.probs):
            in_place = call.inplace_backward and arguments.claim_for_gradient(call.input, logits)
            stats = gradient.attach_to_stored(stats, logits, teacher.hidden, request, in_place)
    else:
        upstream: Any = None
        if call.reduction != "none" and kept is None:
            upstream = _factors(call.maths, weights) if function is None else function.upstream
        stats, zero_with_gradients = linear.read(student, teacher, request, layout.faults, upstream)
    if kept is not None:
        stats = kept._replace(**{name: getattr(stats, name) for name in request.needs})
    if type(layout) is not Layout:
        versions.guard(stats, arguments.read_in_backward(call))
    if learns_scale:
        stats = gradient.with_temperature_gradient(stats, scale)  # type: ignore[arg-type]

    # 3. Apply the per-token maths. A token's loss is the sum of values * weights * factor.
    terms: list[Term] = []
    if linear_maths:
        for name, factor in call.maths.items():  # type: ignore[union-attr]
            terms.append(Term(getattr(stats, name), getattr(weights, name), factor))
    elif function is None:
        return visible(stats, tokens.targets, tokens.scored).map(layout.token_result)
    elif call.check_maths:
        called_once = zero_with_gradients is None
        terms.append(Term(mixing.checked_losses(function, stats, layout, called_once)))
    else:
        terms.append(Term(function.losses(stats)))

    # 4. Reduce, and place the result. That raises any fault, now that all ranks know of it.
    if call.reduction == "none":
        losses = token_losses(terms)
        return layout.token_result(only_scored(losses, tokens.scored) if linear_maths else losses)
    if student.weight is not None and zero_with_gradients is None and not terms[0][0].requires_grad:
        # A function that uses no statistic gives a layer zero gradients, under any schedule.
        zero_with_gradients = stats.logprob.flatten()[:0].sum() if function else None  # type: ignore[union-attr]
    return reduce(call, layout, tokens, terms, zero_with_gradients)


def _request(
    call: Call, layout: Layout, tokens: Tokens, scale: Tensor | None, learns_scale: bool
) -> Request:
    needs = (*call.needs, *call.maths) if isinstance(call.maths, dict) else call.needs
    if learns_scale and "entropy" in needs:
        raise ValueError(
            "temperature requires grad, but entropy has no gradient for it; "
            "pass temperature.detach(), or divide the logits by it yourself"
        )
    soft, classes, backend = SoftTargets(), layout.classes, layout.backend
    if "soft_logprob" in needs:
        smoothing = call.label_smoothing
        class_weight = None if tokens.class_weight is None else tokens.class_weight.contiguous()
        soft = SoftTargets(class_weight, tokens.probs, 1 - smoothing, smoothing / classes.size)
    if call.top > classes.size:
        raise ValueError(f"k is {call.top}, but there are only {classes.size} classes")
    if call.maths is None:  # `token_stats` promises a token the same bits in any company
        backend = backends.for_any_rows(backend, layout.device, classes.size)
    return Request(
        classes=classes,
        backend=backend,
        targets=tokens.targets,
        scored=tokens.scored,
        softcap=call.softcap,
        scale=None if scale is None else scale.detach(),
        soft=soft,
        teacher_softcap=call.teacher_softcap,
        beta=call.beta,
        needs=(*needs, "entropy") if learns_scale else needs,
        top=call.top,
    )


def _factors(maths: Any, weights: Stats) -> Stats:
    """Each token's factor for each statistic, which is also that statistic's gradient."""
    return Stats(**{name: getattr(weights, name) * factor for name, factor in maths.items()})
