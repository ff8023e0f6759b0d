"""Timing, peak memory and the report, for the CPU benchmark."""

import ctypes
import statistics
import time

import torch

ROUNDS = 7


def step(loss, *leaves):
    """A function that runs `loss` forward and backward, and drops the gradients."""
    return lambda: torch.autograd.grad(loss(), leaves)


def median_seconds(cases, before=lambda name: None, rounds=ROUNDS):
    """The cases take turns, so that a slow spell hits all alike. The first round warms up."""
    times = {name: [] for name in cases}
    for _ in range(rounds + 1):
        for name, case in cases.items():
            before(name)
            started = time.perf_counter()
            result = case()
            times[name].append(time.perf_counter() - started)
            del result
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def peak_mib(case):
    """How far the resident set grows during a warm call. Linux only."""

    def status(field):
        with open("/proc/self/status") as lines:
            return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024

    case()
    ctypes.CDLL("libc.so.6").malloc_trim(0)  # or memory freed earlier would hide the growth
    with open("/proc/self/clear_refs", "w") as peak:
        peak.write("5")
    before = status("VmRSS")
    case()
    return status("VmHWM") - before


class Report:
    def __init__(self):
        self.missed = False

    def times(self, title, seconds):
        print(f"\n{title}")
        for name, value in seconds.items():
            print(f"  {name:<52}{value * 1e3:>9.1f} ms")
        return seconds

    def target(self, name, value, *, least=None, most=None, unit="x"):
        met = value >= least if most is None else value <= most
        self.missed |= not met
        goal = f">= {least:g}" if most is None else f"<= {most:g}"
        print(
            f"  {name:<52}{value:>9.2f} {unit:<4}{goal:<10}{'met' if met else 'MISSED'}", flush=True
        )
