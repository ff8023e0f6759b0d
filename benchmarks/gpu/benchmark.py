"""The benchmark stage: shardloss on every case, and then each peer in a process of its own."""

import pathlib
import tempfile

from benchmarks.gpu import losses, wheels
from benchmarks.gpu import rows as gpu_rows
from benchmarks.gpu.libraries import PEERS
from benchmarks.gpu.machine import GPU, seconds_until, share
from benchmarks.gpu.measure import exact_result, measure, measure_floor
from benchmarks.gpu.worker import Worker


def run(record, cases, deadline, peers_deadline, peers=PEERS):
    """Returns what is wrong with shardloss's own rows. A peer's faults are only reported."""
    baselines, problems = {}, []
    with Worker(record.log_path) as worker:
        for case in cases:
            floor = worker.call(deadline, measure_floor, case)
            exact = worker.call(deadline, exact_result, case)
            baselines[case] = floor, exact
            rows = {f"floor: {floor.get('work', 'unknown')}": gpu_rows.compared(floor, floor, {})}
            if "missing" in exact:
                rows["float32 result"] = exact
            for name, row in rows.items():
                problems += _enter(record, case, name, row)
            for name, row in _own_rows(worker, deadline, case, floor, exact):
                problems += _enter(record, case, name, row)
    with tempfile.TemporaryDirectory() as root:
        for index, peer in enumerate(peers):
            # An equal share of what is left, so that one that hangs cannot starve the others.
            later = sum(not wheels.lacking(each) for each in peers[index + 1 :])
            end = share(peers_deadline, 1 / (1 + later))
            _run_peer(record, peer, baselines, pathlib.Path(root), end)
    for title, rows in record.figures["cases"].items():
        record.say(gpu_rows.table(title, rows))
    return problems


def _own_rows(worker, deadline, case, floor, exact):
    def row(loss, as_graph=case.shard, rounded=False):  # as called, a shard's time is Python's
        measured = worker.call(deadline, measure, case, loss, as_graph)
        return gpu_rows.against_float32(measured, floor, exact, rounded)

    first = row(losses.ours)
    yield "shardloss", first | ({"goal": case.goal} if case.goal and "over_floor" in first else {})
    if GPU:
        other = "as called" if case.shard else "replayed"
        yield f"shardloss, {other}", row(losses.ours, as_graph=not case.shard)
    if case.loss == "cross_entropy":  # no other loss works in place
        name = "shardloss, unfused in place" if case.fused else "shardloss, in place"
        yield name, row(losses.ours_in_place, rounded=case.fused)


def _run_peer(record, peer, baselines, root, deadline):
    cases = list(filter(peer.serves, baselines))
    absent = cases and wheels.install(peer, root, seconds_until(deadline))
    sites = [wheels.site_of(module, root) for module in peer.modules]
    with Worker(record.log_path, sites) as worker:
        for case in cases:
            measured = absent or worker.call(deadline, measure, case, peer.loss)
            row = gpu_rows.against_float32(measured, *baselines[case], rounded=True)
            _enter(record, case, peer.name, row)


def _enter(record, case, name, row):
    """Record a row, and return its problems."""
    record.put("cases", case.title, name, value=row)
    record.log(f"{case.title}:{gpu_rows.line(name, row)}")
    problem = gpu_rows.problem_of(row)
    return [f"{case.title}, {name}: {problem}"] if problem else []
