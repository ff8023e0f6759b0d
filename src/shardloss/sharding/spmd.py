"""The hook for the optional spmd_types checker. It costs nothing unless the checker is on."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

# From a call's arguments by name, to a function that gives the call's result its types.
Rule = Callable[[dict[str, Any]], Callable[[Any], None]]


def _checker() -> Any:
    if torch.compiler.is_compiling():
        return None
    module = sys.modules.get("spmd_types")
    return module if module is not None and module.is_type_checking() else None


def checked(
    rule: Rule,
) -> Callable[[Callable[_Parameters, _Result]], Callable[_Parameters, _Result]]:
    """Type a function as a whole, by `rule`, and hide its body from the checker."""

    def decorate(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
        @functools.wraps(function)
        def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
            checker = _checker()
            if checker is None:
                return function(*args, **kwargs)
            bound = inspect.signature(function).bind(*args, **kwargs)
            bound.apply_defaults()
            with checker.no_typecheck():
                set_types = rule(bound.arguments)
                result = function(*args, **kwargs)
                set_types(result)
            return result

        return call

    return decorate


unchecked = checked(lambda arguments: lambda result: None)
