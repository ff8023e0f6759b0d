"""The functions of `dispatch` as ops. `shardloss.kernels.contract` says what they compute.

Each gradient has two ops. The plain one returns a new tensor. The one that ends in ``_`` writes to
its first argument, which may be the logits themselves.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardloss._ops import define, parameters_of
from shardloss.kernels import dispatch, memory
from shardloss.kernels.contract import Logits, RowStats, SoftTargets


def _define_gradient(write: Callable[..., None]) -> tuple[Any, Any]:
    def fresh(logits: Logits, *rest: Any) -> Tensor:
        out = memory.empty_like(logits.values)
        write(out, logits, *rest)
        return out

    def into(out: Tensor, *rest: Any) -> None:
        write(out, *rest)
        torch.autograd.graph.increment_version(out)

    def shapes(logits: Logits, *_: Any) -> Tensor:
        return torch.empty_like(logits.values)

    name, with_out = write.__name__, parameters_of(write)
    without_out = {key: kind for key, kind in with_out.items() if key != "out"}
    return (
        define(name, fresh, shapes, parameters=without_out),
        define(f"{name}_", into, lambda *_: None, results=0, parameters=with_out),
    )


def _row_stats_shapes(
    logits: Logits, soft: SoftTargets, targets: Tensor, scored: Any, *rest: Any
) -> RowStats:
    return dispatch.zeroed_stats(logits, soft, targets, *rest[:2])


row_stats = define(
    "row_stats", dispatch.row_stats, _row_stats_shapes, results=len(RowStats._fields)
)
logit_grad, logit_grad_ = _define_gradient(dispatch.logit_grad)
divergence_terms = define(
    "divergence_terms",
    dispatch.divergence_terms,
    lambda student, *_: dispatch.zeroed_terms(student.values),
)
divergence_grad, divergence_grad_ = _define_gradient(dispatch.divergence_grad)
