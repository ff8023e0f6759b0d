"""What each term of a micro-batch scores: the next token, and each further depth."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from shardloss.integrations.megatron.head import Scores

if TYPE_CHECKING:
    from megatron.core.models.gpt import GPTModel
    from megatron.core.packed_seq_params import PackedSeqParams


class Targets(NamedTuple):
    """The tensors are ``[batch, seq]``."""

    labels: Tensor
    weights: Tensor  # zero where nothing is scored
    logs: bool = True  # whether its accuracy and entropy are wanted

    def sums(self, scores: Scores) -> Tensor:
        """The weighted sums of ones, of the losses, of the right guesses and of the entropies."""
        right = None if scores.argmax is None else scores.argmax == self.labels
        weights, scored = self.weights, self.weights != 0
        values = [scored, scores.losses, right, scores.entropy]
        return torch.stack(
            [(weights * (0 if x is None else x.where(scored, 0))).sum() for x in values]
        )


def targets_by_depth(
    model: "GPTModel",
    labels: Tensor,
    loss_mask: Tensor | None = None,
    mtp_input_mask: Tensor | None = None,
    packed: "PackedSeqParams | None" = None,
) -> list[Targets]:
    weights = (labels >= 0).float()
    weights = weights if loss_mask is None else weights * loss_mask
    every, valid = [Targets(labels, weights)], torch.ones_like(weights)
    for _ in range(model.config.mtp_num_layers or 0):
        labels, weights = shifted(model, labels, packed), shifted(model, weights, packed)
        if mtp_input_mask is not None:  # a depth needs the input tokens of all before it
            mtp_input_mask = shifted(model, mtp_input_mask.bool().float(), packed)
            valid = valid * mtp_input_mask
        every.append(Targets(labels, weights * valid))
    return every


def shifted(model: "GPTModel", values: Tensor, packed: "PackedSeqParams | None") -> Tensor:
    """One position to the left, across context ranks, with a zero at each sequence's end."""
    from megatron.core.transformer.multi_token_prediction import roll_tensor

    layout = getattr(model.config, "attention_cp_layout", "zigzag")
    options = {} if layout == "zigzag" else {"cp_layout": layout}
    group = model.pg_collection.cp
    result: Tensor = roll_tensor(values, cp_group=group, packed_seq_params=packed, **options)[0]
    return result
