"""The tests stage: the suite's Triton tests, in several processes since most of it is compiling."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading

import pytest

from benchmarks.gpu.machine import ROOT, seconds_until
from benchmarks.gpu.pytest_events import MARKER


def run(record, workers, deadline, pytest_arguments=()):
    """Returns the problems. A path among `pytest_arguments` takes the place of the whole suite."""
    has_path = any(word and (ROOT / word.partition("::")[0]).exists() for word in pytest_arguments)
    command = [sys.executable, "-u", "-m", "pytest", *([] if has_path else ["tests"]), "-m", ""]
    command += ["-q", "--tb=short", "--no-summary", "-p", "no:cacheprovider"]
    command += ["-o", "console_output_style=classic"]
    # One module that cannot be imported is a failure, but must not cost the others' results.
    command += [
        "-p",
        "benchmarks.gpu.pytest_events",
        "--continue-on-collection-errors",
        *pytest_arguments,
    ]
    with contextlib.ExitStack() as stack:
        parts = [
            stack.enter_context(_Part(record, command, f"{index}/{workers}"))
            for index in range(workers)
        ]
        exit_codes = [part.wait(deadline) for part in parts]

    problems = []
    for part, exit_code in zip(parts, exit_codes, strict=True):
        problems += [f"{test} failed" for test in part.state["failed"]]
        explained = pytest.ExitCode.TESTS_FAILED if part.state["failed"] else pytest.ExitCode.OK
        last = part.state["last_started"] or "collection"
        if exit_code is None:
            problems.append(f"part {part.name} ran out of time in {last}")
        elif exit_code not in (explained, pytest.ExitCode.NO_TESTS_COLLECTED):
            problems.append(f"part {part.name} ended with exit code {exit_code} after {last}")
    collected, passed, skipped = (
        sum(part.state[key] for part in parts) for key in ("collected", "passed", "skipped")
    )
    if not passed:
        problems.append("no test passed" if collected else "no test was collected")
    record.say(f"tests: {collected} collected, {passed} passed, {skipped} skipped")
    return list(dict.fromkeys(problems))


class _Part(contextlib.AbstractContextManager):
    """One pytest process, whose output is recorded as it comes."""

    def __init__(self, record, command, name):
        self._record, self.name = record, name
        self.state = {"collected": 0, "passed": 0, "skipped": 0, "failed": [], "last_started": None}
        self._process = subprocess.Popen(
            [*command, f"--triton-part={name}"],
            cwd=ROOT,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,  # so that its ranks can be stopped with it
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def wait(self, deadline):
        """The exit code, or None if the deadline came first."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(seconds_until(deadline))

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._reader.join(2)

    def _read(self):
        for line in self._process.stdout:
            text, marker, event = line.partition(MARKER)
            if text.strip(".sxXFE\n"):  # more than pytest's own marks of progress
                self._record.log(f"[tests {self.name}] {text.rstrip()}")
            if marker:
                # A rank may have written to the rest of the line.
                self._note(json.JSONDecoder().raw_decode(event)[0])

    def _note(self, event):
        if "collected" in event:
            self.state["collected"] = event["collected"]
        elif "started" in event:
            self.state["last_started"] = event["started"]
        else:
            outcome, seconds = event["outcome"], event.get("seconds", 0)
            text = f"[tests {self.name}] {outcome} in {seconds:.1f} s: {event['test']}"
            self._record.log(f"{text}\n{event['detail']}".rstrip())
            self.state[outcome] += [event["test"]] if outcome == "failed" else 1
        self._record.put("tests", self.name, value=self.state)
