"""The ops. `contract` and `token_contract` say what they compute.

Each gradient has two. The plain one returns a new tensor. The one that ends in ``_`` writes to its
first argument, which may be the logits themselves.
"""

import functools
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor

from shardloss._ops import define
from shardloss._records import map_tensors, tensors_in
from shardloss.kernels import backends, dispatch, empty, torch_tokens
from shardloss.kernels.contract import Coefficients, Logits, SoftTargets, Teacher
from shardloss.kernels.statistics import Needs, RowStats

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def _empty_sums(
    logits: Logits,
    soft: SoftTargets,
    targets: Tensor,
    scored: Tensor | None,
    needs: Needs,
    backend: str,
) -> RowStats:
    return dispatch.empty_sums(logits, soft, targets, needs)


def _logit_grad(
    logits: Logits, soft: SoftTargets, targets: Tensor, coefficients: Coefficients, backend: str
) -> Tensor:
    return dispatch.logit_grad(None, logits, soft, targets, coefficients, backend)


def _logit_grad_(
    out: Tensor,
    logits: Logits,
    soft: SoftTargets,
    targets: Tensor,
    coefficients: Coefficients,
    backend: str,
) -> None:
    dispatch.logit_grad(out, logits, soft, targets, coefficients, backend)
    torch.autograd.graph.increment_version(out)


def _divergence_grad(
    student: Logits, teacher: Teacher, coefficients: Tensor, backend: str
) -> Tensor:
    return dispatch.divergence_grad(None, student, teacher, coefficients, backend)


def _divergence_grad_(
    out: Tensor, student: Logits, teacher: Teacher, coefficients: Tensor, backend: str
) -> None:
    dispatch.divergence_grad(out, student, teacher, coefficients, backend)
    torch.autograd.graph.increment_version(out)


row_stats = define("row_stats", dispatch.row_stats, _empty_sums)
logit_grad = define(
    "logit_grad", _logit_grad, lambda logits, *_, **__: torch.empty_like(logits.values)
)
logit_grad_ = define("logit_grad_", _logit_grad_)
divergence_terms = define(
    "divergence_terms",
    dispatch.divergence_terms,
    lambda student, *_, **__: dispatch.empty_terms(student.values),
)
divergence_grad = define(
    "divergence_grad", _divergence_grad, lambda student, *_, **__: torch.empty_like(student.values)
)
divergence_grad_ = define("divergence_grad_", _divergence_grad_)


def _define_for_tokens(
    in_torch: Callable[_Parameters, _Result], allocate: Callable[_Parameters, _Result]
) -> Callable[Concatenate[str, _Parameters], _Result]:
    """A function of the `TokenBackend`, which takes the backend's name before its arguments."""

    def body(backend: str, /, *args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        kernels = backends.load_for_tokens(backend, tensors_in(args[:1] or kwargs.values())[0])
        result: _Result = getattr(kernels, in_torch.__name__)(*args, **kwargs)
        # A compiler expects them contiguous, as a kernel's are.
        return map_tensors((result,), Tensor.contiguous)[0] if kernels is torch_tokens else result

    def shapes(backend: str, /, *args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        return allocate(*args, **kwargs)

    functools.update_wrapper(body, in_torch)
    return define(in_torch.__name__, body, shapes)


validate_targets = _define_for_tokens(torch_tokens.validate_targets, empty.validate_targets)
write_message = _define_for_tokens(torch_tokens.write_message, empty.write_message)
read_headers = _define_for_tokens(torch_tokens.read_headers, empty.read_headers)
normalize = _define_for_tokens(torch_tokens.normalize, empty.normalize)
pair_norms = _define_for_tokens(torch_tokens.pair_norms, empty.pair_norms)
compare = _define_for_tokens(torch_tokens.compare, empty.compare)
softmax_factors = _define_for_tokens(torch_tokens.softmax_factors, empty.softmax_factors)
weighted_sum = _define_for_tokens(torch_tokens.weighted_sum, empty.weighted_sum)
