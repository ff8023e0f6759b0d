"""One row's figures: time, peak memory, and a summary of the result to compare with another's."""

import contextlib
import functools
import gc
import math
import statistics
import time

import torch
import torch.nn.functional as F

from benchmarks.gpu import losses
from benchmarks.gpu.cases import Inputs
from benchmarks.gpu.machine import DEVICE, GPU

BURSTS, BURST_MILLISECONDS = 5, 60
SLOW_MILLISECONDS = 100  # a slower call is timed only three times
# Work in float32 goes this many rows at a time.
ROWS = 2048


def _row(function):
    """Leave the card's memory to the next row, which may be in another process."""

    @functools.wraps(function)
    def run(*arguments):
        with contextlib.nullcontext() if GPU else _in_the_interpreter():
            figures = function(*arguments)
        gc.collect()
        if GPU:
            torch.cuda.synchronize()  # a fault must show in the row that caused it
            torch.cuda.empty_cache()
        return figures

    return run


def _in_the_interpreter():
    """A block in which a CPU takes a GPU's route."""
    from tests.gpu import interpreter
    from tests.support.devices import half_operands

    interpreter.prepare()  # without it, Triton 3.6's cannot run on NumPy 2.4 or later
    return half_operands()


@_row
def measure(case, loss, as_graph=False):
    """Forward plus backward of ``loss(case, inputs)``, and apart from that the host's time.

    As called, a step takes the longer of the host's time and the device's. A CUDA graph, where
    there is a GPU, takes the device's.
    """
    inputs = case.inputs(DEVICE)
    leaves = inputs.leaves
    originals = [leaf.detach().clone() for leaf in leaves]

    def step():
        value = loss(case, inputs)
        return value.detach(), torch.autograd.grad(value, leaves) if leaves else ()

    figures = _summary(*step())
    figures["intact"] = all(map(torch.equal, leaves, originals))
    del originals
    figures["host_ms"] = _host_milliseconds(step)
    if as_graph and GPU:
        graph, result, figures["MiB"] = _capture(step)
        graph.replay()
        figures |= _summary(*result) if figures["intact"] else {}  # else it read other inputs
        return figures | {"ms": _milliseconds(graph.replay), "graph": True}
    return figures | {"MiB": _peak_mebibytes(step), "ms": _milliseconds(step)}


@_row
def measure_floor(case):
    """The time of the work that no way of computing the loss can avoid."""
    inputs = case.inputs(DEVICE)
    with torch.no_grad():
        work, run, repeats = _matmuls(inputs) if case.fused else _passes(inputs)
        return {"work": work, "ms": repeats * _milliseconds(run)}


@_row
def exact_result(case):
    """The summary of eager PyTorch's result in float32, some tokens at a time so that it fits."""
    inputs = case.inputs(DEVICE)
    student = [x.detach().float().requires_grad_(x.requires_grad) for x in inputs.student]
    teacher = [x.float() for x in inputs.teacher]
    matmul, total = torch.backends.cuda.matmul, 0.0
    allowed, matmul.allow_tf32 = matmul.allow_tf32, True  # which holds bf16 operands exactly
    for start in range(0, case.tokens, ROWS):
        rows = slice(start, start + ROWS)
        sides = [(side[0][rows], *side[1:]) if side else () for side in (student, teacher)]
        part = Inputs(*sides, tuple(x[rows] for x in inputs.per_token))
        loss = losses.eager(case, part) * (len(part.student[0]) / case.tokens)
        if inputs.leaves:
            loss.backward()
        total += loss.detach()
    matmul.allow_tf32 = allowed
    return _summary(total, [x.grad for x in student if x.requires_grad])


def errors(row, expected):
    """How far the loss is from the expected one, and the worst gradient, relatively."""
    found = {"loss_error": abs(row["loss"] - expected["loss"]) / max(1.0, abs(expected["loss"]))}
    if expected["sketches"]:
        ours, theirs = (torch.tensor(each["sketches"]) for each in (row, expected))
        found["gradient_error"] = ((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).max().item()
    return found


def _summary(loss, gradients):
    return {"loss": loss.item(), "sketches": [_sketch(x.flatten(0, -2)) for x in gradients]}


def _sketch(matrix):
    """256 random sums of all its elements. They differ about as much as two matrices do."""
    generator = torch.Generator(matrix.device).manual_seed(1)
    left, right = (
        torch.randn(size, 16, generator=generator, device=matrix.device) for size in matrix.shape
    )
    pairs = zip(left.split(ROWS), matrix.split(ROWS), strict=True)
    return sum(weights.T @ (rows.float() @ right) for weights, rows in pairs).flatten().tolist()


def _passes(inputs):
    """Each side is read in forward and in backward. A copy is one read and one write."""
    (logits,), reads = inputs.student, 4 if inputs.teacher else 2
    copy = functools.partial(torch.empty_like(logits).copy_, logits)
    if not inputs.leaves:
        return "1 read", copy, 1 / 2
    return f"{reads} reads, 1 write", copy, (reads + 1) / 2


def _matmuls(inputs):
    def aligned(hidden, weight):  # an odd class count would slow cuBLAS, and so flatter every row
        return hidden, F.pad(weight, (0, 0, 0, -len(weight) % 64))

    hidden, weight = aligned(*inputs.student)
    logits = hidden.new_empty(len(hidden), len(weight))
    products = [(hidden, weight.T, logits)]
    if inputs.leaves:
        products.append((logits, weight, torch.empty_like(hidden)))
    if inputs.student[1].requires_grad:
        products.append((logits.T, hidden, torch.empty_like(weight)))
    if inputs.teacher:
        teacher_hidden, teacher_weight = aligned(*inputs.teacher)
        products.append((teacher_hidden, teacher_weight.T, logits))

    def run():
        for a, b, out in products:
            torch.mm(a, b, out=out)

    return f"{len(products)} matmul{'s' * (len(products) > 1)}", run, 1


def _milliseconds(run):
    """The median over some bursts. A burst is queued whole, as the steps of training are."""
    if not GPU:
        start = time.perf_counter()
        run()
        return 1e3 * (time.perf_counter() - start)

    def burst(calls):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        run()  # keeps the device busy while the first timed call is queued
        start.record()
        for _ in range(calls):
            run()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / calls

    once = burst(1)
    if once > SLOW_MILLISECONDS:
        return statistics.median([once, burst(1), burst(1)])
    calls = min(50, math.ceil(BURST_MILLISECONDS / max(once, 1e-3)))
    return statistics.median(burst(calls) for _ in range(BURSTS))


def _host_milliseconds(run):
    """The median time to queue a call for an idle device, with any waits that the call makes."""
    if not GPU:
        return None
    times = []
    for _ in range(3):
        torch.cuda.synchronize()
        start = time.perf_counter()
        run()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)


def _peak_mebibytes(run):
    """Beyond the inputs, and with the gradients."""
    if not GPU:
        return None
    gc.collect()  # or an earlier call's garbage, freed during this one, would hide its growth
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def _capture(step):
    """The graph, the tensors that a replay fills, and the peak memory."""
    graph, stream, results = torch.cuda.CUDAGraph(), torch.cuda.Stream(), []
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()  # cuBLAS allocates a workspace for each stream

    def capture():
        with torch.cuda.graph(graph, stream=stream):
            results.append(step())

    peak = _peak_mebibytes(capture)
    return graph, results[0], peak
