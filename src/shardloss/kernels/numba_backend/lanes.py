"""A vector of float32 lanes as a numba type, with loads, stores and arithmetic.

Explicit vectors, rather than LLVM's loop vectoriser, need no fast-math, which would drop NaN and
infinity. They also keep a row's summation order fixed, and let a loop write where it reads. LLVM
splits them into whatever registers the CPU has.
"""

import operator
from collections.abc import Callable, Sequence

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16
FLOAT32, BFLOAT16, FLOAT16 = 0, 1, 2  # how a row is stored
_Intrinsic = tuple[Signature, Callable[..., ir.Value]]  # its types, and what emits its code

_I8, _I16, _I32, _I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
_FLOATS, _WORDS, _SHORTS, _HALVES = (
    ir.VectorType(element, LANES) for element in (ir.FloatType(), _I32, _I16, ir.HalfType())
)


class _LanesType(types.Type):
    pass


lanes = _LanesType("float32_lanes")
register_model(_LanesType)(lambda manager, type_: models.PrimitiveModel(manager, type_, _FLOATS))


def _words(value: int) -> ir.Value:
    return ir.Constant(_WORDS, [value] * LANES)


def _broadcast(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    first = builder.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, _I32(0))
    return builder.shuffle_vector(first, first, _words(0))


def _lowering(emit: Callable[..., ir.Value]) -> Callable[..., ir.Value]:
    """Wrap ``emit(builder, *vectors)`` so that scalar arguments are broadcast."""

    def lower(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        vectors = [
            arg
            if type_ == lanes
            else _broadcast(builder, context.cast(builder, arg, type_, types.float32))
            for arg, type_ in zip(args, signature.args, strict=True)
        ]
        return emit(builder, *vectors)

    return lower


def _define_operator(function: Callable[..., object], instruction: str) -> None:
    type_callable(function)(lambda _: lambda a, b: lanes if lanes in (a, b) else None)
    lower = _lowering(lambda builder, a, b: getattr(builder, instruction)(a, b))
    for operands in ((lanes, lanes), (lanes, types.Number), (types.Number, lanes)):
        lower_builtin(function, *operands)(lower)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


def _call(builder: ir.IRBuilder, name: str, returns: ir.Type, *args: ir.Value) -> ir.Value:
    signature = ir.FunctionType(returns, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _fold(
    builder: ir.IRBuilder, vector: ir.Value, combine: Callable[[ir.Value, ir.Value], ir.Value]
) -> ir.Value:
    step = LANES // 2
    while step:
        order = ir.Constant(_WORDS, [lane ^ step for lane in range(LANES)])
        vector = combine(vector, builder.shuffle_vector(vector, vector, order))
        step //= 2
    return builder.extract_element(vector, _I32(0))


def _larger(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@intrinsic
def splat(_: object, value: types.Type) -> _Intrinsic:
    return lanes(value), _lowering(lambda _, vector: vector)


@intrinsic
def first(_: object, x: types.Type) -> _Intrinsic:
    return types.float32(x), _lowering(lambda builder, x: builder.extract_element(x, _I32(0)))


@intrinsic
def total(_: object, x: types.Type) -> _Intrinsic:
    return types.float32(x), _lowering(lambda builder, x: _fold(builder, x, builder.fadd))


@intrinsic
def largest(_: object, x: types.Type) -> _Intrinsic:
    emit = _lowering(lambda builder, x: _fold(builder, x, lambda a, b: _larger(builder, a, b)))
    return types.float32(x), emit


@intrinsic
def larger(_: object, a: types.Type, b: types.Type) -> _Intrinsic:
    """The larger in each lane, or `b` if either is NaN."""
    return lanes(a, b), _lowering(_larger)


@intrinsic
def fma(_: object, a: types.Type, b: types.Type, c: types.Type) -> _Intrinsic:
    """``a * b + c``."""
    name = f"llvm.fmuladd.v{LANES}f32"
    return lanes(a, b, c), _lowering(lambda builder, *args: _call(builder, name, _FLOATS, *args))


@intrinsic
def copysign(_: object, size: types.Type, sign: types.Type) -> _Intrinsic:
    name = f"llvm.copysign.v{LANES}f32"
    return lanes(size, sign), _lowering(lambda builder, *args: _call(builder, name, _FLOATS, *args))


@intrinsic
def zero_with(_: object, guard: types.Type, x: types.Type) -> _Intrinsic:
    """`x`, but zero in the lanes where `guard` is."""

    def emit(builder: ir.IRBuilder, guard: ir.Value, x: ir.Value) -> ir.Value:
        return builder.select(builder.fcmp_ordered("==", guard, _FLOATS(None)), _FLOATS(None), x)

    return lanes(guard, x), _lowering(emit)


@intrinsic
def if_positive(_: object, test: types.Type, then: types.Type, otherwise: types.Type) -> _Intrinsic:
    def emit(
        builder: ir.IRBuilder, test: ir.Value, then: ir.Value, otherwise: ir.Value
    ) -> ir.Value:
        return builder.select(builder.fcmp_ordered(">", test, _FLOATS(None)), then, otherwise)

    return lanes(test, then, otherwise), _lowering(emit)


@intrinsic
def first_at_least(_: object, x: types.Type, value: types.Type) -> _Intrinsic:
    """The lowest lane that holds `value` or more, or `LANES`."""

    def emit(builder: ir.IRBuilder, x: ir.Value, value: ir.Value) -> ir.Value:
        bits = builder.bitcast(builder.fcmp_ordered(">=", x, value), ir.IntType(LANES))
        return builder.zext(builder.cttz(bits, cgutils.false_bit), _I64)

    return types.int64(x, value), _lowering(emit)


@intrinsic
def low_bits_as_exponent(_: object, x: types.Type) -> _Intrinsic:
    def emit(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
        return builder.bitcast(builder.shl(builder.bitcast(x, _WORDS), _words(23)), _FLOATS)

    return lanes(x), _lowering(emit)


@intrinsic
def nearest_exponent(_: object, x: types.Type) -> _Intrinsic:
    """The ``n`` that puts a positive ``x / 2**n`` between ``sqrt(1/2)`` and ``sqrt(2)``."""

    def emit(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
        above_root_half = builder.sub(builder.bitcast(x, _WORDS), _words(0x3F3504F3))
        return builder.sitofp(builder.ashr(above_root_half, _words(23)), _FLOATS)

    return lanes(x), _lowering(emit)


@intrinsic
def keep_first(_: object, x: types.Type, count: types.Type, fill: types.Type) -> _Intrinsic:
    """The first `count` lanes of `x`, then `fill`."""

    def lower(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        count = _broadcast(builder, builder.trunc(args[1], _I32))
        kept = builder.icmp_signed("<", ir.Constant(_WORDS, list(range(LANES))), count)
        return builder.select(kept, args[0], _broadcast(builder, args[2]))

    return lanes(x, types.int64, types.float32), lower


def _decode(builder: ir.IRBuilder, raw: ir.Value, storage: int) -> ir.Value:
    if storage == BFLOAT16:
        return builder.bitcast(builder.shl(builder.zext(raw, _WORDS), _words(16)), _FLOATS)
    return builder.fpext(builder.bitcast(raw, _HALVES), _FLOATS) if storage == FLOAT16 else raw


def _encode(builder: ir.IRBuilder, x: ir.Value, storage: int) -> ir.Value:
    if storage != BFLOAT16:
        return builder.bitcast(builder.fptrunc(x, _HALVES), _SHORTS) if storage == FLOAT16 else x
    bits = builder.bitcast(x, _WORDS)
    odd = builder.and_(builder.lshr(bits, _words(16)), _words(1))
    rounded = builder.add(builder.add(bits, odd), _words(0x7FFF))  # to nearest, ties to even
    # Rounding could carry a NaN's payload into its sign, which would make it a zero.
    rounded = builder.or_(rounded, builder.sext(builder.fcmp_unordered("uno", x, x), _WORDS))
    return builder.trunc(builder.lshr(rounded, _words(16)), _SHORTS)


def _for_each_storage(
    builder: ir.IRBuilder, row: ir.Value, column: ir.Value, emit: Callable[..., None]
) -> None:
    """Branch on the storage of `row`, an ``(address, storage)`` pair; emit an access in each."""
    address, storage = cgutils.unpack_tuple(builder, row, 2)
    for case, vector in ((FLOAT32, _FLOATS), (BFLOAT16, _SHORTS), (FLOAT16, _SHORTS)):
        with builder.if_then(builder.icmp_signed("==", storage, _I64(case))):
            base = builder.inttoptr(address, vector.element.as_pointer())
            emit(case, vector, builder.gep(base, [column]))


def _copy(
    builder: ir.IRBuilder, to: ir.Value, source: ir.Value, count: ir.Value, vector: ir.Value
) -> None:
    to, source = (builder.bitcast(p, vector.element.as_pointer()) for p in (to, source))
    with cgutils.for_range(builder, count) as loop:
        builder.store(
            builder.load(builder.gep(source, [loop.index])), builder.gep(to, [loop.index])
        )


_ROW = types.UniTuple(types.int64, 2)


@intrinsic
def load(_: object, row: types.Type, column: types.Type, count: types.Type) -> _Intrinsic:
    """Lanes from `column` on. Only the first `count` are read; the rest are zero."""

    def lower(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        result = cgutils.alloca_once_value(builder, _FLOATS(None))

        def emit(storage: int, vector: ir.Value, pointer: ir.Value) -> None:
            whole = builder.icmp_signed(">=", args[2], _I64(LANES))
            with builder.if_else(whole, likely=True) as (full, partial):
                with full:
                    raw = builder.load(builder.bitcast(pointer, vector.as_pointer()), align=1)
                    builder.store(_decode(builder, raw, storage), result)
                with partial:
                    slot = cgutils.alloca_once_value(builder, vector(None))
                    _copy(builder, slot, pointer, args[2], vector)
                    builder.store(_decode(builder, builder.load(slot), storage), result)

        _for_each_storage(builder, args[0], args[1], emit)
        return builder.load(result)

    return lanes(_ROW, types.int64, types.int64), lower


@intrinsic
def store(
    _: object, row: types.Type, column: types.Type, count: types.Type, x: types.Type
) -> _Intrinsic:
    """Write the first `count` lanes of `x` from `column` on."""

    def lower(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        def emit(storage: int, vector: ir.Value, pointer: ir.Value) -> None:
            raw = _encode(builder, args[3], storage)
            whole = builder.icmp_signed(">=", args[2], _I64(LANES))
            with builder.if_else(whole, likely=True) as (full, partial):
                with full:
                    builder.store(raw, builder.bitcast(pointer, vector.as_pointer()), align=1)
                with partial:
                    _copy(
                        builder, pointer, cgutils.alloca_once_value(builder, raw), args[2], vector
                    )

        _for_each_storage(builder, args[0], args[1], emit)
        return context.get_dummy_value()

    return types.none(_ROW, types.int64, types.int64, lanes), lower


@intrinsic
def load_bfloat16_pairs(_: object, address: types.Type) -> _Intrinsic:
    """The even and the odd of ``2 * LANES`` columns. Unlike `load`, this needs no shuffle."""

    def lower(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        words = builder.load(builder.inttoptr(args[0], _WORDS.as_pointer()), align=1)
        halves = builder.shl(words, _words(16)), builder.and_(words, _words(-(2**16)))
        vectors = [builder.bitcast(half, _FLOATS) for half in halves]
        return context.make_tuple(builder, signature.return_type, vectors)

    return types.UniTuple(lanes, 2)(types.int64), lower


@intrinsic
def store_bfloat16_pairs(
    _: object, address: types.Type, even: types.Type, odd: types.Type
) -> _Intrinsic:
    """The reverse, for numbers that are not NaN. A tie is rounded away from zero."""

    def lower(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        low, high = (builder.add(builder.bitcast(x, _WORDS), _words(2**15)) for x in args[1:])
        words = builder.or_(builder.lshr(low, _words(16)), builder.and_(high, _words(-(2**16))))
        builder.store(words, builder.inttoptr(args[0], _WORDS.as_pointer()), align=1)
        return context.get_dummy_value()

    return types.none(types.int64, lanes, lanes), lower


@intrinsic
def prefetch_line(_: object, address: types.Type) -> _Intrinsic:
    """Start to bring `address` into the second-level cache. ir.Value address is safe."""

    def lower(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        pointer = builder.inttoptr(args[0], _I8.as_pointer())
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, _I32(0), _I32(2), _I32(1))
        return context.get_dummy_value()

    return types.none(types.int64), lower
