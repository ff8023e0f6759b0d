"""Where classes lie among the columns of a shard."""

from torch import Tensor


def class_columns(start: int, columns: int, size: int) -> int:
    """How many of a shard's `columns`, the first of which is class `start`, are not padding."""
    return max(0, min(columns, size - start))


def locate(targets: Tensor, start: int, width: int) -> tuple[Tensor, Tensor]:
    """Each target's column, or a harmless one, and whether a shard of `width` > 0 holds it."""
    columns = targets - start
    inside = columns.clamp(0, width - 1)
    return inside, inside == columns
