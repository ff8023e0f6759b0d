"""A softmax over each token's support, whose logits are read like a small stored class shard."""

import math

import torch
from torch import Tensor

from shardloss._derivatives import refuse_transforms
from shardloss.kernels.pick import columns_of_support, pick
from shardloss.kernels.statistics import Softmax
from shardloss.kernels.token_contract import NO_TARGET
from shardloss.linear import rows
from shardloss.linear.layer import Source, Stored
from shardloss.linear.logits import LinearLogits
from shardloss.losses.prepare import open_input
from shardloss.losses.tokens import read_support
from shardloss.sharding.classes import ClassShard, Exchange
from shardloss.sharding.faults import Faults
from shardloss.softmax import statistics
from shardloss.softmax.autograd import attach_to_stored
from shardloss.softmax.statistics import Request


def read(student: Source, support: Tensor, request: Request, faults: Faults) -> Softmax:
    """Class shards exchange its sums as they would any others."""
    classes = request.classes
    columns = columns_of_support(support, request.targets, classes.start, classes.columns)
    held, width = columns != NO_TARGET, columns.shape[-1]
    y = _capped_at(student, columns, request.softcap, request.backend).where(held, -math.inf)
    targets = torch.where(held.select(-1, 0), 0, NO_TARGET)
    own = request._replace(classes=ClassShard(0, width, width, ()), targets=targets, softcap=None)
    sums = statistics.row_sums(own.logits(y), own)
    softmax = statistics.from_sums(sums, request, Exchange(classes, faults, request.backend))
    return attach_to_stored(softmax, y, None, own, in_place=False)


def logits_at(
    logits: LinearLogits, ids: Tensor, *, softcap: float | None = None, temperature: float = 1.0
) -> Tensor:
    """``z`` at ``[..., K]`` classes of a plain, whole layer, and zero at -1."""
    refuse_transforms([logits.hidden, logits.weight, logits.bias])
    source, layout = open_input(logits, None, None)
    y = _capped_at(source, read_support(ids, layout, None), softcap, layout.backend)
    return layout.token_result(y / temperature)


def _capped_at(source: Source, columns: Tensor, softcap: float | None, backend: str) -> Tensor:
    if isinstance(source, Stored):
        x = pick(source.logits, columns, 0)
    else:
        x = rows.pick(source, columns, backend)
    if softcap is None:
        return x
    # tanh's backward would turn the zero gradient of an ignored token's NaN into NaN.
    known = ~x.isnan()
    return torch.where(known, (x.where(known, 0) / softcap).tanh() * softcap, x)
