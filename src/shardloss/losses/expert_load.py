"""Each expert's share of a whole batch's assignments."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardloss._checks import as_integer, check_indices, check_tensor
from shardloss.kernels.token_contract import RECORD_SIZE
from shardloss.losses.reduce_tokens import open_values
from shardloss.means.data_parallel import Group, Model, data_axes
from shardloss.means.step_mean import default_device
from shardloss.sharding import collectives, spmd
from shardloss.sharding.collectives import Axes
from shardloss.sharding.faults import Faults

_ASSERTION = (
    "shardloss: expert_load got an expert id out of range on some rank, or left out ranks with "
    "other tokens (pass model=, group= or local=True); run the step on the CPU for the details"
)


@spmd.unchecked
@torch.no_grad()
def expert_load(
    chosen: Tensor | Sequence[Tensor],
    experts: int,
    *,
    token_weight: Tensor | Sequence[Tensor] | None = None,
    model: Model = None,
    group: Group = None,
    local: bool = False,
) -> Tensor:
    """Each expert's share of all assignments on all data ranks, for `balance_loss`.

    Call it on every rank. It sends one all-reduce, and does not wait for the device.

    Args:
        chosen: ``[..., K]`` expert ids, plain or DTensor, or one such for each micro-batch.
        experts: How many there are.
        token_weight: ``[...]``, laid out like `chosen`. Where it is zero, an id may be anything.
        model, group, local: Which ranks share the batch, as in `GlobalMean`. With none of them,
            ranks beyond a DTensor's shards must hold the same tokens, or it raises.

    Returns:
        ``[experts]`` in float64, which sums to 1. With no assignment at all, it is zeros.

    >>> shardloss.expert_load(torch.tensor([[0, 1], [0, 3]]), 4)
    tensor([0.5000, 0.2500, 0.0000, 0.2500], dtype=torch.float64)
    """
    experts, named = as_integer("experts", experts, least=1), data_axes(model, group)
    batches = _as_list(chosen)
    first = batches[0] if batches and isinstance(batches[0], Tensor) else None
    device = default_device(model, None) if first is None else first.device
    counts = torch.zeros(experts, dtype=torch.float64, device=device)
    faults = Faults(assertion=_ASSERTION)
    weights: Sequence[Tensor | None] = [None] * len(batches)
    weights = weights if token_weight is None else _as_list(token_weight)
    opened = [open_values(x) for x in batches if isinstance(x, Tensor)]
    try:
        if len(weights) != len(batches):
            raise ValueError(
                f"chosen has {len(batches)} micro-batches, but token_weight has {len(weights)}"
            )
        for ids, weight in zip(batches, weights, strict=True):
            _check(ids, weight)
        for (ids, layout), weight in zip(opened, weights, strict=True):
            if weight is not None:
                each = weight.unsqueeze(-1).expand(layout.token_shape)
                layout.faults = faults
                weight = layout.per_token("token_weight", each)
            _add(counts, ids, weight, faults)
    except (TypeError, ValueError) as error:  # which the other ranks must hear of
        faults.raise_later(error, device)

    shards = opened[0][1].token_axes if opened else ()
    axes = (*shards, *(() if local and group is None else named or ()))
    counts = _summed(counts, axes, faults)
    if named is None and not local and (world := collectives.world_beyond(axes)):
        _check_same(_shares(counts), world, faults)
    return faults.settle(_shares(counts))


def _as_list(value: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return list(value) if isinstance(value, Sequence) else [value]


def _check(ids: Tensor, weight: Tensor | None) -> None:
    check_indices("chosen", ids)
    if weight is not None and check_tensor("token_weight", weight).shape != ids.shape[:-1]:
        raise ValueError(
            f"token_weight has shape {tuple(weight.shape)}, but chosen has {tuple(ids.shape)}; "
            "they must be [...] and [..., K]"
        )


def _add(counts: Tensor, ids: Tensor, weight: Tensor | None, faults: Faults) -> None:
    ids = ids.long()
    weight = counts.new_ones(()).expand(ids.shape) if weight is None else weight.double()
    inside = ids.clamp(0, len(counts) - 1)
    faults.check("expert", (inside != ids) & (weight != 0), ids, len(counts))
    counts.index_add_(0, inside.flatten(), weight.flatten())  # bincount would wait for the device


def _summed(counts: Tensor, axes: Axes, faults: Faults) -> Tensor:
    message = torch.cat([faults.to_send(counts.device), counts])
    message = collectives.all_reduce(message, axes)
    faults.receive(message[:RECORD_SIZE])
    return message[RECORD_SIZE:]


def _check_same(shares: Tensor, world: Axes, faults: Faults) -> None:
    """By their variance over the ranks, which every rank sees alike."""
    sums = _summed(torch.cat([shares, shares**2]), world, faults)
    mean, square = (sums / world[0].ranks).chunk(2)
    differs = (square - mean**2).sum() > 1e-12
    faults.check("other_tokens", differs, differs)


def _shares(counts: Tensor) -> Tensor:
    total = counts.sum()
    return counts / total.where(total != 0, 1)
