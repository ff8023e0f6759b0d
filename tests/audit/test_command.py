"""The command, as a user starts it."""

import json
import os
import pathlib
import signal
import socket
import subprocess
import sys
import time

import pytest

import shardloss
from shardloss.audit.cli import main

FAULTY = str(pathlib.Path(__file__).with_name("faulty_audit.py"))


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        (["--version"], 0, f"shardloss {shardloss.__version__}"),
        (["audit", "--help"], 0, "torchrun --nproc-per-node"),
        ([], 2, "required: command"),
        (["audit", "--loss", "mse"], 2, "no loss matches 'mse'; choose from cross_entropy"),
        (["audit", "--ranks", "1"], 2, "at least 2 ranks"),
        (["audit", "--timeout", "nan"], 2, "positive number"),
    ],
)
def test_usage(capsys, arguments, status, text):
    with pytest.raises(SystemExit) as stopped:
        main(arguments)
    assert stopped.value.code == status
    assert text in "".join(capsys.readouterr())


def _torchrun(ranks):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    flags = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    return [sys.executable, "-m", "torch.distributed.run", *flags]


def _run(*command):
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | loopback)


@pytest.mark.parametrize("joined", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_wrong_loss_fails_the_run_and_a_stock_hang_or_crash_does_not_end_it(joined):
    start = [*_torchrun(2), FAULTY] if joined else [sys.executable, FAULTY, "--ranks=2"]
    done = _run(*start, "--loss=l1_loss", "--timeout=4", "--device=cpu", "--json")
    assert done.returncode == 1, done.stderr
    cases = json.loads(done.stdout)["cases"]
    assert [case["stock"]["verdict"] for case in cases[:3]] == ["hangs", "crashes", "raises"]
    for case in cases:
        verdict, detail = case["shardloss"]["verdict"], case["shardloss"]["detail"]
        if case["layout"] == "partial":
            assert (verdict, detail.endswith("gradient x2")) == ("wrong", True)
        else:
            assert verdict == "right"


@pytest.mark.slow
@pytest.mark.parametrize("joined", [False, True])
def test_a_clean_run(joined):
    start = [*_torchrun(2), "-m"] if joined else [sys.executable, "-m"]
    done = _run(*start, "shardloss.audit", "--device=cpu", *["--loss=*margin*"] * joined)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("shardloss is right in all") == 1


def _is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")


def _wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("number", "status"),
    [
        (signal.SIGINT, 130),
        pytest.param(signal.SIGTERM, 143, marks=pytest.mark.slow),
        pytest.param(signal.SIGKILL, -9, marks=pytest.mark.slow),
    ],
)
def test_no_process_is_left_behind(tmp_path, number, status):
    with subprocess.Popen(
        [sys.executable, FAULTY, "--ranks=2"],
        env=os.environ | {"WORKERS_WAIT_IN": str(tmp_path)},
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(
            signal.SIGINT, signal.SIG_DFL
        ),  # a background job's is off
    ) as command:
        try:
            _wait_until(lambda: len(os.listdir(tmp_path)) == 2, 120)
            workers = os.listdir(tmp_path)
            assert all(map(_is_running, workers))
            # A terminal sends Ctrl-C to the whole group.
            (os.killpg if number == signal.SIGINT else os.kill)(command.pid, number)
            assert command.wait(30) == status
        finally:
            command.kill()
        _wait_until(lambda: not any(map(_is_running, workers)), 10 * (number == signal.SIGKILL))
        assert b"Traceback" not in command.stderr.read()
