"""Times forward plus backward in bf16 on a GPU, beside the floors and other libraries.

With --toy it runs every case once at a tiny size, on the CPU if need be, to try the script itself.
"""

import argparse
import functools
import json
import math
import pathlib
import statistics
import sys
import time

import torch
import triton
from gpu_cases import CASES

import shardloss as sl

GPU = torch.cuda.is_available()
TOY_SHAPES = {2: (3, 131), 3: (3, 16, 131)}
# Peers round their logits or their loss to bf16.
LOSS_TOLERANCE = 0.02


def milliseconds(run, toy):
    """The median over five bursts. A burst is queued whole, as the steps of training are."""
    if not GPU:
        start = time.perf_counter()
        run()
        return 1e3 * (time.perf_counter() - start)

    def burst(calls):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        run()  # keeps the device busy while the first timed call is queued
        start.record()
        for _ in range(calls):
            run()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / calls

    calls = 1 if toy else min(50, math.ceil(100 / burst(1)))
    return statistics.median(burst(calls) for _ in range(5))


def peak_mebibytes(run):
    if not GPU:
        return math.nan
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def captured(step):
    """`step` as a CUDA graph, which leaves out the host's time."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def measure(case, function, toy, graph=False):
    leaves = [leaf.detach().clone().requires_grad_() for leaf in case.leaves]

    def step():
        loss = function(*leaves, *case.constants)
        torch.autograd.grad(loss, leaves)
        return loss.detach()

    loss = step().item()
    intact = all(map(torch.equal, leaves, case.leaves))
    memory = peak_mebibytes(step)
    elapsed = milliseconds(captured(step) if graph else step, toy)
    return {"ms": elapsed, "MiB": memory, "loss": loss, "intact": intact}


def others(case):
    """Each is made only when its turn comes, so that one that fails costs only its own row."""
    yield "eager", lambda: case.eager
    yield from case.peers.items()
    backend = "inductor" if GPU else "aot_eager"
    yield (
        "torch.compile",
        functools.partial(torch.compile, case.eager, backend=backend, dynamic=False),
    )


def run_case(case, toy, deadline):
    yield f"floor: {case.floor_name}", {"ms": case.floor_repeats * milliseconds(case.floor, toy)}
    with sl.use_backend("triton"):
        yield "shardloss", measure(case, case.ours, toy)
        if GPU:
            yield "shardloss, CUDA graph", measure(case, case.ours, toy, graph=True)
    for name, make in others(case):
        if time.monotonic() > deadline:
            yield name, {"missing": "out of time"}
            continue
        try:
            result = measure(case, make(), toy)
        except Exception as error:  # a peer may be absent, broken or out of memory
            result = {"missing": f"{type(error).__name__}: {str(error).strip()[:60]!r}"}
        yield name, result


def report(title, goal, rows):
    """Print a table, and return whether shardloss has the loss of eager PyTorch."""
    floor, ours = next(iter(rows.values()))["ms"], rows["shardloss"]["loss"]
    print(f"\n{title:<46}{'ms':>9}{'x floor':>9}{'MiB':>8}{'loss':>10}")
    for name, row in rows.items():
        if "missing" in row:
            print(f"  {name:<28}not run: {row['missing']}")
            continue
        line = f"  {name:<44}{row['ms']:9.3f}{row['ms'] / floor:9.2f}"
        if "loss" in row:
            line += f"{row['MiB']:8.0f}{row['loss']:10.4f}"
            line += "" if row["intact"] else "  overwrites its input"
        if name == "shardloss" and goal:
            line += f"  goal {goal}: {'met' if row['ms'] <= goal * floor else 'missed'}"
        print(line, flush=True)
    expected = rows["eager"].get("loss", ours)
    return math.isclose(ours, expected, rel_tol=LOSS_TOLERANCE, abs_tol=LOSS_TOLERANCE)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true")
    parser.add_argument("--only", default="", help="run the cases whose names hold this")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no peer after this")
    parser.add_argument("--json", type=pathlib.Path, help="also write the figures here")
    arguments = parser.parse_args()
    if not (GPU or arguments.toy):
        parser.error("no GPU was found; pass --toy to try the script on the CPU")
    deadline = time.monotonic() + arguments.seconds
    card = torch.cuda.get_device_name() if GPU else "no GPU, so the times mean nothing"
    machine = f"{card}; torch {torch.__version__}; Triton {triton.__version__}"
    print(machine)
    results, wrong = {}, []
    for make, shape in CASES:
        if arguments.only not in make.__name__:
            continue
        shape = TOY_SHAPES[len(shape)] if arguments.toy else shape
        title = f"{make.__name__} {' x '.join(map(str, shape))}"
        torch.manual_seed(0)
        case = make(*shape, "cuda" if GPU else "cpu")
        results[title] = dict(run_case(case, arguments.toy, deadline))
        if not report(title, None if arguments.toy else case.goal, results[title]):
            wrong.append(title)
        if arguments.json:
            arguments.json.write_text(json.dumps({"machine": machine, "cases": results}, indent=1))
        del case
        torch.cuda.empty_cache()
    if wrong:
        sys.exit(f"the loss differs from eager PyTorch's in: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
