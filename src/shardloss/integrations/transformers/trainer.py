"""A Trainer whose gradients equal those of one process on the whole batch."""

import functools
import inspect
import warnings
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from shardloss._checks import check_floats
from shardloss._private import assert_on_device, let_accelerate_prepare_again
from shardloss.fusion.forward import is_fused
from shardloss.fusion.tensor import LazyTensor
from shardloss.integrations.transformers.evaluation import Evaluation, real_rows
from shardloss.integrations.transformers.fuse import fuse_loss
from shardloss.kernels.contract import compute_dtype
from shardloss.losses.cross_entropy import cross_entropy
from shardloss.losses.shift import shift_labels

_IGNORED = -100
# Models whose loss is a mean over their labels, besides those that generate. CTC's, say, is not.
_MASKED, _CLASSIFIERS = "ForMaskedLM", ("ForTokenClassification", "ForSequenceClassification")


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """For language modelling, and for token and sequence classification.

    The loss of a micro-batch is its own mean, times its share of all that the optimizer step
    scores on all ranks. Other tasks, and a `compute_loss_func`, are left to the base. To combine it
    with another subclass, put that one first among the bases.

    Args:
        class_weight: A weight for each class, as in `torch.nn.functional.cross_entropy`.
        fuse: Whether to call `fuse_loss` on a language model.
        next_token: Whether the model scores each position against the next label. By default it
            does if it can generate and has no encoder. Giving it, or `class_weight`, also says that
            the loss of any other model is a mean over its labels.
    """

    def __init__(
        self,
        *args: Any,
        class_weight: Tensor | None = None,
        fuse: bool = True,
        next_token: bool | None = None,
        **kwargs: Any,
    ) -> None:
        if class_weight is not None:
            check_floats("class_weight", class_weight)
        if super().compute_loss.__func__ is not transformers.Trainer.compute_loss:
            raise TypeError(
                f"{super().compute_loss.__qualname__} would never be called; "
                "put its class before shardloss's Trainer among the bases"
            )
        super().__init__(*args, **kwargs)
        if class_weight is not None and self.compute_loss_func is not None:
            raise ValueError("class_weight has no effect on a compute_loss_func; pass one of them")
        split = self.accelerator.parallelism_config
        if self.args.n_gpu > 1 or (split and (split.cp_enabled or split.sp_enabled)):
            raise ValueError(
                "DataParallel and context parallelism split a batch after its labels are counted; "
                "launch one process for each GPU with torchrun, and use DDP, FSDP or TP"
            )
        self._class_weight = None if class_weight is None else class_weight.to(self.args.device)
        self._fuse, self._next_token = fuse, next_token
        self._step_count: Tensor | None = None
        self._evaluation: Evaluation | None = None
        known = self._is_language_model() or self._is_a(_CLASSIFIERS)
        self._is_mean = known or class_weight is not None or next_token is not None
        if not self._is_mean and self.compute_loss_func is None:
            warnings.warn(
                f"shardloss does not know what the loss of {type(self.model).__name__} divides "
                "by, so it is scaled as in the stock Trainer. If it is a mean over the labels, "
                "pass next_token=",
                stacklevel=2,
            )
        self._fuse_model()

    def train(self, *args: Any, **kwargs: Any) -> Any:
        # After an evaluation, accelerate takes the model for prepared and leaves out DDP, so that
        # each rank would silently train alone.
        if self.accelerator.distributed_type.name.startswith("MULTI_"):
            let_accelerate_prepare_again(self.model)
        return super().train(*args, **kwargs)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        batches, items = super().get_batch_samples(*args, **kwargs)
        if batches and self._takes(batches[0]):
            self._step_count = self._count_on_average_rank(batches)
        return batches, items

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """The base averages the batches' means, the rows that fill a last batch included."""
        given = inspect.signature(super().evaluation_loop).bind(*args, **kwargs).arguments
        outer, self._evaluation = self._evaluation, Evaluation()
        try:
            output, evaluation = super().evaluation_loop(*args, **kwargs), self._evaluation
        finally:
            self._evaluation = outer
        if evaluation.sums is not None:
            total, count = self.accelerator.reduce(evaluation.sums, "sum")
            name = "{}_loss".format(given.get("metric_key_prefix", "eval"))
            output.metrics[name] = (total / count).where(count != 0, 0).item()
        return output

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        evaluation = self._evaluation or Evaluation()
        # A subclass's own `compute_loss` may read the logits.
        alone = type(self).compute_loss is Trainer.compute_loss
        evaluation.loss_only = prediction_loss_only and alone
        results = super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)
        evaluation.add(results[0])
        return results

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        if not self._takes(inputs):
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        # Set here, so that a subclass which computes its own loss is scaled as the base would.
        self.loss_is_scaled_for_ga = True
        if model.training and not hasattr(transformers.Trainer, "loss_is_scaled_for_ga"):
            # An older base divides by this if the model takes no loss keywords, and then sets it
            # again for the next optimizer step.
            self.current_gradient_accumulation_steps = 1
        self._fuse_model()  # `model_init` makes a new one for each run
        evaluation = None if model.training else self._evaluation
        loss_only = evaluation is not None and evaluation.loss_only
        rows, copies = len(inputs["labels"]), self.get_tp_size()
        real = None if evaluation is None else real_rows(rows, self.accelerator, copies)
        if real is not None and not inputs["labels"].is_floating_point():
            inputs, real = _without_labels_from(real, inputs), None
        count = self._count(inputs)
        outputs = self._forward(model, inputs, count, loss_only)
        mean = _first(outputs, "loss")
        if real is not None:  # such labels cannot be ignored, so the real rows run again, alone
            count, part = count.new_tensor(real), _first_rows(max(1, real), inputs)
            mean = _first(self._forward(model, part, count, True), "loss")
        total = self._step_count if model.training else self.accelerator.reduce(count, "mean")
        share = torch.where(count == 0, 0, count / (count if total is None else total))
        # Selection, since a mean over nothing is NaN.
        loss = torch.where(count == 0, 0, mean) * share.to(compute_dtype(mean.dtype))
        if evaluation is not None:
            evaluation.expect(count, total)  # type: ignore[arg-type]
        return (loss, outputs) if return_outputs else loss

    def _forward(self, model: nn.Module, inputs: Any, count: Tensor, loss_only: bool) -> Any:
        """The model's outputs, whose loss is the micro-batch's own mean."""
        finish = functools.partial(_checked, count=count)
        if self._class_weight is not None or self.label_smoother is not None:
            inputs, finish = self._with_own_loss(inputs)
        elif not loss_only:
            return finish(model(**inputs))

        def loss_fn(outputs: Any) -> Any:
            outputs = finish(outputs)
            return {"loss": _first(outputs, "loss")} if loss_only else outputs

        if is_fused(self._inner):
            return model(**inputs, loss_fn=loss_fn)
        return loss_fn(model(**inputs))

    @property
    def _inner(self) -> Any:
        """The model without the wrappers of torch and PEFT."""
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        return model.get_base_model() if hasattr(model, "get_base_model") else model

    def _is_a(self, endings: str | tuple[str, ...]) -> bool:
        return any(cls.__name__.endswith(endings) for cls in type(self._inner).__mro__)

    def _generates(self) -> bool:
        return isinstance(self._inner, transformers.PreTrainedModel) and self._inner.can_generate()

    def _is_language_model(self) -> bool:
        known = self._generates() or self._is_a(_MASKED)
        return known and self._inner.get_output_embeddings() is not None

    def _fuse_model(self) -> None:
        if self._fuse and self._is_language_model() and not is_fused(self._inner):
            fuse_loss(self._inner)

    def _takes(self, batch: Any) -> bool:
        labelled = isinstance(batch.get("labels"), Tensor)
        return self._is_mean and labelled and self.compute_loss_func is None

    def _targets(self, batch: Any) -> Tensor:
        """The labels, in line with the logits."""
        if batch.get("shift_labels") is not None:
            return batch["shift_labels"]  # type: ignore[no-any-return]
        labels: Tensor = batch["labels"]
        shifts = self._next_token
        if shifts is None:
            shifts = self._generates() and not self._inner.config.is_encoder_decoder
            shifts = shifts and not self._has_a_virtual_prompt()
        return shift_labels(labels) if shifts else labels

    def _count(self, batch: Any) -> Tensor:
        """The denominator of this micro-batch's mean."""
        targets = self._targets(batch).to(self.args.device)
        if targets.is_floating_point():  # regression, or several labels a row
            if self._class_weight is not None:
                raise TypeError(f"class_weight needs int64 labels, got {targets.dtype}")
            return targets.new_tensor(len(targets), dtype=torch.float64)
        scored = targets != _IGNORED
        if self._class_weight is None:
            return scored.sum().double()
        # The loss will report a label that is out of range.
        weights = self._class_weight.double()[targets.clamp(0, len(self._class_weight) - 1)]
        return weights.where(scored, 0).sum()

    def _count_on_average_rank(self, batches: list[Any]) -> Tensor:
        """Gradients are averaged over ranks too. Tensor-parallel copies change neither average."""
        count = torch.stack([self._count(batch) for batch in batches]).sum()
        return self.accelerator.reduce(count, "mean")  # type: ignore[no-any-return]

    def _with_own_loss(self, inputs: Any) -> tuple[Any, Any]:
        """For options that a model's loss lacks: inputs with no labels, and what adds the loss."""
        targets = self._targets(inputs)
        inputs = {key: x for key, x in inputs.items() if key not in ("labels", "shift_labels")}
        encodes = self._generates() and self._inner.config.is_encoder_decoder
        if encodes and "decoder_input_ids" not in inputs:
            inputs["decoder_input_ids"] = self._inner.prepare_decoder_input_ids_from_labels(targets)

        def add_loss(outputs: Any) -> Any:
            logits = _first(outputs, "logits")
            if self._has_a_virtual_prompt():  # whose last position scores the first label
                logits = logits[:, -targets.shape[1] - 1 : -1]
            mean = cross_entropy(
                logits,
                targets.reshape(logits.shape[:-1]),
                self._class_weight,
                class_dim=-1,
                label_smoothing=self.args.label_smoothing_factor,
            )
            if not isinstance(outputs, dict):
                return (mean, *outputs)
            if isinstance(outputs.get("aux_loss"), Tensor):
                mean = mean + self._router_weight() * outputs["aux_loss"].to(mean)
            return type(outputs)(loss=mean, **outputs)

        return inputs, add_loss

    def _router_weight(self) -> Any:
        for owner in (self._inner, self._inner.config.get_text_config()):
            for name in ("router_aux_loss_coef", "aux_loss_coef"):
                if getattr(owner, name, None) is not None:
                    return getattr(owner, name)
        raise ValueError(
            f"{type(self._inner).__name__} returns an aux_loss, but has no router_aux_loss_coef to "
            "weight it by; set that on its config, or drop class_weight and label smoothing"
        )

    def _has_a_virtual_prompt(self) -> bool:
        """PEFT then pads the labels on the left, so that a row's first is scored too."""
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        config = getattr(model, "active_peft_config", None)
        learns = getattr(config, "is_prompt_learning", False) and config.task_type == "CAUSAL_LM"  # type: ignore[union-attr]
        return learns and config.peft_type not in ("PREFIX_TUNING", "CARTRIDGE")  # type: ignore[union-attr]


def _first(outputs: Any, name: str) -> Any:
    return outputs[name] if isinstance(outputs, dict) else outputs[0]


def _without_labels_from(row: int, inputs: Any) -> Any:
    labels = {x: inputs[x].clone() for x in ("labels", "shift_labels") if inputs.get(x) is not None}
    for each in labels.values():
        each[row:] = _IGNORED
    return {**inputs, **labels}


def _first_rows(count: int, inputs: Any) -> Any:
    rows = inputs["labels"].shape[:1]
    return {
        key: x[:count] if isinstance(x, Tensor) and x.shape[:1] == rows else x
        for key, x in inputs.items()
    }


def _checked(outputs: Any, count: Tensor) -> Any:
    _check_count(outputs, count)
    return outputs


def _check_count(outputs: Any, count: Tensor) -> None:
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
