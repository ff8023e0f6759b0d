"""What only the Triton backend promises, and how it is chosen."""

import os
import subprocess
import sys
import types
import warnings
from unittest import mock

import pytest
import torch

import shardloss as sl
from shardloss.kernels import backends, dispatch
from shardloss.kernels.contract import Coefficients, Logits, SoftTargets, Teacher
from shardloss.kernels.statistics import SUM_FOR
from tests.support.devices import only_on_triton
from tests.support.problems import check_loss, problem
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
def test_a_pixel_has_the_same_bits_with_its_classes_apart(device):
    images = torch.randn(2, 21, 5).to(device)
    assert all_stats(images[1].T) == all_stats(images[1].T.contiguous())


IMAGES = {
    "plain": lambda x: x,
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "cropped": lambda x: x[:, :, 1:, 2:],  # no view makes this a stack
}


@only_on_triton
@pytest.mark.parametrize("layout", IMAGES)
@pytest.mark.parametrize("classes", [2, 150])
def test_images_over_several_programs_in_place(device, classes, layout):
    side = 19 if classes == 2 else 5
    images = IMAGES[layout](torch.randn(2, classes, side, side).to(device)).requires_grad_()
    call = problem(images.shape, ("ignored", "token_temperature"), class_dim=1, reduction="none")
    call["input"] = images.detach().cpu().clone().requires_grad_()
    check_loss("cross_entropy", call, given={"input": images, "inplace_backward": True})


@only_on_triton
def test_images_are_read_where_they_lie(device):
    images, target = torch.randn(2, 21, 4, 4, device=device), torch.randint(21, (2, 4, 4))
    logits = Logits(images.movedim(1, -1), 0, 21)
    with mock.patch.object(backends.load("triton"), "row_stats") as kernel:
        dispatch.row_stats(logits, SoftTargets(), target.to(device), None, (), "triton")
    (call,) = kernel.call_args_list
    assert call.kwargs["logits"].values.data_ptr() == images.data_ptr()


@only_on_triton
@pytest.mark.parametrize("divergence", ["forward_kl", "reverse_kl", "jsd"])
def test_a_divergence_with_its_classes_apart(device, divergence):
    def loss_and_gradient(backend, student, teacher):
        with sl.use_backend(backend):
            loss = sl.distillation_loss(student.requires_grad_(), teacher, divergence=divergence)
        return loss, *torch.autograd.grad(loss, student)

    student, teacher = torch.randn(2, 21, 5).mT, torch.randn(2, 5, 21)
    found = loss_and_gradient("triton", student.to(device), teacher.to(device))
    exact = loss_and_gradient("torch", student.double(), teacher.double())
    for pair in zip(found, exact, strict=True):
        assert_near(*pair)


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
@pytest.mark.parametrize(
    ("shape", "strides"),
    [((3, 99), (2**30 + 1, 1)), ((3, 1099), (2**30 + 1, 1)), ((3, 3), (1, 2**30 + 1))],
    ids=["narrow", "wide", "classes apart"],
)
def test_logits_that_lie_past_two_to_the_31(device, shape, strides):
    # Only the three rows are touched, so on a CPU the rest never takes memory.
    buffer = torch.empty(2**31 + 1200, dtype=torch.bfloat16, device=device)
    logits = buffer.as_strided(shape, strides).copy_(torch.randn(shape))
    exact, target = logits.cpu().double().requires_grad_(), torch.tensor([1, 2, shape[1] - 1])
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
    (student,), (teacher,) = (placed(torch.randn(1099), [offset]) for offset in (0, 1))
    with pytest.raises(Exception, match="a wide access is misaligned"):
        sl.distillation_loss(student, teacher)


def on_gpu(dtype):
    return types.SimpleNamespace(is_cuda=True, is_cpu=False, dtype=dtype)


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
