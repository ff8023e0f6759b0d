"""The kernels as torch.library ops. `shardloss.kernels.contract` says what they compute.

Logits are ``[..., columns]`` with any strides. An op takes a `Logits` or a `Dense` unpacked, as in
``row_stats(*logits, *dense, ...)``. Each gradient has two ops. The plain one returns a new tensor.
The one that ends in ``_`` writes to its first argument, and reads the logits from there too when
their values are None.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardloss._ops import define
from shardloss.kernels import buffers, dispatch
from shardloss.kernels.contract import Dense, Logits

_TRANSFORM = "SymInt start, SymInt size, float? softcap, Tensor? scale"
_DENSE = "Tensor? class_weight, Tensor? probs, float keep, float spread"
_TEACHER = "Tensor teacher, float? teacher_softcap"


def _define_gradient(name: str, arguments: str, write: Callable[..., None]) -> tuple[Any, Any]:
    def fresh(values: Tensor, *rest: Any) -> Tensor:
        out = buffers.empty_like(values)
        write(out, values, *rest)
        return out

    def into(out: Tensor, values: Tensor | None, *rest: Any) -> None:
        write(out, out if values is None else values, *rest)
        torch.autograd.graph.increment_version(out)

    return (
        define(
            f"{name}(Tensor values, {arguments}) -> Tensor",
            fresh,
            lambda values, *_: torch.empty_like(values),
        ),
        define(
            f"{name}_(Tensor(a!) out, Tensor? values, {arguments}) -> ()", into, lambda *_: None
        ),
    )


row_stats = define(
    f"row_stats(Tensor values, {_TRANSFORM}, {_DENSE}, Tensor targets, Tensor? scored,"
    " bool entropy, bool argmax, str backend) -> (Tensor, Tensor, Tensor)",
    lambda *args: tuple(dispatch.row_stats(Logits(*args[:5]), Dense(*args[5:9]), *args[9:])),
    lambda *args: tuple(dispatch.zeroed_stats(args[0], args[9])),
)

logit_grad, logit_grad_ = _define_gradient(
    "logit_grad",
    f"{_TRANSFORM}, {_DENSE}, Tensor targets, Tensor sparse, Tensor coefficients, bool entropy,"
    " str backend",
    lambda out, *args: dispatch.logit_grad(out, Logits(*args[:5]), Dense(*args[5:9]), *args[9:]),
)

divergence_terms = define(
    f"divergence_terms(Tensor values, {_TRANSFORM}, {_TEACHER}, Tensor norms, Tensor? scored,"
    " float beta, str backend) -> Tensor",
    lambda *args: dispatch.divergence_terms(Logits(*args[:5]), *args[5:]),
    lambda values, *_: dispatch.zeroed_terms(values),
)

divergence_grad, divergence_grad_ = _define_gradient(
    "divergence_grad",
    f"{_TRANSFORM}, {_TEACHER}, Tensor coefficients, float beta, str backend",
    lambda out, *args: dispatch.divergence_grad(out, Logits(*args[:5]), *args[5:]),
)
