"""The routes stage: which way through an output layer and its loss is the fastest."""

import contextlib
import functools
import pathlib
import tempfile
from concurrent.futures import ThreadPoolExecutor

from benchmarks.gpu import losses, wheels
from benchmarks.gpu import rows as gpu_rows
from benchmarks.gpu.libraries import PEERS, Peer
from benchmarks.gpu.machine import seconds_until, share
from benchmarks.gpu.measure import exact_result, measure, measure_floor
from benchmarks.gpu.rows import DEFAULT, DEFAULT_AGAIN
from benchmarks.gpu.worker import Worker

OWN_MATMUL, IN_PLACE = "triton_matmul", "bf16 logits in place"
OURS = [
    Peer(name, [], lambda case: True, loss)
    for name, loss in {
        DEFAULT: losses.ours,
        OWN_MATMUL: functools.partial(losses.ours, backend="triton_matmul"),
        IN_PLACE: losses.ours_in_place,
        DEFAULT_AGAIN: losses.ours,
    }.items()
]
PRECISE = (DEFAULT, OWN_MATMUL, DEFAULT_AGAIN)  # these round no logit to bf16
LIGER = [peer for peer in PEERS if "liger_kernel" in peer.modules]
COMPILING = 0.6  # the most that it may take of the stage's time


def run(record, cases, deadline, peers=LIGER):
    """Returns what is wrong with our routes. They are timed first, so no peer can delay them."""
    tables, problems = {case: {} for case in cases}, []
    with contextlib.ExitStack() as stack:
        root = pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory()))
        distinct = {route.loss: route for route in (*OURS, *peers)}.values()  # each has a process
        workers = {
            route.loss: stack.enter_context(
                Worker(record.log_path, [wheels.site_of(x, root) for x in route.modules])
            )
            for route in distinct
        }
        absent = _compile(workers, distinct, cases[0], root, share(deadline, COMPILING))

        first = workers[OURS[0].loss]
        baselines = {
            case: [first.call(deadline, each, case) for each in (measure_floor, exact_result)]
            for case in cases
        }
        for group in (OURS, *([peer] for peer in peers)):
            for case, route in ((case, route) for case in cases for route in group):
                worker, (floor, exact) = workers[route.loss], baselines[case]
                measured = absent[route.loss] or worker.call(deadline, measure, case, route.loss)
                row = gpu_rows.against_float32(measured, floor, exact, route.name not in PRECISE)
                tables[case][route.name] = row
                record.put("routes", case.title, "rows", route.name, value=row)
                if group is OURS:
                    found = (gpu_rows.problem_of(each) for each in (row, floor, exact))
                    problems += [f"{case.title}, {route.name}: {x}" for x in found if x][:1]
    for case, rows in tables.items():
        _report(record, case, baselines[case][0], rows)
    return problems


def _compile(workers, routes, case, root, deadline):
    """Side by side. For each route's loss, None or the row that says why it cannot be timed."""

    def warm_up(route, absent):
        # The binaries do not depend on the number of tokens.
        small = case._replace(tokens=min(case.tokens, 256))
        reply = absent or workers[route.loss].call(deadline, measure, small, route.loss)
        return reply if "missing" in reply else None

    with ThreadPoolExecutor(len(workers)) as pool:
        started = {}
        for route in routes:  # peers share wheels, so they are installed in turn
            absent = wheels.install(route, root, seconds_until(deadline))
            started[route.loss] = pool.submit(warm_up, route, absent)
    return {loss: future.result() for loss, future in started.items()}


def _report(record, case, floor, rows):
    precise = {name: rows[name] for name in PRECISE}
    verdict = {"fastest": gpu_rows.best([rows]), "fastest precise": gpu_rows.best([precise])}
    record.put("routes", case.title, "floor", value=floor)
    record.put("routes", case.title, "verdict", value=verdict)
    floor_row = {f"floor: {floor.get('work', 'unknown')}": gpu_rows.compared(floor, floor, {})}
    record.say(gpu_rows.table(f"routes: {case.title}", floor_row | rows))
    for name, choice in verdict.items():
        if choice:
            record.say(f"{name}: {gpu_rows.gain(choice)}")
