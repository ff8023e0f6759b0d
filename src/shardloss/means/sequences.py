"""Sums and means of per-token values for each sequence, as DPO and GRPO need."""

import torch
from torch import Tensor

from shardloss._checks import as_integer, check_choice, check_floats, check_tensor, is_dtensor
from shardloss.means.data_parallel import Group, read_data_ranks
from shardloss.sharding import spmd
from shardloss.sharding.classes import ClassShard
from shardloss.sharding.collectives import as_sum_of, process_group
from shardloss.sharding.layout import Layout


def _rule(arguments: spmd.Arguments) -> spmd.SetTypes:
    from shardloss.sharding.spmd_rule import CLASSES, Argument, judge

    values, group = arguments["values"], arguments["group"]
    if not isinstance(values, Tensor) or is_dtensor(values):
        return lambda result: None
    # Positions play the part of classes: they are split over the group, and summed away.
    dims = (*range(values.dim() - 1), CLASSES)
    given = [(name, arguments[name]) for name in ("values", "sequence_ids", "token_weight")]
    described = [Argument(name, x, dims, True) for name, x in given if isinstance(x, Tensor)]
    verdict = judge(described, group and process_group("group", group))
    return verdict.give_per_token if arguments["sequence_ids"] is None else verdict.give_mean


@spmd.checked(_rule)
def reduce_sequences(
    values: Tensor,
    sequence_ids: Tensor | None = None,
    sequences: int | None = None,
    *,
    token_weight: Tensor | None = None,
    reduction: str = "sum",
    group: Group = None,
    grad_reduction: str | None = None,
) -> Tensor:
    """The sum or mean of `values` over each sequence, also where sequences span ranks.

    Args:
        values: ``[..., positions]``, a tensor or a DTensor. Each row is one sequence and the
            result is ``[...]``, unless there are `sequence_ids`.
        sequence_ids: For packed rows: each token's sequence, from 0 to ``sequences - 1`` over all
            rows and shards, or negative for none. The result is then ``[sequences]``.
        token_weight: A mask or weights. A mean divides by their sum, and is 0 where that is 0.
        reduction: ``"sum"`` or ``"mean"``.
        group: For a plain tensor, the ranks that hold the other positions. All get the result.
        grad_reduction: With `group`: ``"mean"`` if parameter gradients are averaged over it, as
            when FSDP spans it, or ``"sum"`` if they are added.

    >>> values, ids = torch.tensor([1.0, 3.0, 5.0, 9.0]), torch.tensor([0, 0, 1, -1])
    >>> shardloss.reduce_sequences(values, ids, 2, reduction="mean")
    tensor([2., 5.])
    """
    check_floats("values", values)
    check_choice("reduction", reduction, ("sum", "mean"))
    if values.dim() == 0:
        raise ValueError("values is a scalar; it needs a dimension of positions")
    if (sequence_ids is None) != (sequences is None):
        raise ValueError("sequence_ids and sequences go together; pass both or neither")
    local, layout, divisor = _open(values, group, grad_reduction)
    local = local.to(layout.dtype)
    weights = torch.ones_like(local)
    if token_weight is not None:
        check_tensor("token_weight", token_weight)
        weights = layout.per_logit("token_weight", token_weight).to(local.dtype, copy=True)
    parts = [local.where(weights != 0, 0) * weights, weights][: 1 if reduction == "sum" else 2]

    axes = layout.classes.axes
    if sequence_ids is None or sequences is None:
        sums = [part.sum(-1) for part in parts]
    else:
        sequences = as_integer("sequences", sequences, least=0)
        slots, axes = _slots(layout, sequence_ids, sequences), axes + layout.token_axes
        # float64, so that the order in which a GPU adds does not show.
        zeros = local.new_zeros(sequences + 1, dtype=torch.float64)
        sums = [zeros.index_add(0, slots, part.flatten().double()) for part in parts]
        sums = [total.narrow(0, 0, sequences).to(local.dtype) for total in sums]
    if divisor != 1:
        sums = [as_sum_of(total * divisor, total.detach()) for total in sums]
    result, *counts = layout.sum_over(axes, sums)
    if counts:
        result = result / (counts[0] + (counts[0] == 0))
    return layout.token_result(result) if sequence_ids is None else layout.replicated_result(result)


def _open(values: Tensor, group: Group, grad_reduction: str | None) -> tuple[Tensor, Layout, float]:
    """A layout in which positions play the part of classes."""
    if is_dtensor(values):
        if group is not None or grad_reduction is not None:
            raise ValueError("values is a DTensor, which says how it is split; drop group=")
        from shardloss.sharding.mesh_layout import read_logits

        return (*read_logits(values, values.dim() - 1, None), 1.0)
    axes, divisor, *_ = read_data_ranks(None, group, grad_reduction, None, False)
    positions = ClassShard(0, values.shape[-1], values.shape[-1], axes)
    return values, Layout(values.shape, values.dim() - 1, values, positions), divisor


def _slots(layout: Layout, sequence_ids: Tensor, sequences: int) -> Tensor:
    """Each local token's sequence; one past the last for none."""
    check_tensor("sequence_ids", sequence_ids)
    if sequence_ids.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"sequence_ids must be int64 or int32, got {sequence_ids.dtype}")
    ids = layout.per_logit("sequence_ids", sequence_ids).flatten().long()
    layout.faults.check("sequence", ids >= sequences, ids, sequences)
    return ids.where(ids >= 0, sequences).clamp(max=sequences)
