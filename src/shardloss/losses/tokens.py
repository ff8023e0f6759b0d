"""Reads what a call says of each token: its targets, its weight and its temperature."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from shardloss import _checks
from shardloss._checks import LARGEST, SMALLEST, check_floats, check_tensor
from shardloss.kernels import ops
from shardloss.kernels.token_contract import NO_TARGET, ValidTargets
from shardloss.losses.call import INDICES, PROBABILITIES, TOP_K, Call
from shardloss.losses.sparse_teacher import TopK, check_values, renormalized
from shardloss.sharding.faults import KINDS
from shardloss.sharding.layout import Layout
from shardloss.softmax.statistics import like_targets


class Tokens(NamedTuple):
    """What this rank's tokens are scored against."""

    targets: Tensor  # [...] or [..., K] classes, or `NO_TARGET`
    scored: Tensor | None  # None if all are
    token_weight: Tensor | None = None  # zero where not scored; None if that is all it would say
    class_weight: Tensor | None = None
    probs: Tensor | None = None
    teacher_logprobs: Tensor | None = None  # at the targets
    support: Tensor | None = None  # [..., K] classes, or `NO_TARGET`


class Weights(NamedTuple):
    """For how much each token counts. Both are zero where it is not scored."""

    token: Tensor
    share: Tensor  # of the mean's denominator: `token` times its target's class weight


def read_tokens(call: Call, layout: Layout) -> Tokens:
    options, weight = call.options, None
    if options.error is not None:
        layout.reject(options.error)
    if options.token_weight is not None:
        weight = layout.per_token("token_weight", options.token_weight).to(layout.dtype)
    read = {PROBABILITIES: _probabilities, TOP_K: _top_k}.get(call.target_kind, class_indices)
    tokens = read(call, layout, None if weight is None else weight != 0)
    if weight is not None:
        tokens = tokens._replace(token_weight=only_scored(weight, tokens.scored))
    if options.weight is not None:
        if _checks.wants_gradient(options.weight):
            layout.reject("weight requires grad, but class weights get none; pass it detached")
        class_weight = layout.per_class("weight", options.weight.detach()).to(layout.dtype)
        tokens = tokens._replace(class_weight=class_weight)
    if options.support is not None:
        targets = tokens.targets
        if targets.dim() > len(layout.local_tokens):  # there is no target
            targets = targets.new_full(layout.local_tokens, NO_TARGET)
        support = read_support(options.support, layout, tokens.scored)
        tokens = tokens._replace(targets=targets, support=support)
    return tokens


def weigh(tokens: Tokens, layout: Layout) -> Weights:
    weight = tokens.token_weight
    if weight is None and tokens.scored is not None:
        weight = tokens.scored.to(layout.dtype)
    elif weight is None:
        weight = torch.ones(layout.local_tokens, dtype=layout.dtype, device=layout.device)
    # With probabilities, torch divides by the number of tokens.
    if tokens.class_weight is None or tokens.probs is not None:
        return Weights(token=weight, share=weight)
    at_targets = only_scored(tokens.class_weight.take(tokens.targets), tokens.scored)
    return Weights(token=weight, share=at_targets * weight)


def class_indices(call: Call, layout: Layout, scored: Tensor | None) -> Tokens:
    """`scored` is what the token weights say. A token whose targets are all ignored is not."""
    options, any_number = call.options, call.target_kind == INDICES
    if call.target is None and any_number:
        return Tokens(no_targets(layout), scored)
    target = _indices("target", call.target, layout)
    several = any_number and target.dim() > len(layout.token_shape)
    if several and options.support is not None:
        layout.reject(
            f"target has shape {tuple(target.shape)}, but with support a token has one target; "
            f"it must be {layout.token_shape}"
        )
        return Tokens(no_targets(layout), scored)
    if not (any_number or layout.token_shape) and tuple(target.shape) == (1,):
        target = target.squeeze(0)  # torch takes this for unbatched input
    indices = layout.per_token("target", target, trailing=int(several)).long()
    allowed = None if scored is None else like_targets(scored, indices).expand_as(indices)
    valid = _validate(layout, indices, allowed, options.ignore_index, "target")
    if call.objective is None and not options.skip_ignored:  # an ignored token has other statistics
        return Tokens(valid.targets, scored)
    if several:
        return Tokens(valid.targets, valid.used.any(-1))
    return Tokens(valid.targets, valid.used, token_weight=valid.ones)


def _probabilities(call: Call, layout: Layout, scored: Tensor | None) -> Tokens:
    target, ignore_index = check_floats("target", call.target), call.options.ignore_index
    if tuple(target.shape) == layout.token_shape:
        raise TypeError(
            "target has one value a token, so it must hold int64 class indices, "
            f"got {target.dtype}; convert it with .long()"
        )
    if ignore_index >= 0:
        layout.reject(
            f"ignore_index is {ignore_index}, but target holds probabilities; "
            "ignore tokens with a token_weight of zero"
        )
    return Tokens(no_targets(layout), scored, probs=layout.per_logit("target", target))


def _top_k(call: Call, layout: Layout, scored: Tensor | None) -> Tokens:
    teacher = call.target
    assert isinstance(teacher, TopK)
    indices = layout.per_token("TopK indices", teacher.indices, trailing=1).long()
    logq = layout.per_token("TopK logprobs", teacher.logprobs.detach(), trailing=1).to(layout.dtype)
    used = logq != -math.inf if scored is None else (logq != -math.inf) & scored.unsqueeze(-1)
    targets = _validate(layout, indices, used, None, "top_k").targets
    check_values(teacher, targets, logq.where(used, 0), layout.faults)
    if teacher.renormalize_teacher:
        _, scale = read_temperature(call.options.temperature, layout, scored)
        logq = renormalized(logq if scale is None else logq * scale.unsqueeze(-1), used)
    return Tokens(targets, scored, teacher_logprobs=logq.where(used, 0))


def read_support(support: object, layout: Layout, scored: Tensor | None) -> Tensor:
    ids = _indices("support", support, layout)
    if ids.dim() != len(layout.token_shape) + 1:
        layout.reject(
            f"support has shape {tuple(ids.shape)}; it must be {layout.token_shape} and one more "
            "dimension, with each token's class ids"
        )
        return no_targets(layout)
    ids = layout.per_token("support", ids, trailing=1).long()
    allowed = None if scored is None else scored.unsqueeze(-1).expand_as(ids)
    return _validate(layout, ids, allowed, NO_TARGET, "support").targets


def _indices(name: str, value: object, layout: Layout) -> Tensor:
    """The wrong dtype changes no message, so the other ranks can be told."""
    tensor = check_tensor(name, value)
    if tensor.dtype not in _checks.INDICES:
        layout.reject(TypeError(_checks.not_indices(name, tensor)))
    return tensor


def _validate(
    layout: Layout, indices: Tensor, allowed: Tensor | None, ignore_index: int | None, fault: str
) -> ValidTargets:
    size, kind = layout.classes.size, KINDS.index(fault)
    valid = ops.validate_targets(
        layout.backend, indices, allowed, ignore_index, size, kind, layout.dtype
    )
    layout.faults.receive(valid.record)
    return valid


def no_targets(layout: Layout) -> Tensor:
    return torch.zeros((*layout.local_tokens, 0), dtype=torch.long, device=layout.device)


def read_temperature(
    temperature: float | Tensor, layout: Layout, scored: Tensor | None
) -> tuple[float | Tensor, Tensor | None]:
    """This rank's part of it; and ``1 / temperature`` for each local token, or None if it is 1."""
    shape, dtype, device = layout.local_tokens, layout.dtype, layout.device
    if not isinstance(temperature, Tensor):
        if _checks.may_change(temperature):  # only arithmetic leaves it a symbol
            return temperature, torch.ones(shape, dtype=dtype, device=device) / temperature
        if temperature == 1:
            return temperature, None
        return temperature, torch.full(shape, 1 / temperature, dtype=dtype, device=device)
    if temperature.dim() == 0:
        local = layout.shared_by_tokens("temperature", temperature)
        each = local.to(device, non_blocking=local.is_cpu).expand(shape)
    else:
        each = layout.per_token("temperature", temperature)
    each = only_scored(each.to(dtype), scored, 1)
    layout.faults.check("bad_temperature", ~((each >= SMALLEST) & (each <= LARGEST)), each)
    return each if temperature.dim() else local, each.reciprocal()


def only_scored(values: Tensor, scored: Tensor | None, otherwise: int = 0) -> Tensor:
    """By selection, not by a product, since an ignored token may hold NaN."""
    return values if scored is None else torch.where(scored, values, otherwise)
