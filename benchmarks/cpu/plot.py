"""Draws the plot from the benchmark's JSON file alone, as a PNG beside it."""

import argparse
import json
import math
import pathlib

from matplotlib.figure import Figure

COLOURS = {"shardloss": "#1565c0", "floor": "#dddddd", "peer": "#8d8d8d"}


def draw(path):
    """Returns the PNG's path, or None if no table of this run is plotted."""
    results = json.loads(path.read_text())
    tables = [entry for entry in results["entries"] if entry.get("plot")]
    if not tables:
        return None
    pairs = [tables[i : i + 2] for i in range(0, len(tables), 2)]
    bars = [max(len(table["cases"]) for table in pair) for pair in pairs]
    figure = Figure((12, 0.7 + sum(0.65 + 0.27 * count for count in bars)), layout="constrained")
    grid = figure.add_gridspec(len(pairs), 2, height_ratios=bars, hspace=0.08)
    for i, table in enumerate(tables):
        _panel(figure.add_subplot(grid[i // 2, i % 2]), table, bars[i // 2])
    machine = results["machine"]
    figure.suptitle(
        "Forward plus backward: time (bars, shorter is better) and peak memory\n"
        f"{machine['cpu']}, {machine['threads']} threads, torch {results['versions']['torch']}"
        + (". Quick run: the figures mean nothing" if results["quick"] else ""),
        fontsize=12,
    )
    figure.savefig(path.with_suffix(".png"), dpi=130)
    return path.with_suffix(".png")


def _panel(axes, table, slots):
    rows = sorted(table["cases"].items(), key=lambda item: (_order(item[0]), -item[1]["seconds"]))
    times = [row["seconds"] * 1e3 for _, row in rows]
    colours = [COLOURS[_kind(name)] for name, _ in rows]
    bars = axes.barh([name for name, _ in rows], times, height=0.72, color=colours)
    axes.bar_label(bars, [_label(*row) for row in rows], padding=4, fontsize=9)
    *what, shape, dtype = table["table"].split(", ")
    axes.set_title(f"{', '.join(what)}\n{shape}, {dtype}", loc="left", fontsize=10, weight="bold")
    axes.set(xlim=(0, 1.55 * max(times)), ylim=(slots - 0.5, -0.5), xticks=[])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def _kind(name):
    return next((kind for kind in COLOURS if name.startswith(kind)), "peer")


def _order(name):
    return ("peer", "shardloss", "floor").index(_kind(name))


def _label(name, row):
    milliseconds, peak = row["seconds"] * 1e3, row["peak_mib"]
    label = f"{milliseconds:,.{0 if milliseconds >= 10 else 1}f} ms"
    return label if _kind(name) == "floor" or math.isnan(peak) else f"{label}, {peak:,.0f} MiB"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=pathlib.Path)
    print(draw(parser.parse_args().results) or "No table of that run is plotted.")
