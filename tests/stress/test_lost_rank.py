"""When a rank dies or hangs in a step, the others raise within their group's timeout."""

import contextlib
import datetime
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import shardloss as sl
from tests.support.ranks import WORLD, Pool
from tests.support.traffic import Traffic

TIMEOUT_SECONDS = 1
# For a busy machine. The pool's own group, which a loss must not use, would take minutes.
SLACK_SECONDS = 10
VICTIM = 1


@pytest.fixture
def own_ranks():
    pool = Pool(TIMEOUT_SECONDS + SLACK_SECONDS)  # each test uses up its ranks
    yield pool
    pool.close()


class Saboteur(Traffic):
    """Calls `fail` in place of the collective with this index."""

    def __init__(self, index, fail):
        super().__init__()
        self._index, self._fail = index, fail

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        sends = "c10d" in function.namespace and "wait" not in function.__name__
        if sends and len(self.sent) == self._index:
            self._fail()
        return super().__torch_dispatch__(function, types, args, kwargs)


def train(group, fused, reduction, phases, in_backward=lambda: None):
    """Two steps. A fused forward has two chunks."""
    hidden, weight = (torch.randn(rows, 4, requires_grad=True) for rows in (6, 5))
    for step in (1, 2):
        phases.append(f"forward {step}")
        logits = sl.LinearLogits(hidden, weight, workspace_bytes=3 * (4 * 5 + 8 * 4))
        logits = logits if fused else F.linear(hidden, weight)
        vocab = sl.Vocab(5 * WORLD, group)
        loss = sl.cross_entropy(logits, torch.arange(6), vocab=vocab, reduction=reduction)
        phases.append(f"backward {step}")
        loss.register_hook(lambda _: in_backward())
        loss.sum().backward()


def survive(fused, reduction, collective, dies):
    """Where this rank raised, and how long after the step began."""
    with Traffic():  # what is slow the first time must not count against the short timeout
        train(dist.group.WORLD, fused, reduction, [])
    group = dist.new_group()
    group.set_timeout(datetime.timedelta(seconds=TIMEOUT_SECONDS))
    dist.barrier()

    def fail():
        if dist.get_rank() == VICTIM:
            if not dies:  # its connections stay open, so only the timeout can tell the others
                dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

    phases, start = [], time.monotonic()
    with pytest.raises(RuntimeError), Saboteur(collective, fail):
        train(group, fused, reduction, phases, fail if collective is None else lambda: None)
    seconds = time.monotonic() - start
    if not dies:  # lets the victim go, which may die before this rank is through
        with contextlib.suppress(RuntimeError):
            dist.barrier()
    return phases[-1], seconds


@pytest.mark.parametrize(
    ("fused", "reduction", "collective", "dies", "phase"),
    [
        pytest.param(False, "mean", 0, True, "forward 1", id="stored forward"),
        # That backward needs no other rank, so the next collective is the first to fail.
        pytest.param(False, "mean", None, True, "forward 2", id="stored backward"),
        pytest.param(True, "mean", 1, True, "forward 1", id="fused between chunks"),
        pytest.param(True, "mean", 2, True, "forward 1", id="fused hidden gradient"),
        pytest.param(True, "none", None, True, "backward 1", id="fused backward"),
        pytest.param(True, "none", None, False, "backward 1", id="fused backward hangs"),
    ],
)
def test_the_others_raise(own_ranks, fused, reduction, collective, dies, phase):
    results, errors = own_ranks.attempt(survive, fused, reduction, collective, dies)
    assert errors == {VICTIM: "the process died"}
    assert len(results) == WORLD - 1, "a rank hangs"
    for where, seconds in results.values():
        assert where == phase
        assert seconds < TIMEOUT_SECONDS + SLACK_SECONDS
