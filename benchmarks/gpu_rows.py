"""A measurement set against its floor and an expected result, and how that is printed."""

from gpu_measure import errors

HEADINGS = f"{'ms':>9}{'x floor':>8}{'MiB':>7}{'grad err':>9}"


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


def line(name, row):
    if "missing" in row:
        return f"  {name:<32} not run: {row['missing']}"
    columns = [("ms", 9, ".3f"), ("over_floor", 8, ".2f"), ("MiB", 7, ".0f")]
    text = f"  {name:<32}"
    for key, width, form in [*columns, ("gradient_error", 9, ".0e")]:
        value = row.get(key)
        text += f" {format(value, form) if isinstance(value, float) else '':>{width - 1}}"
    if row.get("wrong"):
        text += "  WRONG"
    if not row.get("intact", True):
        text += "  overwrites"
    if "goal" in row:
        text += (
            f"  goal {row['goal']:.2f} {'met' if row['over_floor'] <= row['goal'] else 'missed'}"
        )
    return text.rstrip()
