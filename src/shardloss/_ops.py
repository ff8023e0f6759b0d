"""Makes a typed function into one of ``torch.ops.shardloss``.

An op is opaque to torch.compile, and under LocalTensorMode it runs once per rank on plain tensors
and ints. `torch.library.custom_op` would do, but it takes no records, costs five times as much a
call and imports the compiler on first use.

Where the dispatcher would only call the function, it is called without the dispatcher.
"""

import functools
import typing
from collections.abc import Callable, Sequence
from typing import ParamSpec, Protocol, TypeVar, cast

import torch
from torch import Tensor

from shardloss import _private
from shardloss._packing import (
    CHANGING,
    Unpacker,
    hollow_result,
    pack,
    pack_result,
    records_in,
    unpack_result,
)

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_Op = Callable[..., list[Tensor]]

_library = torch.library.Library("shardloss", "FRAGMENT")
_ARGUMENTS = "Tensor[] tensors, SymInt[] ints, float[] floats, str layout"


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
    unpacker = functools.cache(functools.partial(Unpacker, records=records_in(hints.values())))
    result = hollow_result(hints["return"])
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
        if _private.compiler.is_eager() and _private.tensors.are_plain((*args, *kwargs.values())):
            with _private.tensors.as_inside_an_op():
                return body(*args, **kwargs)
        written, read = (args[:1], args[1:]) if shapes is None else ((), args)
        tensors, ints, floats, words = pack(read, kwargs)
        op = changing if CHANGING in words else usual
        found = op(*written, tensors, ints, floats, "|".join(words))
        return cast(_Result, None if shapes is None else unpack_result(result, found))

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


def _run(
    function: Callable[..., object],
    unpacker: Callable[[str], Unpacker],
    tensors: list[Tensor],
    ints: list[int],
    floats: list[float],
    layout: str,
) -> list[Tensor]:
    args, kwargs = unpacker(layout)(tensors, ints, floats)
    return pack_result(function(*args, **kwargs), like=tensors[0])


def _run_in_place(
    function: Callable[..., object],
    unpacker: Callable[[str], Unpacker],
    out: Tensor,
    tensors: list[Tensor],
    ints: list[int],
    floats: list[float],
    layout: str,
) -> None:
    args, kwargs = unpacker(layout)(tensors, ints, floats)
    function(out, *args, **kwargs)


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
        dims = [0 if _private.functorch.is_legacy_batched(x) else None for x in tensors]
        plain = [_private.functorch.without_legacy_batch(x) for x in tensors]
        results = each(len(plain[dims.index(0)]), plain, dims, *rest)
        return [_private.functorch.with_legacy_batch(x) for x in results]

    torch.library.register_vmap(f"shardloss::{name}", under_vmap, lib=_library)
    _library.impl(name, under_batched_gradients, _private.functorch.LEGACY_BATCHING)
