"""The backend that the running test is on, and the device and sizes that go with it."""

import contextlib
import os
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import shardloss as sl
from shardloss.kernels import matmul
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


@contextlib.contextmanager
def half_operands():
    """A block in which a CPU multiplies half-precision operands, as a GPU does."""
    multiply = matmul.multiply

    def widening(out, a, b, **options):  # torch has no such matmul for a CPU
        wide = a.is_cpu and a.dtype != out.dtype
        multiply(out, a.float() if wide else a, b.float() if wide else b, **options)

    with (
        mock.patch.object(matmul, "operand_dtype", lambda device, precision: precision),
        mock.patch.object(matmul, "multiply", widening),
    ):
        yield


def _prepare_triton(stack):
    # TF32, which a GPU's fused attention uses too, would add its error to the one being measured.
    torch.set_float32_matmul_precision("highest")
    stack.enter_context(sdpa_kernel(SDPBackend.MATH))
    if INTERPRETED:
        interpreter.prepare()
        stack.enter_context(half_operands())
    else:
        torch.cuda.init()  # or a DeviceMesh would guess this rank's GPU
        torch.cuda.set_device(0)
        stack.callback(torch.cuda.synchronize)  # a late fault must fail the test that caused it
