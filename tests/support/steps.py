"""A step with unequal micro-batches, and the manual's lines for it under each framework."""

import pathlib
import re

import torch
import torch.distributed as dist

import shardloss as sl
from tests.support.models import CLASSES, Model, expected

MANUAL = pathlib.Path(__file__).parents[2] / "docs/global-mean.md"


def manual_row(framework):
    """The lines of the table's row: those for once a step, and those for each micro-batch."""
    (row,) = re.findall(
        rf"^\| \[?{framework}(?:\]\S*)? \|(.*)\|$", MANUAL.read_text(), re.MULTILINE
    )
    return ["\n".join(re.findall(r"`(.*?)`", cell)) for cell in row.split("|")]


def manual_block(framework):
    """The code that the page on frameworks gives for this one."""
    blocks = re.findall(
        r"```py\n(.*?)```", MANUAL.with_name("frameworks.md").read_text(), re.DOTALL
    )
    (block,) = (x for x in blocks if f"integrations.{framework}" in x)
    return block


def follow_manual(framework, batches, **names):
    """Runs that row on ``(x, y)`` batches, and returns the names that it has left."""
    (loss_of,) = re.findall(r"def loss_of[^`]*", MANUAL.read_text())
    once, each = manual_row(framework)
    names = {"sl": sl, "targets": [y for _, y in batches]} | names
    exec(loss_of + once, names)
    for names["x"], names["y"] in batches:
        exec(each, names)
    return names


def unequal_batch(counts, length=6):
    """A row of tokens and labels for each of `counts`, which is how many it scores."""
    tokens, labels = torch.randint(CLASSES, (2, len(counts), length))
    return tokens, labels.masked_fill(torch.arange(length) >= torch.tensor(counts)[:, None], -100)


def data_parallel_step(**options):
    """A `Model`, this rank's two micro-batches of eight, and the exact loss and gradients."""
    model, (tokens, labels) = Model(**options), unequal_batch([6, 0, 1, 6, 0, 0, 2, 5])
    answer = expected(model, tokens, labels, divisor=20)
    mine = [x.chunk(4)[dist.get_rank()].chunk(2) for x in (tokens, labels)]
    return model, list(zip(*mine, strict=True)), *answer


def manual_function(page, name):
    """A function that an example on this page defines."""
    (source,) = re.findall(
        rf"^def {name}\(.*\n(?:    .*\n)+", MANUAL.with_stem(page).read_text(), re.MULTILINE
    )
    exec(
        source,
        names := {"torch": torch, "dist": torch.distributed, "F": torch.nn.functional, "sl": sl},
    )
    return names[name]
