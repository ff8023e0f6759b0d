"""Random calls of every loss under every kind of sharding, against unsharded float64 torch.

The long run is ``pytest tests/stress --stress 20000``. `--stress-seed` draws other calls.
"""

import contextlib
import itertools
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, seed, settings

from tests.stress.cases import FAMILIES, cases, naming
from tests.stress.judging import is_valid, judge
from tests.stress.running import run_all
from tests.support.devices import INTERPRETED

QUICK_CASES = 600
_BATCH = 25
_OWN = [family for family in FAMILIES if not family.startswith(("patched", "sequences"))]
# Each test's part of all cases. One on real ranks costs several times as much as one without.
SHARES = {
    **{("whole", family): 0.13 for family in _OWN},
    ("whole", "tokens"): 0.185,
    ("whole", "sequences"): 0.005,
    **{("class_shards", family): 0.04 for family in _OWN},
    **{("dtensor", family): 0.035 for family in FAMILIES},
    ("dtensor", "patched_others"): 0.045,
    ("dtensor", "sequences"): 0.01,
    **{("triton", family): 0.006 for family in _OWN},
    **{("triton_shards", family): 0.0015 for family in _OWN},
}


@pytest.fixture(autouse=True)
def _one_thread():
    """Idle threads spin, on cores that the ranks need."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def _drawn(strategy, count, number):
    """`count` distinct cases. They are checked afterwards, so that ranks get many at a time."""
    found = {}
    for attempt in itertools.count():  # Hypothesis repeats itself, and torch refuses a few cases

        @seed(f"{number} {attempt}")
        @settings(max_examples=count - len(found) + 3, derandomize=False)
        @given(strategy)
        def collect(case):
            if is_valid(case):
                found[case] = None

        collect()
        if len(found) >= count:
            return list(found)[-count:]  # its first case is always the simplest


def _on_ranks(ranks, batches):
    """Each batch's results, by case and then by rank. The ranks work one batch ahead."""
    with ThreadPoolExecutor(1) as thread:
        try:
            for by_rank in thread.map(lambda batch: ranks.run(run_all, batch), batches):
                yield zip(*by_rank, strict=True)
        finally:
            thread.shutdown(cancel_futures=True)


@pytest.mark.timeout(0)  # the time follows from --stress, and the pool has its own limit
@pytest.mark.parametrize(("where", "family"), SHARES)
def test_losses_and_gradients_equal_those_of_one_process(request, ranks, where, family):
    total, number = (request.config.getoption(name) for name in ("--stress", "--stress-seed"))
    if where.startswith("triton"):
        if total is None or not INTERPRETED:
            pytest.skip("Triton's interpreter is for the long run")
        pytest.importorskip("triton")
    count = math.ceil(SHARES[where, family] * (total or QUICK_CASES))
    drawn = _drawn(cases(family, where), count, f"{where} {family} {number}")
    batches = [drawn[i : i + _BATCH] for i in range(0, count, _BATCH)]
    if drawn[0].sharding:
        results = _on_ranks(ranks, batches)
    else:
        results = (zip(run_all(batch), strict=True) for batch in batches)
    with contextlib.closing(results):
        for batch, found in zip(batches, results, strict=True):
            for case, by_rank in zip(batch, found, strict=True):
                with naming(case):
                    judge(case, by_rank)
    request.node.user_properties.append(("cases", count))
