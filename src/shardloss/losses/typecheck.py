"""Describes a `Call` to the spmd_types rule."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeVar

from torch import Tensor

from shardloss._checks import is_dtensor
from shardloss._records import map_tensors
from shardloss.kernels.statistics import Stats
from shardloss.linear.logits import LinearLogits
from shardloss.losses.call import Call
from shardloss.losses.sparse_teacher import TopK
from shardloss.sharding import spmd
from shardloss.sharding.collectives import process_group

if TYPE_CHECKING:
    from shardloss.sharding.spmd_rule import Argument, Verdict

_Result = TypeVar("_Result")
_Dims = tuple[int | str | None, ...]


def _described(call: Call, ndim: int) -> Iterator["Argument"]:
    from shardloss.sharding.spmd_rule import CLASSES, Argument

    options, tokens, class_dim = call.options, tuple(range(ndim - 1)), ndim - 1
    if not isinstance(call.input, LinearLogits):
        class_dim = min(1, ndim - 1) if options.class_dim is None else options.class_dim % ndim
    like_logits: _Dims = (*tokens[:class_dim], CLASSES, *tokens[class_dim:])
    has_probs = isinstance(call.target, Tensor) and call.target.is_floating_point()
    per_token: dict[str, object] = {"target": call.target}
    per_token |= {x: getattr(options, x) for x in ("token_weight", "temperature", "support")}
    per_token |= {f"extra {i}": extra for i, extra in enumerate(call.extras)}
    if isinstance(call.target, TopK):
        per_token["teacher.indices"], per_token["teacher.logprobs"] = call.target
    probs = per_token.pop("target") if has_probs else None
    for name, value in (("input", call.input), ("teacher", call.teacher), ("target", probs)):
        if isinstance(value, LinearLogits):
            partial = value.hidden_grad == "partial"
            yield Argument("hidden", value.hidden, (*tokens, None), True, partial)
            for part, tensor in value._layer()._asdict().items():
                if part != "hidden" and tensor is not None:
                    dims: _Dims = (CLASSES, *[None] * (tensor.dim() - 1))
                    yield Argument(f"the linear {part}", tensor, dims, False)
        elif isinstance(value, Tensor):
            yield Argument(name, value, like_logits, True)
    for name, value in per_token.items():
        if isinstance(value, Tensor):
            dims = (*tokens, *[None] * (value.dim() - len(tokens)))
            yield Argument(name, value, dims, value.dim() > 0 or not tokens)
    for name, value in (("weight", options.weight), ("normalizer", options.normalizer)):
        if isinstance(value, Tensor):
            yield Argument(name, value, (None,) * value.dim(), False)


def _rule(arguments: spmd.Arguments) -> spmd.SetTypes:
    from shardloss.sharding.spmd_rule import judge

    call: Call = arguments["call"]
    first = call.input.hidden if isinstance(call.input, LinearLogits) else call.input
    if not isinstance(first, Tensor) or is_dtensor(first):
        return lambda result: None  # bad input gets its own error; a DTensor has placements
    group = getattr(call.options.vocab, "group", None)
    group = None if group is None else process_group("group", group)
    verdict = judge(list(_described(call, first.dim())), group)
    if call.objective is None:
        return lambda stats: map_tensors(stats, verdict.give_per_token)
    give_loss = result_rule(verdict, call.options.reduction, call.options.normalizer)

    def give_both(result: tuple[Tensor, Stats]) -> None:
        give_loss(result[0])
        map_tensors(result[1], verdict.give_per_token)

    return give_both if call.logged else give_loss


def values_rule(values: object, given: spmd.Arguments, trailing: int = 0) -> spmd.SetTypes:
    """For a reduction of `values`, which have `trailing` dimensions after the tokens'."""
    from shardloss.sharding.spmd_rule import Argument, judge

    if not isinstance(values, Tensor) or is_dtensor(values):
        return lambda result: None
    tokens = tuple(range(values.dim() - trailing))
    described = [Argument("values", values, (*tokens, *[None] * trailing), True)]
    if given["token_weight"] is not None:
        described.append(Argument("token_weight", given["token_weight"], tokens, True))
    return result_rule(judge(described, None), given["reduction"], given["normalizer"])


def result_rule(verdict: "Verdict", reduction: str, normalizer: object) -> Callable[[Tensor], None]:
    if reduction == "mean" and normalizer is None:
        verdict.refuse_local_mean()
        return verdict.give_mean
    return verdict.give_per_token if reduction == "none" else verdict.give_sum


@spmd.checked(_rule)
def typechecked(run: Callable[[Call], _Result], call: Call) -> _Result:
    return run(call)
