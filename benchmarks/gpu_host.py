"""Times the Python of forward plus backward on the GPU's route, without a GPU.

The calls go through Triton's own launcher to a stand-in driver, on a few tokens in host memory, and
their class shards are on a fake process group. So the driver's and NCCL's own time is left out.
"""

import argparse
import contextlib
import cProfile
import pstats
import time
import types
from unittest import mock

import torch
import torch.nn.functional as F
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import shardloss as sl
from benchmarks.gpu_counts import class_shards

TOKENS, FEATURES, CLASSES = 4, 8, 2**14
_DRIVER = types.SimpleNamespace(
    get_current_device=lambda: 0,
    get_current_stream=lambda device: 0,
    get_current_target=lambda: GPUTarget("cuda", 90, 32),
)


class _Binary:
    """It only clears the small float64 tensors, which would otherwise report faults."""

    function = packed_metadata = None

    def __init__(self):
        self._records = None

    def launch_metadata(self, *_):
        return None

    def run(self, *arguments):
        if self._records is None:
            self._records = [i for i, x in enumerate(arguments) if _is_record(x)]
        for i in self._records:
            arguments[i].zero_()


def _is_record(value):
    return torch.is_tensor(value) and value.dtype == torch.float64 and value.shape == (4,)


def _serves(logits):
    """Unlike a Mock, this takes no time."""


def _compile(kernel, key, signature, device, *_):
    kernel.device_caches[device][0][key] = binary = _Binary()
    return binary


@contextlib.contextmanager
def _no_card():
    triton.runtime.driver.set_active(_DRIVER)
    with (
        mock.patch("shardloss.kernels.backends._check_triton_serves", _serves),
        mock.patch.object(JITFunction, "_do_compile", _compile),
        sl.use_backend("triton"),
    ):
        yield


def steps(shards, vocab):
    logits = torch.zeros(TOKENS, CLASSES // shards, dtype=torch.bfloat16, requires_grad=True)
    target, small = torch.zeros(TOKENS, dtype=torch.int64), torch.zeros(1, 2, requires_grad=True)
    losses = {
        "cross_entropy": lambda: sl.cross_entropy(logits, target, vocab=vocab),
        "token_stats": lambda: sl.token_stats(logits, target, vocab=vocab).logprob.sum(),
    }
    if shards == 1:
        losses["F.cross_entropy"] = lambda: F.cross_entropy(small, target[:1])

    def step(loss):
        logits.grad = small.grad = None
        loss().backward()

    return {name: lambda loss=loss: step(loss) for name, loss in losses.items()}


def least_time(step, calls=2000):
    """All else on a machine can only add to it."""
    times = []
    for _ in range(calls):
        started = time.perf_counter()
        step()
        times.append(time.perf_counter() - started)
    return min(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", action="store_true", help="also show where the time goes")
    profiles = parser.parse_args().profile
    torch.set_num_threads(1)
    print("| Stored logits | Shards | Host ms |\n|---|---|---|")
    for shards in (1, 8):
        with class_shards(shards) as vocab, _no_card():
            for name, step in steps(shards, vocab).items():
                print(f"| {name} | {shards} | {least_time(step) * 1e3:.2f} |")
                if profiles:
                    with cProfile.Profile() as profile:
                        least_time(step)
                    pstats.Stats(profile).sort_stats("cumtime").print_stats(150)


if __name__ == "__main__":
    main()
