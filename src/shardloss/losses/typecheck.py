"""Describes a `Call` to the spmd_types rule."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from torch import Tensor

from shardloss._checks import is_dtensor
from shardloss.linear.logits import LinearLogits
from shardloss.losses.arguments import Call
from shardloss.sharding import spmd
from shardloss.sharding.collectives import process_group

if TYPE_CHECKING:
    from shardloss.sharding.spmd_rule import Verdict


def _described(call: Call, ndim: int) -> Iterator[Any]:
    from shardloss.sharding.spmd_rule import CLASSES, Argument

    tokens, class_dim = tuple(range(ndim - 1)), ndim - 1
    if not isinstance(call.input, LinearLogits):
        class_dim = min(1, ndim - 1) if call.class_dim is None else call.class_dim % ndim
    like_logits: tuple[Any, ...] = (*tokens[:class_dim], CLASSES, *tokens[class_dim:])
    has_probs = isinstance(call.target, Tensor) and call.target.is_floating_point()
    names = ("target", "token_weight", "temperature", "support")
    per_token = {name: getattr(call, name) for name in names}
    per_token |= {f"extra {i}": extra for i, extra in enumerate(call.extras)}
    for part in () if isinstance(call.target, Tensor) else ("indices", "logprobs"):
        per_token[f"teacher.{part}"] = getattr(call.target, part, None)  # of a `TopK`
    probs = per_token.pop("target") if has_probs else None
    for name, value in (("input", call.input), ("teacher", call.teacher), ("target", probs)):
        if isinstance(value, LinearLogits):
            partial = value.hidden_grad == "partial"
            yield Argument("hidden", value.hidden, (*tokens, None), True, partial)
            parts = zip(("weight", "bias", "adapter"), value._layer().tensors[1:], strict=True)
            for part, tensor in parts:
                if tensor is not None:
                    dims: tuple[Any, ...] = (CLASSES, *[None] * (tensor.dim() - 1))
                    yield Argument(f"the linear {part}", tensor, dims, False)
        elif value is not None:
            yield Argument(name, value, like_logits, True)
    for name, value in per_token.items():
        if isinstance(value, Tensor):
            dims = (*tokens, *[None] * (value.dim() - len(tokens)))
            yield Argument(name, value, dims, value.dim() > 0 or not tokens)
    for name, value in (("weight", call.weight), ("normalizer", call.normalizer)):
        if isinstance(value, Tensor):
            yield Argument(name, value, (None,) * value.dim(), False)


def _rule(arguments: dict[str, Any]) -> Callable[[Any], None]:
    from shardloss.sharding.spmd_rule import judge

    call = arguments["call"]
    first = call.input.hidden if isinstance(call.input, LinearLogits) else call.input
    if not isinstance(first, Tensor) or is_dtensor(first):
        return lambda result: None  # bad input gets its own error; a DTensor has placements
    group = getattr(call.vocab, "group", None)
    verdict = judge(list(_described(call, first.dim())), group and process_group("group", group))
    if call.maths is None:
        return lambda stats: stats.map(verdict.give_per_token)  # type: ignore[no-any-return]
    return result_rule(verdict, call.reduction, call.normalizer)


def result_rule(verdict: "Verdict", reduction: str, normalizer: object) -> Callable[[Tensor], None]:
    if reduction == "mean" and normalizer is None:
        verdict.refuse_local_mean()
        return verdict.give_mean
    return verdict.give_per_token if reduction == "none" else verdict.give_sum


@spmd.checked(_rule)
def typechecked(run: Callable[[Call], Any], call: Call) -> Any:
    return run(call)
