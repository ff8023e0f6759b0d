"""Next-token labels."""

import torch
from torch import Tensor

from shardloss._checks import as_integer, check_tensor, is_dtensor


def shift_labels(
    labels: Tensor, *, sequence_ids: Tensor | None = None, ignore_index: int = -100
) -> Tensor:
    """Each position's next label along the last dimension, and `ignore_index` where there is none.

    Call it before the sequence is sharded or counted: shifting each shard loses a target at every
    boundary. The shape stays the same, so the logits need no slicing. With `sequence_ids`, the end
    of each packed sequence is ignored too.

    >>> shardloss.shift_labels(torch.tensor([5, 6, 7, 8]), sequence_ids=torch.tensor([0, 0, 1, 1]))
    tensor([   6, -100,    8, -100])
    """
    check_tensor("labels", labels)
    ignore_index = as_integer("ignore_index", ignore_index)
    if labels.is_floating_point() or labels.dim() == 0 or is_dtensor(labels):
        raise TypeError(
            "labels must be a plain integer tensor with a sequence dimension, not yet sharded; "
            f"got a {type(labels).__name__} of {labels.dtype} and shape {tuple(labels.shape)}"
        )
    shifted = torch.full_like(labels, ignore_index, dtype=torch.int64)
    shifted[..., :-1] = labels[..., 1:]
    if sequence_ids is not None:
        check_tensor("sequence_ids", sequence_ids)
        if sequence_ids.shape != labels.shape:
            raise ValueError(
                f"sequence_ids has shape {tuple(sequence_ids.shape)}; "
                f"it must be {tuple(labels.shape)}, like labels"
            )
        ends = sequence_ids[..., 1:] != sequence_ids[..., :-1]
        shifted[..., :-1].masked_fill_(ends, ignore_index)
    return shifted
