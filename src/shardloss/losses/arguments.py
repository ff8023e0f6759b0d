"""Reads the arguments that several losses share into checked, local, per-token tensors."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from shardloss._checks import check_floats, check_indices, check_integer, check_number, check_tensor
from shardloss.sharding.classes import ClassShard
from shardloss.softmax.source import Source, only_scored, wants_gradient

# The target of a token that has none.
NO_TARGET = -1


class Tokens(NamedTuple):
    """Which local tokens count, and for how much."""

    scored: Tensor | None  # None if all are
    weight: Tensor  # zero where not scored


def read_token_weight(source: Source, token_weight: Tensor | None, scored: Tensor | None) -> Tokens:
    """Combine `token_weight` with what the targets say is `scored`."""
    layout = source.layout
    if token_weight is None and scored is None:
        return Tokens(
            None, torch.ones(layout.local_tokens, dtype=source.dtype, device=layout.device)
        )
    if token_weight is None:
        return Tokens(scored, scored.to(source.dtype))  # type: ignore[union-attr]
    check_tensor("token_weight", token_weight)
    if token_weight.is_complex():
        raise TypeError(f"token_weight must be real, got {token_weight.dtype}")
    weight = layout.per_token("token_weight", token_weight).to(source.dtype)
    scored = weight != 0 if scored is None else scored & (weight != 0)
    return Tokens(scored, only_scored(weight, scored))


def read_targets(
    source: Source,
    target: Tensor,
    ignore_index: int,
    token_weight: Tensor | None,
) -> tuple[Tensor, Tokens]:
    """Each local token's class, or `NO_TARGET` if it is not scored."""
    check_targets(source, target)
    check_integer("ignore_index", ignore_index)
    if not source.layout.token_shape and tuple(target.shape) == (1,):
        target = target.squeeze(0)  # torch takes this for unbatched input
    indices = source.layout.per_token("target", target).long()
    scored = indices != ignore_index
    tokens = read_token_weight(source, token_weight, scored)
    scored = scored if tokens.scored is None else tokens.scored
    return checked_indices(source.layout.classes, indices, scored), tokens


def check_targets(source: Source, target: Tensor) -> None:
    """The wrong dtype changes no message, so the other ranks can be told."""
    check_tensor("target", target)
    try:
        check_indices("target", target)
    except TypeError as error:
        source.layout.reject(str(error), TypeError)


def checked_indices(
    classes: ClassShard, indices: Tensor, used: Tensor, kind: str = "target"
) -> Tensor:
    """`indices` where `used`, and `NO_TARGET` elsewhere. One out of range is a fault."""
    inside = indices.clamp(0, classes.size - 1)
    classes.faults.check(kind, used & (inside != indices), indices, classes.size)
    return torch.where(used, inside, NO_TARGET)


def read_class_weight(source: Source, weight: Tensor | None) -> Tensor | None:
    if weight is None:
        return None
    check_floats("weight", weight)
    if wants_gradient(weight):
        raise ValueError("weight requires grad, but class weights get none; pass weight.detach()")
    return source.layout.per_class("weight", weight.detach()).to(source.dtype)


def weight_of_targets(tokens: Tokens, class_weight: Tensor | None, targets: Tensor) -> Tensor:
    """Each token's share of the mean's denominator."""
    if class_weight is None:
        return tokens.weight
    return tokens.weight * only_scored(class_weight.take(targets), tokens.scored)


def read_softcap(softcap: float | None, name: str = "softcap") -> float | None:
    if softcap is None:
        return None
    check_number(name, softcap)
    return float(softcap)


def read_scale(source: Source, temperature: float | Tensor, scored: Tensor | None) -> Tensor | None:
    """``1 / temperature`` for each local token, or None if it is 1."""
    layout = source.layout
    if not isinstance(temperature, Tensor):
        check_number("temperature", temperature)
        if temperature == 1:
            return None
        shape = layout.local_tokens
        return torch.full(shape, 1 / temperature, dtype=source.dtype, device=layout.device)
    if temperature.dim() == 0:
        local = layout.shared_by_tokens("temperature", temperature)
        local = local.to(layout.device, non_blocking=local.is_cpu).expand(layout.local_tokens)
    else:
        local = layout.per_token("temperature", temperature)
    local = local.to(source.dtype)
    if scored is not None:
        local = torch.where(scored, local, 1)
    layout.faults.check("temperature", ~((local > 0) & (local < math.inf)), local)
    return local.reciprocal()
