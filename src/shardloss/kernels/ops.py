"""The functions of `dispatch` as ops. `contract` and `token_contract` say what they compute.

Each gradient has two ops. The plain one returns a new tensor. The one that ends in ``_`` writes to
its first argument, which may be the logits themselves.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardloss._ops import define, parameters_of
from shardloss.kernels import backends, dispatch
from shardloss.kernels.contract import Asked, Logits, RowStats, SoftTargets
from shardloss.kernels.token_contract import EmptyResults, Normalized, TokenBackend


def _define_gradient(write: Callable[..., Tensor]) -> tuple[Any, Any]:
    def into(out: Tensor, *rest: Any) -> None:
        write(out, *rest)
        torch.autograd.graph.increment_version(out)

    def shapes(logits: Logits, *_: Any) -> Tensor:
        return torch.empty_like(logits.values)

    name, with_out = write.__name__, parameters_of(write)
    without_out = {key: kind for key, kind in with_out.items() if key != "out"}
    return (
        define(name, functools.partial(write, None), shapes, parameters=without_out),
        define(f"{name}_", into, lambda *_: None, results=0, parameters=with_out),
    )


def _define_for_tokens(name: str, results: int = 1) -> Callable[..., Any]:
    """A function of the `TokenBackend`, with one more argument: the backend's name."""
    empty = getattr(EmptyResults, name)
    return define(
        name,
        functools.partial(backends.run_for_tokens, name),
        lambda *arguments: empty(*arguments[:-1]),
        results=results,
        parameters={**parameters_of(getattr(TokenBackend, name)), "backend": str},
    )


def _row_stats_shapes(
    logits: Logits, soft: SoftTargets, targets: Tensor, scored: Any, asked: Asked, backend: str
) -> RowStats:
    return dispatch.empty_stats(logits, soft, targets, asked)


row_stats = define(
    "row_stats", dispatch.row_stats, _row_stats_shapes, results=len(RowStats._fields)
)
logit_grad, logit_grad_ = _define_gradient(dispatch.logit_grad)
divergence_terms = define(
    "divergence_terms",
    dispatch.divergence_terms,
    lambda student, *_: dispatch.empty_terms(student.values),
)
divergence_grad, divergence_grad_ = _define_gradient(dispatch.divergence_grad)

screen = _define_for_tokens("screen", 4)
write_message = _define_for_tokens("write_message")
read_headers = _define_for_tokens("read_headers")
normalize = _define_for_tokens("normalize", len(Normalized._fields))
pair_norms = _define_for_tokens("pair_norms")
compare = _define_for_tokens("compare", 2)
softmax_factors = _define_for_tokens("softmax_factors", 2)
weighted_sum = _define_for_tokens("weighted_sum", 2)
