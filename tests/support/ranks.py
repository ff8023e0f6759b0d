"""One pool of real gloo ranks on loopback, shared by all tests."""

import contextlib
import datetime
import functools
import gc
import itertools
import math
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait

import cloudpickle
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from tests.support.devices import current_backend, current_device, on_backend

WORLD = 4
COLLECTIVE_TIMEOUT = datetime.timedelta(seconds=240)
# Once one rank has failed, the others are probably waiting for it.
GRACE_SECONDS = 5
# Slow to import. Ranks are forked from one process, which imports those that this one needed.
_SHARED_IMPORTS = (
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel",
    "torch.distributed.checkpoint.state_dict",
    "numba",
    "transformers.trainer",
    "peft",
    "lightning.pytorch",
    "torchtitan.components.loss",
    "tests.frameworks.verl_on_cpu",
)
_LOOPBACK = "lo0" if os.uname().sysname == "Darwin" else "lo"
_lone_meshes = itertools.count()


def mesh(*shape, names=None):
    """A mesh of this shape. A mesh smaller than the pool is repeated, so all ranks take part."""
    return _mesh(current_device(), shape, names or tuple(f"axis{i}" for i in range(len(shape))))


@functools.cache
def _mesh(device, shape, names):
    copies = WORLD // math.prod(shape)
    if copies == 1:
        return DeviceMesh(device, torch.arange(WORLD).view(shape), mesh_dim_names=names)
    ranks = torch.arange(WORLD).view(copies, *shape)
    return DeviceMesh(device, ranks, mesh_dim_names=("copies", *names))[names]


def _use_loopback():
    os.environ.update(GLOO_SOCKET_IFNAME=_LOOPBACK, NCCL_SOCKET_IFNAME=_LOOPBACK)


class _SerialGloo(dist.ProcessGroupGloo):
    """A group with one worker thread, where torch's has two.

    Each worker stores the name of a finished collective in one string, without a lock. So gathers
    that overlap, like Megatron-FSDP's prefetches, now and then free it twice and kill the rank.
    """

    def __init__(self, store, rank, size, timeout, enable_reconfigure=False):
        assert not enable_reconfigure
        options = self._Options()
        options._devices = [self.create_device(interface=_LOOPBACK)]
        options._threads, options._timeout = 1, timeout
        super().__init__(store, rank, size, options)


@contextlib.contextmanager
def alone():
    """Makes this process a world of one rank, which is all that NCCL allows on one GPU."""
    _use_loopback()
    backend = "nccl" if current_device() == "cuda" else "gloo"
    dist.init_process_group(
        backend, store=dist.HashStore(), rank=0, world_size=1, timeout=COLLECTIVE_TIMEOUT
    )
    try:
        # DTensor's caches would take an equal mesh of an earlier group for this one.
        yield DeviceMesh(current_device(), [0], mesh_dim_names=(f"alone {next(_lone_meshes)}",))
    finally:
        dist.destroy_process_group()


def _gather(tensor, ranks, group):
    group = dist.distributed_c10d._resolve_process_group(group) if isinstance(group, str) else group
    tensor = tensor.contiguous()
    parts = [torch.empty_like(tensor) for _ in range(ranks)]
    dist.all_gather(parts, tensor, group)
    return torch.cat(parts)


def _run_on(backend, job):
    with on_backend(backend), torch.library._scoped_library("_c10d_functional", "IMPL") as library:
        if backend == "triton":
            # DTensor gathers with this op, whose gloo kernel reads GPU memory from the host and
            # crashes. gloo's other collectives, and so those of DDP and FSDP2, copy to the host.
            library.impl("all_gather_into_tensor", _gather, current_device().upper())
        torch.manual_seed(0)
        return job()


def _serve(rank, size, store, pipe):
    gc.freeze()  # so that collections skip all that has been imported
    _use_loopback()
    torch.set_num_threads(1)
    dist.distributed_c10d.ProcessGroupGloo = _SerialGloo  # torch passes gloo no options
    dist.init_process_group(
        "gloo", init_method=store, rank=rank, world_size=size, timeout=COLLECTIVE_TIMEOUT
    )
    with contextlib.suppress(EOFError):
        while True:
            job = pipe.recv_bytes()
            try:
                reply = cloudpickle.dumps((True, cloudpickle.loads(job)()))
            except BaseException:
                reply = cloudpickle.dumps((False, traceback.format_exc()))
            pipe.send_bytes(reply)
    os._exit(0)


class Pool:
    def __init__(self, grace_seconds=GRACE_SECONDS, size=WORLD):
        self._grace, self._size = grace_seconds, size
        self._workers = []

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        # A process that has so much as asked for a GPU cannot fork one that uses it.
        context = multiprocessing.get_context(
            "spawn" if torch.cuda.is_available() else "forkserver"
        )
        needed = [name for name in _SHARED_IMPORTS if name in sys.modules]
        context.set_forkserver_preload([__name__, "torch._dynamo", *needed])
        for rank in range(self._size):
            ours, theirs = context.Pipe()
            args = (rank, self._size, f"file://{self._folder.name}/store", theirs)
            process = context.Process(target=_serve, args=args, daemon=True)
            process.start()
            theirs.close()
            self._workers.append((process, ours))

    def attempt(self, function, *args, **kwargs):
        """Call `function` on every rank, seeded alike, and on the test's backend and device.

        Returns results and errors, by rank.
        """
        if not self._workers:
            self._start()
        call = functools.partial(function, *args, **kwargs)
        job = cloudpickle.dumps(functools.partial(_run_on, current_backend(), call))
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
        waiting = sorted(set(range(self._size)) - {*results, *errors})
        if len(results) == self._size:
            return [results[rank] for rank in range(self._size)]
        if (
            waiting
            or len(set(errors.values())) > 1
            or results
            or "the process died" in errors.values()
            or any("CUDA error" in error for error in errors.values())
        ):
            self.close()  # the ranks may be out of step, or have lost their GPU for good
        report = f"failed: {sorted(errors)}; no answer: {waiting}"
        raise AssertionError(f"{report}\n{next(iter(errors.values()), '')}")

    def close(self):
        for process, _ in self._workers:
            process.kill()
            process.join()
        if self._workers:
            self._folder.cleanup()
        self._workers = []
