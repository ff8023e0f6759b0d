"""`torch.distributed.pipelining`."""

from typing import Any, Protocol

import torch.distributed as dist
from torch import nn


class Stage(Protocol):
    submod: nn.Module
    group: dist.ProcessGroup | None
    group_size: int
    is_last: bool


class Schedule(Protocol):
    scale_grads: bool


def stages(schedule: Any) -> list[Stage] | None:
    """This rank's stages, or None if that is no schedule."""
    return [schedule._stage] if hasattr(schedule, "_stage") else getattr(schedule, "_stages", None)


def micro_batches(schedule: Any) -> int:
    return schedule._n_microbatches  # type: ignore[no-any-return]


def progress(schedule: Any) -> int:
    """How many micro-batches the running step has scored."""
    return len(schedule._internal_losses)
