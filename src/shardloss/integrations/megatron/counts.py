"""Counts what every term of a step will score, on one stage, before its first micro-batch."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from shardloss.integrations.megatron.targets import Targets, shifted, targets_by_depth

if TYPE_CHECKING:
    from megatron.core.models.gpt import GPTModel

Batch = Mapping[str, object]

# The rows of a micro-batch's counts. Each has a column for each depth.
SCORED, TOKENS, UNPADDED = range(3)


class MicroBatch(NamedTuple):
    arguments: Batch  # of the model
    targets: list[Targets]  # none before the last stage
    counts: Tensor


def prepare(model: "GPTModel", batch: Batch, device: torch.device, has_z_loss: bool) -> MicroBatch:
    if not isinstance(batch, Mapping):
        raise TypeError(
            f"get_batch must return a dict of the model's arguments, got {type(batch).__name__}"
        )
    config, packed = model.config, batch.get("packed_seq_params")
    if config.mtp_num_layers and batch.get("cp_batch") is not None:
        raise ValueError(
            "multi-token losses cannot be counted in the several layouts of a cp_batch"
        )
    tensors = {name: x for name, x in batch.items() if isinstance(x, Tensor)}
    arguments = {**dict.fromkeys(("input_ids", "position_ids", "attention_mask")), **batch}
    counts = torch.zeros(3, 1 + (config.mtp_num_layers or 0), dtype=torch.float64, device=device)
    targets = []
    if model.post_process:
        masks = (tensors.get("loss_mask"), tensors.get("mtp_input_mask"))
        targets = targets_by_depth(model, _labels(tensors), *masks, packed)
        counts[SCORED] = torch.stack([each.weights.sum(dtype=counts.dtype) for each in targets])
    if has_z_loss:
        counts[TOKENS] = _tokens(model, tensors)
    if (padding := tensors.get("padding_mask")) is not None:
        unpadded = [(~padding.bool()).float()]
        for _ in range(config.mtp_num_layers if model.mtp_process else 0):
            unpadded.append(shifted(model, unpadded[-1], packed))
        counts[UNPADDED, : len(unpadded)] = torch.stack(unpadded).flatten(1).sum(1)
        if config.sequence_parallel and not model.pre_process:  # only the first stage splits it
            group = model.pg_collection.tp
            arguments["padding_mask"] = padding.chunk(group.size(), 1)[group.rank()].contiguous()
    return MicroBatch(arguments, targets, counts)


def _labels(tensors: Mapping[str, Tensor]) -> Tensor:
    if (labels := tensors.get("labels")) is None:
        raise ValueError(f"on the last stage get_batch must return labels, got {list(tensors)}")
    if (mask := tensors.get("loss_mask", labels)).shape != labels.shape:
        raise ValueError(
            f"loss_mask has shape {tuple(mask.shape)}, but labels has {tuple(labels.shape)}"
        )
    return labels


def _tokens(model: "GPTModel", tensors: Mapping[str, Tensor]) -> int:
    """Of this data rank, over all its tensor ranks."""
    for name in ("input_ids", "labels", "padding_mask"):
        if name in tensors:
            return tensors[name].numel()
    if model.config.variable_seq_lengths or model.pre_process:
        raise ValueError(
            "the router's z-loss needs each micro-batch's size ahead; have get_batch return "
            "input_ids or padding_mask on every stage"
        )
    length, rows = model.decoder.input_tensor.shape[:2]  # the pipeline sends no other shape
    return int(
        length * rows * (model.pg_collection.tp.size() if model.config.sequence_parallel else 1)
    )
