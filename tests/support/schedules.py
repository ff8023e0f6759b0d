"""Makes a small layer take a GPU's route, and each of its schedules."""

import contextlib
from unittest import mock

import torch

from shardloss.kernels import matmul
from shardloss.linear import loop, plan
from shardloss.linear.schedule import Schedule
from tests.support.problems import linear_problem

MODES = [plan.KEPT, plan.AT_ONCE, plan.AGAIN]


def half_operands():
    """A block in which a CPU multiplies half-precision operands, as a GPU does."""
    return mock.patch.object(matmul, "operand_dtype", lambda device, precision: precision)


def scheduled(mode, shape, options=(), *, shards=1, dtype=torch.bfloat16, **settings):
    """A `linear_problem` that takes this schedule, in half precision with several blocks."""
    call = linear_problem(shape, options, dtype=dtype, **settings)
    classes = call["vocab"].size if "vocab" in call else shape[-1]
    tokens, width = call["input"].shape[:-1].numel(), -(-classes // shards)
    wide = dtype.itemsize > 2
    assert not (wide and mode == plan.KEPT), "only packed logits are kept"
    row = width * 4 + 8 * call["input"].shape[-1] if wide else width * 2.7
    row += width * 4 * call["target"].is_floating_point()
    sizes = {plan.KEPT: tokens * row, plan.AT_ONCE: tokens * row * 0.6}
    call["workspace_bytes"] = int(sizes.get(mode, tokens * 128 * (4 if wide else 6)))
    if mode == plan.AGAIN:
        call["reduction"] = "none"
        call.pop("normalizer", None)
    return call


@contextlib.contextmanager
def schedules():
    """Gives the list of those that the block's calls make."""
    made = []

    def note(*arguments):
        made.append(Schedule(*arguments))
        return made[-1]

    with mock.patch.object(loop, "Schedule", note):
        yield made
