import gc
import getpass
import os
import tempfile

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from tests.support.devices import INTERPRETED, on_backend
from tests.support.ranks import Pool, alone

# Or each process that compiles would start others that import torch: to try the CPU's vector
# instructions, and to compile in parallel on cores that are already full.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
# Inductor's cache is blind to the vector width, and code for another one corrupts the heap.
_CACHE = f"torchinductor_{getpass.getuser()}_{torch.backends.cpu.get_cpu_capability()}"
os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", os.path.join(tempfile.gettempdir(), _CACHE))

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
    """Runs the test, and the ranks' work for it, on each backend. Gives the device for tensors."""
    if request.param == "triton":
        pytest.importorskip("triton")
    with on_backend(request.param) as name:
        yield name


@pytest.fixture
def lone_rank(device):
    """The mesh of a one-rank world in this process: NCCL on a GPU, and otherwise gloo."""
    with alone() as mesh:
        yield mesh


def pytest_addoption(parser):
    parser.addoption(
        "--triton-part",
        metavar="I/N",
        help="run only the tests on the Triton backend, and of those part I, from 0, of N",
    )
    parser.addoption(
        "--stress",
        type=int,
        metavar="CASES",
        help="run this many random calls or training runs, in place of the quick set",
    )
    parser.addoption("--stress-seed", type=int, default=0, help="draws other random calls")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """Two for the whole default suite. A selection is over sooner, or needs the memory."""
    everything = config.args_source == config.ArgsSource.TESTPATHS and not config.option.keyword
    selected = config.option.triton_part or config.option.markexpr != "not slow"
    return 2 if everything and not selected else 0


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        torch.set_num_threads(1)  # idle threads spin, on the other worker's core
    config.addinivalue_line("markers", "triton_cases: the parameters that also run on Triton")
    config.addinivalue_line("markers", "slow_interpreted: slow under Triton's interpreter")


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk through all that has been imported


def pytest_terminal_summary(terminalreporter):
    passed = terminalreporter.stats.get("passed", [])
    counts = [count for test in passed for key, count in test.user_properties if key == "cases"]
    if counts:
        terminalreporter.write_line(f"stress: {sum(counts)} distinct random calls passed")
    runs = [each for test in passed for key, each in test.user_properties if key == "steps"]
    if runs:
        count, raised = map(sum, zip(*runs, strict=True))
        terminalreporter.write_line(f"stress: of {count} random runs, {raised} raised")


def _is_on_triton(item):
    return hasattr(item, "callspec") and item.callspec.params.get("device") == "triton"


def _is_chosen(item):
    mark = item.get_closest_marker("triton_cases")
    chosen = mark.kwargs if mark and _is_on_triton(item) else {}
    return all(item.callspec.params[name] in values for name, values in chosen.items())


def _part(items, index, count):
    """A third of the parts take the tests on ranks, since each pool is four more GPU contexts."""
    if count == 1:
        return items
    pools = max(1, count // 3)
    if index < pools:
        return [item for item in items if "ranks" in item.fixturenames][index::pools]
    others = [item for item in items if "ranks" not in item.fixturenames]
    return others[index - pools :: count - pools]


@pytest.hookimpl(tryfirst=True)  # before -m reads the marks
def pytest_collection_modifyitems(config, items):
    items[:] = filter(_is_chosen, items)
    on_triton = list(filter(_is_on_triton, items))
    for item in on_triton if INTERPRETED else []:
        # The interpreter takes some 30 ms a row, so by default it runs only the kernels' own tests.
        if item.path.parent.name != "kernels" or item.get_closest_marker("slow_interpreted"):
            item.add_marker(pytest.mark.slow)
    if part := config.getoption("--triton-part"):
        items[:] = _part(on_triton, *map(int, part.split("/")))
