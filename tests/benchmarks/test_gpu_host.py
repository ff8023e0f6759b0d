"""The host's timer runs. It needs a process of its own, in which Triton does not interpret."""

import os
import re
import subprocess
import sys

import pytest

pytest.importorskip("triton")


@pytest.mark.slow
def test_it_times_every_row():
    command = [sys.executable, "-m", "benchmarks.gpu_host"]
    table = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}, text=True)
    times = re.findall(r"\| cross_entropy \| ([18]) \| ([\d.]+) \|", table)
    assert [shards for shards, time in times if float(time) > 0] == ["1", "8"]
