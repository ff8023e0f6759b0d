"""Checks that the end of a model computes what the fused one does, on a few made-up logits."""

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardloss.integrations.hooks import Framework
from shardloss.integrations.megatron.head import Head
from shardloss.integrations.megatron.targets import targets_by_depth
from shardloss.sharding import collectives
from shardloss.sharding.vocab import Vocab

if TYPE_CHECKING:
    from megatron.core.models.gpt import GPTModel

MEGATRON = Framework("megatron-core", "0.16 to 0.21")
_LENGTH, _CLASSES = 16, 128  # on each rank
_STATEFUL_OPTIONS = (
    "mtp_loss_early_backward",
    "fine_grained_activation_offloading",
    "moe_paged_stash",
)


@torch.inference_mode(False)
def check_end(head: Head, device: torch.device) -> None:
    """All tensor and context ranks call it. It draws no random number and changes no state."""
    model, group = head.model, head.model.output_layer.tp_group
    depths, vocab = 1 + (model.config.mtp_num_layers or 0), Vocab(_CLASSES * group.size(), group)
    labels = (torch.arange(_LENGTH, device=device) * 37 % vocab.size)[None]
    values = torch.arange(depths * _LENGTH * _CLASSES, device=device) + group.rank()
    logits = (20 * values.float().sin()).view(-1, 1, _CLASSES).requires_grad_()
    with torch.enable_grad(), torch.autocast(device.type, enabled=False):
        try:
            stock = _stock_losses(model, logits, labels)
            (stock_gradient,) = torch.autograd.grad(stock.sum(), logits)
        except Exception as error:
            raise MEGATRON.changed(f"the model's end cannot be tried out ({error!r})") from error
        ours = [
            head.score(part, each.labels, vocab, logs=False).losses * each.weights
            for part, each in zip(
                logits.chunk(depths), targets_by_depth(model, labels), strict=True
            )
        ]
        (gradient,) = torch.autograd.grad(torch.stack(ours).sum(), logits)
    # Megatron's scale for a further depth is not ours, and may be zero. Its fused loss gives bf16.
    theirs, mine = (F.normalize(x.reshape(depths, -1)) for x in (stock_gradient, gradient))
    differs = ((theirs - mine).norm(dim=1) * theirs.any(1)).max() > 2e-2
    differs |= ~torch.isclose(stock, ours[0], rtol=1e-3, atol=1e-3).all()
    axes = [x for each in (group, model.pg_collection.cp) for x in collectives.axes_of_group(each)]
    if collectives.all_reduce(differs.float().view(1), tuple(axes)):
        raise MEGATRON.changed("what follows the model's output layer is not a plain cross entropy")


class _StandIn:
    """For a part of the model, whose other attributes it shares."""

    def __init__(self, part: nn.Module, call: Callable[..., object]) -> None:
        self._part, self._call = part, call

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._call(*args)

    def __getattr__(self, name: str) -> object:
        return getattr(self._part, name)


def _stock_losses(model: "GPTModel", logits: Tensor, labels: Tensor) -> Tensor:
    """The model's own forward, on a shallow copy whose layers hand over `logits`."""
    twin, config = object.__new__(type(model)), copy.copy(model.config)
    vars(config).update(dict.fromkeys(_STATEFUL_OPTIONS, False))
    vars(twin).update(vars(model), config=config, training=False, position_embedding_type="none")
    twin.share_embeddings_and_output_weights = False
    first = logits[:_LENGTH]
    stand_ins: dict[str, Callable[..., object]] = {
        "decoder": lambda: first if model.mtp_process else logits,
        "output_layer": lambda x: (x.clone(), None),  # Megatron's loss overwrites its input
    }
    if model.mtp_process:
        stand_ins["mtp"] = lambda: logits
    vars(twin).update({name: _StandIn(getattr(model, name), x) for name, x in stand_ins.items()})
    inputs = {"input_ids": labels, "position_ids": labels, "attention_mask": None}
    losses: Tensor = type(model).forward(twin, **inputs, decoder_input=first, labels=labels)
    return losses
