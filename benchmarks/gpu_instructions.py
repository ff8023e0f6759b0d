"""Counts the instructions a logit of a bf16 cross entropy on sm_90, with no GPU.

    python -m benchmarks.gpu_instructions

Each launch is compiled, and a warp of its middle program is followed through the assembly. A warp's
instruction counts 32 times, however many of its threads have work. Beside that stand the count of
the wide rows' kernels at the same shape, and how many an H100 could start in the time that memory
needs for two reads and a write of the logits. It is a count, and no timing.
"""

import math
import pathlib
import tempfile
from unittest import mock

import torch
from triton.runtime.jit import JITFunction

from shardloss.kernels import backends, dispatch, memory, triton_backend
from shardloss.kernels.contract import NARROW, Coefficients, Logits, SoftTargets
from shardloss.kernels.triton_backend import stored
from tests.gpu import sass
from tests.gpu.ahead_of_time import stand_in_driver

# An H100 starts 4 warp instructions a cycle on each of 132 multiprocessors, and moves 3.35 TB/s.
WARP = 32
FLOOR = 3 * torch.bfloat16.itemsize * (4 * 132 * 1.98e9 * WARP / 3.35e12)
# Classes are in dimension 1.
SHAPES = [
    *((16, classes, 512, 512) for classes in (2, 21, 150, 1000)),
    *((2**22, classes) for classes in (2, 21, 150, 1000)),
    (8192, 131072),
]


def instructions(run):
    """Of all the Triton kernels that `run` launches, and what it returns."""
    counts = []

    def follow(kernel, grid):
        def launch(**arguments):
            binary, (programs,) = kernel.warmup(grid=grid, **arguments), grid
            cubin = pathlib.Path(folder, binary.hash)
            cubin.write_bytes(binary.asm["cubin"])
            each = sass.executed(binary, cubin, arguments, programs // 2, programs)
            counts.append(each * WARP * arguments["num_warps"] * programs)

        return launch

    with (
        tempfile.TemporaryDirectory() as folder,
        stand_in_driver("sm_90"),
        mock.patch.object(JITFunction, "__getitem__", follow),
        mock.patch.object(backends, "resolve", return_value="triton"),
    ):
        result = run()
    return sum(counts), result


def count(shape, narrow=NARROW):
    """For a logit: forward, backward, and the kernels that read no logits."""
    values = torch.empty(shape, dtype=torch.bfloat16, device="meta").movedim(1, -1)
    logits, soft = Logits(values, 0, shape[1]), SoftTargets()
    targets = values.new_empty(values.shape[:-1], dtype=torch.int64)

    def for_tokens():
        valid = triton_backend.validate_targets(targets, None, -100, shape[1], 0, torch.float32)
        stats, _ = triton_backend.normalize(sums, False, None, (), torch.float32)
        triton_backend.weighted_sum(stats.logprob, valid.ones, -1.0, valid.ones)

    with mock.patch.object(stored, "NARROW", narrow), mock.patch.object(memory, "NARROW", narrow):
        arguments = (logits, soft, targets, targets.bool(), (), "triton")
        forward, sums = instructions(lambda: dispatch.row_stats(*arguments))
        arguments = (logits, soft, targets, Coefficients(*sums[:3]), "triton")
        backward, _ = instructions(lambda: dispatch.logit_grad(None, *arguments))
    return [x / values.numel() for x in (forward, backward, instructions(for_tokens)[0])]


def main():
    print("| Shape | Wide rows' kernels | Forward | Backward | Per-token kernels | All | Floor |")
    print("|---|---|---|---|---|---|---|")
    for shape in SHAPES:
        # The wide kernels would copy images a block at a time, which is not counted.
        wide = sum(count((math.prod(shape) // shape[1], shape[1]), narrow=0)[:2])
        parts = count(shape)
        cells = [f"{x:,.1f}" for x in (wide, *parts, sum(parts), FLOOR)]
        print(f"| {' x '.join(map(str, shape))} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
