"""Compiles, with no GPU, the binaries that calls of the Triton backend would launch.

    python -m tests.gpu.ahead_of_time FOLDER TARGET... [--case NAME | --every-option]

It leaves each binary's assembly in FOLDER. The calls go through the backend's own launch code and
Triton's own argument handling, with a stand-in for the driver, so these are the very binaries.
"""

import argparse
import itertools
import json
import pathlib
import re
import subprocess
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from shardloss.kernels import dispatch, triton_backend
from shardloss.kernels.contract import Coefficients, Logits, SoftTargets

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
ROWS, COLUMNS = 3, 50257
OPTIONS = (
    "softcap",
    "scale",
    "scored",
    "entropy",
    "argmax",
    "uniform",
    "class_weight",
    "probs",
    "misaligned",
)


class Case(NamedTuple):
    dtype: torch.dtype
    out_dtype: torch.dtype
    beta: float
    options: tuple[str, ...]


# Between them, these take both sides of every compile-time choice.
CASES = {
    "plain": Case(torch.bfloat16, torch.bfloat16, 0.0, ("scored",)),
    "everything": Case(torch.float16, torch.float16, 0.5, OPTIONS[:-1]),
    "fused": Case(torch.float32, torch.bfloat16, 1.0, ("uniform", "misaligned")),
}


def every_option():
    dtypes = [(dtype, dtype) for dtype in (torch.bfloat16, torch.float16, torch.float32)]
    dtypes += [(torch.float32, torch.bfloat16), (torch.float32, torch.float16)]
    choices = [(), *((name,) for name in OPTIONS), OPTIONS[:-1], OPTIONS]
    for (i, pair), (j, options) in itertools.product(enumerate(dtypes), enumerate(choices)):
        yield f"{i}-{j}", Case(*pair, (i + j) % 3 / 2, options)


def call_all_kernels(case):
    def given(name, value):
        return value if name in case.options else None

    def matrix(dtype, skip=0):
        skip *= "misaligned" in case.options
        return torch.empty(ROWS, COLUMNS + skip, dtype=dtype)[:, skip:]

    softcap, scale = given("softcap", 30.0), given("scale", torch.empty(ROWS))
    logits = Logits(matrix(case.dtype), 0, COLUMNS, softcap, scale)
    teacher = logits._replace(values=matrix(case.dtype, 2))
    soft = SoftTargets(
        given("class_weight", torch.empty(COLUMNS)),
        given("probs", matrix(case.dtype, 2)),
        0.9,
        0.1 if {"uniform", "class_weight"} & {*case.options} else 0.0,
    )
    targets = torch.empty(ROWS, 1, dtype=torch.int64)
    scored = given("scored", torch.empty(ROWS, dtype=torch.bool))
    entropy, argmax = "entropy" in case.options, "argmax" in case.options
    numbers, out = torch.empty(ROWS, 6), matrix(case.out_dtype, 1)
    stats = dispatch.zeroed_stats(logits, soft, targets, entropy, argmax)
    triton_backend.row_stats(logits, soft, targets, scored, stats)
    a = stats.peak if entropy or soft.used else None
    rows = Coefficients(stats.peak, stats.rest, stats.picked, a, stats.moment, stats.soft_sum)
    triton_backend.logit_grad(logits, soft, targets, rows, out)
    triton_backend.divergence_terms(logits, teacher, numbers, scored, case.beta, numbers)
    triton_backend.divergence_grad(logits, teacher, numbers, case.beta, out)


def binaries(target, case):
    found = []

    def compile_only(kernel, grid):
        return lambda *args, **options: found.append(kernel.warmup(*args, grid=grid, **options))

    driver = mock.Mock()
    driver.get_current_target.return_value = TARGETS[target]
    driver.get_current_device.return_value = list(TARGETS).index(target)
    triton.runtime.driver.set_active(driver)
    hip = "6" if TARGETS[target].backend == "hip" else None
    with (
        mock.patch.object(JITFunction, "__getitem__", compile_only),
        mock.patch.object(torch.version, "hip", hip),
    ):
        call_all_kernels(case)
    return found


def describe(binary, stem):
    """Write the assembly, and return what the binary needs of the machine."""
    if "amdgcn" in binary.asm:
        text = binary.asm["amdgcn"]
        patterns = r"\.vgpr_count:\s+(\d+)", r"\.private_segment_fixed_size:\s+(\d+)"
        report = text
    else:
        text, cubin = binary.asm["ptx"], stem.with_suffix(".cubin")
        cubin.write_bytes(binary.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin]
        patterns = r"REG:(\d+)", r"STACK:(\d+)"
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    stem.with_suffix(".s").write_text(text)
    registers, stack = (int(re.search(pattern, report)[1]) for pattern in patterns)
    constants = {
        binary.src.fn.arg_names[path[0]]: value for path, value in binary.src.constants.items()
    }
    return {"registers": registers, "stack": stack, "constants": constants}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("targets", nargs="+", choices=TARGETS)
    parser.add_argument("--case", choices=CASES, help="only this one")
    parser.add_argument("--every-option", action="store_true")
    arguments = parser.parse_args()
    cases = dict(every_option()) if arguments.every_option else CASES
    cases = {arguments.case: CASES[arguments.case]} if arguments.case else cases
    records = []
    for target, (name, case) in itertools.product(arguments.targets, cases.items()):
        for binary in binaries(target, case):
            stem = arguments.folder / f"{target}-{name}-{binary.name}"
            record = {"target": target, "case": name, "kernel": binary.name, "stem": str(stem)}
            records.append(record | describe(binary, stem))
    (arguments.folder / "binaries.json").write_text(json.dumps(records))


if __name__ == "__main__":
    main()
