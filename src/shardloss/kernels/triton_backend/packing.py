"""Packed logits, whose format `shardloss.kernels.contract.Logits` gives."""

import triton
import triton.language as tl

from shardloss.kernels import contract

_HEIGHT_UNIT = tl.constexpr(contract.HEIGHT_UNIT)
_LEAST_HEIGHT = tl.constexpr(contract.LEAST_HEIGHT)
_LOWEST_GAP = tl.constexpr(contract.LOWEST_GAP)


@triton.jit
def pack(transformed: tl.tuple, gap: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    """`transformed` is as `capped` gives it."""
    if softcap is None:
        return gap.to(tl.float16)
    else:
        y, slope = transformed
        # This is 1 + tanh, without the cancellation of that sum.
        height = slope * _HEIGHT_UNIT / tl.fma(y, tl.div_rn(-1.0, softcap), 1.0)
        height = tl.maximum(height, _LEAST_HEIGHT)
        return tl.where(y + softcap < -gap, height, tl.maximum(gap, _LOWEST_GAP)).to(tl.float16)


@triton.jit
def unpack(values: tl.tensor, peaks: tl.tensor, softcap: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """``y`` and its derivative in ``x``, as `capped` gives them."""
    if softcap is None:
        return values + peaks, 1.0
    else:
        inverse, is_height = tl.div_rn(1.0, softcap), values > 0
        y = tl.where(is_height, tl.fma(values, softcap / _HEIGHT_UNIT, -softcap), values + peaks)
        above = tl.where(is_height, values * (1.0 / _HEIGHT_UNIT), (softcap + y) * inverse)
        return y, tl.maximum(above * ((softcap - y) * inverse), 0.0)
