"""Makes a small layer take each strategy."""

import contextlib
from unittest import mock

import torch

from shardloss.linear import passes, plan
from shardloss.linear.schedule import Schedule
from tests.support.problems import linear_problem

STRATEGIES = [plan.SAVE_LOGITS, plan.GRAD_IN_FORWARD, plan.RECOMPUTE]
SPANS = [(0, 600), (600, 0), (600, 500), (1100, 1)]  # four uneven shards of 1101 classes


def scheduled(strategy, shape, options=(), *, shards=1, dtype=torch.bfloat16, **settings):
    """A `linear_problem` that takes this strategy, in half precision with several blocks."""
    call = linear_problem(shape, options, dtype=dtype, **settings)
    classes = call["vocab"].size if "vocab" in call else shape[-1]
    tokens, width = call["input"].shape[:-1].numel(), -(-classes // shards)
    wide = dtype.itemsize > 2
    assert not (wide and strategy == plan.SAVE_LOGITS), "only packed logits are saved"
    row = width * 4 + 8 * call["input"].shape[-1] if wide else width * 2.7
    row += width * 4 * call["target"].is_floating_point()
    sizes = {plan.SAVE_LOGITS: tokens * row, plan.GRAD_IN_FORWARD: tokens * row * 0.6}
    blocks = min(tokens * 128 * (4 if wide else 6), tokens * width * 2.56)  # too little to save
    call["workspace_bytes"] = int(sizes.get(strategy, blocks))
    if strategy == plan.RECOMPUTE:
        call["reduction"] = "none"
        call.pop("normalizer", None)
    return call


@contextlib.contextmanager
def schedules():
    """Gives the list of those that the block's passes make, each with its plan's `strategy`."""
    made = []

    def note(job, *arguments):
        made.append(Schedule(job, *arguments))
        made[-1].strategy = job.plan.strategy
        return made[-1]

    with mock.patch.object(passes, "Schedule", note):
        yield made
