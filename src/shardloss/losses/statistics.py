"""The second step: each token's differentiable statistics, from either kind of source."""

from collections.abc import Callable

import torch
from torch import Tensor

from shardloss import _private
from shardloss._checks import is_dtensor, wants_gradient
from shardloss._records import map_tensors
from shardloss.kernels import memory
from shardloss.kernels.pick import pick
from shardloss.kernels.statistics import Needs, Softmax, SoftmaxState, Stats
from shardloss.kernels.token_contract import NO_TARGET
from shardloss.linear import autograd as linear
from shardloss.linear.layer import Linear, Stored, rows_of
from shardloss.linear.logits import LinearLogits
from shardloss.linear.passes import SumGrads
from shardloss.losses import support
from shardloss.losses.prepare import Inputs
from shardloss.losses.tokens import no_targets, only_scored
from shardloss.sharding import versions
from shardloss.sharding.classes import Exchange
from shardloss.sharding.layout import Layout
from shardloss.softmax import gradient
from shardloss.softmax.autograd import attach_to_stored
from shardloss.softmax.statistics import Request, read


def statistics(
    inputs: Inputs, sum_grads: Callable[[], SumGrads] | None
) -> tuple[Stats, Tensor | None]:
    """With `sum_grads`, a layer may finish the gradients of the losses' sum at once.

    The statistics are then constants, and come with a zero that carries those gradients.
    """
    call, zero = inputs.call, None
    if call.normalized:
        softmax = _at_targets(inputs)
    elif inputs.tokens.support is not None:
        softmax = _over_support(inputs, inputs.tokens.support)
    else:
        summed = call.options.reduction != "none"
        softmax, zero = _over_all_classes(inputs, inputs.request, sum_grads if summed else None)
    if type(inputs.layout) is not Layout:
        versions.guard(softmax.stats, call.read_in_backward())
    if inputs.learned_scale is not None:
        stats = gradient.with_temperature_gradient(softmax, inputs.learned_scale)
        logs_entropy = "entropy" in call.logged  # which it has used up, and so left out
        return stats._replace(entropy=softmax.stats.entropy if logs_entropy else None), zero
    return softmax.stats, zero


def only(stats: Stats, needs: Needs) -> Stats:
    """An objective and a log each see only what they have asked for."""
    return Stats(logprob=stats.logprob, **{name: getattr(stats, name) for name in needs})


def visible(stats: Stats, targets: Tensor, scored: Tensor | None) -> Stats:
    """Copies for a caller. Selection keeps whatever ignored tokens hold out of the gradients."""
    logprob = None if stats.logprob is None else stats.logprob.where(targets != NO_TARGET, 0)
    copy = torch.clone if scored is None else lambda x: only_scored(x, scored)
    return map_tensors(stats._replace(logprob=None), copy)._replace(logprob=logprob)


def _over_all_classes(
    inputs: Inputs, request: Request, sum_grads: Callable[[], SumGrads] | None
) -> tuple[Softmax, Tensor | None]:
    student, teacher, faults = inputs.student, inputs.teacher, inputs.layout.faults
    if isinstance(student, Linear) or isinstance(teacher, Linear):
        grads = None if sum_grads is None else sum_grads()
        given = inputs.call.input
        buffer = given._grad_buffer() if isinstance(given, LinearLogits) else None
        return linear.read(student, teacher, request, faults, grads, buffer)
    logits, teacher_logits = student.logits, None if teacher is None else teacher.logits
    exchange = Exchange(request.classes, faults, request.backend)
    softmax = read(logits, teacher_logits, request, exchange)
    in_place = inputs.call.options.inplace_backward and _claim(inputs.call.input, student)
    return attach_to_stored(softmax, logits, teacher_logits, request, in_place), None


def _over_support(inputs: Inputs, ids: Tensor) -> Softmax:
    request, layout = inputs.request, inputs.layout
    needs = ("logsumexp", "entropy") if request.learns_scale else ("logsumexp",)
    softmax = support.read(inputs.student, ids, request._replace(needs=needs), layout.faults)
    # A support leaves the other statistics as they are, so they take a pass over all logits.
    others = tuple([name for name in inputs.call.needs if name != "logsumexp"])
    if not others:
        return softmax
    request = request._replace(targets=no_targets(layout), needs=others)
    if isinstance(inputs.student, Linear):  # these are usually only logged
        inputs = inputs._replace(student=inputs.student._replace(may_save=False))
    whole, _ = _over_all_classes(inputs, request, None)
    stats = softmax.stats._replace(**{name: getattr(whole.stats, name) for name in others})
    return Softmax(stats, softmax.state)


def _at_targets(inputs: Inputs) -> Softmax:
    request = inputs.request
    own = pick(rows_of(inputs.student), request.targets.unsqueeze(-1), request.classes.start)
    logprob = request.classes.total(own.squeeze(-1), inputs.layout.faults, request.backend)
    return Softmax(Stats(logprob=logprob), SoftmaxState())


def _claim(input: object, student: Stored) -> bool:
    """Whether the gradient can take the logits' memory, with any later misuse sure to raise."""
    local = student.logits
    if not (isinstance(input, Tensor) and wants_gradient(local)):
        return False
    if _private.compiler.is_traced(local) or _private.simulation.is_simulated():
        return False
    if _private.autograd.saved_tensors_are_hooked() or memory.may_overlap(local):
        return False
    if is_dtensor(input):
        pending: list[Tensor] = [input]  # emptied, or a kept loss would keep the logits alive

        def mark_overwritten(gradient: Tensor) -> None:
            # A DTensor keeps a version counter apart from its local tensor's.
            torch.autograd.graph.increment_version(pending)
            pending.clear()

        local.register_hook(mark_overwritten)
    return True
