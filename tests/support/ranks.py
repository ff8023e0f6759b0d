"""One pool of real gloo ranks on loopback, shared by all tests."""

import contextlib
import datetime
import functools
import math
import multiprocessing
import os
import tempfile
import time
import traceback
from multiprocessing.connection import wait

import cloudpickle
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

WORLD = 4
COLLECTIVE_TIMEOUT = datetime.timedelta(seconds=240)
# Once one rank has failed, the others are probably waiting for it.
GRACE_SECONDS = 5


@functools.cache
def mesh(*shape, names=None):
    """A mesh of this shape. A mesh smaller than the pool is repeated, so all ranks take part."""
    names = names or tuple(f"axis{i}" for i in range(len(shape)))
    copies = WORLD // math.prod(shape)
    if copies == 1:
        return DeviceMesh("cpu", torch.arange(WORLD).view(shape), mesh_dim_names=names)
    ranks = torch.arange(WORLD).view(copies, *shape)
    return DeviceMesh("cpu", ranks, mesh_dim_names=("copies", *names))[names]


def _serve(rank, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", init_method=store, rank=rank, world_size=WORLD, timeout=COLLECTIVE_TIMEOUT
    )
    with contextlib.suppress(EOFError):
        while True:
            job = pipe.recv_bytes()
            try:
                torch.manual_seed(0)
                reply = cloudpickle.dumps((True, cloudpickle.loads(job)()))
            except BaseException:
                reply = cloudpickle.dumps((False, traceback.format_exc()))
            pipe.send_bytes(reply)
    os._exit(0)


class Pool:
    def __init__(self, start_method="spawn", grace_seconds=GRACE_SECONDS):
        self._start_method, self._grace = start_method, grace_seconds
        self._workers = []

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        context = multiprocessing.get_context(self._start_method)
        for rank in range(WORLD):
            ours, theirs = context.Pipe()
            args = (rank, f"file://{self._folder.name}/store", theirs)
            process = context.Process(target=_serve, args=args, daemon=True)
            process.start()
            theirs.close()
            self._workers.append((process, ours))

    def attempt(self, function, *args, **kwargs):
        """Call `function` on every rank, seeded alike. Returns results and errors, by rank."""
        if not self._workers:
            self._start()
        job = cloudpickle.dumps(functools.partial(function, *args, **kwargs))
        waiting = {pipe: rank for rank, (_, pipe) in enumerate(self._workers)}
        for pipe in waiting:
            pipe.send_bytes(job)
        results, errors = {}, {}
        deadline = time.monotonic() + COLLECTIVE_TIMEOUT.total_seconds() + GRACE_SECONDS
        while waiting and (ready := wait(list(waiting), max(0, deadline - time.monotonic()))):
            for pipe in ready:
                rank = waiting.pop(pipe)
                try:
                    ok, value = cloudpickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    ok, value = False, "the process died"
                (results if ok else errors)[rank] = value
                if not ok:
                    deadline = min(deadline, time.monotonic() + self._grace)
        return results, errors

    def run(self, function, *args, **kwargs):
        """`attempt`, where all must succeed. Returns the results in rank order."""
        results, errors = self.attempt(function, *args, **kwargs)
        waiting = sorted(set(range(WORLD)) - {*results, *errors})
        if len(results) == WORLD:
            return [results[rank] for rank in range(WORLD)]
        if (
            waiting
            or len(set(errors.values())) > 1
            or results
            or "the process died" in errors.values()
        ):
            self.close()  # the ranks may be out of step
        report = f"failed: {sorted(errors)}; no answer: {waiting}"
        raise AssertionError(f"{report}\n{next(iter(errors.values()), '')}")

    def close(self):
        for process, _ in self._workers:
            process.kill()
            process.join()
        if self._workers:
            self._folder.cleanup()
        self._workers = []
