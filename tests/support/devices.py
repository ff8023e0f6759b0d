"""The backend that the running test is on, and the device and sizes that go with it."""

import contextlib
import os

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import shardloss as sl
from tests.gpu import interpreter

# Triton reads this when it is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

_backend = "auto"

only_on_triton = pytest.mark.parametrize("device", ["triton"], indirect=True)


def also_on_triton(**chosen):
    """Runs a test on the default backend, and on Triton with the `chosen` values of parameters."""

    def decorate(test):
        on_both = pytest.mark.parametrize("device", ["auto", "triton"], indirect=True)
        return on_both(pytest.mark.triton_cases(**chosen)(pytest.mark.usefixtures("device")(test)))

    return decorate


def current_backend():
    return _backend


def current_device():
    return "cuda" if _backend == "triton" and not INTERPRETED else "cpu"


def sized(full, toy):
    """Triton's interpreter takes some 30 ms a row, so it gets the toy size."""
    return toy if _backend == "triton" and INTERPRETED else full


@contextlib.contextmanager
def on_backend(name):
    """Gives the device. "auto" leaves the choice of backend to the library."""
    global _backend
    previous, _backend = _backend, name
    try:
        with contextlib.ExitStack() as stack:
            if name != "auto":
                stack.enter_context(sl.use_backend(name))
            if name == "triton":
                _prepare_triton(stack)
            yield current_device()
    finally:
        _backend = previous


def _prepare_triton(stack):
    # TF32, which a GPU's fused attention uses too, would add its error to the one being measured.
    torch.set_float32_matmul_precision("highest")
    stack.enter_context(sdpa_kernel(SDPBackend.MATH))
    if INTERPRETED:
        interpreter.prepare()
    else:
        torch.cuda.init()  # or a DeviceMesh would guess this rank's GPU
        torch.cuda.set_device(0)
        stack.callback(torch.cuda.synchronize)  # a late fault must fail the test that caused it
