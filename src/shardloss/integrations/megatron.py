"""Fuses the output layer of Megatron-Core's GPTModel with its loss."""

import dataclasses
import inspect
import warnings
from typing import Any, TypeVar

from torch import Tensor, nn

from shardloss._checks import as_integer
from shardloss._private import MEGATRON_MATMUL, MEGATRON_POSTPROCESS, has_output_hooks
from shardloss.integrations.hooks import Hooks
from shardloss.linear.logits import LinearLogits
from shardloss.losses.cross_entropy import cross_entropy
from shardloss.sharding.vocab import Vocab

__all__ = ["fuse_loss"]

_Model = TypeVar("_Model")
_LOSS = "compute_language_model_loss"


def fuse_loss(
    model: _Model, *, vocab_size: int | None = None, workspace_bytes: int | None = None
) -> _Model:
    """Makes calls with `labels` compute their per-token losses without logits, in place.

    A negative label gets a loss of zero. What cannot be fused exactly raises a `ValueError`.

    Args:
        model: A GPTModel, a wrapper around one, or a list of a rank's virtual stages.
        vocab_size: The true class count, to keep padding out of the softmax. By default padded
            rows are classes, as in Megatron's own loss.
        workspace_bytes: As in `shardloss.LinearLogits`.
    """
    _HOOKS.install()
    from megatron.core.models.gpt import GPTModel

    roots = model if isinstance(model, (list, tuple)) else [model]
    modules = [x for root in roots if isinstance(root, nn.Module) for x in root.modules()]
    stages = [x for x in modules if isinstance(x, GPTModel)]
    if not stages:
        raise TypeError(f"model is a {type(model).__name__}, which holds no Megatron GPTModel")
    for name, value in (("vocab_size", vocab_size), ("workspace_bytes", workspace_bytes)):
        if value is not None:
            as_integer(name, value, least=1)  # now, and again where it is used
    if vocab_size is not None and vocab_size > stages[0].vocab_size:
        raise ValueError(f"vocab_size is {vocab_size}, but the model has {stages[0].vocab_size}")
    fused = [
        _FusedEnd(x, vocab_size or x.vocab_size, workspace_bytes) for x in stages if x.post_process
    ]
    for each in fused:
        each.check()
    for each in fused:
        setattr(each.model, MEGATRON_POSTPROCESS, each)
    return model


@dataclasses.dataclass(eq=False)
class _FusedEnd:
    """Stands in for the method that runs the output layer and the loss, and changes those two."""

    model: Any
    vocab_size: int
    workspace_bytes: int | None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model, layer = self.model, self.model.output_layer
        stock = getattr(type(model), MEGATRON_POSTPROCESS).__get__(model)
        given = inspect.signature(stock).bind(*args, **kwargs).arguments
        if given["labels"] is None:
            return stock(*args, **kwargs)
        gathers = given.get("runtime_gather_output")
        if layer.gather_output if gathers is None else gathers:
            warnings.warn(
                "shardloss does not fuse a GPTModel that gathers its logits; build it with "
                "parallel_output=True, and leave out runtime_gather_output",
                stacklevel=2,
            )
            return stock(*args, **kwargs)
        self.check()  # adapters and hooks may have come since
        vars(layer)[MEGATRON_MATMUL], vars(model)[_LOSS] = self._describe, self._losses
        try:
            return stock(*args, **kwargs)
        finally:
            del vars(layer)[MEGATRON_MATMUL], vars(model)[_LOSS]

    def check(self) -> None:
        if obstacle := self._obstacle():
            raise ValueError(f"shardloss cannot fuse the loss of this GPTModel: {obstacle}")

    def _obstacle(self) -> str | None:
        from megatron.core.models.gpt import GPTModel
        from megatron.core.tensor_parallel import ColumnParallelLinear

        model, layer = self.model, self.model.output_layer
        if model.config.defer_embedding_wgrad_compute:
            return "defer_embedding_wgrad_compute keeps the logits' gradient; turn it off"
        if model.config.config_logger_dir:
            return "config_logger_dir writes the logits to disk; leave it empty"
        if not isinstance(vars(model).get(MEGATRON_POSTPROCESS, self), _FusedEnd):
            return f"something else has replaced its {MEGATRON_POSTPROCESS}"
        stock = {layer: (ColumnParallelLinear, "forward", MEGATRON_MATMUL)}
        stock[model] = (GPTModel, _LOSS, MEGATRON_POSTPROCESS)
        for module, (cls, *methods) in stock.items():
            for name in methods:
                replaced = name in vars(module) and name != MEGATRON_POSTPROCESS
                if replaced or getattr(type(module), name, None) is not getattr(cls, name):
                    return f"the {name} of its {type(module).__name__} is not Megatron's own"
        if has_output_hooks(layer):
            return "its output layer has a hook, which would need the logits"
        return None

    def _describe(
        self, input: Tensor, weight: Any, bias: Tensor | None, **how: Any
    ) -> LinearLogits:
        if hasattr(weight, "grad_added_to_main_grad"):
            weight.zero_out_wgrad = True  # or after an unfused call, DDP would drop our gradient
        elif how["gradient_accumulation_fusion"] and hasattr(weight, "main_grad"):
            raise ValueError(
                "the output weight has a main_grad, but no DistributedDataParallel of Megatron's "
                "moves gradients there; wrap the model, or turn off gradient_accumulation_fusion"
            )
        if how["sequence_parallel"]:
            from megatron.core.tensor_parallel import gather_from_sequence_parallel_region

            input = gather_from_sequence_parallel_region(input, True, group=how["tp_group"])
        # Otherwise Megatron sums the hidden gradient itself, or has been told not to.
        reduces = "reduce" if how["allreduce_dgrad"] else "partial"
        options: Any = {"hidden_grad": reduces, "workspace_bytes": self.workspace_bytes}
        return LinearLogits(input, weight, bias, **options)

    def _losses(self, labels: Tensor, logits: LinearLogits) -> Tensor:
        """``[batch, seq]``, like `labels`. The logits are ``[seq, batch, classes]``."""
        if not isinstance(logits, LinearLogits):
            raise _HOOKS.changed(f"the output layer did not call {MEGATRON_MATMUL}")
        group = self.model.output_layer.tp_group
        vocab = Vocab(self.vocab_size, group, group.rank() * len(logits.weight))
        options: Any = {"ignore_index": -1, "reduction": "none", "class_dim": -1, "vocab": vocab}
        return cross_entropy(logits, labels.T.clamp(min=-1), **options).T.contiguous()


_MODEL = "megatron.core.models.gpt:GPTModel"
_LAYER = "megatron.core.tensor_parallel:ColumnParallelLinear"
_HOOKS = Hooks(
    "megatron.core",
    "0.16",
    parameters={
        f"{_MODEL}.{_LOSS}": "labels, logits",
        f"{_LAYER}.forward": "input_, weight, runtime_gather_output",
    },
    callers={
        f"{_MODEL}.forward": MEGATRON_POSTPROCESS,
        f"{_MODEL}.{MEGATRON_POSTPROCESS}": _LOSS,
        f"{_LAYER}.forward": MEGATRON_MATMUL,
    },
    replacements={},
)
