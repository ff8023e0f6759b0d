"""The device that the GPU checks run on, and what their child processes need to find."""

import math
import os
import pathlib
import platform
import time
from importlib.metadata import version

import torch

ROOT = pathlib.Path(__file__).resolve().parents[2]
GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
# Some test processes start four ranks, which need cores and the card's memory too.
WORKERS = max(1, min(12, len(os.sched_getaffinity(0)) * 3 // 4))


def describe():
    card = torch.cuda.get_device_name() if GPU else "no GPU, so the times mean nothing"
    versions = (f"{name} {version(name)}" for name in ("torch", "triton", "numpy"))
    return "; ".join([card, f"Python {platform.python_version()}", *versions])


def prepare_children():
    """Have later processes use this checkout, and Triton's interpreter if there is no GPU."""
    paths = [str(ROOT / "src"), str(ROOT), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.environ["TRITON_INTERPRET"] = "0" if GPU else "1"
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # the processes already fill the cores


def seconds_until(deadline):
    """As a timeout: None if there is no deadline."""
    return None if deadline == math.inf else max(0.0, deadline - time.monotonic())


def share(deadline, fraction):
    """The moment when this fraction of the time left has passed."""
    now = time.monotonic()
    return now + (deadline - now) * fraction
