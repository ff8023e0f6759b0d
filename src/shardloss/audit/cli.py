"""The ``shardloss`` command."""

import argparse
import contextlib
import fnmatch
import os
import signal
import sys
from collections.abc import Sequence

import torch
import torch.distributed as dist

import shardloss
from shardloss.audit.matrix import loss_names, select_cases

_DESCRIPTION = """\
Run every loss of torch.nn.functional on sharded DTensors, with stock PyTorch and
with shardloss, and compare the loss and its gradients with one process.

A case is one call of a loss in float64, one layout and one reduction. The
layouts are batch shards (even, uneven, one empty), feature shards (even,
uneven), Partial input, and uneven shards on a 2-D mesh, which needs a number
of ranks that is not prime."""

_EPILOG = """\
examples:
  shardloss audit
  shardloss audit --loss mse_loss 'triplet*' --json
  torchrun --nproc-per-node 8 -m shardloss.audit

verdicts:
  right    the relative error is at most 1e-9
  gathers  right, but a rank put at least its share of the input into an
           all-gather or all-to-all
  wrong    no exception, but another number
  raises, hangs, crashes
           on at least one rank; the run goes on, with new ranks if need be

--json prints versions, ranks, device, summary and cases. Each case has a
verdict, a detail and a relative error, for stock and for shardloss.

exit status: 0 if shardloss is right in every case, 1 if not, 2 if the audit
could not run, 130 if interrupted."""


def _parsers() -> tuple[argparse.ArgumentParser, argparse.ArgumentParser]:
    parser = argparse.ArgumentParser(
        prog="shardloss", description="Exact, gather-free losses for sharded PyTorch training."
    )
    audit = parser.add_subparsers(dest="command", required=True).add_parser(
        "audit",
        help="check stock PyTorch's losses and shardloss's on sharded tensors",
        description=_DESCRIPTION,
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    for each in (parser, audit):
        version = f"shardloss {shardloss.__version__} (torch {torch.__version__})"
        each.add_argument("--version", action="version", version=version)
    audit.add_argument(
        "--loss",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="audit only these losses; * is a wildcard (default: all)",
    )
    audit.add_argument("--json", action="store_true", help="print every case as JSON")
    audit.add_argument(
        "--ranks", type=int, metavar="N", help="local ranks to start, without torchrun (default: 4)"
    )
    audit.add_argument(
        "--device",
        choices=["auto", "cpu", "cuda"],
        default="auto",
        help="auto is cuda under torchrun if each rank has a GPU, and otherwise cpu",
    )
    audit.add_argument(
        "--timeout",
        type=float,
        default=30.0,
        metavar="SECONDS",
        help="after how long a case counts as hanging (default: 30)",
    )
    return parser, audit


def _read_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser, audit = _parsers()
    options = parser.parse_args(arguments)
    names, chosen = loss_names(), set()
    for pattern in options.loss or ["*"]:
        if not (matches := fnmatch.filter(names, pattern)):
            audit.error(f"no loss matches {pattern!r}; choose from {', '.join(names)}")
        chosen.update(matches)
    options.loss = chosen
    if not dist.is_available() or not hasattr(os, "fork"):
        audit.error("the audit needs torch.distributed, on Linux or macOS")
    if dist.is_torchelastic_launched():
        if options.ranks is not None:
            audit.error("torchrun sets the number of ranks; drop --ranks")
        options.ranks = int(os.environ["WORLD_SIZE"])
    elif options.ranks is None:
        options.ranks = 4
    if options.ranks < 2:
        audit.error(f"sharding needs at least 2 ranks, got {options.ranks}")
    if not 0 < options.timeout < 1e6:
        audit.error(f"--timeout must be a positive number of seconds, got {options.timeout}")
    return options


def _audit(options: argparse.Namespace) -> int:
    # Workers are forked, and could not use CUDA if an import here had asked it for its devices.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    # These take seconds to import, which --help should not wait for.
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from shardloss.audit import report
    from shardloss.audit.ranks import Ranks, StartError

    cases, results = select_cases(options.loss, options.ranks), []
    with contextlib.closing(Ranks(options.ranks, options.device, options.timeout)) as ranks:
        speaks, stderr = ranks.supervisor == 0, Console(stderr=True)
        progress = Progress(
            *Progress.get_default_columns(),
            MofNCompleteColumn(),
            console=stderr,
            auto_refresh=False,  # its thread would make forking unsafe
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not (speaks and stderr.is_terminal),
        )
        try:
            with progress:
                task = progress.add_task("starting ranks", total=len(cases))
                device = ranks.start()
                for done, case in enumerate(cases):
                    label = f"{case.loss:<{max(map(len, options.loss))}}"
                    progress.update(task, completed=done, description=label, refresh=True)
                    outcomes = [ranks.run(case, patched) for patched in (False, True)]
                    results.append(report.Result(case, *outcomes))
        except StartError as error:
            print(f"shardloss audit: the ranks could not start: {error}", file=sys.stderr)
            return 2
        if speaks and options.json:
            print(report.as_json(results, ranks.size, device), flush=True)
        elif speaks:
            report.print_table(Console(highlight=False, markup=False), results, ranks.size, device)
        ranks.leave_together()
    return 0 if all(result.shardloss.exact for result in results) else 1


def main(arguments: Sequence[str] | None = None) -> int:
    options = _read_options(arguments)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that workers end
    try:
        return _audit(options)
    except KeyboardInterrupt:
        print("shardloss audit: interrupted", file=sys.stderr)
        return 130
