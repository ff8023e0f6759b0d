"""The GPU command's own behaviour. It runs at toy sizes on whatever device there is."""

import json
import math
import os
import runpy
import subprocess
import sys
import time
from multiprocessing import forkserver
from unittest import mock

import pytest

pytest.importorskip("triton")
import faulty_peers
import stand_in_card

from benchmarks.gpu import benchmark, cases, machine, measure, routes, tuning
from benchmarks.gpu import losses as gpu_losses
from benchmarks.gpu import rows as gpu_rows
from benchmarks.gpu import tests as gpu_tests
from benchmarks.gpu import worker as gpu_worker
from benchmarks.gpu.libraries import Peer
from benchmarks.gpu.record import Record
from tests.support.schedules import schedules

STORED, FUSED = cases.STORED_SHARD.toy(), cases.FUSED_NARROW._replace(classes=8192).toy()


@pytest.fixture(scope="module", autouse=True)
def _own_fork_server():
    """A process has one, and the pools of ranks need other modules loaded in it."""
    server = forkserver.ForkServer()
    server.set_forkserver_preload(["torch"])
    with mock.patch.object(forkserver, "connect_to_new_process", server.connect_to_new_process):
        yield


@pytest.fixture
def record(tmp_path):
    with mock.patch.dict(os.environ):
        machine.prepare_children()
        yield Record(tmp_path / "log", tmp_path / "json")


def suite(folder, tests):
    """Arguments that make pytest run these tests, which must accept --triton-part."""
    option = "def pytest_addoption(parser):\n    parser.addoption('--triton-part')\n"
    (folder / "conftest.py").write_text(option)
    (folder / "test_it.py").write_text(tests)
    return [str(folder)]


@pytest.mark.slow
def test_a_run_that_collects_no_test_fails_and_leaves_two_files(tmp_path):
    command = [sys.executable, machine.ROOT / "scripts/check-gpu", "--toy", "--out", tmp_path]
    options = ["--workers=1", "--stages", "tests", "--", "tests/test_docstrings.py"]
    assert subprocess.run([*command, *options], capture_output=True).returncode == 1
    assert sorted(os.listdir(tmp_path)) == ["check-gpu.json", "check-gpu.log"]
    stages = json.loads((tmp_path / "check-gpu.json").read_text())["stages"]
    assert list(stages) == ["tests"]
    assert stages["tests"]["problems"] == ["no test was collected"]


def test_passing_tests_are_no_problem(record, tmp_path):
    assert gpu_tests.run(record, 2, math.inf, suite(tmp_path, "def test_a(): pass")) == []
    assert [part["passed"] for part in record.figures["tests"].values()] == [1, 1]


def test_a_failure_is_on_disk_though_pytest_is_killed_later(record, tmp_path):
    tests = "import os\ndef test_a(): assert 6 * 7 == 41\ndef test_b(): os.kill(os.getpid(), 9)"
    failed, killed, _ = gpu_tests.run(record, 1, math.inf, suite(tmp_path, tests))
    assert failed.endswith("test_a failed")
    assert "exit code -9" in killed
    assert "assert (6 * 7) == 41" in record.log_path.read_text()
    assert json.loads((tmp_path / "json").read_text())["tests"]["0/1"]["failed"]


def test_tests_stop_at_the_deadline(record, tmp_path):
    arguments = suite(tmp_path, "import time\ndef test_a(): time.sleep(3600)")
    assert "ran out of time" in gpu_tests.run(record, 1, time.monotonic() + 1, arguments)[0]


@pytest.mark.slow
def test_a_faulty_peer_costs_one_row(record):
    def peer(loss, *modules):
        return Peer(loss.__name__, modules, lambda case: True, loss)

    losses = faulty_peers.crashes, faulty_peers.spoils_its_process, faulty_peers.halves_the_gradient
    peers = [peer(print, "no_such_library"), *map(peer, losses)]
    assert benchmark.run(record, [STORED, FUSED], math.inf, math.inf, peers) == []
    stored, fused = (record.figures["cases"][case.title] for case in (STORED, FUSED))
    assert stored["print"] == {"missing": "no_such_library is not installed"}
    assert stored["crashes"] == {"missing": "crashed with exit code -11"}
    assert stored["spoils_its_process"] == {"missing": "RuntimeError: an illegal memory access"}
    assert stored["halves_the_gradient"]["wrong"]
    assert stored["halves_the_gradient"]["gradient_error"] == pytest.approx(0.5, abs=0.01)
    floor = fused["floor: 3 matmuls"]["ms"]
    for name in ["shardloss", "shardloss, unfused in place", *(loss.__name__ for loss in losses)]:
        assert fused[name]["wrong"] is False
        assert fused[name]["over_floor"] == fused[name]["ms"] / floor


def test_the_routes_are_compared_though_a_peer_cannot_be_timed(record):
    peers = [
        Peer("absent", ["no_such_library"], None, print),
        Peer("eager", [], None, gpu_losses.eager),
    ]
    assert routes.run(record, [FUSED], math.inf, peers) == []
    rows, verdict = (record.figures["routes"][FUSED.title][key] for key in ("rows", "verdict"))
    assert rows.pop("absent") == {"missing": "no_such_library is not installed"}
    assert list(rows) == [*(route.name for route in routes.OURS), "eager"]
    assert all(row["wrong"] is False and row["over_floor"] > 0 for row in rows.values())
    assert verdict["fastest precise"]["name"] in routes.PRECISE
    assert rows[verdict["fastest"]["name"]]["ms"] <= rows["default"]["ms"]


def test_the_routes_come_first_and_end_within_two_minutes():
    script = runpy.run_path(machine.ROOT / "scripts/check-gpu")
    (first, share), *_ = script["SHARES"].items()
    assert first == "routes"
    assert script["CARD_SECONDS"] * share / sum(script["SHARES"].values()) < 120
    assert sorted(case.features for case in cases.ROUTES) == [1024, 2048, 4096]


def test_routes_that_run_out_of_time_are_problems(record):
    problems = routes.run(record, [FUSED], time.monotonic(), [])
    assert problems == [f"{FUSED.title}, {route.name}: out of time" for route in routes.OURS]


@pytest.mark.usefixtures("record")
def test_a_class_shard_is_tuned_in_a_graph_with_its_messages():
    with gpu_worker.Worker() as worker:
        row = worker.call(math.inf, stand_in_card.tune, STORED._replace(tokens=1))
    assert (row["ms"], row["graph"]) == (stand_in_card.REPLAY_MILLISECONDS, True)
    assert row["host_ms"] > 0
    assert row["captured"] == ["all_gather"]


@pytest.mark.usefixtures("record")
def test_a_hang_costs_one_call():
    with gpu_worker.Worker() as worker:
        assert worker.call(math.inf, dict, {"ready": 1}) == {"ready": 1}
        with mock.patch.object(gpu_worker, "CALL_SECONDS", 0.2):
            assert worker.call(math.inf, faulty_peers.hangs) == {"missing": "out of time"}
        assert worker.call(math.inf, dict, {"ready": 2}) == {"ready": 2}


def test_tuning_applies_each_candidate_and_checks_its_result(record):
    candidates = [
        tuning.Candidate("sound", {"SUM_SEGMENT": 1024}, {}),
        # A step must be whole lanes, so this one reads columns twice.
        tuning.Candidate("unsound", {"STEP": 512}, {}),
        tuning.Candidate("unknown", {"NO_SUCH_SIZE": 1}, {}),
    ]
    case = cases.STORED.toy()._replace(tokens=1, classes=2048 + 511)
    comparison = tuning.Comparison("sizes", [case], candidates)
    problems = tuning.run(record, [comparison], 2, math.inf)
    assert problems == [f"{case.title}, unsound: differs from the default"]
    figures = record.figures["tuning"]["sizes"]
    assert figures["cases"][case.title]["sound"]["wrong"] is False
    assert "no constant NO_SUCH_SIZE" in figures["cases"][case.title]["unknown"]["missing"]
    assert figures["best"]["all cases"]["name"] in ("default", "sound")


@pytest.mark.parametrize(("again", "winner"), [(10.1, "faster"), (12.0, "default")])
def test_the_best_candidate_is_right_and_gains_more_than_the_noise(again, winner):
    times = {"default": 10.0, "default, again": again, "faster": 9.0, "slower": 11.0}
    rows = {name: {"ms": ms, "wrong": False} for name, ms in times.items()}
    rows |= {"fastest": {"ms": 1.0, "wrong": True}, "absent": {"missing": "out of time"}}
    assert gpu_rows.best([rows])["name"] == winner


def test_tuning_compares_the_two_matmuls():
    comparison = tuning.comparisons(toy=True)[0]
    case, own = comparison.cases[0]._replace(tokens=2, classes=200), comparison.candidates[0]
    rows = []
    for candidate in (tuning.Candidate("default", {}, {}), own):
        with schedules() as made:
            rows.append(tuning._measure(case, candidate))
        assert {schedule.own_matmul for schedule in made} == {candidate is own}
    assert measure.errors(*rows)["gradient_error"] < tuning.GRADIENT_TOLERANCE
