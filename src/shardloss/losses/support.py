"""A softmax over each token's kept set, whose logits are read like a small stored class shard."""

import math
from typing import Any

import torch
from torch import Tensor

from shardloss._checks import wants_gradient
from shardloss._derivatives import refuse_transforms
from shardloss.kernels import ops
from shardloss.kernels.contract import RowStats
from shardloss.kernels.pick import Pick, columns_of_set
from shardloss.kernels.token_contract import NO_TARGET
from shardloss.linear import rows
from shardloss.linear.layer import Layer
from shardloss.linear.logits import LinearLogits
from shardloss.losses import arguments
from shardloss.losses.arguments import Tokens
from shardloss.sharding.classes import ClassShard
from shardloss.sharding.layout import Layout
from shardloss.softmax import gradient, statistics
from shardloss.softmax.statistics import Request, Stats


def with_support(tokens: Tokens, support: Any, layout: Layout) -> Tokens:
    """`tokens`, with their checked `support`, and with one target each."""
    targets = tokens.targets
    if targets.dim() > len(layout.local_tokens):
        targets = targets.new_full(layout.local_tokens, NO_TARGET)
    return tokens._replace(targets=targets, support=_read_ids(support, layout, tokens.scored))


def _read_ids(ids: Any, layout: Layout, scored: Tensor | None) -> Tensor:
    arguments.reject_unless_indices("support", ids, layout)
    if ids.dim() != len(layout.token_shape) + 1:
        layout.reject(
            f"support has shape {tuple(ids.shape)}; it must be {layout.token_shape} and one more "
            "dimension, with each token's class ids"
        )
        return arguments.no_targets(layout)
    ids = layout.per_token("support", ids, trailing=1).long()
    allowed = None if scored is None else scored.unsqueeze(-1).expand_as(ids)
    return arguments.screen(layout, ids, allowed, NO_TARGET, "support")[0]


def for_all_classes(request: Request, needs: tuple[str, ...], layout: Layout) -> Request:
    """What a kept set leaves as it is, and so takes a pass over all logits."""
    needs = tuple([name for name in needs if name != "logsumexp"])
    return request._replace(targets=arguments.no_targets(layout), needs=needs)


def read(student: Layer, support: Tensor, request: Request, layout: Layout, entropy: bool) -> Stats:
    """The statistics of the sets. Class shards exchange them as they would any others."""
    request = request._replace(needs=("logsumexp", "entropy") if entropy else ("logsumexp",))
    columns = columns_of_set(support, request.targets, *request.classes[:2])
    held, width = columns != NO_TARGET, columns.shape[-1]
    y = _capped_at(student, columns, request.softcap, request.backend).where(held, -math.inf)
    targets = torch.where(held.select(-1, 0), 0, NO_TARGET)
    own = request._replace(classes=ClassShard(0, width, width, ()), targets=targets, softcap=None)
    sums = RowStats(*ops.row_stats(own.logits(y), *own.asked()))
    stats = statistics.from_sums(sums, request, layout.faults, None)
    return gradient.attach_to_stored(stats, y, None, own, False) if wants_gradient(y) else stats


def logits_at(
    logits: LinearLogits, ids: Tensor, *, softcap: float | None = None, temperature: float = 1.0
) -> Tensor:
    """``z`` at ``[..., K]`` classes of a plain, whole layer, and zero at -1."""
    refuse_transforms([logits.hidden, logits.weight, logits.bias])
    layer, layout = arguments.open_input(logits, None, None)
    y = _capped_at(layer, _read_ids(ids, layout, None), softcap, layout.backend)
    return layout.token_result(y / temperature)


def _capped_at(layer: Layer, columns: Tensor, softcap: float | None, backend: str) -> Tensor:
    x: Tensor
    if layer.weight is None:
        x = Pick.apply(layer.hidden, columns, 0)
    else:
        x = rows.pick(layer, columns, backend)
    if softcap is None:
        return x
    # tanh's backward would turn the zero gradient of an ignored token's NaN into NaN.
    known = ~x.isnan()
    return torch.where(known, (x.where(known, 0) / softcap).tanh() * softcap, x)
