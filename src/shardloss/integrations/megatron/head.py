"""Runs a model's output layer and its cross entropy as one."""

import dataclasses
import functools
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from shardloss import _private
from shardloss._records import present
from shardloss.linear.buffer import GradBuffer
from shardloss.linear.logits import FrameworkLinearLogits, LinearLogits
from shardloss.losses.token_stats import token_stats
from shardloss.sharding.vocab import Vocab

if TYPE_CHECKING:
    from megatron.core.models.gpt import GPTModel

_WRAPPERS = ("torch.distributed.", "megatron.core.distributed.")  # their hooks change no output


class Scores(NamedTuple):
    """Each is ``[batch, seq]``, like the labels."""

    losses: Tensor
    argmax: Tensor | None  # these two are constants, and there only on request
    entropy: Tensor | None


@dataclasses.dataclass(eq=False)
class Head:
    model: "GPTModel"
    vocab_size: int
    workspace_bytes: int | None

    def __call__(
        self, hidden: Tensor, labels: Tensor, *, logs: bool = False, detached: bool = False
    ) -> Scores:
        """`hidden` is ``[seq, batch, features]``. With `detached`, the weight gets no gradient."""
        model, layer = self.model, self.model.output_layer
        tied = model.share_embeddings_and_output_weights
        weight = model.shared_embedding_or_output_weight() if tied else None
        # A real call of the layer, since the hooks of FSDP gather its weight around that.
        layer.forward = functools.partial(self._in_layer, labels, logs, detached)
        try:
            return Scores(*layer(hidden, weight=weight))
        finally:
            del layer.forward

    def score(
        self, logits: Tensor | LinearLogits, labels: Tensor, vocab: Vocab, logs: bool
    ) -> Scores:
        stats = token_stats(
            logits,
            labels.T.clamp(min=-1),
            ignore_index=-1,
            argmax=logs,
            entropy=logs,
            temperature=1 / logit_scale(self.model),
            vocab=vocab,
        )
        logged = [x if x is None else x.detach().T for x in (stats.argmax, stats.entropy)]
        return Scores(-present(stats.logprob).T.contiguous(), *logged)

    def _in_layer(
        self, labels: Tensor, logs: bool, detached: bool, hidden: Tensor, weight: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        from megatron.core.tensor_parallel import gather_from_sequence_parallel_region

        layer, group = self.model.output_layer, self.model.output_layer.tp_group
        weight = layer.weight if weight is None else weight
        _expect_plain_gradient(weight, layer.gradient_accumulation_fusion)
        if layer.sequence_parallel:  # this gather's backward sums the hidden gradient
            hidden = gather_from_sequence_parallel_region(hidden, True, group=group)
        logits = FrameworkLinearLogits(
            hidden,
            weight.detach() if detached else weight,
            layer.bias,
            hidden_grad="partial" if layer.sequence_parallel else "reduce",
            workspace_bytes=self.workspace_bytes,
            buffer=main_grad_of(weight),
        )
        vocab = Vocab(self.vocab_size, group, group.rank() * len(weight))
        return tuple(self.score(logits, labels, vocab, logs))


def logit_scale(model: "GPTModel") -> float:
    return float(model.config.mup_output_mult if getattr(model.config, "use_mup", False) else 1)


def why_not_a_matmul(layer: nn.Module) -> str | None:
    """What keeps a model's output layer from being fused, if anything."""
    from megatron.core.tensor_parallel import ColumnParallelLinear

    if type(layer).forward is not ColumnParallelLinear.forward or "forward" in vars(layer):
        return f"its output layer is a {type(layer).__name__} with a forward of its own"
    hooks = [getattr(hook, "func", hook) for hook in _private.tensors.output_hooks(layer)]
    if not all(getattr(hook, "__module__", "").startswith(_WRAPPERS) for hook in hooks):
        return "its output layer has a hook on its output"
    return None


def main_grad_of(weight: Tensor) -> GradBuffer | None:
    """That of Megatron's DDP. Its FSDP overwrites the buffer with what autograd has collected."""
    is_ddps = hasattr(weight, "grad_added_to_main_grad") and not hasattr(weight, "__fsdp_param__")
    if is_ddps and getattr(vars(weight).get("main_grad"), "dtype", None) == torch.float32:
        return GradBuffer(weight, "main_grad")
    return None


def _expect_plain_gradient(weight: Tensor, accumulation_fusion: bool) -> None:
    if hasattr(weight, "grad_added_to_main_grad"):
        vars(weight)["zero_out_wgrad"] = True  # or after an unfused call, DDP would drop ours
    elif accumulation_fusion and hasattr(weight, "main_grad"):
        raise ValueError(
            "the output weight has a main_grad, but no DistributedDataParallel of Megatron's "
            "moves gradients there; wrap the model, or turn off gradient_accumulation_fusion"
        )
