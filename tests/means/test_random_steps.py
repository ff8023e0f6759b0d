"""Random training runs, right and wrong. Each is exact, or raises our error on every rank."""

import pathlib
import random
import traceback

import pytest

import shardloss as sl
from tests.support.training import SLIPS, TERMS, Run, check_run

DRAWS = 16  # of each loop, unless --stress asks for more


def draw(loop, seed):
    chance = random.Random(f"{loop} {seed}")
    mean = chance.choice(["global", "deferred", *["callback"] * 2 * (loop == "lightning")])
    ranks = chance.choice({"plain": [1, 2, 4], "pipeline": [1, 2]}.get(loop, [1, 4]))
    wrapper = chance.choice(["ddp", "fsdp"]) if ranks > 1 else None
    window = chance.randint(1, 4)
    batches = window * chance.randint(1, 2) if loop == "pipeline" else chance.randint(1, 8)
    terms = [x for x in TERMS if chance.random() < 0.25]
    if mean == "callback":
        terms = [x for x in terms if x not in ("second mean", "metric")]
    if wrapper == "fsdp" and loop != "lightning":  # outside its forward, FSDP has no whole weight
        terms = [x for x in terms if x != "penalty"]
    slips = [x for x in SLIPS if can_slip(x, loop, mean)]
    slip = chance.choice(slips) if slips and chance.random() < 0.35 else None
    terms = [x for x in terms if slip != "multiplies" or x not in ("second mean", "penalty")]
    fp16 = loop in ("accelerate", "lightning") and wrapper != "fsdp" and chance.random() < 0.25
    batches = min(batches, (2 if fp16 else 3) * window)  # each step magnifies the rounding
    clip = slip == "clips first" or (loop != "pipeline" and chance.random() < 0.5)
    run = Run(loop, mean, wrapper, ranks, window, batches, tuple(terms), clip, fp16, slip, seed)
    return run._replace(loss_scale=2.0**10)  # one that has settled, since an overflow skips a step


def can_slip(slip, loop, mean):
    """The manual's page on the step's mean lists those that nothing can see."""
    return mean != "callback" and {
        "no schedule": loop == "pipeline",
        "clips first": mean == "deferred" and loop != "pipeline",
        "no scaling": mean == "deferred" and loop != "pipeline",
        "mean a batch": loop in ("accelerate", "lightning")
        or (loop, mean) == ("plain", "deferred"),
        "divides": loop != "pipeline" or mean == "deferred",
        "multiplies": loop in ("accelerate", "lightning"),
        "reuses": loop != "pipeline",
    }.get(slip, True)


def outcome(run):
    """None if it is exact, and otherwise the error that we raised."""
    try:
        check_run(run)
    except (ValueError, RuntimeError) as error:
        files = [pathlib.Path(x.filename) for x in traceback.extract_tb(error.__traceback__)]
        if pathlib.Path(sl.__file__).parent not in files[-1].parents:
            raise
        return str(error)
    return None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("loop", ["plain", "pipeline", "accelerate", "lightning"])
def test_a_random_run_is_exact_or_raises(ranks, loop, request, record_property):
    if loop in ("accelerate", "lightning"):
        pytest.importorskip({"lightning": "lightning.pytorch"}.get(loop, loop))
    count = (request.config.getoption("--stress") or 4 * DRAWS) // 4
    first, raised = request.config.getoption("--stress-seed") * count, 0
    for run in (draw(loop, seed) for seed in range(first, first + count)):
        alone = run.ranks == 1 and loop in ("accelerate", "lightning")
        try:
            errors = [outcome(run)] if alone else ranks.run(outcome, run)
        except AssertionError as error:
            raise AssertionError(f"{error}\nin {run}") from error
        assert all(errors) or not any(errors), (run, errors)
        scalable = run.mean != "deferred" or not {"second mean", "penalty"} & {*run.terms}
        assert not (errors[0] and scalable and run.slip is None), (run, errors)
        raised += bool(errors[0])
    record_property("steps", (count, raised))
