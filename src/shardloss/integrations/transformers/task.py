"""`Task`: which labels a model scores, and what its loss divides by."""

from typing import Any

import torch
import transformers
from torch import Tensor

from shardloss._private import assert_on_device
from shardloss.fusion.tensor import LazyTensor
from shardloss.losses.cross_entropy import cross_entropy
from shardloss.losses.shift import shift_labels

IGNORED = -100
LABELS = ("labels", "shift_labels")
# Models whose loss is a mean over their labels, besides those that generate. CTC's, say, is not.
_MASKED, _CLASSIFIERS = "ForMaskedLM", ("ForTokenClassification", "ForSequenceClassification")


class Task:
    def __init__(self, model: Any, next_token: bool | None, class_weight: Tensor | None) -> None:
        """`model` may be PEFT's, but has none of torch's wrappers."""
        self.model = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._class_weight = class_weight
        generates = (
            isinstance(self.model, transformers.PreTrainedModel) and self.model.can_generate()
        )
        self._encodes = generates and self.model.config.is_encoder_decoder
        self._virtual_prompt = _has_a_virtual_prompt(model)
        decodes = generates and not (self._encodes or self._virtual_prompt)
        self._shifts = decodes if next_token is None else next_token
        predicts = generates or self._is_a(_MASKED)
        self.is_language = predicts and self.model.get_output_embeddings() is not None
        told = class_weight is not None or next_token is not None
        self.is_mean = self.is_language or self._is_a(_CLASSIFIERS) or told

    def count(self, batch: Any, device: torch.device) -> Tensor:
        """The denominator of this micro-batch's mean."""
        targets = self._targets(batch).to(device)
        if targets.is_floating_point():  # regression, or several labels a row
            if self._class_weight is not None:
                raise TypeError(f"class_weight needs int64 labels, got {targets.dtype}")
            return targets.new_tensor(len(targets), dtype=torch.float64)
        scored = targets != IGNORED
        if self._class_weight is None:
            return scored.sum().double()
        # The loss will report a label that is out of range.
        weights = self._class_weight.double()[targets.clamp(0, len(self._class_weight) - 1)]
        return weights.where(scored, 0).sum()

    def with_own_loss(self, inputs: Any, smoothing: float) -> tuple[Any, Any]:
        """For options that a model's loss lacks: inputs with no labels, and what adds the loss."""
        targets = self._targets(inputs)
        inputs = {key: x for key, x in inputs.items() if key not in LABELS}
        if self._encodes and "decoder_input_ids" not in inputs:
            inputs["decoder_input_ids"] = self.model.prepare_decoder_input_ids_from_labels(targets)

        def add_loss(outputs: Any) -> Any:
            logits = first(outputs, "logits")
            if self._virtual_prompt:  # whose last position scores the first label
                logits = logits[:, -targets.shape[1] - 1 : -1]
            target, weight = targets.reshape(logits.shape[:-1]), self._class_weight
            mean = cross_entropy(logits, target, weight, class_dim=-1, label_smoothing=smoothing)
            if not isinstance(outputs, dict):
                return (mean, *outputs)
            if isinstance(outputs.get("aux_loss"), Tensor):
                mean = mean + self._router_weight() * outputs["aux_loss"].to(mean)
            return type(outputs)(loss=mean, **outputs)

        return inputs, add_loss

    def _targets(self, batch: Any) -> Tensor:
        """The labels, in line with the logits."""
        if batch.get("shift_labels") is not None:
            return batch["shift_labels"]  # type: ignore[no-any-return]
        return shift_labels(batch["labels"]) if self._shifts else batch["labels"]  # type: ignore[no-any-return]

    def _is_a(self, endings: str | tuple[str, ...]) -> bool:
        return any(cls.__name__.endswith(endings) for cls in type(self.model).__mro__)

    def _router_weight(self) -> Any:
        for owner in (self.model, self.model.config.get_text_config()):
            for name in ("router_aux_loss_coef", "aux_loss_coef"):
                if getattr(owner, name, None) is not None:
                    return getattr(owner, name)
        raise ValueError(
            f"{type(self.model).__name__} returns an aux_loss, but has no router_aux_loss_coef to "
            "weight it by; set that on its config, or drop class_weight and label smoothing"
        )


def _has_a_virtual_prompt(model: Any) -> bool:
    """PEFT then pads the labels on the left, so that a row's first is scored too."""
    config: Any = getattr(model, "active_peft_config", None)
    learns = getattr(config, "is_prompt_learning", False) and config.task_type == "CAUSAL_LM"
    return learns and config.peft_type not in ("PREFIX_TUNING", "CARTRIDGE")


def first(outputs: Any, name: str) -> Any:
    return outputs[name] if isinstance(outputs, dict) else outputs[0]


def checked(outputs: Any, count: Tensor) -> Any:
    """A fused head has seen which targets the model's own loss scored."""
    logits = outputs.get("logits") if isinstance(outputs, dict) else None
    if isinstance(logits, LazyTensor) and len(logits.recipe.scope.targets) == 1:
        target, ignored = logits.recipe.scope.targets[0]
        scored = (target != ignored).sum()
        fix = "pass next_token=False if it scores the first label of a row, and True if not"
        if not scored.is_cpu:  # reading the counts would wait for the device
            agree = scored == count.to(scored.device)
            assert_on_device(agree, f"the model scored other labels than were counted; {fix}")
        elif scored.item() != count.item():
            raise ValueError(
                f"the model scored {scored.item()} labels, but the Trainer counted "
                f"{count.item():.0f}; {fix}"
            )
    return outputs
