"""Time, peak memory and traffic of a set of cases, in one process or on every rank of a group."""

import pathlib
import statistics
import sys
import time

import torch
import torch.distributed as dist

from shardloss import _private

sys.path.append(str(pathlib.Path(__file__).resolve().parents[2] / "examples"))
from memory import with_peak_memory

# A slow case stops early: once it has had this many rounds and this many seconds.
FEWEST_ROUNDS, ENOUGH_SECONDS = 3, 10


def step(loss, *leaves):
    """A function that runs `loss` forward and backward, and returns the gradients."""
    return lambda: torch.autograd.grad(loss(), leaves)


def measure(cases, rounds, calls=1, before=lambda name: None):
    """Each case's figures. The cases take turns, so that a slow spell hits all alike.

    A turn is `before(name)` and then `calls` calls. The first round warms up, and the second also
    gives the peak memory. On ranks, each figure is the largest of any rank.
    """
    times, peaks = {name: [] for name in cases}, {}
    for index in range(rounds + 1):
        for name, case in cases.items():
            if index > FEWEST_ROUNDS and sum(times[name][1:]) * calls > ENOUGH_SECONDS:
                continue
            before(name)
            if index == 1:
                seconds, peaks[name] = with_peak_memory(_median_seconds, case, calls)
            else:
                seconds = _median_seconds(case, calls)
            times[name].append(_largest(seconds))
    figures = {}
    for name, case in cases.items():
        before(name)
        sent = _bytes_sent(case)
        figures[name] = {
            "seconds": statistics.median(times[name][1:]),
            "rounds": len(times[name]) - 1,
            "peak_mib": _largest(peaks[name]),
            "collectives": len(sent),
            "bytes_sent": int(_largest(sum(sent))),
        }
    return figures


def _median_seconds(case, calls):
    if dist.is_initialized():
        dist.barrier()
    seconds = []
    for _ in range(calls):
        started = time.perf_counter()
        result = case()
        seconds.append(time.perf_counter() - started)
        del result  # freeing it is not timed
    return statistics.median(seconds)


def _largest(number):
    if not dist.is_initialized():
        return number
    numbers = torch.tensor(number, dtype=torch.float64)
    dist.all_reduce(numbers, dist.ReduceOp.MAX)
    return numbers.item()


def _bytes_sent(case):
    """What this rank puts into each collective of one more call."""
    sent = []
    if dist.is_initialized():
        with _private.collectives.watch_collectives(lambda _, tensor: sent.append(tensor.nbytes)):
            case()
    return sent
