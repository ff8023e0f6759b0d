"""What a step's losses have added up to. It is one float64 tensor, so compiled code can keep it.

It has a row for the losses that train, one for those under `no_grad`, and one for those that have
no gradient all the same. A row holds their sum, a checksum of their tokens, and a count for each
of `KINDS`.
"""

import torch
from torch import Tensor

from shardloss import _frames, _private
from shardloss._ops import define
from shardloss.means.data_parallel import stages_of

KINDS = ("cross entropy", "distillation", "token_loss", "reduce_tokens")
TRAINED, METRICS, CONSTANT = range(3)
TOTAL, CHECKSUM, COUNTS = 0, 1, slice(2, 2 + len(KINDS))


def empty(device: torch.device) -> Tensor:
    return torch.zeros(3, COUNTS.stop, dtype=torch.float64, device=device)


def upgraded(stored: Tensor) -> Tensor:
    """Pickles of versions 1 and 2 hold one sum and one count."""
    if stored.dim() == 2:
        return stored
    ledger = empty(stored.device)
    ledger[TRAINED, TOTAL], ledger[TRAINED, COUNTS.start] = stored
    return ledger


def row_for(loss: Tensor) -> int:
    return TRAINED if loss.requires_grad else CONSTANT if torch.is_grad_enabled() else METRICS


def of_the_step(ledger: Tensor) -> Tensor:
    """The row that counts. Beside losses that train, the others are only metrics."""
    return torch.where(ledger[TRAINED, COUNTS].any(), ledger[TRAINED], ledger.sum(0))


def _record(
    ledger: Tensor,
    total: Tensor,
    count: Tensor,
    checksum: Tensor | None,
    kind: int,
    index: int,
    unseen_stages: bool,
) -> None:
    """With `unseen_stages`, other stages of a pipeline pass for copies, so this stands for them."""
    # A checkpoint runs the loss again in backward, and a pipeline once before its first step.
    if _private.autograd.in_backward() or _frames.pipeline_is_inferring_shapes():
        return
    schedule = _frames.running_schedule() if unseen_stages else None
    stages = 1 if schedule is None else stages_of(schedule)[0].group_size
    # A reentrant checkpoint's first run has no graph.
    row = ledger[TRAINED if _private.autograd.in_function_forward() else index]
    row[TOTAL].add_(total, alpha=stages)
    row[COUNTS][kind].add_(count, alpha=stages)
    if checksum is not None:
        row[CHECKSUM].add_(checksum)


record = define("record_loss_", _record)
