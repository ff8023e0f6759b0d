"""The peak-memory probes of the examples and the benchmark."""

import ctypes

import torch


def _status_mib(field):
    with open("/proc/self/status") as lines:
        return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def with_peak_gpu_memory(function, *args):
    """The result, and how many MiB this process's tensors on its GPU grew by at the most."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    return function(*args), (torch.cuda.max_memory_allocated() - before) / 2**20


def with_peak_memory(function, *args):
    """The result, and how many MiB this process grew by at the most. That is NaN off Linux."""
    try:
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # or memory freed earlier would hide the growth
        with open("/proc/self/clear_refs", "w") as peak:
            peak.write("5")
    except OSError:
        return function(*args), float("nan")
    before = _status_mib("VmRSS")
    return function(*args), _status_mib("VmHWM") - before
