"""The results, as a table or as JSON."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

import shardloss
from shardloss.audit.matrix import Case
from shardloss.audit.outcome import IMPLEMENTATIONS, VERDICTS, Outcome, worst

_COLUMNS = {"right": "green", "gathers": "yellow", "wrong": "bold red", "raises": "magenta"}
_MOST_FAILURES = 20


class Result(NamedTuple):
    case: Case
    stock: Outcome
    shardloss: Outcome


def as_json(results: Sequence[Result], ranks: int, device: str) -> str:
    cases = [
        {
            "loss": result.case.loss,
            "variant": result.case.variant.partition(" ")[2] or None,
            "layout": result.case.layout,
            "reduction": result.case.reduction,
            **{name: _fields(getattr(result, name)) for name in IMPLEMENTATIONS},
        }
        for result in results
    ]
    counts = {name: _counts(results, name) for name in IMPLEMENTATIONS}
    summary = {name: {v: counts[name][v] for v in VERDICTS} for name in IMPLEMENTATIONS}
    setting = {"torch": torch.__version__, "shardloss": shardloss.__version__}
    report = {"versions": setting, "ranks": ranks, "device": device, "summary": summary}
    return json.dumps({**report, "cases": cases}, indent=2)


def _fields(outcome: Outcome) -> dict[str, object]:
    measured = outcome.finished and math.isfinite(outcome.error)
    return {**outcome._asdict(), "error": outcome.error if measured else None}


def _counts(results: Sequence[Result], implementation: str) -> Counter[str]:
    return Counter(getattr(result, implementation).verdict for result in results)


def print_table(console: Console, results: Sequence[Result], ranks: int, device: str) -> None:
    console.print(
        f"torch {torch.__version__}, shardloss {shardloss.__version__}: "
        f"{len(results)} cases on {ranks} {device} ranks"
    )
    by_loss: dict[str, list[Result]] = {}
    for result in results:
        by_loss.setdefault(result.case.loss, []).append(result)

    # Without padding, this fits 80 columns.
    table = Table(box=box.SIMPLE_HEAD, padding=0, show_edge=False)
    table.add_column("loss", no_wrap=True)
    for implementation in IMPLEMENTATIONS:
        table.add_column(f"{implementation:<22}\nright gath wrong raise", no_wrap=True)
    for loss, some in by_loss.items():
        table.add_row(loss, *(_cells(some, name) for name in IMPLEMENTATIONS))
    if len(by_loss) > 1:
        table.add_row("all", *(_cells(results, name) for name in IMPLEMENTATIONS), style="bold")
    console.print("", table, "")
    console.print("gath: right, but gathers. wrong: silently. raise: raises, hangs or crashes.")

    largest = [
        next(result for result in some if result.stock is top)
        for some in by_loss.values()
        if (wrong := [result.stock for result in some if result.stock.verdict == "wrong"])
        and (top := worst(wrong))
    ]
    lost = [result for result in results if result.stock.verdict in ("hangs", "crashes")]
    failures = [result for result in results if not result.shardloss.exact]
    _list(
        console, "Stock PyTorch is silently wrong (the worst case of each loss)", largest, "stock"
    )
    _list(console, "Stock PyTorch hangs or crashes", lost, "stock")
    _list(console, "shardloss FAILS", failures, "shardloss")
    if failures:
        console.print(f"\nshardloss fails {len(failures)} of {len(results)} cases.", style="red")
    else:
        console.print(f"\nshardloss is right in all {len(results)} cases.", style="green")


def _cells(results: Sequence[Result], implementation: str) -> Text:
    counts = _counts(results, implementation)
    counts["raises"] += counts["hangs"] + counts["crashes"]
    widths = (5, 5, 6, 6)
    return Text.assemble(
        *(
            (f"{counts[verdict] or '.':>{width}}", style if counts[verdict] else "dim")
            for (verdict, style), width in zip(_COLUMNS.items(), widths, strict=True)
        )
    )


def _list(console: Console, title: str, results: Sequence[Result], implementation: str) -> None:
    if results:
        console.print(f"\n{title}:", style="bold")
    for result in results[:_MOST_FAILURES]:
        variant, layout, reduction = result.case
        verdict, detail, _ = getattr(result, implementation)
        kind = "" if verdict == "wrong" else f"{verdict}, "
        console.print(f"  {variant} ({layout}; {reduction}): {kind}{detail}", soft_wrap=True)
    if len(results) > _MOST_FAILURES:
        console.print(f"  and {len(results) - _MOST_FAILURES} more; --json has them all")
