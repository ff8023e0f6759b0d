"""The numbers by which a loss may scale itself for a step. They keep their values, and tell."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from shardloss import _private
from shardloss.means import observed

_Function = Callable[..., object]
# What takes a count's value to where it cannot be followed.
_EXITS = ("item", "tolist", "numpy", "__int__", "__float__", "__index__", "__array__")
_COPIES = ("to", "float", "double", "clone", "detach", "clamp", "clamp_min")


class StepCount:
    """Follows `num_items_in_batch` into a loss, and notes the terms that it has scaled."""

    def __init__(self, value: object) -> None:
        self.value, self.touched = value, False
        # A subclass's own kind of count cannot be followed at all.
        self.escaped = not (value is None or isinstance(value, Tensor))
        self.given = _follow(value, self, True) if isinstance(value, Tensor) else value


class _Followed(Tensor):
    """The count, and all that is made of it until that is a scalar with a gradient."""

    source: StepCount
    is_the_count: bool  # with no arithmetic done to it

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls,
        function: _Function,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        sources: list[StepCount] = []

        def plain(tensor: _Followed) -> Tensor:
            sources.append(tensor.source)
            return tensor.as_subclass(Tensor)

        given, named = _private.tensors.map_instances(_Followed, plain, (args, kwargs or {}))
        result, source, name = function(*given, **named), sources[0], function.__name__
        source.touched = True
        source.escaped |= name in _EXITS or "gather" in name
        if not isinstance(result, Tensor) or result.dtype == torch.bool:
            return result
        if result.grad_fn is None or result.numel() != 1:
            same = name in _COPIES and getattr(args[0], "is_the_count", False)
            return _follow(result, source, same) if type(result) is Tensor else result
        bare = "div" in name and _divides_a_sum(result) and getattr(args[-1], "is_the_count", False)
        return observed.noted(result, observed.Note(scaled=True, bare=bare))

    def __reduce_ex__(self, protocol: object) -> object:  # type: ignore[override]
        return self.as_subclass(Tensor).__reduce_ex__(protocol)


def source_of(count: object) -> StepCount:
    """One that was not being followed may have gone anywhere."""
    if isinstance(count, _Followed):
        return count.source
    source = StepCount(count)
    source.touched = source.escaped = True
    return source


def _follow(tensor: Tensor, source: StepCount, is_the_count: bool) -> Tensor:
    followed = tensor.as_subclass(_Followed)
    followed.source, followed.is_the_count = source, is_the_count
    return followed


def _divides_a_sum(quotient: Tensor) -> bool:
    terms = observed.terms_of_loss(quotient)
    return all(len(x.divisors) == 1 and x.is_a_sum and not x.factors for x in terms)


def _telling(name: str) -> _Function:
    def method(self: "Steps", *others: object) -> object:
        self.escaped = True
        return getattr(int, name)(self, *others)

    return method


class Steps(int):
    """A number of accumulation steps, which notes the terms that it divides."""

    escaped = False  # whether it has been used in any other way

    @classmethod
    def __torch_function__(
        cls,
        function: _Function,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        divisor = args[-1] if "div" in function.__name__ and len(args) == 2 else None
        if isinstance(divisor, Steps) and isinstance(loss := args[0], Tensor) and loss.numel() == 1:
            quotient = function(loss, divisor.real, **kwargs or {})
            if isinstance(quotient, Tensor) and quotient.grad_fn is not None:
                observed.note_steps(quotient, divisor.real)
            return quotient
        given, named = _private.tensors.map_instances(Steps, int, (args, kwargs or {}))
        return function(*given, **named)

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (self.real,)


for _name in ("__int__", "__float__", "__mul__", "__rmul__", "__truediv__", "__rtruediv__"):
    setattr(Steps, _name, _telling(_name))
