"""What only the Triton backend promises, and how it is chosen."""

import os
import subprocess
import sys
import types
import warnings

import pytest
import torch

import shardloss as sl
from shardloss.kernels import backends, dispatch
from shardloss.kernels.contract import Coefficients, Logits, SoftTargets, Teacher
from shardloss.kernels.statistics import SUM_FOR
from tests.support.devices import only_on_triton
from tests.support.reference import assert_near


def placed(row, offsets):
    """A copy of `row` at each offset from a cache line, with NaN all around."""
    buffer = row.new_full((len(row) + 256,), torch.nan)
    line = -buffer.data_ptr() // row.itemsize % 64
    for offset in offsets:
        view = buffer.fill_(torch.nan)[line + offset :][: len(row)]
        yield view.copy_(row)[None]


def all_stats(values):
    rows, columns = values.shape
    logits = Logits(values, 0, columns, 30.0, torch.full((rows,), 1.3, device=values.device))
    targets = torch.zeros(rows, 1, dtype=torch.long, device=values.device)
    stats = dispatch.row_stats(
        logits, SoftTargets(uniform=0.01), targets, None, tuple(SUM_FOR), "triton"
    )
    return [field[-1].tolist() for field in stats]


@only_on_triton
@pytest.mark.parametrize(
    ("columns", "dtype"),
    [
        (37, torch.float32),
        (4111, torch.float32),
        (4111, torch.bfloat16),
        pytest.param(70001, torch.bfloat16, marks=pytest.mark.slow_interpreted),
    ],
    ids=str,
)
def test_a_row_has_the_same_bits_at_any_address_and_in_any_company(device, columns, dtype):
    batch = torch.randn(2, columns).to(device, dtype)
    expected = all_stats(batch)
    for copy in placed(batch[-1], [0, 1, 8, 45, 63]):
        assert all_stats(copy) == expected


@only_on_triton
def test_half_logits_have_the_statistics_of_their_float32_cast(device):
    logits = torch.randn(1, 4111).to(device, torch.bfloat16)
    assert all_stats(logits) == all_stats(logits.float())


@only_on_triton
def test_divergences_have_the_same_bits_at_any_address(device):
    student, teacher = torch.randn(2, 4111).to(device)
    norms = torch.tensor([[4.0, 4.8, 4.0, 4.8]], device=device)
    results = {
        tuple(
            dispatch.divergence_terms(logits, Teacher(other, None, 0.3), norms, None, "triton")[
                0
            ].tolist()
        )
        for other in placed(teacher, [0, 3])
        for logits in (Logits(copy, 0, 4111) for copy in placed(student, [0, 3, 62]))
    }
    assert len(results) == 1


@only_on_triton
def test_targets_at_every_seam_of_a_gradient_written_in_place(device):
    columns = 16384 + 200
    (logits,) = placed(torch.randn(columns).to(device), [5])
    seams = [0, 58, 59, 2106, 2107, 16378, 16379, 16383, 16384, 16443, columns - 1]
    targets, sparse = torch.tensor([seams], device=device), torch.rand(1, 11).to(device)
    exact = logits.cpu().double().requires_grad_()
    (exact.log_softmax(1)[:, seams] * sparse.cpu()).sum().backward()
    rows = Coefficients(*torch.tensor([[0], [exact.logsumexp(1).item()]], device=device), sparse)
    source = Logits(logits, 0, columns)
    dispatch.logit_grad(logits, source, SoftTargets(), targets, rows, "triton")
    assert_near(logits, exact.grad)


@only_on_triton
def test_a_row_that_starts_past_two_to_the_31(device):
    # Only the three rows are touched, so on a CPU the rest never takes memory.
    buffer = torch.empty(2**31 + 200, dtype=torch.bfloat16, device=device)
    logits = buffer.as_strided((3, 99), (2**30 + 1, 1)).copy_(torch.randn(3, 99))
    exact, target = logits.cpu().double().requires_grad_(), torch.tensor([1, 50, 98])
    expected = torch.nn.functional.cross_entropy(exact, target)
    loss = sl.cross_entropy(logits.requires_grad_(), target.to(device), inplace_backward=True)
    assert_near(loss, expected)
    torch.autograd.grad(loss, logits)
    assert_near(logits, torch.autograd.grad(expected, exact)[0])


@only_on_triton
def test_softcap_keeps_float32_precision(device):
    x = torch.cat([torch.logspace(-6, 3, 96), torch.linspace(-60, 60, 160)])[None]
    logits, every = Logits(x.to(device), 0, 256, 30.0), torch.arange(256, device=device)[None]
    y = dispatch.row_stats(logits, SoftTargets(), every, None, (), "triton").picked
    # The bound allows for a GPU's exp2 and reciprocal, each two units in the last place off.
    torch.testing.assert_close(y.cpu().double(), 30 * (x.double() / 30).tanh(), rtol=5e-7, atol=0)


@only_on_triton
def test_the_interpreter_catches_a_false_alignment_hint(device, monkeypatch):
    if device != "cpu":
        pytest.skip("a GPU would fault")
    monkeypatch.setattr("shardloss.kernels.triton_backend.stored.aligned_with", lambda *_: True)
    (student,), (teacher,) = (placed(torch.randn(99), [offset]) for offset in (0, 1))
    with pytest.raises(Exception, match="a wide access is misaligned"):
        sl.distillation_loss(student, teacher)


def on_gpu(dtype):
    return types.SimpleNamespace(device=torch.device("cuda", 0), dtype=dtype)


@pytest.fixture
def _unchosen():
    backends._default_for_gpus.cache_clear()
    yield
    backends._default_for_gpus.cache_clear()


@pytest.mark.usefixtures("_unchosen")
def test_triton_is_the_default_on_a_gpu_but_not_for_float64():
    pytest.importorskip("triton")
    assert backends.resolve("auto", on_gpu(torch.bfloat16)) == "triton"
    assert backends.resolve("auto", on_gpu(torch.float64)) == "torch"
    assert backends.resolve("triton", on_gpu(torch.float64)) == "torch"
    assert backends.resolve("auto", torch.zeros(1)) == "torch"


@pytest.mark.usefixtures("_unchosen")
def test_without_triton_torch_serves_with_one_warning(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [backends.resolve("auto", on_gpu(torch.float32)) for _ in range(2)] == ["torch"] * 2
    assert ["cannot import Triton" in str(warning.message) for warning in caught] == [True]


def test_triton_is_imported_on_first_use_and_refuses_cpu_tensors():
    pytest.importorskip("triton")
    program = """
import sys, torch, shardloss as sl
call = torch.zeros(1, 2), torch.tensor([0])
sl.cross_entropy(*call)
assert "triton" not in sys.modules
with sl.use_backend("triton"):
    sl.cross_entropy(*call)
"""
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True
    )
    assert "ValueError: backend 'triton' needs CUDA or ROCm tensors" in done.stderr
