import contextlib
import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

import shardloss as sl
from tests.gpu import interpreter
from tests.support.ranks import Pool

# Triton reads this when it is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.explicit, Phase.generate],  # shrinking would restart the ranks over and over
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def ranks():
    pool = Pool()
    yield pool
    pool.close()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["torch", "numba", "triton"])
def device(request):
    """Runs the test on each backend, and gives the device for its tensors."""
    if request.param == "triton":
        pytest.importorskip("triton")
        if INTERPRETED:
            interpreter.prepare()
    with sl.use_backend(request.param):
        yield "cuda" if request.param == "triton" and not INTERPRETED else "cpu"


@pytest.fixture(params=["short", "general"])
def either_path(request):
    """Runs the test on the short path, which small inputs take, and on the general one."""
    with contextlib.nullcontext() if request.param == "short" else sl.use_backend("torch"):
        yield


def pytest_addoption(parser):
    parser.addoption(
        "--triton-part",
        metavar="I/N",
        help="run only the tests on the Triton backend, and of those every Nth from the Ith",
    )
    parser.addoption(
        "--stress",
        type=int,
        metavar="CASES",
        help="run this many random calls in tests/stress, in place of the quick set",
    )
    parser.addoption("--stress-seed", type=int, default=0, help="draws other random calls")


def pytest_configure(config):
    config.addinivalue_line("markers", "large: too much work for Triton's interpreter")
    config.addinivalue_line("markers", "slow_interpreted: slow under Triton's interpreter")


def pytest_terminal_summary(terminalreporter):
    passed = terminalreporter.stats.get("passed", [])
    counts = [count for test in passed for key, count in test.user_properties if key == "cases"]
    if counts:
        terminalreporter.write_line(f"stress: {sum(counts)} distinct random calls passed")


@pytest.hookimpl(tryfirst=True)  # before -m reads the marks
def pytest_collection_modifyitems(config, items):
    on_triton = [
        item
        for item in items
        if hasattr(item, "callspec") and item.callspec.params.get("device") == "triton"
    ]
    for item in on_triton if INTERPRETED else []:
        # The interpreter takes some 30 ms a row, so by default it runs only the kernels' own tests.
        if item.get_closest_marker("large"):
            item.add_marker(pytest.mark.skip(reason="too large for Triton's interpreter"))
        if item.path.parent.name != "kernels" or item.get_closest_marker("slow_interpreted"):
            item.add_marker(pytest.mark.slow)
    if part := config.getoption("--triton-part"):
        index, count = map(int, part.split("/"))
        items[:] = on_triton[index::count]
