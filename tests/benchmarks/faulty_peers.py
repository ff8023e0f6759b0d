"""Peers that fail on stored logits, each in its own way, and are right on a fused case."""

import ctypes
import resource
import time

from benchmarks.gpu import losses

_spoilt = False


def crashes(case, inputs):
    if not case.fused:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)
    return losses.eager(case, inputs)


def spoils_its_process(case, inputs):
    """As a fault on the device does: every later call fails too."""
    global _spoilt
    _spoilt |= not case.fused
    if _spoilt:
        raise RuntimeError("an illegal memory access")
    return losses.eager(case, inputs)


def halves_the_gradient(case, inputs):
    loss = losses.eager(case, inputs)
    return loss if case.fused else (loss + loss.detach()) / 2


def hangs():
    time.sleep(3600)
