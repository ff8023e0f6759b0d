"""A Trainer whose gradients equal those of one process on the whole batch."""

import functools
import inspect
import warnings
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from accelerate.utils import convert_to_fp32
from torch import Tensor, nn

from shardloss._checks import check_floats
from shardloss._private import let_accelerate_prepare_again
from shardloss.fusion.forward import is_fused, last_installed, set_plan
from shardloss.fusion.report import report_unfused
from shardloss.integrations.transformers import takeover
from shardloss.integrations.transformers.evaluation import (
    Evaluation,
    first_rows,
    real_rows,
    warn_inexact,
    without_labels_from,
)
from shardloss.integrations.transformers.fuse import fuse_loss
from shardloss.integrations.transformers.task import Task, checked, first
from shardloss.kernels.contract import compute_dtype

_OLDEST, _NEWEST = (5, 17), (5, 27)  # of transformers


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """For language modelling, and for token and sequence classification.

    The loss of a micro-batch is its own mean, times its share of all that the optimizer step
    scores on all ranks. Other tasks, and a `compute_loss_func`, are scaled by the base. To combine
    it with another subclass, put that one first among the bases.

    Args:
        class_weight: A weight for each class, as in `torch.nn.functional.cross_entropy`.
        fuse: Whether to call `fuse_loss` on a language model.
        next_token: Whether the model scores each position against the next label. By default it
            does if it can generate and has no encoder. Giving it, or `class_weight`, also says that
            the loss of any other model is a mean over its labels.
    """

    compute_loss_func: Any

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
        _check_version()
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
        self._is_mean = self._task.is_mean
        if not self._is_mean and self.compute_loss_func is None:
            warnings.warn(
                f"shardloss does not know what the loss of {type(self.model).__name__} divides "
                "by, so it is scaled as in the stock Trainer. If it is a mean over the labels, "
                "pass next_token=",
                stacklevel=2,
            )
        self._fuse_model()
        if self.args.use_liger_kernel and is_fused(self._task.model):
            self._share_with_liger()

    def train(self, *args: Any, **kwargs: Any) -> Any:
        # After an evaluation, accelerate takes the model for prepared and leaves out DDP, so that
        # each rank would silently train alone.
        if self.accelerator.distributed_type.name.startswith("MULTI_"):
            let_accelerate_prepare_again(self.model)
        return super().train(*args, **kwargs)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        batches, items = super().get_batch_samples(*args, **kwargs)
        if batches and self._takes(batches[0]):
            task = self._task
            count = torch.stack([task.count(batch, self.args.device) for batch in batches]).sum()
            # Gradients are averaged over ranks too. Tensor-parallel copies change neither average.
            self._step_count = self.accelerator.reduce(count, "mean")
        return batches, items

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """The base averages the batches' means, the rows that fill a last batch included."""
        given = inspect.signature(super().evaluation_loop).bind(*args, **kwargs).arguments
        outer, self._evaluation = self._evaluation, Evaluation()
        try:
            output, evaluation = super().evaluation_loop(*args, **kwargs), self._evaluation
        finally:
            self._evaluation = outer
        name = "{}_loss".format(given.get("metric_key_prefix", "eval"))
        if evaluation.sums is not None:
            total, count = self.accelerator.reduce(evaluation.sums, "sum")
            output.metrics[name] = (total / count).where(count != 0, 0).item()
        elif self._is_mean and name in output.metrics and not evaluation.stepped:
            warn_inexact(
                "is a mean of the batches' means, since a subclass's prediction_step computes it, "
                "as with predict_with_generate"
            )
        return output

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        evaluation = self._evaluation or Evaluation()
        # A subclass's own `compute_loss` may read the logits.
        alone = type(self).compute_loss is Trainer.compute_loss
        evaluation.loss_only, evaluation.stepped = prediction_loss_only and alone, True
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
        self._fuse_model()  # `model_init` makes a new one for each run
        if self._takes_loss_fn():  # transformers passes this in the belief that the loss is Liger's
            inputs.pop("skip_logits", None)
        evaluation = None if model.training else self._evaluation
        loss_only = evaluation is not None and evaluation.loss_only
        if self.compute_loss_func is not None and self._takes_loss_fn():
            if loss_only or not return_outputs:
                return self._fused_loss_func(model, inputs, return_outputs, num_items_in_batch)
            if model.training:
                obstacle = "a subclass asks for the outputs of compute_loss_func; pass fuse=False"
                report_unfused(type(self._task.model).__name__, obstacle, strict=False)
        if not self._takes(inputs):
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        # Set here, so that a subclass which computes its own loss is scaled as the base would.
        self.loss_is_scaled_for_ga = True
        if model.training and not hasattr(transformers.Trainer, "loss_is_scaled_for_ga"):
            # An older base divides by this if the model takes no loss keywords, and then sets it
            # again for the next optimizer step.
            self.current_gradient_accumulation_steps = 1
        rows, copies = len(inputs["labels"]), self.get_tp_size()
        real = None if evaluation is None else real_rows(rows, self.accelerator, copies)
        if real is not None and not inputs["labels"].is_floating_point():
            inputs, real = without_labels_from(real, inputs), None
        count = self._task.count(inputs, self.args.device)
        outputs = self._forward(model, inputs, count, loss_only)
        mean = first(outputs, "loss")
        if real is not None:  # such labels cannot be ignored, so the real rows run again, alone
            count, part = count.new_tensor(real), first_rows(max(1, real), inputs)
            mean = first(self._forward(model, part, count, True), "loss")
        total = self._step_count if model.training else self.accelerator.reduce(count, "mean")
        share = torch.where(count == 0, 0, count / (count if total is None else total))
        # Selection, since a mean over nothing is NaN.
        loss = torch.where(count == 0, 0, mean) * share.to(compute_dtype(mean.dtype))
        if evaluation is not None:
            evaluation.expect(count, total)  # type: ignore[arg-type]
        return (loss, outputs) if return_outputs else loss

    def _forward(self, model: nn.Module, inputs: Any, count: Tensor, loss_only: bool) -> Any:
        """The model's outputs, whose loss is the micro-batch's own mean."""
        finish = functools.partial(checked, count=count)
        if self._class_weight is not None or self.label_smoother is not None:
            inputs, finish = self._task.with_own_loss(inputs, self.args.label_smoothing_factor)
            inputs.pop("skip_logits", None)
        elif not loss_only:
            return finish(model(**inputs))

        def loss_fn(outputs: Any) -> Any:
            outputs = finish(outputs)
            return {"loss": first(outputs, "loss")} if loss_only else outputs

        if self._takes_loss_fn():
            return model(**inputs, loss_fn=loss_fn)
        return loss_fn(model(**inputs))

    def _fused_loss_func(self, model: nn.Module, inputs: Any, pair: bool, items: Any) -> Any:
        """The base's result, with the user's function moved into the model's forward."""
        function, device = self.compute_loss_func, self.args.device.type
        labels = inputs.pop("labels", None)
        as_outside = torch.autocast(device, enabled=torch.is_autocast_enabled(device))

        def loss_fn(outputs: Any) -> Any:
            outputs = convert_to_fp32(outputs) if self.accelerator.native_amp else outputs
            with as_outside:
                loss = function(outputs, labels, num_items_in_batch=items)
            return {"loss": loss}

        # The base scales it in place, which a wrapper's view would refuse.
        self.compute_loss_func = lambda outputs, *_, **__: outputs["loss"].clone()
        try:
            inputs = {**inputs, "labels": labels, "loss_fn": loss_fn}
            return super().compute_loss(model, inputs, pair, items)
        finally:
            self.compute_loss_func = function

    @property
    def _task(self) -> Task:
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        return Task(model, self._next_token, self._class_weight)

    def _fuse_model(self) -> None:
        task = self._task
        if self._fuse and task.is_language and not is_fused(task.model):
            fuse_loss(task.model)

    def _takes_loss_fn(self) -> bool:
        model = self._task.model
        return is_fused(model) and "liger_kernel" not in takeover.packages_in(model.forward)

    def _share_with_liger(self) -> None:
        """Liger gets the layers, and the loss only if it was asked for by name."""
        asked = self.args.liger_kernel_config or {}
        if not any(asked.get(name) for name in takeover.LIGER_LOSSES):
            self.args.liger_kernel_config = asked | dict.fromkeys(takeover.LIGER_LOSSES, False)
            return
        model = self._task.model
        strict = last_installed(model).plan.strict  # type: ignore[union-attr]
        report_unfused(type(model).__name__, takeover.BY_LIGER, strict)
        self._fuse = False
        set_plan(model, None)

    def _takes(self, batch: Any) -> bool:
        labelled = isinstance(batch, Mapping) and isinstance(batch.get("labels"), Tensor)
        return self._is_mean and labelled and self.compute_loss_func is None


def _check_version() -> None:
    """How the base scales a loss has changed between versions."""
    version = transformers.__version__
    if not _OLDEST <= tuple(map(int, version.split(".")[:2])) <= _NEWEST:
        warnings.warn(
            "shardloss's Trainer is tested with transformers {}.{} to {}.{}, and this is {}; "
            "compare its gradients with those of one batch before you rely on it".format(
                *_OLDEST, *_NEWEST, version
            ),
            stacklevel=3,
        )
