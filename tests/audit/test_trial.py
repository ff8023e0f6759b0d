"""The verdict on one case."""

import json
from unittest import mock

import pytest
import torch.nn.functional as F
from rich.console import Console
from torch.distributed.tensor import DTensor

from shardloss.audit import report
from shardloss.audit.matrix import Case, loss_names, select_cases
from shardloss.audit.outcome import Outcome, worst
from shardloss.audit.trial import run_trial
from shardloss.patching.patch import LOSS_NAMES


def test_the_matrix_has_every_patched_loss():
    assert sorted(loss_names()) == sorted(LOSS_NAMES)
    assert {case.loss for case in select_cases(["kl_div"], 4)} == {"kl_div"}
    assert len(select_cases(["kl_div"], 3)) < len(select_cases(["kl_div"], 4))  # no 2-D mesh


def test_shardloss_is_right_for_each_call(ranks):
    def run():
        cases = select_cases(loss_names(), 4)
        cases = [case for case in cases if case[1:] == ("batch, empty shard", "mean")]
        return {run_trial(case, True, "cpu").verdict for case in cases}

    assert ranks.run(run) == [{"right"}] * 4


def _doubled_gradient(loss):
    return 2 * loss - loss.detach()


def _raise(loss):
    raise KeyError("no such rule")


@pytest.mark.parametrize(
    ("spoil", "verdict", "detail"),
    [
        (lambda loss: loss, "right", ""),
        (_doubled_gradient, "wrong", "input gradient x2"),
        (lambda loss: loss + 1e-6, "wrong", "loss off by"),
        (lambda loss: loss * float("nan"), "wrong", "NaN"),
        (_raise, "raises", "KeyError: 'no such rule'"),
    ],
)
def test_a_deliberately_wrong_loss_is_caught(ranks, spoil, verdict, detail):
    def l1_loss(input, target, reduction):
        loss = (input - target).abs()
        return spoil(loss) if isinstance(input, DTensor) else loss

    def run():
        with mock.patch.object(F, "l1_loss", l1_loss):
            return run_trial(Case("l1_loss", "batch", "none"), False, "cpu")

    outcome = worst(ranks.run(run))
    assert outcome.verdict == verdict
    assert detail in outcome.detail


def test_a_gather_of_the_input_is_told_from_one_of_statistics(ranks):
    def run():
        cases = [Case(loss, "features", "mean") for loss in ("cross_entropy", "multi_margin_loss")]
        return [run_trial(case, True, "cpu").verdict for case in cases]

    assert ranks.run(run) == [["right", "gathers"]] * 4


RESULTS = [
    report.Result(Case(variant, "batch", "mean"), stock, ours)
    for variant, stock, ours in [
        ("mse_loss", Outcome("wrong", "input gradient x4", 3.0), Outcome("right")),
        ("mse_loss weighted", Outcome("wrong", "loss NaN", float("inf")), Outcome("right")),
        ("triplet_margin_with_distance_loss", Outcome("hangs", "no answer"), Outcome("gathers")),
        ("ctc_loss", Outcome("right"), Outcome("raises", "KeyError: [1]")),
    ]
]


def test_the_table_fits_80_columns_and_names_what_went_wrong():
    console = Console(width=80, markup=False)
    with console.capture() as captured:
        report.print_table(console, RESULTS, 4, "cpu")
    lines = [" ".join(line.split()) for line in captured.get().splitlines()]
    assert "triplet_margin_with_distance_loss . . . 1 . 1 . ." in lines
    assert "all 1 . 2 1 2 1 . 1" in lines
    assert "mse_loss weighted (batch; mean): loss NaN" in lines
    assert "ctc_loss (batch; mean): raises, KeyError: [1]" in lines
    assert lines[-1] == "shardloss fails 1 of 4 cases."


def test_json_is_strict():
    cases = json.loads(report.as_json(RESULTS, 4, "cpu"), parse_constant=pytest.fail)["cases"]
    assert [case["stock"]["error"] for case in cases] == [3.0, None, None, 0.0]
