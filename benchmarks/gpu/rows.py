"""A measurement set against its floor and an expected result, and how that is printed."""

import statistics

from benchmarks.gpu.measure import errors

HEADINGS = f"{'ms':>9}{'x floor':>8}{'host ms':>8}{'MiB':>7}{'grad err':>9}"
# Against float32. Rounding a gradient to bf16 costs up to 4e-3.
LOSS_TOLERANCE, GRADIENT_TOLERANCE = 1e-3, 1e-2
# Rounding the logits to bf16 costs more, so this is for the unfused path and the peers.
ROUNDED_LOSS_TOLERANCE, ROUNDED_GRADIENT_TOLERANCE = 2e-2, 1e-1
# A gain under this, or under the gap between the default's two timings, is noise.
LEAST_GAIN = 0.01
DEFAULT, DEFAULT_AGAIN = "default", "default, again"


def compared(measured, floor, expected):
    row = {key: value for key, value in measured.items() if key != "sketches"}
    if "ms" in measured and "ms" in floor:
        row["over_floor"] = measured["ms"] / floor["ms"]
    if "sketches" in measured and "sketches" in expected:
        row |= errors(measured, expected)
    return row


def judged(row, loss_tolerance, gradient_tolerance):
    """With ``wrong`` set, if there was a result to compare. NaN is wrong."""
    if "loss_error" not in row:
        return row
    right = (
        row["loss_error"] <= loss_tolerance and row.get("gradient_error", 0) <= gradient_tolerance
    )
    return row | {"wrong": not right}


def against_float32(measured, floor, exact, rounded):
    row = compared(measured, floor, exact)
    if rounded:
        return judged(row, ROUNDED_LOSS_TOLERANCE, ROUNDED_GRADIENT_TOLERANCE)
    return judged(row, LOSS_TOLERANCE, GRADIENT_TOLERANCE)


def problem_of(row):
    return row.get("missing") or ("differs from float32" if row.get("wrong") else None)


def best(tables):
    """The best candidate over these cases' rows, and its time as a multiple of the default's.

    It must have run, with the right result, in every case where the default did.
    """
    tables = [rows for rows in tables if "ms" in rows[DEFAULT]]
    if not tables:
        return None
    ratios = {
        name: statistics.geometric_mean(rows[name]["ms"] / rows[DEFAULT]["ms"] for rows in tables)
        for name in tables[0]
        if all(rows[name].get("wrong") is False for rows in tables)
    }
    noise = max(LEAST_GAIN, abs(ratios.pop(DEFAULT_AGAIN, 1.0) - 1))
    winners = [name for name, ratio in ratios.items() if ratio < 1 - noise]
    winner = min(winners, key=ratios.get, default=DEFAULT)
    return {"name": winner, "over_default": ratios.get(winner, 1.0), "noise": noise}


def gain(choice):
    figures = f"{choice['over_default']:.3f} x default, noise {choice['noise']:.3f}"
    return f"{choice['name']} ({figures})"


def table(title, rows):
    lines = [line(name, row) for name, row in rows.items()]
    return "\n".join([f"\n{title}", f"{'':<34}{HEADINGS}", *lines])


def line(name, row):
    if "missing" in row:
        return f"  {name:<32} not run: {row['missing']}"
    columns = [("ms", 9, ".3f"), ("over_floor", 8, ".2f"), ("host_ms", 8, ".3f")]
    text = f"  {name:<32}"
    for key, width, form in [*columns, ("MiB", 7, ".0f"), ("gradient_error", 9, ".0e")]:
        value = row.get(key)
        text += f" {format(value, form) if isinstance(value, float) else '':>{width - 1}}"
    if row.get("graph"):
        text += "  CUDA graph"
    if row.get("wrong"):
        text += "  WRONG"
    if not row.get("intact", True):
        text += "  overwrites"
    if "goal" in row:
        text += (
            f"  goal {row['goal']:.2f} {'met' if row['over_floor'] <= row['goal'] else 'missed'}"
        )
    return text.rstrip()
