"""The tuning stage: times other settings beside the default ones, and reports the best.

To compare something new, add a `Comparison` to `comparisons`.
"""

import contextlib
import functools
import importlib
import pkgutil
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from benchmarks.gpu import cases as gpu_cases
from benchmarks.gpu import losses
from benchmarks.gpu import rows as gpu_rows
from benchmarks.gpu.machine import share
from benchmarks.gpu.measure import measure, measure_floor
from benchmarks.gpu.rows import DEFAULT, DEFAULT_AGAIN, best
from benchmarks.gpu.worker import Worker

# Against the default's result. Another order of summing may round a bf16 gradient the other way.
LOSS_TOLERANCE, GRADIENT_TOLERANCE = 1e-4, 2**-7


class Candidate(NamedTuple):
    name: str
    constants: dict  # of the Triton backend
    layer_options: dict  # keywords of LinearLogits
    backend: str = "triton"


class Comparison(NamedTuple):
    name: str
    cases: list
    candidates: list


def comparisons(toy):
    def sizes(**constants):
        name = " ".join(f"{key.lstrip('_')}={value}" for key, value in constants.items())
        return Candidate(name, constants, {})

    def own_matmul(**constants):
        name = " ".join(f"{key}={value}" for key, value in constants.items())
        named = {f"MATMUL_{key}": value for key, value in constants.items()}
        return Candidate(f"Triton's matmul {name}".strip(), named, {}, "triton_matmul")

    def workspace(mebibytes):
        shrink = gpu_cases.TOY_TOKENS * gpu_cases.TOY_CLASSES if toy else 1
        options = {"workspace_bytes": mebibytes * 2**20 // shrink}
        return Candidate(f"workspace of {mebibytes} MiB", {}, options)

    def sized(*cases):
        return [case.toy() if toy else case for case in cases]

    stored = sized(gpu_cases.STORED, gpu_cases.STORED_SHARD, gpu_cases.STORED_KL)
    summing = [
        sizes(STAGES=1),
        sizes(STAGES=2),
        sizes(STAGES=4),
        sizes(STEP=1024),
        sizes(STEP=4096),
        sizes(LANES=2048),
        sizes(SUM_SEGMENT=16384),
        sizes(SUM_SEGMENT=65536),
    ]
    writing = [
        sizes(WRITE_TILE=1024),
        sizes(WRITE_TILE=4096),
        sizes(WRITE_SEGMENT=8192),
        sizes(WRITE_SEGMENT=32768),
    ]
    # The tiles grow with the threads, so that each thread still moves 16 bytes at a time.
    warps = [
        sizes(_THREADS=64, LANES=512, STEP=1024, WRITE_TILE=1024),
        sizes(_THREADS=256, LANES=2048, STEP=4096, WRITE_TILE=4096),
    ]
    workspaces = [workspace(mebibytes) for mebibytes in (256, 512, 1024, 2048, 4096, 8192)]
    matmuls = [
        own_matmul(),
        own_matmul(STAGES=4),
        own_matmul(DEPTH=128),
        own_matmul(GROUP=8),
        own_matmul(ROWS=64, THREADS=128, STAGES=4),
    ]
    tiles = [sizes(READ_ROWS=8), sizes(READ_ROWS=32), sizes(GRADIENT_ROWS=16)]
    fused = sized(gpu_cases.FUSED, gpu_cases.FUSED_NARROW)
    return [
        Comparison("Triton's matmul against the library's", fused, matmuls),
        Comparison("kernel sizes", stored, [*summing, *writing, *warps]),
        Comparison(
            "workspace and tiles", [*fused, *sized(gpu_cases.FUSED_SHARD)], [*workspaces, *tiles]
        ),
    ]


def run(record, comparisons, workers, deadline):
    """Returns the problems: a default that did not run, or a candidate with another result."""
    problems, work = [], [len(each.cases) * len(each.candidates) for each in comparisons]
    for index, comparison in enumerate(comparisons):
        end = share(deadline, work[index] / sum(work[index:]))
        problems += _compare(record, comparison, workers, end)
    return problems


def _compare(record, comparison, workers, deadline):
    default = Candidate(DEFAULT, {}, {})
    candidates = [default, *comparison.candidates, default._replace(name=DEFAULT_AGAIN)]
    tables, problems = {}, []
    with contextlib.ExitStack() as stack:
        # Compiled kernels keep their constants, so each set of them needs its own process.
        process = functools.cache(lambda constants: stack.enter_context(Worker(record.log_path)))
        processes = {each.name: process(tuple(each.constants.items())) for each in candidates}

        def call(candidate, case):
            return processes[candidate.name].call(deadline, _measure, case, candidate)

        def compile_kernels(candidate):
            for case in comparison.cases:
                call(candidate, case._replace(tokens=2))  # the binaries do not depend on it

        # Compiling takes longer than timing, and unlike timing can go on side by side.
        pool = ThreadPoolExecutor(workers)
        stack.callback(pool.shutdown, wait=False, cancel_futures=True)
        list(pool.map(compile_kernels, {processes[c.name]: c for c in candidates}.values()))

        for case in comparison.cases:
            floor = processes[DEFAULT].call(deadline, measure_floor, case)
            path, rows = ("tuning", comparison.name, "cases", case.title), {}
            record.say(f"\n{comparison.name}: {case.title}\n{'':<34}{gpu_rows.HEADINGS}")
            record.put(*path, "floor", value=floor)
            for candidate in candidates:
                measured = call(candidate, case)
                if candidate is default:
                    expected = measured
                row = gpu_rows.compared(measured, floor, expected)
                rows[candidate.name] = row = gpu_rows.judged(
                    row, LOSS_TOLERANCE, GRADIENT_TOLERANCE
                )
                record.put(*path, candidate.name, value=row)
                record.say(gpu_rows.line(candidate.name, row))
                if row.get("wrong"):
                    problems.append(f"{case.title}, {candidate.name}: differs from the default")
            if missing := floor.get("missing") or expected.get("missing"):
                problems.append(f"{case.title}, {comparison.name}: {missing}")
            tables[case.title] = rows
    choices = {title: best([rows]) for title, rows in tables.items()}
    choices["all cases"] = best(tables.values())
    record.put("tuning", comparison.name, "best", value=choices)
    for title, choice in choices.items():
        if choice:
            record.say(f"best for {title}: {gpu_rows.gain(choice)}")
    return problems


def _measure(case, candidate):
    for name, value in candidate.constants.items():
        _set_constant(name, value)
    loss = functools.partial(losses.ours, backend=candidate.backend, **candidate.layer_options)
    return measure(case, loss, case.shard)  # as called, a shard's time would be Python's


def _set_constant(name, value):
    """In every module that has it. Triton reads it, into its cache key too, on first use."""
    package = importlib.import_module("shardloss.kernels.triton_backend")
    found = pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    modules = [package, *(importlib.import_module(each.name) for each in found)]
    holders = [module for module in modules if hasattr(module, name)]
    if not holders:
        raise AttributeError(f"the Triton backend has no constant {name}")
    for module in holders:
        setattr(module, name, type(getattr(module, name))(value))  # an int or a tl.constexpr
