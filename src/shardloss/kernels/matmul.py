"""Matmuls whose result is float32 even when their operands are half precision."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from shardloss import _private
from shardloss.kernels.contract import compute_dtype

ALIGNMENT = 8  # half-precision elements; the GPU libraries' fast kernels want such sizes


@_private.compiler.runs_while_tracing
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
    if a.dtype == out.dtype:
        torch.addmm(out, a, b, out=out) if accumulate else torch.mm(a, b, out=out)
    elif accumulate:
        torch.addmm(out, a, b, out_dtype=out.dtype, out=out)
    else:
        torch.mm(a, b, out_dtype=out.dtype, out=out)


def spans(weight: Tensor, operand: torch.dtype, in_blocks: bool) -> Iterator[slice]:
    """Its rows, with the few that would misalign the others last.

    `in_blocks` is for rows that are converted on their way, so as not to copy them all at once.
    """
    rows = len(weight)
    aligned = rows - rows % ALIGNMENT if operand.itemsize == 2 else rows
    # On a CPU a block should stay in cache; on a GPU it should outweigh its launches, and the
    # pass over the hidden gradient to which it adds.
    elements = 2**21 if weight.is_cpu else 2**26
    step = elements // max(1, weight.shape[1]) // ALIGNMENT * ALIGNMENT if in_blocks else aligned
    for start in range(0, aligned, step := max(ALIGNMENT, step)):
        yield slice(start, min(start + step, aligned))
    if aligned < rows:
        yield slice(aligned, rows)


class Weight(NamedTuple):
    """`main` and `adapter` side by side. They are joined and rounded a block at a time."""

    main: Tensor
    adapter: Tensor | None
    precision: torch.dtype

    def of(self, classes: slice) -> "Weight":
        adapter = None if self.adapter is None else self.adapter[classes]
        return Weight(self.main[classes], adapter, self.precision)

    def parts(self, operand: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
        """`spans`, each with its rows as an operand."""
        as_it_is = self.main.dtype == self.precision == operand and self.adapter is None
        for span in spans(self.main, operand, in_blocks=not as_it_is):
            part = self.main[span].to(self.precision)
            if self.adapter is not None:
                part = torch.cat([part, self.adapter[span].to(self.precision)], 1)
            yield span, part.to(operand)


class Product(NamedTuple):
    """``rows @ weight.T + bias``, not yet computed."""

    rows: Tensor  # as an operand
    weight: Weight
    bias: Tensor | None
    scratch: Tensor | None  # for one block of classes; None to leave the matmul to Triton

    def blocks(self) -> Iterator[tuple[int, Tensor]]:
        """Each block's first class and its logits, which last until the next. Never none."""
        assert self.scratch is not None
        step = max(1, self.scratch.shape[1])
        for first in range(0, max(1, len(self.weight.main)), step):
            weight = self.weight.of(slice(first, first + step))
            logits = self.scratch[:, : len(weight.main)]
            if len(logits):
                for span, part in weight.parts(self.rows.dtype):
                    multiply(logits[:, span], self.rows, part.T)
            if self.bias is not None:
                logits += self.bias[first : first + step]
            yield first, logits
