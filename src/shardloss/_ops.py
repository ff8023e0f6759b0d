"""Registration of ``torch.ops.shardloss``, and the flat arguments that ops and autograd need.

An op is opaque to torch.compile, and under LocalTensorMode it runs once per rank on plain tensors
and ints. `torch.library.custom_op` would do, but it takes no records, costs five times as much a
call and imports the compiler on first use.
"""

import functools
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardloss._checks import may_change

_Function = Callable[..., Any]
_library = torch.library.Library("shardloss", "FRAGMENT")

_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor?",
    Tensor | None: "Tensor?",
    Sequence[Tensor]: "Tensor[]",
    Sequence[Tensor | None]: "Tensor?[]",
    int: "SymInt",
    int | None: "SymInt?",
    float: "float",
    float | None: "float?",
    Sequence[float]: "float[]",
    bool: "bool",
    Sequence[bool]: "bool[]",
    str: "str",
    torch.dtype: "ScalarType",
}
# For a type that no schema has: how to write it as a string, and how to read that back.
Spellings = Mapping[Any, tuple[Callable[[Any], str], Callable[[str], Any]]]
# Stands for None among an op's results: vmap and `torch.jit.trace` take only tensors.
_PLACEHOLDER = torch.int8


class FlatArguments:
    """Arguments with each record, which is a NamedTuple, replaced by its fields.

    The annotations decide the order, so no code counts positions. A field is named like
    ``request_soft_probs``.
    """

    def __init__(
        self, parameters: Mapping[str, Any], spellings: Spellings | None = None, nones: bool = False
    ) -> None:
        """With `nones`, the flat form returns placeholders where the other returns None."""
        self.names: list[str] = []
        self.types: list[Any] = []
        self._records: list[tuple[int, int, Any]] = []  # first place, field count and class
        self._spelled: list[tuple[int, Any, Any]] = []
        self._nones = nones
        self._add("", parameters, spellings or {})

    def _add(self, prefix: str, parameters: Mapping[str, Any], spellings: Spellings) -> None:
        for name, kind in parameters.items():
            if hasattr(kind, "_fields"):
                self._records.append((len(self.names), len(kind._fields), kind))
                self._add(f"{prefix}{name}_", typing.get_type_hints(kind), spellings)
                continue
            if kind in spellings:
                self._spelled.append((len(self.names), *spellings[kind]))
            self.names.append(prefix + name)
            self.types.append(str if kind in spellings else kind)

    def call_flat(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call `function`, which takes the flat form of these `arguments`."""
        flat = list(arguments)
        for first, _, _ in self._records:
            flat[first : first + 1] = flat[first]
        for place, write, _ in self._spelled:
            flat[place] = write(flat[place])
        if not self._nones:
            return function(*flat)
        results = []
        for result in function(*flat):
            results.append(None if result.dtype == _PLACEHOLDER else result)
        return results

    def call_with_records(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The reverse."""
        flat = list(arguments)
        for place, _, read in self._spelled:
            flat[place] = read(flat[place])
        for first, count, kind in reversed(self._records):
            flat[first : first + count] = [kind(*flat[first : first + count])]
        if not self._nones:
            return function(*flat)
        results = list(function(*flat))
        for place, result in enumerate(results):
            if result is None:
                results[place] = results[0].new_empty(0, dtype=_PLACEHOLDER)
        return tuple(results)


def parameters_of(function: Callable[..., Any]) -> dict[str, Any]:
    return {k: v for k, v in typing.get_type_hints(function).items() if k != "return"}


def define(
    name: str,
    body: Callable[..., Any],
    shapes: Callable[..., Any],
    *,
    results: int = 1,
    parameters: Mapping[str, Any] | None = None,
    spellings: Spellings | None = None,
) -> Callable[..., Any]:
    """`body` as an op for all devices, with no autograd formula. `shapes` runs on fake tensors.

    It takes `parameters`, by default those of `body`, and returns `results` tensors. If it takes
    records, all but the first may be None. An op that returns nothing writes to its first argument.
    """
    parameters = parameters or parameters_of(body)
    arguments = FlatArguments(parameters, spellings, nones=results > 1)
    types = [_SCHEMA_TYPES[kind] for kind in arguments.types]
    types[0] = types[0] if results else "Tensor(a!)"
    listed = ", ".join(f"{kind} {each}" for kind, each in zip(types, arguments.names, strict=True))
    returned = ", ".join(["Tensor"] * results)
    has_records = len(arguments.names) > len(parameters)
    if has_records:
        body, shapes = (functools.partial(arguments.call_with_records, f) for f in (body, shapes))
    op = _register(name, f"({listed}) -> ({returned})", body, shapes)
    floats = tuple(place for place, kind in enumerate(types) if kind in ("float", "float?"))
    if floats:
        twin = _register(
            f"{name}.changing",
            f"({listed}, Tensor?[] numbers) -> ({returned})",
            functools.partial(_with_numbers, body, floats),
            lambda *flat: shapes(*flat[:-1]),
            torch.Tag.cudagraph_unsafe,  # a replay would not read the numbers again
        )
        op = functools.partial(_call_either, op, twin, floats)
    return functools.partial(arguments.call_flat, op) if has_records else op


def _register(
    name: str, schema: str, body: _Function, shapes: _Function, *tags: torch.Tag
) -> _Function:
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    _library.impl(name, body, "CompositeExplicitAutograd")
    torch.library.register_fake(f"shardloss::{name}", shapes, lib=_library)
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.shardloss, packet), overload or "default")  # type: ignore[no-any-return]


def _call_either(op: _Function, twin: _Function, floats: tuple[int, ...], *flat: Any) -> Any:
    """A compiler makes a graph for each value of an op's float. So one that changes between steps
    goes to the op's `twin` in a tensor on the host, and any other positive number holds its place.
    """
    if not torch.compiler.is_compiling():
        return op(*flat)
    fixed, numbers = list(flat), []
    for place in floats:
        number = flat[place]
        # A 0 or 1 turns a term off. It is usually a default, which dynamic=True makes a symbol too.
        changes = number is not None and may_change(number) and number != 0 and number != 1
        one = torch.ones((), dtype=torch.float64, device="cpu") if changes else None
        numbers.append(None if one is None else one * number)
        fixed[place] = 1.0 if changes else number
    return op(*flat) if all([x is None for x in numbers]) else twin(*fixed, numbers)  # noqa: C419


def _with_numbers(body: _Function, floats: tuple[int, ...], *arguments: Any) -> Any:
    *flat, numbers = arguments
    for place, number in zip(floats, numbers, strict=True):
        if number is not None:
            flat[place] = number.item()
    return body(*flat)
