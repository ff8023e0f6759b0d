"""What a section of the benchmark reports to. A section is a function that takes a `Report`."""

import json
import math
import os
import pathlib
import sys
import tempfile

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from benchmarks.cpu.measure import measure


class Report:
    """Prints each entry as it comes, and keeps it for the JSON file."""

    def __init__(self, quick):
        self.quick = quick  # if set, sections use small sizes, whose figures mean nothing
        self.entries = []

    def table(self, title, cases, *, plot=False, rounds=21, **options):
        """Measure `cases`, functions by name, and return each one's seconds.

        A case of None is a peer that is not installed. The plot colours a case by whether its name
        starts with "shardloss" or "floor". `options` go to `measure`.
        """
        self._say(f"\n{title}")
        present = {name: case for name, case in cases.items() if case is not None}
        figures = measure(present, 1 if self.quick else rounds, **options)
        for name in cases:
            self._say(f"  {name:<52}{_line(figures[name]) if name in figures else 'not installed'}")
        missing = [name for name in cases if name not in figures]
        self.entries.append({"table": title, "plot": plot, "cases": figures, "missing": missing})
        return {name: row["seconds"] for name, row in figures.items()}

    def peak_mib(self, name):
        """Of a case in the last table."""
        return next(e for e in reversed(self.entries) if "cases" in e)["cases"][name]["peak_mib"]

    def heading(self, title):
        """For targets that follow no table."""
        self._say(f"\n{title}")
        self.entries.append({"heading": title})

    def target(self, name, value, *, least=None, most=None, unit="x"):
        met = value >= least if most is None else value <= most
        if self.quick or math.isnan(value):
            met = None
        goal = f">= {least:g}" if most is None else f"<= {most:g}"
        verdict = {True: "met", False: "MISSED", None: "not judged"}[met]
        self._say(f"  {name:<52}{value:>10.2f} {unit:<4}{goal:<10}{verdict}")
        self.entries.append(
            {"target": name, "value": value, "unit": unit, "goal": goal, "met": met}
        )

    def on_ranks(self, section, ranks=2):
        """Run `section`, a module-level function, on local gloo ranks that share the threads."""
        threads = max(1, torch.get_num_threads() // ranks)
        with tempfile.TemporaryDirectory() as folder:
            mp.spawn(_run_rank, (ranks, threads, folder, section, self.quick), nprocs=ranks)
            self.entries += json.loads(pathlib.Path(folder, "entries").read_text())

    @property
    def missed(self):
        return sum(entry.get("met") is False for entry in self.entries)

    def _say(self, line):
        if not dist.is_initialized() or dist.get_rank() == 0:
            print(line, flush=True)


def _line(row):
    line = f"{row['seconds'] * 1e3:>10.3f} ms{row['peak_mib']:>8.0f} MiB"
    return line + f"{row['collectives']:>4} collectives{row['bytes_sent']:>13,} bytes"


def _run_rank(rank, ranks, threads, folder, section, quick):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    report = Report(quick)
    section(report)
    if rank == 0:
        pathlib.Path(folder, "entries").write_text(json.dumps(report.entries))
    dist.barrier()
    dist.destroy_process_group()
