"""Fixed costs: small inputs, and the import."""

import compileall
import functools
import statistics
import subprocess
import sys

import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import shardloss as sl
from benchmarks import peers
from benchmarks.cpu import stored

SHAPES = ((32, 10), (256, 1000))
FEATURES = 64
IMPORT = (
    "import time, torch; started = time.perf_counter(); import shardloss; "
    "print(time.perf_counter() - started)"
)


def _training_step(loss, *arguments):
    leaves = [x for x in arguments if x.requires_grad]

    def run():
        for leaf in leaves:
            leaf.grad = None
        value = loss(*arguments)
        value.backward()
        # Stock DTensor may leave its collective until the loss is read.
        return value.full_tensor().item() if isinstance(value, DTensor) else None

    return run


def _options(report):
    return {"rounds": 15, "calls": 2 if report.quick else 20}


def one_process(report):
    for tokens, classes in SHAPES:
        logits, target = stored.inputs(tokens, classes)
        some = target.masked_fill(torch.arange(tokens) % 3 == 0, -100)
        layer = [torch.randn(rows, FEATURES, requires_grad=True) for rows in (tokens, classes)]
        extras = stored.policy_extras(logits, target)
        weighted = (logits, some, torch.rand(classes))
        smoothed = [
            functools.partial(loss, label_smoothing=0.1)
            for loss in (F.cross_entropy, sl.cross_entropy)
        ]
        losses = {
            "cross_entropy": (F.cross_entropy, sl.cross_entropy, logits, target),
            "weights and ignored targets": (F.cross_entropy, sl.cross_entropy, *weighted),
            "label smoothing": (*smoothed, logits, target),
            "nll_loss": (F.nll_loss, sl.nll_loss, logits, target),
            "token_stats": (peers.stats_sum, stored.stats_sum, logits, target),
            "token_loss": (peers.policy_loss, stored.policy_loss, logits, target, *extras),
            "distillation_loss": (peers.forward_kl, sl.distillation_loss, logits, -logits.detach()),
            "linear_cross_entropy": (
                peers.linear_cross_entropy,
                sl.linear_cross_entropy,
                *layer,
                target,
            ),
        }
        cases = {
            f"{way}, {name}": _training_step(loss, *arguments)
            for name, (eager, ours, *arguments) in losses.items()
            for way, loss in (("eager", eager), ("shardloss", ours))
        }
        title = f"small inputs, {stored.describe(logits)}"
        times = report.table(title, cases, **_options(report))
        if (tokens, classes) == SHAPES[0]:  # where the time is all Python's
            ratio = times["shardloss, cross_entropy"] / times["eager, cross_entropy"]
            report.target("cross_entropy, over eager", ratio, most=6)


def patched(report):
    report.on_ranks(_patched)


def _patched(report):
    mesh = init_device_mesh("cpu", (2,))
    for shape in SHAPES:
        for dim, kind in enumerate(("batch", "class")):
            whole, target = stored.inputs(*shape)
            logits = distribute_tensor(whole, mesh, [Shard(dim)])
            target = distribute_tensor(target, mesh, [Replicate() if dim else Shard(0)])
            targets = {"cross_entropy": target, "nll_loss": target, "mse_loss": -logits.detach()}
            cases = {
                f"{way}, {name}": _training_step(getattr(F, name), logits, target)
                for name, target in targets.items()
                for way in ("stock DTensor", "shardloss")
            }
            times = report.table(
                f"patch() on two {kind} shards, {stored.describe(logits)}",
                cases,
                before=lambda name: sl.patch() if name.startswith("shardloss") else sl.unpatch(),
                **_options(report),
            )
            sl.unpatch()
            for name in targets:
                ratio = times[f"shardloss, {name}"] / times[f"stock DTensor, {name}"]
                report.target(f"{name}, over stock DTensor", ratio, most=1)


def import_time(report):
    report.heading("import shardloss")
    # As pip does for torch and for a wheel. A checkout may have no bytecode.
    compileall.compile_dir(sl.__path__[0], quiet=1)
    runs = range(1 if report.quick else 3)
    seconds = [float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in runs]
    report.target("added to torch's import", statistics.median(seconds), most=0.2, unit="s")
