"""Runs cases in worker processes, so that a hang or a crash costs one case and not the run.

Alone, this process supervises all the ranks. Under torchrun, each process supervises its own rank,
and the supervisors share their outcomes through torchrun's store.
"""

import contextlib
import datetime
import gc
import importlib
import json
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
import warnings
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
import torch.distributed

from shardloss import _private
from shardloss.audit.matrix import Case
from shardloss.audit.outcome import Outcome, worst
from shardloss.audit.trial import run_trial

dist: Any = torch.distributed  # its stores are public, but hidden from type checkers

# Once one rank has failed, the others are probably waiting for it.
_GRACE_SECONDS = 1.0
_POLL_SECONDS = 0.2
_START_SECONDS = 300


class StartError(Exception):
    """The ranks could not form a process group."""


class Ranks:
    def __init__(self, size: int, device: str, timeout: float) -> None:
        """`size` local ranks, or else those of torchrun."""
        self._device, self._timeout = device, timeout
        self._workers: dict[Connection, Any] = {}
        self._step = 0
        self._folder = tempfile.TemporaryDirectory(prefix="shardloss-")
        self._joined = dist.is_torchelastic_launched()
        if self._joined:
            store, self.supervisor, self.size = next(dist.rendezvous("env://"))
            attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
            self._prefix = f"shardloss/{attempt}"
            self._store = dist.PrefixStore(self._prefix, store)
            self._own, self._supervisors = [self.supervisor], self.size
        else:
            self._store, self.supervisor, self.size = dist.HashStore(), 0, size
            self._own, self._supervisors = list(range(size)), 1
        self._store.set_timeout(datetime.timedelta(seconds=_START_SECONDS + timeout))

    def start(self) -> str:
        """Start the workers, and return their device type."""
        # Forked workers need no imports, so they start again in a moment.
        importlib.import_module("shardloss.patching.torch_losses")
        _private.compiler.load()
        gc.freeze()  # or each worker's collector would scan, and so copy, all that was imported
        context = multiprocessing.get_context("fork")
        # Held back, so that no worker can be interrupted before it is known and ignores Ctrl-C.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
        try:
            for rank in self._own:
                ours, theirs = context.Pipe()
                process = context.Process(target=self._serve, args=(rank, theirs), daemon=True)
                process.start()
                theirs.close()
                self._workers[ours] = process
        finally:
            gc.unfreeze()
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT, signal.SIGTERM})
        outcome = worst(self._collect(_START_SECONDS))
        if not outcome.exact:
            raise StartError(outcome.detail)
        return outcome.detail

    def run(self, case: Case, patched: bool) -> Outcome:
        if not self._workers:
            self.start()
        for pipe in self._workers:
            with contextlib.suppress(OSError):  # a dead worker is noticed below
                pipe.send((case, patched))
        outcomes = self._collect(self._timeout)
        alike = len(set(outcomes)) == 1 and outcomes[0].verdict == "raises"
        if not (alike or all(outcome.finished for outcome in outcomes)):
            self._stop()  # the ranks may be out of step
        return worst(outcomes)

    def close(self) -> None:
        self._stop()
        self._folder.cleanup()

    def leave_together(self) -> None:
        """Wait for all supervisors: torchrun ends the rest as soon as one exits with an error."""
        self._step += 1
        self._share([])

    def _stop(self) -> None:
        for process in self._workers.values():
            process.kill()
        for pipe, process in self._workers.items():
            process.join()
            pipe.close()
        self._workers = {}

    def _collect(self, seconds: float) -> list[Outcome]:
        """An outcome for each rank, the same list in every supervisor."""
        self._step += 1
        failed = f"{self._step}/failed"
        outcomes, waiting = [], list(self._workers)
        deadline = time.monotonic() + seconds
        while waiting and time.monotonic() < deadline:
            ready: list[Any] = wait(waiting, _POLL_SECONDS)
            for pipe in ready:
                waiting.remove(pipe)
                outcomes.append(self._receive(pipe))
                if not outcomes[-1].finished:
                    self._store.set(failed, "")
            if not ready and self._store.check([failed]):
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        outcomes += [Outcome("hangs", f"no answer in {seconds:g} s")] * len(waiting)
        return self._share(outcomes)

    def _receive(self, pipe: Connection) -> Outcome:
        try:
            outcome: Outcome = pipe.recv()
            return outcome
        except (EOFError, OSError):
            self._workers[pipe].join()
            code = self._workers[pipe].exitcode
            return Outcome("crashes", signal.strsignal(-code) or "" if code < 0 else f"exit {code}")

    def _share(self, outcomes: list[Outcome]) -> list[Outcome]:
        self._store.set(f"{self._step}/{self.supervisor}", json.dumps(outcomes))
        shared = [self._store.get(f"{self._step}/{other}") for other in range(self._supervisors)]
        return [Outcome(*fields) for each in shared for fields in json.loads(each)]

    # In a worker

    def _serve(self, rank: int, pipe: Connection) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the supervisor ends the workers
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT, signal.SIGTERM})
        threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
        os.dup2(2, 1)  # gloo greets on stdout, which is for the report
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
        torch.set_num_threads(1)
        try:
            device = self._join_group(rank)
        except Exception as error:
            pipe.send(Outcome("raises", f"{type(error).__name__}: {error}"))
            return
        pipe.send(Outcome("right", device))
        while True:
            case, patched = pipe.recv()
            pipe.send(run_trial(case, patched, device))

    def _join_group(self, rank: int) -> str:
        device = self._device
        if device == "auto":
            enough = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            device = "cuda" if self._joined and torch.cuda.device_count() >= enough else "cpu"
        if device == "cuda":
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", rank)))
        if self._joined:
            address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            store = dist.PrefixStore(f"{self._prefix}/group{self._step}", dist.TCPStore(*address))
        else:
            loopback = "lo0" if sys.platform == "darwin" else "lo"
            os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = loopback
            store = dist.FileStore(f"{self._folder.name}/group{self._step}", self.size)
        backend = "nccl" if device == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=self.size)
        return device


def _exit_with_parent(parent: int) -> None:
    """A supervisor that is killed outright cannot end its workers."""
    while os.getppid() == parent:
        time.sleep(_POLL_SECONDS)
    os._exit(1)
