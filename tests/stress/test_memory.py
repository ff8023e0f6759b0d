"""Training for many steps leaves nothing behind, even with the garbage collector off."""

import collections
import contextlib
import gc
import json
import os
import pathlib
import time

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Replicate, Shard

import shardloss as sl
from tests.support.placing import distribute
from tests.support.ranks import mesh


def census():
    """Live objects by type, and the bytes in live tensors."""
    objects = gc.get_objects()
    counts = collections.Counter(kind.__name__ for kind in map(type, objects))
    tensors = [x for x in objects if type(x) in (torch.Tensor, torch.nn.Parameter)]
    storages = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}
    # Lists and dicts can grow with no new object.
    counts["items held"] = sum(len(x) for x in objects if type(x) in (list, dict, set))
    counts["storage bytes"] = sum(storages.values())
    counts["unfinished collectives"] = torch._C._distributed_c10d._get_work_registry_size()
    return counts


@contextlib.contextmanager
def after_steps(step, steps, measure=census, warm_up=2):
    """Gives a function that says what `steps` more calls have added to `measure`."""
    gc.collect()
    gc.freeze()  # which hides older objects, so that counting is quick
    gc.disable()
    try:
        for _ in range(warm_up):
            step()
        measure()  # its first call fills caches of its own
        before = json.dumps(measure())  # a string is not counted
        for _ in range(steps):
            step()
        yield lambda: measure() - collections.Counter(json.loads(before))
    finally:
        gc.enable()


def leaks(step, steps, patience=10):
    """A leak adds something in every step, and keeps it. Caches add a fixed amount."""
    exact = ("storage bytes", "unfinished collectives", "Tensor", "DTensor")
    with after_steps(step, steps) as growth:
        # A gloo thread lets go of a collective's buffer only after the caller's wait has returned.
        deadline = time.monotonic() + patience
        while True:
            found = {k: n for k, n in growth().items() if n > (0 if k in exact else steps // 2)}
            if not found or time.monotonic() > deadline:
                return found
            time.sleep(0.05)


def test_a_kept_tensor_is_found():
    kept = []
    found = leaks(lambda: kept.append(torch.zeros(3)), 6, patience=0.1)
    assert (found["Tensor"], found["storage bytes"]) == (6, 72)


def training(classes=32, features=8):
    """A step on 2 x 2 ranks: one stored and one fused micro-batch, with new masks each time."""
    grid = mesh(2, 2)
    data, vocab = grid.get_group(0), sl.Vocab(classes, grid.get_group(1))
    weight = torch.nn.Parameter(torch.randn(classes // 2, features))

    def step():
        hidden = torch.randn(2, 6, features, requires_grad=True)
        targets = torch.randint(classes, (2, 6)).masked_fill(torch.rand(2, 6) < 0.3, -100)
        mean = sl.GlobalMean(list(targets), group=data, grad_reduction="sum")
        logits = F.linear(hidden[0], weight), sl.LinearLogits(hidden[1], weight)
        for input, target in zip(logits, targets, strict=True):
            sl.cross_entropy(input, target, vocab=vocab, normalizer=mean).backward()
        assert mean.value().isfinite()
        weight.grad = None

    return step


@pytest.mark.parametrize("steps", [50, pytest.param(1000, marks=pytest.mark.slow)])
def test_many_steps(ranks, steps):
    assert ranks.run(lambda: leaks(training(), steps)) == [{}] * 4


def _policy(stats, advantage):
    return advantage * stats.logprob + stats.entropy


def _patched(logits, target, teacher):
    if isinstance(logits, sl.LinearLogits):
        logits = F.linear(logits.hidden, logits.weight)
    with sl.patch():
        return F.cross_entropy(logits, target) + F.mse_loss(logits, teacher)


LOSSES = {
    "patched": _patched,
    "in place": lambda x, t, _: sl.cross_entropy(x, t, label_smoothing=0.1, inplace_backward=True),
    "token_stats": lambda x, t, _: sl.token_stats(x, t, entropy=True).entropy,
    "token_loss": lambda x, t, _: sl.token_loss(x, t, _policy, t.float(), entropy=True),
    "jsd": lambda x, t, teacher: sl.distillation_loss(x, teacher, divergence="jsd"),
    "unreduced kl": lambda x, t, teacher: sl.distillation_loss(x, teacher, reduction="none"),
    "top_k": lambda x, t, _: sl.distillation_loss(x, sl.TopK(t[:, None], -t[:, None].float())),
}


@pytest.mark.parametrize("name", LOSSES)
def test_other_losses_on_dtensors(ranks, name):
    def run():
        hidden = distribute(torch.randn(6, 4, requires_grad=True), mesh(2), [Replicate()])
        weight = distribute(torch.randn(9, 4, requires_grad=True), mesh(2), [Shard(0)])
        stored = distribute(torch.randn(6, 9, requires_grad=True), mesh(2), [Shard(1)])
        teacher, target = stored.detach().clone(), torch.arange(6)

        def step():
            inputs = {"numba": stored.clone(), "torch": sl.LinearLogits(hidden, weight)}
            for backend, logits in inputs.items():
                with sl.use_backend(backend):
                    LOSSES[name](logits, target, teacher).to_local().sum().backward()

        return leaks(step, 6)

    assert ranks.run(run) == [{}] * 4


@pytest.mark.slow
@pytest.mark.skipif(not pathlib.Path("/proc/self/statm").exists(), reason="needs Linux")
def test_resident_memory_over_a_thousand_steps(ranks):
    def resident():
        pages = int(pathlib.Path("/proc/self/statm").read_text().split()[1])
        return collections.Counter(bytes=pages * os.sysconf("SC_PAGE_SIZE"))

    def run():
        with after_steps(training(classes), 1000, resident, warm_up=200) as growth:
            return growth()["bytes"]

    classes = 2**15
    grown = ranks.run(run)
    # The allocator may hold on to a few buffers. A leak of one a step would be a thousand.
    assert max(grown) < 20 * (6 * classes // 2 * 4), grown
