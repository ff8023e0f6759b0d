"""How an op's arguments and result cross torch's dispatcher, which knows no records.

The arguments become one list of tensors, one of ints and one of floats, and the words of a
*layout* that says how to put them together again. So a new field costs no argument, and a
parameter may take one kind of record or another. ``f(Logits(x, 0, 9, 30.0), "torch")`` has::

    ( ( Tensor int int float None None )Logits 'torch )tuple

The name and the value of each keyword argument follow.
"""

import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from shardloss import _private
from shardloss._checks import may_change
from shardloss._records import filled

# A float of which a compiler would make a graph for each value. It goes in a tensor on the host.
CHANGING = "changing"
_LIST_OF = {"Tensor": 0, CHANGING: 0, "int": 1, "float": 2}
_DTYPES = {str(x): x for x in vars(torch).values() if isinstance(x, torch.dtype)}
_CONSTANTS = {"None": None, "True": True, "False": False, **_DTYPES}
_MARK = torch.int8  # the dtype of the last result, if that only says which others are None

_Tuple = tuple[object, ...]
_Records = dict[str, type[_Tuple]]  # by the name of their class


class Packed(NamedTuple):
    tensors: list[Tensor]
    ints: list[int | torch.SymInt]
    floats: list[float]
    words: list[str]


def pack(args: Sequence[object], kwargs: Mapping[str, object]) -> Packed:
    packed = Packed([], [], [], [])
    _add((args,), packed)
    for item in kwargs.items():
        _add(item, packed)
    return packed


def _add(values: Iterable[object], packed: Packed) -> None:
    tensors, ints, floats, words = packed
    for value in values:
        if value is None:
            words.append("None")
        elif isinstance(value, (tuple, list)):
            words.append("(")
            if len(value):
                _add(value, packed)
            words.append(")" + type(value).__name__)
        elif isinstance(value, Tensor):
            words.append("Tensor")
            tensors.append(value)
        elif isinstance(value, str):
            words.append("'" + value)
        elif isinstance(value, (bool, torch.dtype)):
            words.append(str(value))
        elif isinstance(value, (int, torch.SymInt)):
            words.append("int")
            ints.append(value)
        elif not isinstance(value, (float, torch.SymFloat)):
            raise TypeError(f"an op cannot take a {type(value).__name__}")
        # A 0 or 1 turns a term off. It is usually a default, which dynamic=True makes a symbol too.
        elif value == 0 or value == 1:
            words.append("float")
            floats.append(0.0 if value == 0 else 1.0)
        elif may_change(number := cast(float, value)):
            words.append(CHANGING)
            tensors.append(torch.ones((), dtype=torch.float64, device="cpu") * number)
        else:
            words.append("float")
            floats.append(number)


class Unpacker:
    """Puts the arguments of one layout together, at the cost of one step for each record.

    It lines up the tensors, ints, floats and constants. Each step adds a value made from those
    before it.
    """

    def __init__(self, layout: str, records: _Records) -> None:
        words = layout.split("|")
        leaves = [i for i, word in enumerate(words) if word[0] not in "()"]
        leaves.sort(key=lambda i: _LIST_OF.get(words[i], len(_LIST_OF)))
        constants = [words[i] for i in leaves if words[i] not in _LIST_OF]
        self._constants = [_CONSTANTS.get(word, word[1:]) for word in constants]
        self._steps: list[Callable[[list[object]], object]] = []
        open_tuples: list[list[int]] = [[]]  # the places of their fields in the line
        for i, word in enumerate(words):
            if word == "(":
                open_tuples.append([])
                continue
            place = len(leaves) + len(self._steps)
            if word[0] == ")":
                self._steps.append(_record_from(open_tuples.pop(), records.get(word[1:], tuple)))
            elif word == CHANGING:
                self._steps.append(_float_from(leaves.index(i)))
            else:
                place = leaves.index(i)
            open_tuples[-1].append(place)
        self._args, *pairs = open_tuples[0]
        self._keywords = {
            words[leaves[x]][1:]: y for x, y in zip(pairs[::2], pairs[1::2], strict=True)
        }

    def __call__(
        self, tensors: list[Tensor], ints: list[int], floats: list[float]
    ) -> tuple[_Tuple, dict[str, object]]:
        """The positional and the keyword arguments."""
        line: list[object] = [*tensors, *ints, *floats, *self._constants]
        for step in self._steps:
            line.append(step(line))
        return cast(_Tuple, line[self._args]), {name: line[i] for name, i in self._keywords.items()}


def _record_from(places: list[int], kind: type[_Tuple]) -> Callable[[list[object]], _Tuple]:
    return lambda line: tuple.__new__(kind, map(line.__getitem__, places))


def _float_from(place: int) -> Callable[[list[object]], float]:
    def read(line: list[object]) -> float:
        number = cast(Tensor, line[place])
        return (
            0.5 if _private.compiler.is_traced(number) else number.item()
        )  # no shape depends on it

    return read


def records_in(annotations: Iterable[object]) -> _Records:
    found: _Records = {}
    for annotation in annotations:
        if isinstance(annotation, type) and hasattr(annotation, "_fields"):
            found[annotation.__name__] = annotation
            found |= records_in(typing.get_type_hints(annotation).values())
        found |= records_in(typing.get_args(annotation))
    return found


def hollow_result(annotation: object) -> object:
    """A result of this type, with ``...`` for each tensor or None."""
    if isinstance(annotation, type) and hasattr(annotation, "_fields"):
        return annotation(*map(hollow_result, typing.get_type_hints(annotation).values()))
    if typing.get_origin(annotation) is tuple:
        return tuple(map(hollow_result, typing.get_args(annotation)))
    return ...


def pack_result(result: object, like: Tensor) -> list[Tensor]:
    """Its tensors. If it has Nones too, an empty tensor follows, whose shape has a bit for each."""
    if isinstance(result, Tensor):
        return [result]
    fields, found, nones = _fields_of((result,)), [], 0
    for i, field in enumerate(fields):
        if field is None:
            nones += 1 << i
        else:
            found.append(field)
    return [*found, like.new_empty((0, len(fields), nones), dtype=_MARK)] if nones else found


def _fields_of(results: Iterable[object]) -> list[Tensor | None]:
    fields: list[Tensor | None] = []
    for result in results:
        if result is None or isinstance(result, Tensor):
            fields.append(result)
        elif isinstance(result, tuple):
            fields += _fields_of(result)
    return fields


def unpack_result(hollow: object, found: list[Tensor]) -> object:
    if not isinstance(hollow, tuple):
        return found[0]
    rest = iter(found)
    if found[-1].dtype != _MARK:
        return filled(hollow, rest)
    count, nones = (int(size) for size in found[-1].shape[1:])
    return filled(hollow, iter([None if nones >> i & 1 else next(rest) for i in range(count)]))
