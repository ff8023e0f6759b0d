"""Float32 functions, built from operations that every GPU and the interpreter have."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
MINUS_INFINITY = tl.constexpr(float("-inf"))
# An exponent whose power is zero. Clamping to it turns ``0 * -inf`` into 0.
UNDERFLOW = tl.constexpr(-200.0)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * LOG2_E)


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    series = tl.fma(x, 1.0 / 9, 1.0)
    for order in tl.static_range(8, 1, -1):
        series = tl.fma(x * (1.0 / order), series, 1.0)
    return tl.where(tl.abs(x) < 0.5, x * series, exp(x) - 1.0)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Within a few units in the last place. The hardware's tanh has only 11 good bits."""
    size, square = tl.abs(x), x * x
    # A least-squares fit for small x, where the formula below cancels.
    series = tl.fma(square, -0.00569193578, 0.0206262487)
    series = tl.fma(square, series, -0.0537353061)
    series = tl.fma(square, series, 0.133313812)
    series = tl.fma(square, series, -0.333332792)
    large = tl.fma(1.0 / (tl.exp2(size * (2 * LOG2_E)) + 1.0), -2.0, 1.0)
    return tl.where(size < 0.625, tl.fma(x * square, series, x), tl.where(x < 0, -large, large))


@triton.jit
def capped(x: tl.tensor, softcap: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """``y``, and its derivative in ``x``."""
    if softcap is None:
        return x, 1.0
    else:
        unit = tanh(x * tl.div_rn(1.0, softcap))
        return unit * softcap, tl.fma(-unit, unit, 1.0)


@triton.jit
def product(weight: tl.tensor, value: tl.tensor) -> tl.tensor:
    """``weight * value``, but zero wherever `weight` is."""
    return tl.where(weight == 0, 0.0, weight * value)
