"""Describes a loss's arguments to the spmd_types rule, by their names."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from shardloss._checks import is_dtensor
from shardloss.sharding import spmd
from shardloss.sharding.collectives import process_group
from shardloss.softmax.linear_logits import LinearLogits

_LOGITS = ("input", "logits", "student", "teacher")
_PER_TOKEN = ("target", "labels", "token_weight", "temperature")
_SHARED = ("weight", "normalizer")


def _operands(arguments: dict[str, Any]) -> Iterator[Any]:
    from shardloss.sharding.spmd_rule import CLASSES, Operand

    logits = [(name, arguments[name]) for name in _LOGITS if name in arguments]
    first = logits[0][1]
    ndim = (first.hidden if isinstance(first, LinearLogits) else first).dim()
    tokens = tuple(range(ndim - 1))
    class_dim = ndim - 1
    if "class_dim" in arguments and not isinstance(first, LinearLogits):
        given = arguments["class_dim"]
        class_dim = min(1, ndim - 1) if given is None else given % ndim
    dims: tuple[Any, ...]
    like_logits: tuple[Any, ...] = (*tokens[:class_dim], CLASSES, *tokens[class_dim:])

    per_token = [(name, arguments.get(name)) for name in _PER_TOKEN]
    per_token += [(f"extra {i}", extra) for i, extra in enumerate(arguments.get("extras", ()))]
    for name, value in logits:
        if isinstance(value, LinearLogits):
            partial = value.hidden_grad == "partial"
            yield Operand("hidden", value.hidden, (*tokens, None), True, partial)
            for part, tensor in (("weight", value.weight), ("bias", value.bias)):
                if tensor is not None:
                    dims = (CLASSES, *[None] * (tensor.dim() - 1))
                    yield Operand(f"the linear {part}", tensor, dims, False)
        elif isinstance(value, Tensor):
            yield Operand(name, value, like_logits, True)
        else:
            per_token += [
                (f"{name}.{part}", getattr(value, part)) for part in ("indices", "logprobs")
            ]
    for name, value in per_token:
        if isinstance(value, Tensor) and name == "target" and value.is_floating_point():
            yield Operand(name, value, like_logits, True)
        elif isinstance(value, Tensor):
            dims = (*tokens, *[None] * (value.dim() - len(tokens)))
            yield Operand(name, value, dims, value.dim() > 0 or not tokens)
    for name in _SHARED:
        if isinstance(value := arguments.get(name), Tensor):
            yield Operand(name, value, (None,) * value.dim(), False)


def _rule(arguments: dict[str, Any]) -> Callable[[Any], None]:
    from shardloss.sharding.spmd_rule import judge

    first = next(arguments[name] for name in _LOGITS if name in arguments)
    first = first.hidden if isinstance(first, LinearLogits) else first
    if not isinstance(first, Tensor) or is_dtensor(first):
        return lambda result: None  # bad input gets its own error; a DTensor has placements
    group = arguments.get("group") or getattr(arguments.get("vocab"), "group", None)
    verdict = judge(list(_operands(arguments)), group and process_group("group", group))
    reduction = arguments.get("reduction", "none")
    if reduction == "mean" and arguments.get("normalizer") is None:
        verdict.refuse_local_mean()
        return verdict.give_mean
    if reduction != "none":
        return verdict.give_sum

    def give_each(result: Any) -> None:
        for field in result if isinstance(result, tuple) else (result,):
            if field is not None:
                verdict.give_per_token(field)

    return give_each


typechecked = spmd.checked(_rule)
