"""Float32 functions, built from operations that every GPU and the interpreter have."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
MINUS_INFINITY = tl.constexpr(float("-inf"))
LOWEST = tl.constexpr(-3.4028234663852886e38)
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
def log1p(x: tl.tensor) -> tl.tensor:
    """For ``x >= 0``. The second term is what rounding ``1 + x`` lost."""
    total = 1.0 + x
    return tl.log(total) + (x - (total - 1.0)) / total


@triton.jit
def add_log1p(base: tl.tensor, x: tl.tensor) -> tl.tensor:
    """``base + log(1 + x)`` for `x` from 0 to 1, by a minimax fit that is within 1e-8."""
    series = tl.fma(x, 0.004340493120253086, -0.02574624866247177)
    series = tl.fma(x, series, 0.07173192501068115)
    series = tl.fma(x, series, -0.13072124123573303)
    series = tl.fma(x, series, 0.18803466856479645)
    series = tl.fma(x, series, -0.2475740909576416)
    series = tl.fma(x, series, 0.3330705165863037)
    series = tl.fma(x, series, -0.4999888241291046)
    return tl.fma(x, tl.fma(x, series, 1.0), base)


@triton.jit
def capped(x: tl.tensor, softcap: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """``y``, and its derivative in ``x``. The hardware's tanh has only 11 good bits.

    tanh is ``sinh / sqrt(1 + sinh**2)``, which forgives an error in a large sinh. So one minimax
    fit of sinh serves every `x`, and gives tanh within two units in the last place.
    """
    if softcap is None:
        return x, 1.0
    else:
        u = tl.clamp(x * tl.div_rn(1.0, softcap), -30.0, 30.0, tl.PropagateNan.ALL)
        square = u * u
        series = tl.fma(square, 3.3862367132542204e-08, 2.6242485091643175e-06)
        series = tl.fma(square, series, 0.00019911356503143907)
        series = tl.fma(square, series, 0.008332055993378162)
        series = tl.fma(square, series, 0.16666725277900696)
        sinh = u * tl.fma(square, series, 1.0)
        sech = tl.rsqrt(tl.fma(sinh, sinh, 1.0))
        return sinh * sech * softcap, sech * sech


@triton.jit
def product(weight: tl.tensor, value: tl.tensor) -> tl.tensor:
    """``weight * value``, but zero wherever `weight` is."""
    return tl.where(weight == 0, 0.0, weight * value)
