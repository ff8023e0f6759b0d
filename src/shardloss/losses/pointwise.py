"""Watches a per-token function run, to see whether it is pointwise."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardloss import _torch_private

# By name, without an operator's underscores. torch's own pointwise tag would also let in `max` and
# `equal`, which can reduce. In-place forms are left out, since they can keep state between calls.
_POINTWISE = frozenset(
    """
    abs add and clamp clamp_max clamp_min clip clone detach div double eq exp expm1 float ge gt
    invert le lerp log log1p log_sigmoid lt masked_fill maximum minimum mul nan_to_num ne neg or pow
    rdiv reciprocal relu rpow rsub sigmoid sign softplus sqrt square sub tanh to where
    """.split()  # noqa: SIM905
)


class PointwiseWatch(TorchFunctionMode):
    """Stands in for one call of `fn`.

    `proven` then says that it made only pointwise calls, on its per-token arguments and scalars.
    """

    def __init__(self, fn: Callable[..., Tensor]) -> None:
        super().__init__()
        self._fn = fn
        self._known: dict[int, Tensor] = {}  # holding a tensor keeps its id from being reused
        self.proven = False

    def __call__(self, stats: Any, *extras: Any) -> Tensor:
        shape = stats.logsumexp.shape
        self._known = {
            id(x): x for x in (*stats, *extras) if isinstance(x, Tensor) and x.shape == shape
        }
        self.proven = True
        with self:
            result = self._fn(stats, *extras)
        self.proven = self.proven and id(result) in self._known
        self._known = {}
        return result

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if not torch.compiler.is_compiling():  # what compiled code returns stays unknown
            self.proven = (
                self.proven
                and isinstance(result, Tensor)
                and getattr(function, "__name__", "").replace("__", "") in _POINTWISE
                and self._are_known((*args, *kwargs.values()))
                and not _torch_private.in_function_forward()  # whose backward could do anything
            )
            if self.proven:
                self._known[id(result)] = result
        return result

    def _are_known(self, operands: Sequence[Any]) -> bool:
        return all(
            id(x) in self._known or not (isinstance(x, Tensor) and x.dim()) for x in operands
        )
