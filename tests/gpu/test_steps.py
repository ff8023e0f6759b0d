"""Whole training steps on the Triton backend. Without a GPU they run at toy sizes."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import Shard

import shardloss as sl
from tests.gpu.steps import LOSSES, make_batch, redraw, step
from tests.support.devices import half_operands, on_backend, only_on_triton
from tests.support.placing import ClassShards, OnMesh, place
from tests.support.problems import OPTIONS, check_loss, linear_problem, problem
from tests.support.ranks import mesh
from tests.support.reference import assert_near
from tests.support.traffic import Traffic

pytestmark = only_on_triton


def assert_agree(results, expected):
    for actual, other in zip(results, expected, strict=True):
        assert_near(actual, other.cpu().double())


@contextlib.contextmanager
def on_another_stream(device):
    if device != "cuda":
        yield
        return
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield
    torch.cuda.current_stream().wait_stream(stream)


def needs_gpu(device):
    if device != "cuda":
        pytest.skip("needs a GPU")


@pytest.mark.parametrize("name", LOSSES)
def test_a_step_repeats_bit_for_bit_and_agrees_with_the_torch_backend(device, name):
    batch = make_batch(device)
    redraw(batch, 0.75)
    first = step(name, batch)
    with on_another_stream(device):
        second = step(name, batch)
    assert all(map(torch.equal, first, second))
    with sl.use_backend("torch"), half_operands():  # as on a GPU, where both round alike
        assert_agree(first, step(name, batch))


@pytest.mark.parametrize("name", LOSSES)
def test_a_step_never_waits_for_the_device(device, name):
    needs_gpu(device)
    batch = make_batch(device)
    expected = step(name, batch)  # compiles
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = step(name, batch)
        with pytest.raises(RuntimeError, match="synchroniz"):
            results[0].item()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_agree(results, expected)


@pytest.mark.parametrize("name", LOSSES)
def test_a_graph_replays_with_a_changing_mask(device, name):
    needs_gpu(device)
    batch = make_batch(device)
    with on_another_stream(device):
        step(name, batch)  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(name, batch)
    for kept in (0.5, 0.0, 1.0, 0.25):
        redraw(batch, kept)
        graph.replay()
        assert_agree(results, step(name, batch))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_half_precision_matmuls_against_float64(device, dtype, reduction):
    tokens, classes = (300, 5003) if device == "cuda" else (6, 131)
    settings = {"dtype": dtype, "reduction": reduction, "workspace_bytes": 2 * tokens * classes}
    call = linear_problem((tokens, classes), ("bias", "ignored"), features=16, **settings)
    check_loss("linear_cross_entropy", call)


def test_kernels_follow_the_tensor_to_its_gpu(device):
    if device != "cuda" or torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    call = problem((5, 4111))
    check_loss("cross_entropy", call, given=place(call, device="cuda:1"))


def test_stored_logits_are_never_copied(device):
    needs_gpu(device)
    logits = torch.randn(1024, 50257, dtype=torch.bfloat16, device=device, requires_grad=True)
    target = torch.randint(50257, (1024,), device=device)
    for in_place, copies in ((False, 1), (True, 0)):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        torch.autograd.grad(sl.cross_entropy(logits, target, inplace_backward=in_place), logits)
        assert torch.cuda.max_memory_allocated() - before < (copies + 0.05) * logits.nbytes


def test_more_than_two_to_the_31_random_logits(device):
    rows, classes = (16400, 131073) if device == "cuda" else (5, 131)
    logits = torch.randn(rows, classes, dtype=torch.bfloat16, device=device, requires_grad=True)
    target = torch.randint(classes, (rows,), device=device)
    losses = sl.cross_entropy(logits, target, reduction="none")
    losses.sum().backward()
    for part in (slice(2), slice(-20, None)):  # 2**31 falls among the last 20 rows
        exact = logits[part].detach().cpu().double().requires_grad_()
        expected = F.cross_entropy(exact, target[part].cpu(), reduction="none")
        assert_near(losses[part], expected)
        assert_near(logits.grad[part], torch.autograd.grad(expected.sum(), exact)[0])


def check_two_shards(classes, backend):
    if backend == "nccl":  # which refuses two ranks of a group on one card
        torch.cuda.set_device(dist.get_rank() % 2)
    group, _ = dist.new_subgroups(2, backend=backend)
    span = [(0, classes // 3), (classes // 3, classes - classes // 3)][group.rank()]
    layout, options = ClassShards(group, span), {*OPTIONS} - {"probabilities", "padding"}
    with Traffic() as traffic:
        check_loss("cross_entropy", problem((4, classes), options, dtype=torch.bfloat16), layout)
    # The pool mends gloo's gather of GPU memory, but nobody does that for a user.
    assert (traffic.kinds, traffic.devices) == (
        ["all_gather"],
        ["cpu" if backend == "gloo" else "cuda"],
    )
    check_loss("linear_cross_entropy", linear_problem((4, classes)), layout)


def test_ranks_take_the_backend_and_the_device_of_the_test(device, ranks):
    def run():
        from triton.runtime.jit import KernelInterface

        launch = KernelInterface.__getitem__
        with mock.patch.object(KernelInterface, "__getitem__", autospec=True) as spy:
            spy.side_effect = launch
            loss = check_loss("cross_entropy", problem((2, 9)), OnMesh(mesh(4), [Shard(1)]))
        return loss.to_local().device.type, spy.called

    assert ranks.run(run) == [(device, True)] * 4
    with on_backend("auto"):
        assert ranks.run(run) == [("cpu", False)] * 4


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_two_class_shards(device, ranks, backend):
    if backend == "nccl" and (device != "cuda" or torch.cuda.device_count() < 2):
        pytest.skip("needs two GPUs")
    ranks.run(check_two_shards, 50257 if device == "cuda" else 131, backend)
