"""Forward plus backward on the CPU, beside peers and floors. Run it on a quiet machine.

Prints each target with the figure measured in this run, and exits 1 if one is missed.
"""

import argparse
import sys

import cpu_fused
import cpu_stored
import torch
from measure import Report

SECTIONS = {
    "stored": cpu_stored.cross_entropy,
    "sharded": cpu_stored.class_shards,
    "memory": cpu_stored.memory_and_scaling,
    "post-training": cpu_stored.post_training,
    "fused": cpu_fused.cross_entropy,
    "fused-memory": cpu_fused.memory_and_error,
    "fused-post-training": cpu_fused.post_training,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    report = Report()
    chosen = parser.parse_args().only
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    for name in chosen:
        torch.manual_seed(0)
        SECTIONS[name](report)
    sys.exit(report.missed)
