"""A process to measure in. Whatever a call does to it costs that call alone."""

import contextlib
import faulthandler
import multiprocessing
import os
import signal
import site
import sys
import time
import traceback

from benchmarks.gpu.machine import GPU, seconds_until

# Enough to compile a row's kernels. The interpreter is given longer.
CALL_SECONDS = 90 if GPU else 900
OUT_OF_TIME = "out of time"

# The server has imported torch but never touched CUDA, so its forks start fast and may use it.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["torch"])


class Worker(contextlib.AbstractContextManager):
    """Its output goes to `log_path`, and it can also import from the folders `sites`."""

    def __init__(self, log_path=None, sites=()):
        self._settings, self._process, self._closed = (log_path, sites), None, False

    def call(self, deadline, function, *arguments):
        """The dict that `function` returns, or ``{"missing": reason}``.

        Any failure may have spoilt the CUDA context, so the next call gets a new process.
        """
        if self._closed or time.monotonic() >= deadline:
            return {"missing": OUT_OF_TIME}
        if self._process is None:
            self._pipe, far_end = _processes.Pipe()
            process = _processes.Process(target=_serve, args=(far_end, *self._settings))
            process.start()
            far_end.close()
            self._process = process
        try:
            self._pipe.send((function, arguments))
            answered = self._pipe.poll(
                seconds_until(min(deadline, time.monotonic() + CALL_SECONDS))
            )
            reply = self._pipe.recv() if answered else {"missing": OUT_OF_TIME}
        except (EOFError, ConnectionError):
            self._process.join(5)
            reply = {"missing": f"crashed with exit code {self._process.exitcode}"}
        if "missing" in reply:
            self.stop()
        return reply

    def stop(self):
        if self._process is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # with the compilers it started
            self._process.kill()  # in case it has no group yet
            self._process.join(10)  # until then it holds the card's memory
            self._pipe.close()
            self._process = None

    def __exit__(self, *_):
        self._closed = True  # a thread that is still calling must start no new process
        self.stop()


def _serve(pipe, log_path, sites):
    os.setsid()
    if log_path:
        log = os.open(log_path, os.O_WRONLY | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        sys.stdout.reconfigure(line_buffering=True)
    faulthandler.enable()
    for folder in sites:
        sys.path.insert(0, str(folder))
        site.addsitedir(str(folder))  # reads .pth files, which PYTHONPATH would not
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            function, arguments = pipe.recv()
            try:
                reply = function(*arguments)
            except Exception as error:
                traceback.print_exc()
                first_line = str(error).strip().partition("\n")[0]
                reply = {"missing": f"{type(error).__name__}: {first_line[:100]}"}
            pipe.send(reply)
