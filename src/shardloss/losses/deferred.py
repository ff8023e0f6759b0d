"""Lets the logits of a fused head, which a higher layer makes, take over a loss's call."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from torch import Tensor

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


class Deferred(Tensor):
    """Logits that have not been computed."""

    def run_loss(self, loss: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """``loss(*args, **kwargs)``, where this tensor is among the arguments."""
        raise NotImplementedError


def takes_deferred(loss: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    @functools.wraps(loss)
    def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        for value in (*args, *kwargs.values()):
            if isinstance(value, Deferred):
                result: _Result = value.run_loss(loss, args, kwargs)
                return result
        return loss(*args, **kwargs)

    return call
