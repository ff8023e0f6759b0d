"""`Task`: what can be said of a model before it has run."""

import inspect
from collections.abc import Mapping

import transformers
from torch import Tensor, nn

from shardloss.losses.shift import shift_labels

IGNORED = -100
LABELS = ("labels", "shift_labels")


class Task:
    def __init__(self, model: nn.Module, next_token: bool | None) -> None:
        """`model` may be PEFT's, but has none of torch's wrappers."""
        inner: transformers.PreTrainedModel = getattr(model, "get_base_model", lambda: model)()
        self.model = inner
        generates = isinstance(inner, transformers.PreTrainedModel) and inner.can_generate()
        masked = any(cls.__name__.endswith("ForMaskedLM") for cls in type(inner).__mro__)
        self.is_language = (generates or masked) and inner.get_output_embeddings() is not None
        decodes = generates and not (
            inner.config.is_encoder_decoder or _has_a_virtual_prompt(model)
        )
        backbone = inner.base_model if isinstance(inner, transformers.PreTrainedModel) else inner
        # One that takes labels, as a whole language model inside a larger one does, has the loss.
        has_loss = backbone is inner or "labels" in inspect.signature(backbone.forward).parameters
        self.backbone: nn.Module | None = None if has_loss else backbone
        self._shifts = decodes if next_token is None else next_token

    def targets(self, batch: Mapping[str, object]) -> Tensor | None:
        """The labels that will probably be scored. A step checks that against what was."""
        if isinstance(shifted := batch.get("shift_labels"), Tensor):
            return shifted
        if not isinstance(labels := batch.get("labels"), Tensor):
            return None
        shifts = self._shifts and labels.dim() > 1 and not labels.is_floating_point()
        return shift_labels(labels) if shifts else labels


def _has_a_virtual_prompt(model: nn.Module) -> bool:
    """PEFT then pads the labels on the left, so that a row's first is scored too."""
    config = getattr(model, "active_peft_config", None)
    if config is None or not getattr(config, "is_prompt_learning", False):
        return False
    return config.task_type == "CAUSAL_LM" and config.peft_type not in (
        "PREFIX_TUNING",
        "CARTRIDGE",
    )


def loss_of(outputs: object) -> Tensor | None:
    """As the stock Trainer finds it."""
    if isinstance(outputs, Mapping):
        return outputs.get("loss")
    first = outputs[0] if isinstance(outputs, (tuple, list)) else outputs
    return first if isinstance(first, Tensor) and first.numel() == 1 else None


def with_loss(outputs: object, loss: Tensor) -> object:
    if isinstance(outputs, dict):
        outputs["loss"] = loss
        return outputs
    return (loss, *outputs[1:]) if isinstance(outputs, (tuple, list)) else loss
