"""The benchmark stage: shardloss on every case, and then each peer in a process of its own."""

import importlib.util
import pathlib
import subprocess
import tempfile

import gpu_losses
import gpu_rows
import gpu_wheels
from gpu_machine import GPU, seconds_until, share
from gpu_measure import exact_result, measure, measure_floor
from gpu_peers import PEERS
from gpu_worker import OUT_OF_TIME, Worker

# Against float32. Rounding a gradient to bf16 costs up to 4e-3.
LOSS_TOLERANCE, GRADIENT_TOLERANCE = 1e-3, 1e-2
# Rounding the logits to bf16 costs more, so this is for the unfused path and the peers.
ROUNDED_LOSS_TOLERANCE, ROUNDED_GRADIENT_TOLERANCE = 2e-2, 1e-1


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
            later = sum(not _lacking(each) for each in peers[index + 1 :])
            end = share(peers_deadline, 1 / (1 + later))
            _run_peer(record, peer, baselines, pathlib.Path(root), end)
    for title, rows in record.figures["cases"].items():
        lines = [gpu_rows.line(name, row) for name, row in rows.items()]
        record.say("\n".join([f"\n{title}", f"{'':<34}{gpu_rows.HEADINGS}", *lines]))
    return problems


def _own_rows(worker, deadline, case, floor, exact):
    def row(loss, as_graph=False, rounded=False):
        return _judged(worker.call(deadline, measure, case, loss, as_graph), floor, exact, rounded)

    first = row(gpu_losses.ours)
    yield "shardloss", first | ({"goal": case.goal} if case.goal and "over_floor" in first else {})
    if GPU:
        yield "shardloss, CUDA graph", row(gpu_losses.ours, as_graph=True)
    if case.loss == "cross_entropy":  # no other loss works in place
        name = "shardloss, unfused in place" if case.fused else "shardloss, in place"
        yield name, row(gpu_losses.ours_in_place, rounded=case.fused)


def _run_peer(record, peer, baselines, root, deadline):
    cases = list(filter(peer.serves, baselines))
    absent = cases and _install(peer, root, deadline)
    sites = [gpu_wheels.site_of(module, root) for module in peer.modules]
    with Worker(record.log_path, sites) as worker:
        for case in cases:
            measured = absent or worker.call(deadline, measure, case, peer.loss)
            _enter(record, case, peer.name, _judged(measured, *baselines[case], rounded=True))


def _lacking(peer):
    return [x for x in peer.modules if not (gpu_wheels.fetched(x) or importlib.util.find_spec(x))]


def _install(peer, root, deadline):
    """Returns the row to show if it cannot be had. Fetched wheels go before an installed copy."""
    if lacking := _lacking(peer):
        return {"missing": f"{lacking[0]} is not installed"}
    try:
        for module in peer.modules:
            gpu_wheels.unpack(module, root, seconds_until(deadline))
    except subprocess.TimeoutExpired:
        return {"missing": OUT_OF_TIME}
    except subprocess.CalledProcessError as error:
        return {"missing": f"pip refused the wheels: {error.stderr.strip()[-100:]}"}
    return None


def _judged(measured, floor, exact, rounded):
    row = gpu_rows.compared(measured, floor, exact)
    if rounded:
        return gpu_rows.judged(row, ROUNDED_LOSS_TOLERANCE, ROUNDED_GRADIENT_TOLERANCE)
    return gpu_rows.judged(row, LOSS_TOLERANCE, GRADIENT_TOLERANCE)


def _enter(record, case, name, row):
    """Record a row, and return its problems."""
    record.put("cases", case.title, name, value=row)
    record.log(f"{case.title}:{gpu_rows.line(name, row)}")
    problem = row.get("missing") or ("differs from float32" if row.get("wrong") else None)
    return [f"{case.title}, {name}: {problem}"] if problem else []
