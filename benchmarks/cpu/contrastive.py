"""The contrastive loss on two ranks, beside gathering the features and storing the logits."""

import functools

import torch
import torch.distributed as dist
import torch.nn.functional as F

import shardloss as sl
from benchmarks.cpu.measure import step

FEATURES = 256


def two_ranks(report):
    report.on_ranks(_on_each_rank)


def _inputs(pairs):
    """This rank's queries and keys, and a learned scale."""
    queries, keys = F.normalize(torch.randn(2, pairs // 2, FEATURES), dim=-1)
    return [x.clone().requires_grad_() for x in (queries, keys, torch.tensor(20.0))]


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows):
        dist.all_gather(parts := [torch.empty_like(rows) for _ in range(2)], rows)
        return torch.cat(parts)

    @staticmethod
    def backward(ctx, gradient):
        dist.all_reduce(gradient := gradient.contiguous())
        return gradient.chunk(2)[dist.get_rank()]


def _stored(queries, keys, scale, symmetric):
    """Each rank scores its own rows against all, which is the cheaper of open_clip's two ways."""
    matches = torch.arange(len(queries)) + dist.get_rank() * len(queries)
    directions = [(queries, keys), (keys, queries)][: 1 + symmetric]
    return sum(
        F.cross_entropy(scale * own @ _Gather.apply(others).T, matches)
        for own, others in directions
    ) / len(directions)


def _ours(queries, keys, scale, symmetric):
    ranks = {"group": dist.group.WORLD, "grad_reduction": "mean"}
    return sl.contrastive_loss(queries, keys, scale=scale, symmetric=symmetric, **ranks)


def _on_each_rank(report):
    pairs = 64 if report.quick else 16384  # the peer's memory grows with the square
    leaves = _inputs(pairs)
    for symmetric, name in ((True, "symmetric"), (False, "one-way")):
        cases = {
            title: step(functools.partial(loss, *leaves, symmetric), *leaves)
            for title, loss in (("gather and store", _stored), ("shardloss", _ours))
        }
        times = report.table(f"{name} contrastive_loss, {pairs} x {FEATURES}", cases, rounds=3)
        report.target("speed-up", times["gather and store"] / times["shardloss"], least=1)

    leaves = _inputs(2 * pairs)
    cases = {"shardloss": step(functools.partial(_ours, *leaves, True), *leaves)}
    report.table(f"symmetric contrastive_loss, {2 * pairs} x {FEATURES}", cases, rounds=1)
    report.target("peak memory", report.peak_mib("shardloss"), most=1024, unit="MiB")
