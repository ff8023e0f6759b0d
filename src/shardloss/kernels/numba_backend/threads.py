"""Spreads rows over `torch.get_num_threads()` threads.

numba's own `prange` would abort the process when two threads call it at once (its work queue) or
after a fork (its OpenMP layer). Kernels that release the GIL need neither.
"""

import functools
import os
from collections.abc import Callable
from concurrent import futures

import torch

_MIN_TASK_ELEMENTS = 2**18
# More tasks than threads, since ignored rows cost nothing and other work may hold a core.
_TASKS_PER_THREAD = 8


@functools.cache
def _pool() -> futures.Executor:
    return futures.ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="shardloss")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def run(kernel: Callable[..., None], values: torch.Tensor, *args: object) -> None:
    """Call ``kernel(begin, end, *args)`` over all rows of `values`, whose size is the work."""
    rows, threads = len(values), torch.get_num_threads()
    tasks = min(rows, threads * _TASKS_PER_THREAD, values.numel() // _MIN_TASK_ELEMENTS)
    if threads == 1 or tasks <= 1:
        kernel(0, rows, *args)
        return
    queue = iter(range(tasks))

    def work() -> None:
        for task in queue:
            kernel(rows * task // tasks, rows * (task + 1) // tasks, *args)

    helpers: list[futures.Future[None]] = []
    try:
        while len(helpers) < min(threads, tasks) - 1 and (helper := _start(work)):
            helpers.append(helper)
        work()
    finally:
        futures.wait(helpers)  # they hold bare addresses, so the tensors must outlive them
    for helper in helpers:
        helper.result()


def _start(work: Callable[[], None]) -> futures.Future[None] | None:
    """None once the main thread has ended, as in `atexit`: Python then refuses pools any work."""
    try:
        return _pool().submit(work)
    except RuntimeError as error:
        if "shutdown" in str(error):
            return None
        raise
