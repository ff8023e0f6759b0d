"""Matmuls whose result is float32 even when their operands are half precision."""

import torch
from torch import Tensor

from shardloss.kernels.contract import compute_dtype


def operand_dtype(device: torch.device, precision: torch.dtype) -> torch.dtype:
    """The dtype in which to multiply values that are rounded to `precision`.

    Only the GPU libraries give a float32 product of half-precision operands. A CPU without bf16
    instructions also multiplies float32 many times faster.
    """
    narrow = device.type == "cuda" and _widens(device, precision)
    return precision if narrow else compute_dtype(precision)


def _widens(device: torch.device, precision: torch.dtype) -> bool:
    """torch refuses to widen bf16 before Ampere, and fp16 if set to sum in fp16."""
    if precision == torch.bfloat16:
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return not torch.backends.cuda.matmul.allow_fp16_accumulation


def multiply(out: Tensor, a: Tensor, b: Tensor, *, accumulate: bool = False) -> None:
    """``out = a @ b``, or ``out += a @ b``. Autocast does not touch calls with ``out=``."""
    widen = {} if a.dtype == out.dtype else {"out_dtype": out.dtype}
    if accumulate:
        torch.addmm(out, a, b, out=out, **widen)  # type: ignore[call-overload]
    else:
        torch.mm(a, b, out=out, **widen)  # type: ignore[call-overload]
