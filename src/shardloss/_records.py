"""Records are NamedTuples, which may hold other records. These functions reach their tensors."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from torch import Tensor

Record = TypeVar("Record", bound=tuple[object, ...])
_Value = TypeVar("_Value")


def present(field: _Value | None) -> _Value:
    """An optional field that the call is known to have asked for."""
    assert field is not None
    return field


def tensors_in(record: Iterable[object]) -> list[Tensor]:
    found = []
    for field in record:
        if field is None:
            continue
        if isinstance(field, tuple):
            found += tensors_in(field)
        elif isinstance(field, Tensor):
            found.append(field)
    return found


def map_tensors(record: Record, function: Callable[[Tensor], object]) -> Record:
    fields: list[object] = []
    for field in record:
        if field is not None:
            if isinstance(field, tuple):
                field = map_tensors(field, function)
            elif isinstance(field, Tensor):
                field = function(field)
        fields.append(field)
    kind: Callable[..., Record] = type(record)
    return kind(*fields) if hasattr(record, "_fields") else kind(fields)


def take_apart(record: Record) -> tuple[Record, list[Tensor]]:
    """The record with ``...`` in place of each tensor, and those tensors."""
    tensors: list[Tensor] = []

    def take(tensor: Tensor) -> object:
        tensors.append(tensor)
        return ...

    return map_tensors(record, take), tensors


def filled(hollow: Record, tensors: Iterator[Tensor | None]) -> Record:
    """The reverse of `take_apart`."""
    fields = [
        next(tensors) if x is ... else filled(x, tensors) if isinstance(x, tuple) else x
        for x in hollow
    ]
    kind: Callable[..., Record] = type(hollow)
    return kind(*fields) if hasattr(hollow, "_fields") else kind(fields)


def with_tensors(record: Record, tensors: Iterable[Tensor]) -> Record:
    """With these in place of its own, in order."""
    others = iter(tensors)
    return map_tensors(record, lambda _: next(others))
