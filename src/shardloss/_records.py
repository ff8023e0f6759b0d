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
        if isinstance(field, Tensor):
            found.append(field)
        elif isinstance(field, tuple):
            found += tensors_in(field)
    return found


def map_tensors(record: Record, function: Callable[[Tensor], object]) -> Record:
    fields: list[object] = []
    for field in record:
        if isinstance(field, Tensor):
            field = function(field)
        elif isinstance(field, tuple):
            field = map_tensors(field, function)
        fields.append(field)
    kind: Callable[..., Record] = type(record)
    return kind(*fields) if hasattr(record, "_fields") else kind(fields)


def hollow(record: Record) -> Record:
    """With ``...`` in place of each tensor, so that it keeps none alive."""
    return map_tensors(record, lambda _: ...)


def filled(record: Record, tensors: Iterator[Tensor | None]) -> Record:
    """The reverse of `hollow`."""
    fields: list[object] = []
    for field in record:
        if field is ...:
            field = next(tensors)
        elif isinstance(field, tuple):
            field = filled(field, tensors)
        fields.append(field)
    kind: Callable[..., Record] = type(record)
    return kind(*fields) if hasattr(record, "_fields") else kind(fields)
