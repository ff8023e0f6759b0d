"""Makes a typed function into one of ``torch.ops.shardloss``.

An op is opaque to torch.compile, and under LocalTensorMode it runs once per rank on plain tensors
and ints. `torch.library.custom_op` would do, but it takes no records, costs five times as much a
call and imports the compiler on first use.

Every op has the same schema. Its arguments cross as one list of tensors, one of ints and one of
floats, with a *layout* that says how to put them together again. So a record may gain any number
of fields, and may be of one type or another.
"""

import functools
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, ParamSpec, Protocol, TypeVar, cast

import torch
from torch import Tensor

from shardloss import _private
from shardloss._checks import may_change
from shardloss._records import filled

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_Op = Callable[..., list[Tensor]]
_Records = Mapping[str, type[tuple[object, ...]]]  # by the name of their class

_library = torch.library.Library("shardloss", "FRAGMENT")
_ARGUMENTS = "Tensor[] tensors, SymInt[] ints, float[] floats, str layout"
_DTYPES = {str(x): x for x in vars(torch).values() if isinstance(x, torch.dtype)}
_CONSTANTS = {"None": None, "True": True, "False": False, **_DTYPES}
_ORDER = {"Tensor": 0, "changing": 0, "int": 1, "float": 2}  # of the lists that hold them
_MARK = torch.int8  # the dtype of the result that says which others are None


def define(
    name: str, body: Callable[_Parameters, _Result], shapes: Callable[..., _Result] | None = None
) -> Callable[_Parameters, _Result]:
    """`body` as an op for all devices, with no autograd formula.

    `shapes` runs in its place on fake tensors, with the same arguments. These may be tensors,
    numbers, strings, dtypes, None, and sequences and records of them. The result is a tensor, or
    a tuple or record of tensors and Nones. An op with no `shapes` has no result either, and writes
    to its first argument, which must be given by position.
    """
    hints = typing.get_type_hints(body)
    unpacker = functools.cache(functools.partial(_Unpacker, records=_records_in(hints.values())))
    result = (_hollow(hints["return"]),)
    real: Callable[..., object]
    fake: Callable[..., object]
    if shapes is None:
        schema = f"(Tensor(a!) out, {_ARGUMENTS}) -> ()"
        real, fake = functools.partial(_run_in_place, body, unpacker), lambda *_: None
    else:
        schema = f"({_ARGUMENTS}) -> Tensor[]"
        real, fake = (functools.partial(_run, function, unpacker) for function in (body, shapes))
    usual = _register(name, schema, real, fake)
    # The replay of a CUDA graph would not read a float from the host again.
    changing = _register(f"{name}.changing", schema, real, fake, torch.Tag.cudagraph_unsafe)
    if shapes is not None:
        _register_batching(name, usual)

    def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        written, read = (args[:1], args[1:]) if shapes is None else ((), args)
        packed = _Packed([], [], [], [])
        _pack((read, tuple(kwargs.keys()), tuple(kwargs.values())), packed)
        op = changing if "changing" in packed.words else usual
        found = op(*written, packed.tensors, packed.ints, packed.floats, "|".join(packed.words))
        if shapes is None:
            return cast(_Result, None)
        return cast(_Result, filled(result, iter(_with_nones(found)))[0])

    return call


def _register(
    name: str,
    schema: str,
    real: Callable[..., object],
    fake: Callable[..., object],
    *tags: torch.Tag,
) -> _Op:
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"shardloss::{name}", fake, lib=_library)
    packet, _, overload = name.partition(".")
    op: _Op = getattr(getattr(torch.ops.shardloss, packet), overload or "default")
    return op


def _records_in(annotations: Iterable[object]) -> dict[str, type[tuple[object, ...]]]:
    found: dict[str, type[tuple[object, ...]]] = {}
    for annotation in annotations:
        if isinstance(annotation, type) and hasattr(annotation, "_fields"):
            found[annotation.__name__] = annotation
            found |= _records_in(typing.get_type_hints(annotation).values())
        found |= _records_in(typing.get_args(annotation))
    return found


def _hollow(annotation: object) -> object:
    """A result of this type, with ``...`` for each tensor or None."""
    if isinstance(annotation, type) and hasattr(annotation, "_fields"):
        return annotation(*map(_hollow, typing.get_type_hints(annotation).values()))
    if typing.get_origin(annotation) is tuple:
        return tuple(map(_hollow, typing.get_args(annotation)))
    return ...


# The caller's side


class _Packed(NamedTuple):
    tensors: list[Tensor]
    ints: list[int | torch.SymInt]
    floats: list[float]
    words: list[str]  # of the layout


def _pack(values: Iterable[object], packed: _Packed) -> None:
    tensors, ints, floats, words = packed
    for value in values:
        if value is None:
            words.append("None")
        elif isinstance(value, Tensor):
            words.append("Tensor")
            tensors.append(value)
        elif isinstance(value, (tuple, list)):
            words.append("(")
            _pack(value, packed)
            words.append(")" + type(value).__name__)
        elif isinstance(value, str):
            words.append("'" + value)
        elif isinstance(value, (bool, torch.dtype)):
            words.append(str(value))
        elif isinstance(value, (int, torch.SymInt)):
            words.append("int")
            ints.append(value)
        # A 0 or 1 turns a term off. It is usually a default, which dynamic=True makes a symbol too.
        elif (number := cast(float, value)) == 0 or number == 1:
            words.append("float")
            floats.append(0.0 if number == 0 else 1.0)
        elif may_change(number):  # a compiler would make a graph for each value of an op's float
            words.append("changing")
            tensors.append(torch.ones((), dtype=torch.float64, device="cpu") * number)
        else:
            words.append("float")
            floats.append(number)


def _with_nones(found: list[Tensor]) -> Sequence[Tensor | None]:
    if found[-1].dtype != _MARK:
        return found
    (_, count, nones), rest = found[-1].shape, iter(found)
    return [None if int(nones) >> i & 1 else next(rest) for i in range(int(count))]


# The op's side

_Step = Callable[[list[object]], object]


class _Unpacker:
    """Puts the arguments of one layout together, at the cost of one call for each record.

    It lines up the tensors, ints, floats and constants. Each step then adds a record made of those.
    """

    def __init__(self, layout: str, records: _Records) -> None:
        words = layout.split("|")
        leaves = [(i, _ORDER.get(x, len(_ORDER))) for i, x in enumerate(words) if x[0] not in "()"]
        places = {i: place for place, (i, _) in enumerate(sorted(leaves, key=lambda x: x[1]))}
        self._constants = [
            _CONSTANTS.get(words[i], words[i][1:]) for i in places if words[i] not in _ORDER
        ]
        self._steps: list[_Step] = []
        open_records: list[list[int]] = [[]]
        for i, word in enumerate(words):
            if word == "(":
                open_records.append([])
                continue
            if word[0] == ")":
                self._steps.append(_step(records.get(word[1:], tuple), open_records.pop()))
            elif word == "changing":
                self._steps.append(functools.partial(_read_float, places[i]))
            else:
                open_records[-1].append(places[i])
                continue
            open_records[-1].append(len(places) + len(self._steps) - 1)
        self._last = open_records[0]

    def __call__(
        self, tensors: list[Tensor], ints: list[int], floats: list[float]
    ) -> tuple[Sequence[object], dict[str, object]]:
        """The positional and the keyword arguments."""
        values: list[object] = [*tensors, *ints, *floats, *self._constants]
        for step in self._steps:
            values.append(step(values))
        args, names, others = cast(list[Sequence[str]], [values[i] for i in self._last])
        return args, dict(zip(names, others, strict=True))


def _step(kind: type[tuple[object, ...]], places: list[int]) -> _Step:
    return lambda values: tuple.__new__(kind, map(values.__getitem__, places))


def _read_float(place: int, values: list[object]) -> float:
    number = cast(Tensor, values[place])
    return 0.5 if _private.is_traced(number) else number.item()  # no shape depends on it


def _run(
    function: Callable[..., object],
    unpacker: Callable[[str], _Unpacker],
    tensors: list[Tensor],
    ints: list[int],
    floats: list[float],
    layout: str,
) -> list[Tensor]:
    """The results that are not None. If any is, an empty tensor follows, whose shape says which."""
    args, kwargs = unpacker(layout)(tensors, ints, floats)
    fields = _flattened((function(*args, **kwargs),))
    found = [x for x in fields if x is not None]
    if len(found) == len(fields):
        return found
    nones = sum([1 << i for i, x in enumerate(fields) if x is None])
    return [*found, tensors[0].new_empty((0, len(fields), nones), dtype=_MARK)]


def _run_in_place(
    function: Callable[..., object],
    unpacker: Callable[[str], _Unpacker],
    out: Tensor,
    tensors: list[Tensor],
    ints: list[int],
    floats: list[float],
    layout: str,
) -> None:
    args, kwargs = unpacker(layout)(tensors, ints, floats)
    function(out, *args, **kwargs)


def _flattened(results: Iterable[object]) -> list[Tensor | None]:
    flat: list[Tensor | None] = []
    for result in results:
        if result is None or isinstance(result, Tensor):
            flat.append(result)
        elif isinstance(result, tuple):
            flat += _flattened(result)
    return flat


# vmap


class _Batch(Protocol):
    batch_size: int


def _register_batching(name: str, op: _Op) -> None:
    """It runs once for each element, as by torch's own fallback, which cannot see into a list."""

    def each(
        size: int, tensors: Sequence[Tensor], dims: Sequence[int | None], *rest: object
    ) -> list[Tensor]:
        pairs = list(zip(tensors, dims, strict=True))
        runs = [
            op([x if dim is None else x.select(dim, i) for x, dim in pairs], *rest)
            for i in range(size)
        ]
        return [torch.stack(parts) for parts in zip(*runs, strict=True)]

    def under_vmap(
        batch: _Batch, dims: Sequence[Sequence[int | None]], tensors: list[Tensor], *rest: object
    ) -> tuple[list[Tensor], list[int]]:
        results = each(batch.batch_size, tensors, dims[0], *rest)
        return results, [0] * len(results)

    def under_batched_gradients(tensors: list[Tensor], *rest: object) -> list[Tensor]:
        dims = [0 if _private.is_legacy_batched(x) else None for x in tensors]
        plain = [_private.without_legacy_batch(x) for x in tensors]
        results = each(len(plain[dims.index(0)]), plain, dims, *rest)
        return [_private.with_legacy_batch(x) for x in results]

    torch.library.register_vmap(f"shardloss::{name}", under_vmap, lib=_library)
    _library.impl(name, under_batched_gradients, _private.LEGACY_BATCHING)
