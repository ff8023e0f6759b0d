"""Forward plus backward on the CPU, beside peers and floors. Run it on a quiet machine.

Prints each target with the figure measured in this run, writes all figures as JSON with a plot
beside it, and exits 1 if a target is missed.
"""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import pathlib
import platform
import sys
import time

import torch

import shardloss
from benchmarks.cpu import contrastive, fused, policy, sharded, small, stored
from benchmarks.cpu import models as cpu_transformers
from benchmarks.cpu.report import Report

SECTIONS = {
    "stored": stored.cross_entropy,
    "sharded": sharded.class_shards,
    "fused": fused.cross_entropy,
    "transformers": cpu_transformers.training_step,
    "transformers-no-dropout": cpu_transformers.step_without_dropout,
    "post-training": stored.post_training,
    "nll": stored.nll_loss,
    "scaling": stored.scaling,
    "fused-post-training": fused.post_training,
    "log-probabilities": policy.log_probabilities,
    "top-k": policy.top_k,
    "contrastive": contrastive.two_ranks,
    "fused-memory": fused.memory,
    "fused-error": fused.error,
    "small": small.one_process,
    "small-patched": small.patched,
    "import": small.import_time,
}
PACKAGES = ("torch", "numba", "numpy", "torchtitan", "transformers", "trl")


def versions():
    found = {"python": platform.python_version(), "shardloss": shardloss.__version__}
    for name in PACKAGES:
        try:
            found[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            found[name] = None
    return found


def machine():
    info = pathlib.Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return {
        "cpu": models[0] if models else platform.processor() or platform.machine(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "huge_pages": os.environ.get("THP_MEM_ALLOC_ENABLE") == "1",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--quick", action="store_true", help="only check that it works")
    parser.add_argument("--out", type=pathlib.Path, default="build/cpu.json", help="%(default)s")
    arguments = parser.parse_args()
    report, seconds = Report(arguments.quick), {}
    results = {"quick": report.quick, "machine": machine(), "versions": versions()}
    print(", ".join(f"{k} {v}" for k, v in (results["machine"] | results["versions"]).items()))
    results |= {"section_seconds": seconds, "entries": report.entries}

    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    for name in arguments.only:
        torch.manual_seed(0)
        started = time.perf_counter()
        SECTIONS[name](report)
        seconds[name] = round(time.perf_counter() - started)
        # After each section, so that a failure loses nothing.
        arguments.out.write_text(json.dumps(results, indent=1) + "\n")
    print(f"\n{report.missed} targets missed, in {sum(seconds.values())} s. Wrote {arguments.out}.")

    if importlib.util.find_spec("matplotlib") is None:
        print("There is no plot, since matplotlib is not installed.")
    else:
        from benchmarks.cpu.plot import draw

        print(f"Drew {path}." if (path := draw(arguments.out)) else "These sections have no plot.")
    return bool(report.missed)


if __name__ == "__main__":
    sys.exit(main())
