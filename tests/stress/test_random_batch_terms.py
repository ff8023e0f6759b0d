"""Random steps with a balance or a contrastive loss. `--stress` and `--stress-seed` apply."""

import math
import random

import pytest
import torch

from tests.support.batch_terms import check_balance, check_contrastive, first_ranks

SHARE, QUICK_CASES = 0.02, 600


def sizes(draw, count):
    """Some are zero, but not the first."""
    return [draw.choice([0, 1, 2, 3, 7][i == 0 :]) for i in range(count)]


def balance(draw, grid, wrapper):
    parts = draw.randint(1, 3)
    flat = sizes(draw, grid.size() * parts)
    rows = [flat[i : i + parts] for i in range(0, len(flat), parts)]
    check_balance(grid, wrapper, rows, checkpointed=draw.random() < 0.3)


def contrastive(draw, grid, wrapper):
    rows, negatives = (draw.sample(sizes(draw, grid.size()), grid.size()) for _ in range(2))
    check_contrastive(grid, wrapper, rows, draw.choice([None, negatives]), draw.random() < 0.3)


@pytest.mark.timeout(0)
@pytest.mark.parametrize("step", [balance, contrastive])
def test_losses_and_gradients_equal_those_of_one_process(request, ranks, step):
    total, number = (request.config.getoption(name) for name in ("--stress", "--stress-seed"))

    def run(seed):
        draw = random.Random(f"{number} {seed}")
        torch.manual_seed(draw.getrandbits(32))
        if grid := first_ranks(draw.randint(2, 4)):
            step(draw, grid, draw.choice(["ddp", "fsdp2", "sum"]))

    count = math.ceil(SHARE * (total or QUICK_CASES))
    for seed in range(count):
        ranks.run(run, seed)
    request.node.user_properties.append(("cases", count))
