"""Compiles, with no GPU, the binaries that calls of the Triton backend would launch.

    python -m tests.gpu.ahead_of_time FOLDER TARGET... [OPTION...]

It leaves each binary's assembly in FOLDER. The calls go through the backend's own launch code and
Triton's own argument handling, with a stand-in for the driver, so these are the very binaries.
"""

import argparse
import collections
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

from shardloss.kernels import dispatch, matmul, triton_backend
from shardloss.kernels.contract import Bags, Coefficients, Logits, SoftTargets
from shardloss.kernels.statistics import SUM_FOR, RowStats, Softmax, SoftmaxState, StatGrads, Stats
from shardloss.kernels.token_contract import Consistency, Header
from shardloss.kernels.triton_backend import layer

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
ROWS, COLUMNS, PADDED, FEATURES = 3, 50257, 50304, 64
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
# The two with the most arithmetic for their bytes.
COSTLY = {
    "softcap": Case(torch.bfloat16, torch.bfloat16, 0.0, ("scored", "softcap")),
    "jsd": Case(torch.bfloat16, torch.bfloat16, 0.5, ("scored",)),
}


def every_option():
    dtypes = [(dtype, dtype) for dtype in (torch.bfloat16, torch.float16, torch.float32)]
    dtypes += [(torch.float32, torch.bfloat16), (torch.float32, torch.float16)]
    choices = [(), *((name,) for name in OPTIONS), OPTIONS[:-1], OPTIONS]
    for (i, pair), (j, options) in itertools.product(enumerate(dtypes), enumerate(choices)):
        yield f"{i}-{j}", Case(*pair, (i + j) % 3 / 2, options)


def call_stored_kernels(case, tokens, picks, columns, images=False):
    """Returns their arguments. In `images`, of one row each, the classes are not adjacent."""

    def given(name, value):
        return value if name in case.options else None

    def matrix(dtype, skip=0):
        if images:
            return torch.empty(tokens, columns, 2, dtype=dtype).mT[:, :1]
        skip *= "misaligned" in case.options
        return torch.empty(tokens, columns + skip, dtype=dtype)[:, skip:]

    softcap, scale = given("softcap", 30.0), given("scale", torch.empty(tokens))
    logits = Logits(matrix(case.dtype), 0, columns, softcap, scale)
    teacher = logits._replace(values=matrix(case.dtype, 2))
    soft = SoftTargets(
        given("class_weight", torch.empty(columns)),
        given("probs", matrix(case.dtype, 2)),
        0.9,
        0.1 if {"uniform", "class_weight"} & {*case.options} else 0.0,
    )
    targets = torch.empty(tokens, picks, dtype=torch.int64)
    scored = given("scored", torch.empty(tokens, dtype=torch.bool))
    entropy, argmax = "entropy" in case.options, "argmax" in case.options
    needs = tuple(x for x, field in SUM_FOR.items() if (entropy if field == "moment" else argmax))
    numbers, out = torch.empty(tokens, 6), matrix(case.out_dtype, 1)
    stats = dispatch.empty_sums(logits, soft, targets, needs)
    triton_backend.row_stats(logits, soft, targets, scored, stats)
    a = stats.peak if entropy or soft.used else None
    rows = Coefficients(stats.peak, stats.rest, stats.picked, a, stats.moment, stats.soft_sum)
    triton_backend.logit_grad(logits, soft, targets, rows, out)
    triton_backend.divergence_terms(logits, teacher, numbers, scored, case.beta, numbers)
    triton_backend.divergence_grad(logits, teacher, numbers, case.beta, out)
    return logits, soft, targets, scored, stats, rows


def call_all_kernels(case, tokens=ROWS, picks=1):
    images = "misaligned" not in case.options
    call_stored_kernels(case, tokens, picks, 21 if images else 1000, images)
    logits, soft, targets, scored, stats, rows = call_stored_kernels(case, tokens, picks, COLUMNS)
    sums = dispatch.empty_sums(logits, SoftTargets(), targets[:, :0], ())
    triton_backend.row_top(logits, sums, stats.picked, targets)
    call_token_kernels(case, stats, targets, scored, logits.scale)
    hidden, weight = (
        torch.empty(tokens, 1024, dtype=case.out_dtype),
        torch.empty(9, 1024, dtype=case.dtype),
    )
    triton_backend.row_dots(hidden, weight, targets, stats.picked)
    triton_backend.row_sums(weight, hidden.dtype, Bags(targets, stats.peak, targets), hidden)
    if case.dtype != torch.float32:
        call_layer_kernels(case, logits, soft, targets, scored, stats, rows)


def call_token_kernels(case, stats, targets, scored, scale):
    many = "scale" in case.options  # then everything that is optional is given
    vector = stats.peak if many else None
    *_, record = triton_backend.validate_targets(
        targets, scored if many else None, None if many else -100, COLUMNS, 5, torch.float32
    )
    sent = [field for field in stats if field is not None]
    known = record if many else None
    compared = Consistency(targets, scale, label_smoothing=targets[0, 0]) if many else None
    message = triton_backend.write_message(sent, 0, Header(known, 0, COLUMNS, COLUMNS, compared))
    triton_backend.read_headers(message.repeat(2, 1), known)
    if many:
        stats = RowStats(*[x if x is None else x.double().expand(2, *x.shape) for x in stats])
    needs = [name for name, field in SUM_FOR.items() if getattr(stats, field) is not None]
    needs += ["logsumexp", "squared_logsumexp"] if many else []
    needs += [] if stats.soft_sum is None else ["soft_logprob", *["mean_logit"] * many]
    triton_backend.normalize(stats, many, scale, tuple(needs), torch.float32)
    norms = triton_backend.pair_norms(stats, stats, many, scale, torch.float32)
    triton_backend.compare(norms, norms[:, :2], False, case.beta)
    ones = torch.ones(len(targets))
    other = None if many else ones
    softmax = Softmax(Stats(logsumexp=vector, entropy=vector), SoftmaxState(ones, soft_mass=other))
    triton_backend.softmax_factors(softmax, StatGrads(None, vector, vector, vector, other))
    triton_backend.weighted_sum(ones, other, -1.0, other)
    pixels = torch.empty(2**20)  # too many for one program
    other = None if many else pixels
    triton_backend.weighted_sum(pixels, other, -1.0, other)
    triton_backend.validate_targets(
        pixels.long(), pixels.bool() if many else None, None if many else -100, 21, 5, torch.float32
    )


def call_layer_kernels(case, logits, soft, targets, scored, stats, rows):
    hidden, weight = (torch.empty(n, FEATURES, dtype=case.dtype) for n in (len(targets), COLUMNS))
    many = "scale" in case.options
    bias = torch.empty(COLUMNS, dtype=case.dtype) if many else None
    packed = torch.empty(len(targets), PADDED, dtype=torch.float16)[:, :COLUMNS]
    logits = logits._replace(values=packed)
    picks = targets.repeat(1, 2) if many else targets
    wide = torch.empty(len(targets), PADDED)
    for scratch, given in ((wide, soft), (None, soft._replace(probs=None))):
        product = matmul.Product(hidden, matmul.Weight(weight, None, case.dtype), bias, scratch)
        sums = stats if given.used else stats._replace(soft_sum=None, soft_mass=None)
        with mock.patch.object(matmul, "multiply"):
            peaks = layer.read_layer(product, logits, given, picks, scored, sums, not many)
    source = logits._replace(values=wide[:, :COLUMNS]) if many else logits._replace(peaks=peaks)
    layer.write_layer_grad(source, bias, soft, picks, rows, packed.view(case.dtype), many)


def binaries(target, case, names):
    found = []

    def compile_only(kernel, grid):
        if names and kernel.fn.__name__ not in names:
            return lambda *args, **options: None
        return lambda *args, **options: found.append(kernel.warmup(*args, grid=grid, **options))

    with stand_in_driver(target), mock.patch.object(JITFunction, "__getitem__", compile_only):
        call_all_kernels(case)
    return found


def compilations(case, sizes):
    """How many times each kernel would be compiled, over these ``(tokens, picks)``."""
    keys = collections.defaultdict(set)

    def note(key, fn, **_):
        keys[fn.name].add(key)
        return True  # so that Triton neither compiles nor launches it

    with stand_in_driver("sm_90"), triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_cache_hook = note
        for tokens, picks in sizes:
            call_all_kernels(case, tokens, picks)
    return {name: len(found) for name, found in keys.items()}


def stand_in_driver(target):
    driver = mock.Mock()
    driver.get_current_target.return_value = TARGETS[target]
    driver.get_current_device.return_value = list(TARGETS).index(target)
    triton.runtime.driver.set_active(driver)
    hip = "6" if TARGETS[target].backend == "hip" else None
    return mock.patch.object(torch.version, "hip", hip)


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
        ".".join([binary.src.fn.arg_names[path[0]], *map(str, path[1:])]): str(value)
        for path, value in binary.src.constants.items()
    }
    return {"registers": registers, "stack": stack, "constants": constants}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("targets", nargs="+", choices=TARGETS)
    parser.add_argument("--case", choices=CASES | COSTLY, help="only this one")
    parser.add_argument("--kernels", nargs="+", help="only these")
    parser.add_argument("--every-option", action="store_true")
    arguments = parser.parse_args()
    cases = dict(every_option()) if arguments.every_option else CASES
    cases = {arguments.case: (CASES | COSTLY)[arguments.case]} if arguments.case else cases
    records = []
    for target, (name, case) in itertools.product(arguments.targets, cases.items()):
        for index, binary in enumerate(binaries(target, case, arguments.kernels)):
            stem = arguments.folder / f"{target}-{name}-{index}-{binary.name}"
            record = {"target": target, "case": name, "kernel": binary.name, "stem": str(stem)}
            records.append(record | describe(binary, stem))
    (arguments.folder / "binaries.json").write_text(json.dumps(records))


if __name__ == "__main__":
    main()
