"""The hook for the optional spmd_types checker. It costs nothing unless the checker is on."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from shardloss import _private

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

# A call's arguments by name, and a function that gives its result its types.
Arguments = dict[str, Any]
SetTypes = Callable[[Any], object]
Rule = Callable[[Arguments], SetTypes]


def checked(
    rule: Rule,
) -> Callable[[Callable[_Parameters, _Result]], Callable[_Parameters, _Result]]:
    """Type a function as a whole, by `rule`, and hide its body from the checker."""

    def decorate(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
        @functools.wraps(function)
        def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
            checker = _private.spmd_types.checker()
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
