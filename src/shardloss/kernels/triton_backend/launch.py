"""How kernels are declared and started. Nothing is tuned at run time, so all ranks agree."""

import contextlib
import inspect
from collections.abc import Callable

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime.jit import JITFunction

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
_THREADS = 128


def kernel_with_aligned(*aligned: str) -> Callable[[Callable[..., None]], JITFunction]:
    """`triton.jit`, with one binary for all sizes and addresses but those that are `aligned`.

    A second binary would cost a compilation in mid-run, and could add in another order. A pointer
    or number that is None still selects its own binary.
    """

    def declare(function: Callable[..., None]) -> JITFunction:
        parameters = inspect.signature(function).parameters.values()
        names = [each.name for each in parameters if each.annotation is not tl.constexpr]
        return triton.jit(function, do_not_specialize=[x for x in names if x not in aligned])

    return declare


kernel = kernel_with_aligned()


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def launch(
    kernel: JITFunction,
    programs: int,
    *,
    one_warp: bool = False,
    heavy: bool = False,
    threads: int | None = None,
    **arguments: object,
) -> None:
    """Run `kernel` on the device of its tensors, in that device's current stream.

    Left to itself, NVIDIA's assembler spills a register of a `heavy` kernel to fit more programs.
    """
    if programs == 0:
        return
    first = next(x for x in arguments.values() if isinstance(x, Tensor))
    # The interpreter computes with NumPy, which warns of every infinity.
    quiet = np.errstate(all="ignore") if INTERPRETED else contextlib.nullcontext()
    registers = {"maxnreg": 128} if heavy and not torch.version.hip else {}
    with torch.cuda.device_of(first), quiet:
        kernel[(programs,)](
            **arguments,
            num_warps=1 if one_warp else (threads or _THREADS) // (64 if torch.version.hip else 32),
            # Only an explicit fma is fused, so a value has the same bits wherever it is computed.
            enable_fp_fusion=False,
            **registers,
        )


def aligned_with(tensor: Tensor | None, leader: Tensor) -> bool:
    """Whether `tensor` is 16-byte aligned at every column where `leader` starts a cache line."""
    if tensor is None:
        return False
    vector = 16 // tensor.itemsize
    offset = tensor.data_ptr() // tensor.itemsize - leader.data_ptr() // leader.itemsize
    drift = tensor.stride(0) - leader.stride(0) if len(leader) > 1 else 0
    return offset % vector == 0 and drift % vector == 0
