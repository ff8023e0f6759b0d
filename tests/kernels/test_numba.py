"""What is particular to the numba backend. test_backends.py checks its results."""

import math
import os
import pathlib
import platform
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
import torch

import shardloss as sl
from shardloss.kernels import backends
from shardloss.kernels.numba_backend import cache, elementary, gradient, jit, lanes, stats, threads
from tests.support.problems import check_loss, problem

BELOW_ZERO = -np.geomspace(1e-12, 999, 2**14)
_STEP = 1


def test_large_cpu_inputs_use_it_by_default():
    def chosen(rows, dtype):
        return backends.resolve("auto", torch.empty(rows, 50257, dtype=dtype))

    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        assert (chosen(1, dtype), chosen(64, dtype)) == ("torch", "numba")
    assert chosen(64, torch.float64) == "torch"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["row_stats", "logit_grad"])
def test_the_assembly_has_vector_instructions(name):
    for dtype in (torch.float32, torch.float16):
        with sl.use_backend("numba"):
            check_loss("cross_entropy", problem((2, 9), ("softcap", "probabilities"), dtype=dtype))
    kernel = {"row_stats": stats.row_stats, "logit_grad": gradient.logit_grad}[name]
    (signature,) = kernel.signatures  # one only, since each takes seconds to compile
    fresh = numba.njit(signature, **{k: kernel.targetoptions[k] for k in ("nogil", "error_model")})
    assembly = fresh(kernel.py_func).inspect_asm(signature)
    on_x86 = platform.machine() in ("x86_64", "AMD64")
    multiply_add = r"vfmadd\d+ps\s.*%[yz]mm" if on_x86 else r"fmla(\.4s|\s+v\d+\.4s)"
    assert len(re.findall(multiply_add, assembly)) >= 20


@pytest.mark.parametrize(
    ("name", "constants", "exact", "points"),
    [
        ("exp", (), np.exp, np.linspace(-16, 1, 2**14)),
        ("tanh", (), np.tanh, np.geomspace(1e-8, 99, 2**14) * (-1) ** np.arange(2**14)),
        *(
            ("log_blend", (w, 1 - w), lambda x, w=w: np.log1p(w * np.expm1(x)), BELOW_ZERO)
            for w in (1e-6, 0.5, 1 - 1e-6)
        ),
    ],
)
def test_elementary_functions(name, constants, exact, points):
    function = getattr(elementary, name)

    @numba.njit
    def apply(address, size):
        for i in range(0, size, lanes.LANES):
            row = (address, lanes.FLOAT32)
            lanes.store(row, i, size - i, function(lanes.load(row, i, size - i), *constants))

    x = np.append(points, math.nan).astype(np.float32)
    y = x.copy()
    apply(y.ctypes.data, len(y))
    np.testing.assert_allclose(y, exact(x.astype(np.float64)), rtol=4 * 2**-23)


@pytest.mark.parametrize("beta", [0.01, 0.5, 0.99])
def test_jsd_stays_precise_between_near_and_confident_sides(beta):
    student = torch.tensor([[0.0, 0.1, -0.2], [9.0, 0.0, -math.inf]], requires_grad=True)
    teacher = torch.tensor([[0.01, 0.1, -0.21], [10.0, 0.0, -math.inf]])
    with sl.use_backend("numba"):
        loss = sl.distillation_loss(student, teacher, divergence="jsd", beta=beta, reduction="none")
    logits = student.detach().double().requires_grad_()
    p, q = (x.clamp(min=-200).softmax(1) for x in (logits, teacher.double()))
    m = beta * q + (1 - beta) * p
    exact = (beta * q * (q / m).log() + (1 - beta) * p * (p / m).log()).sum(1)
    # A few roundings of the gap between the sides' logs, not of the logs themselves.
    allowed = 4 * 2**-23 * (m * (q / p).log().abs()).sum(1)
    assert ((loss - exact).abs() <= allowed).all()
    found, expected = torch.autograd.grad([loss.sum(), exact.sum()], [student, logits])
    assert ((found - expected).norm(dim=1) <= 2e-4 * expected.norm(dim=1)).all()


@pytest.mark.parametrize("count", [1, 3])
def test_it_follows_torchs_thread_count(count):
    before, seen, rows = torch.get_num_threads(), set(), []

    def kernel(begin, end):
        seen.add(threading.get_ident())
        rows.extend(range(begin, end))
        threading.Event().wait(0.02)

    torch.set_num_threads(count)
    try:
        threads.run(kernel, torch.empty(100, 50000))
    finally:
        torch.set_num_threads(before)
    assert sorted(rows) == list(range(100))
    assert len(seen) == min(count, os.cpu_count() + 1)


def test_calls_from_several_threads():
    logits, target = torch.randn(4, 32, 50257), torch.arange(32)
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda x: sl.cross_entropy(x, target), logits))
    assert together == [sl.cross_entropy(x, target) for x in logits]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_after_first_use():
    script = """
import os, signal, numpy, torch, shardloss
logits, target = torch.from_numpy(numpy.ones((32, 50257), "float32")), torch.arange(32)
loss = shardloss.cross_entropy(logits, target)
if not os.fork():
    signal.alarm(60)
    os._exit(int(shardloss.cross_entropy(logits, target) != loss))
assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=180)


def test_a_first_call_at_exit():
    script = """
import atexit, torch, shardloss
torch.set_num_threads(2)
logits, target = torch.ones(32, 2**15), torch.arange(32)
atexit.register(lambda: print(shardloss.cross_entropy(logits, target).item()))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=180)
    assert float(done.stdout or "nan") == pytest.approx(math.log(2**15)), done.stderr


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Calls a kernel as a new process would. Gives its result, and whether it came from disk."""

    def add(x):
        return x + _STEP

    def call():
        compiled = jit.kernel(add)
        return compiled(1), bool(compiled.stats.cache_hits)

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return call


@pytest.mark.parametrize("name", ["numba_backend/lanes.py", "contract.py"])
def test_an_upgrade_of_a_file_that_kernels_use(start, monkeypatch, name):
    assert [start(), start()] == [(2, False), (2, True)]
    read = pathlib.Path.read_bytes
    monkeypatch.setattr(pathlib.Path, "read_bytes", lambda x: read(x) + b"#" * x.match(name))
    monkeypatch.setattr(cache, "_ORIGIN", cache._origin())
    monkeypatch.setitem(globals(), "_STEP", 2)
    assert [start(), start()] == [(3, False), (3, True)]


@pytest.mark.parametrize(
    "damage", [lambda x: b"", lambda x: x[: len(x) // 2], lambda x: x[:900] + bytes(999) + x[1899:]]
)
def test_a_damaged_entry_is_replaced(start, tmp_path, damage):
    start()
    (entry,) = tmp_path.glob("*/*")
    entry.write_bytes(damage(entry.read_bytes()))
    assert [start(), start()] == [(2, False), (2, True)]


def test_a_full_disk(start):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, before[1]))
    try:
        found = [start(), start()]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert [*found, start(), start()] == [(2, False)] * 3 + [(2, True)]


def test_an_unwritable_cache_is_no_error(monkeypatch):
    def refuse(self):
        raise PermissionError

    monkeypatch.setattr(numba.core.caching._CacheLocator, "ensure_cache_path", refuse)
    assert jit.kernel(lambda x: x + 1)(1) == 2


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 features")
def test_a_cpu_without_fused_multiply_add(tmp_path):
    script = """
import torch, shardloss
logits = (1e4 - 64 * torch.randint(4, (4, 300))).bfloat16()
with shardloss.use_backend("numba"):
    loss = shardloss.cross_entropy(logits, logits.argmax(-1), temperature=7.0)
exact = torch.nn.functional.cross_entropy(logits.double() / 7, logits.argmax(-1))
assert abs(loss - exact) < 1e-6, (loss, exact)
"""
    cpu = {"NUMBA_CPU_NAME": "ivybridge", "NUMBA_CPU_FEATURES": "", "NUMBA_CACHE_DIR": tmp_path}
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300, env=os.environ | cpu)
