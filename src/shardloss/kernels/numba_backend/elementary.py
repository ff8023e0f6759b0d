"""exp, tanh and log on lanes. libm's versions take one number at a time.

All three pass NaN through, and are good to a few float32 ulps. The polynomials are minimax fits.
"""

import math

import numpy as np

from shardloss.kernels.numba_backend.jit import inlined
from shardloss.kernels.numba_backend.lanes import (
    copysign,
    first,
    fma,
    if_positive,
    larger,
    low_bits_as_exponent,
    nearest_exponent,
)
from shardloss.kernels.numba_backend.values import Lanes, Number

LN2 = math.log(2)
LOG2E = 1 / LN2
# Adding this rounds to an integer, and leaves it in the low bits with float32's exponent bias.
_ROUND = 1.5 * 2**23 + 127
_SMALLEST = 2.0**-126


@inlined
def _split(x: Lanes, rate: Number, offset: float) -> tuple[Lanes, Lanes]:
    """``x * rate - offset`` as ``2**n`` and a fraction. Underflow gives exactly 0."""
    x = larger((offset - 127.0) / rate, x)
    shifted = fma(x, rate, _ROUND - offset)
    return low_bits_as_exponent(shifted), fma(x, rate, (_ROUND - offset) - shifted)


@inlined
def exp2_factors(x: Lanes, rate: Number, offset: float, times: Number) -> tuple[Lanes, Lanes]:
    """Two factors of ``times * 2**(x * rate - offset)``, for a power under 128.

    `rate` is a positive number and `offset` a whole one. The loops that use this are bound by
    arithmetic. `offset` and `times` fold into constants, and a caller that adds can multiply the
    factors for free.
    """
    power, f = _split(x, rate, offset)
    series = fma(fma(f, 1.32647272e-3 * times, 9.67151281e-3 * times), f, 5.55073374e-2 * times)
    return power, fma(fma(fma(series, f, 0.240222421 * times), f, 0.693146978 * times), f, times)


@inlined
def centring(centre: Number, rate: Number) -> tuple[float, float, bool | np.bool_]:
    """The `offset` and `times` that stand for ``x - centre``, and whether there are any.

    This keeps its precision only on a CPU whose `fma` rounds once, after it subtracts.
    """
    rate, above_one = np.float32(rate), np.float32(1 + 2**-23)
    rounds_once = first(fma(rate, above_one, -(rate * above_one))) != 0
    exponent = np.float64(centre) * rate
    offset = np.rint(exponent)
    return offset, 2.0 ** (offset - exponent), rounds_once and abs(exponent) < 2**20


@inlined
def exp2(x: Lanes, rate: Number, times: Number) -> Lanes:
    power, series = exp2_factors(x, rate, 0.0, times)
    return power * series


@inlined
def exp(x: Lanes) -> Lanes:
    return exp2(x, LOG2E, 1.0)


@inlined
def _exp2_and_less_one(x: Lanes, rate: float) -> tuple[Lanes, Lanes]:
    """``2**(x * rate)``, and that less 1, formed without cancellation."""
    power, f = _split(x, rate, 0.0)
    series = fma(fma(fma(f, 1.54035127e-4, 1.33907356e-3), f, 9.61823749e-3), f, 5.55035743e-2)
    series = fma(fma(series, f, 0.240226498), f, 0.693147188) * f
    return fma(power, series, power), fma(power, series, power - 1.0)


@inlined
def tanh(x: Lanes) -> Lanes:
    # Through exp(-2|x|) - 1, since softcaps mostly see small x.
    expm1 = _exp2_and_less_one(copysign(x, -1.0), 2 * LOG2E)[1]
    return copysign(expm1 / (expm1 + 2.0), x)


@inlined
def log_blend(x: Lanes, share: Lanes, rest: Lanes) -> Lanes:
    """``log(share * exp(x) + rest)``, for ``x <= 0`` and positive weights that add up to 1."""
    power, less_one = _exp2_and_less_one(x, LOG2E)
    blend = larger(_SMALLEST, fma(power, share, rest))
    n = nearest_exponent(blend)
    mantissa = blend * low_bits_as_exponent(_ROUND - n)
    # Near 1, the blend has rounded away the digits that its log is made of.
    s = if_positive(0.0 - n, mantissa - 1.0, less_one * share) / (mantissa + 1.0)
    s2 = s * s
    atanh = s * fma(fma(fma(fma(s2, 1 / 9, 1 / 7), s2, 1 / 5), s2, 1 / 3), s2, 1.0)
    return fma(n, LN2, atanh + atanh)
