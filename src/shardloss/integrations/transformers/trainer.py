"""A Trainer whose gradients equal those of one process on the whole batch."""

import inspect
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from accelerate.utils import convert_to_fp32
from torch import Tensor, nn
from transformers.trainer_utils import EvalLoopOutput

from shardloss import _private
from shardloss._checks import check_choice, check_floats
from shardloss.fusion.forward import is_fused, last_installed, set_plan
from shardloss.fusion.report import report_unfused
from shardloss.integrations.transformers import takeover
from shardloss.integrations.transformers.evaluation import evaluate
from shardloss.integrations.transformers.fuse import fuse_loss
from shardloss.integrations.transformers.repeats import Batch
from shardloss.integrations.transformers.scoring import Scoring, splits_sequences
from shardloss.integrations.transformers.step import ExactSteps
from shardloss.integrations.transformers.swapping import swapped
from shardloss.integrations.transformers.task import IGNORED, LABELS, loss_of

_OLDEST, _NEWEST = (4, 57), (5, 27)  # of transformers


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """Its steps and its `eval_loss` are those of one process on the whole batch, or it raises.

    Each micro-batch's loss is weighed by what it is seen to be a mean over, whether the model, a
    subclass or a `compute_loss_func` has computed it. A loss that divides by `num_items_in_batch`
    is left as it is. To combine this with another subclass, put that one first among the bases.

    Args:
        class_weight: A weight for each class, given to the loss's own cross entropy.
        fuse: Whether to call `fuse_loss` on a language model.
        next_token: Says that the model's loss is a mean over its labels, where that cannot be seen,
            and whether each position is scored against the next label.
        balance_loss: ``"step"`` gives a MoE model the balance loss of the whole step, which with
            accumulation takes one more forward without gradients. ``"micro_batch"`` keeps its own.
        log_stats: Whether to log `mean_token_accuracy` and `entropy`, which need no logits.
    """

    def __init__(
        self,
        *args: Any,
        class_weight: Tensor | None = None,
        fuse: bool = True,
        next_token: bool | None = None,
        balance_loss: str = "step",
        log_stats: bool = False,
        **kwargs: Any,
    ) -> None:
        check_choice("balance_loss", balance_loss, ("step", "micro_batch"))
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
        if splits_sequences(self):
            raise ValueError(
                "DataParallel and context parallelism split a batch after its labels are counted; "
                "launch one process for each GPU with torchrun, and use DDP, FSDP or TP"
            )
        smooths = self.label_smoother is not None and self.compute_loss_func is None
        weight = None if class_weight is None else class_weight.to(self.args.device)
        smoothing = self.args.label_smoothing_factor if smooths else 0.0
        self._fuse, self._scoring = fuse, Scoring(self, weight, smoothing, next_token, log_stats)
        self._exact_steps = ExactSteps(self, self._scoring, balances=balance_loss == "step")
        self.__dict__.update(self._exact_steps.methods)
        self._fuse_model()
        if self.args.use_liger_kernel and is_fused(self._scoring.task.model):
            self._share_with_liger()

    def train(self, *args: Any, **kwargs: Any) -> Any:
        # After an evaluation, accelerate takes the model for prepared and leaves out DDP, so that
        # each rank would silently train alone.
        if self.accelerator.distributed_type.name.startswith("MULTI_"):
            _private.accelerate.let_prepare_again(self.model)
        with swapped(self, **self._exact_steps.methods):  # others may have been assigned since
            return super().train(*args, **kwargs)

    def log(self, logs: dict[str, float], *args: object, **kwargs: object) -> None:
        # All ranks log a step's loss together, with its rate. A subclass may log on one alone.
        is_a_steps = {"loss", "learning_rate"} <= logs.keys()
        super().log(logs | self._scoring.take_stats() if is_a_steps else logs, *args, **kwargs)

    def evaluation_loop(self, *args: object, **kwargs: object) -> EvalLoopOutput:
        return evaluate(self._scoring, super().evaluation_loop, *args, **kwargs)

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, object],
        return_outputs: bool = False,
        num_items_in_batch: object = None,
    ) -> Tensor | tuple[Tensor, object]:
        """The model's loss is this micro-batch's own mean, which the step then weighs."""
        scoring, batch = self._scoring, dict(inputs)
        self._fuse_model()  # `model_init` makes a new one for each run
        if self._takes_loss_fn():  # transformers passes this in the belief that the loss is Liger's
            inputs.pop("skip_logits", None)
        elif self._is_ligers() and scoring.watching().has_options:  # which Liger's would miss
            inputs["skip_logits"] = False
        # A subclass's own `compute_loss` may read the logits.
        loss_only = scoring.loss_only and type(self).compute_loss is Trainer.compute_loss
        with scoring.watched() as watching:
            if self.compute_loss_func is not None:
                fuses = loss_only or not return_outputs
                loss, outputs = self._functions_loss(model, inputs, num_items_in_batch, fuses)
            else:
                changed = watching.changed
                loss, outputs = self._models_loss(model, inputs, num_items_in_batch, loss_only)
                if watching.has_options and watching.changed == changed:
                    raise ValueError(
                        "class_weight, label_smoothing_factor or log_stats would be ignored, since "
                        f"{type(scoring.task.model).__name__}'s loss has no fitting cross entropy"
                    )
                loss = scoring.noted(loss, inputs, over_labels=self._is_ligers())
        loss = scoring.for_all_ranks(loss, batch, num_items_in_batch)
        return (loss, outputs) if return_outputs else loss

    def _models_loss(
        self, model: nn.Module, inputs: dict[str, object], count: object, loss_only: bool
    ) -> tuple[Tensor, object]:
        scoring = self._scoring
        inner = scoring.task.model
        parameters = inspect.signature(inner.forward).parameters
        if scoring.watching().has_options and "labels" in inputs and not _takes("labels", inner):
            outputs = model(**{key: x for key, x in inputs.items() if key not in LABELS})
            logits = outputs["logits"] if isinstance(outputs, dict) else outputs[0]
            loss = F.cross_entropy(logits.flatten(0, -2), scoring.task.targets(inputs).flatten())  # type: ignore[union-attr]
            return loss, outputs if isinstance(outputs, dict) else (loss, *outputs)
        # transformers' own models would add their auxiliary losses once for each micro-batch.
        is_mean = isinstance(inner, transformers.PreTrainedModel) or scoring.next_token is not None
        wants = "num_items_in_batch" in parameters or (
            self.model_accepts_loss_kwargs and not is_mean
        )
        if count is not None and wants and scoring.class_weight is None:
            inputs = {**inputs, "num_items_in_batch": count}
        if loss_only and self._takes_loss_fn():
            inputs = {**inputs, "loss_fn": lambda outputs: {"loss": loss_of(outputs)}}
        outputs = model(**inputs)
        if (found := loss_of(outputs)) is None:
            raise ValueError(f"the model has returned no loss; its inputs were {', '.join(inputs)}")
        return found, outputs

    def _functions_loss(
        self, model: nn.Module, inputs: dict[str, object], count: object, fuses: bool
    ) -> tuple[Tensor, object]:
        """To be fused, the user's function must run inside the model's forward."""
        function, device = self.compute_loss_func, self.args.device.type
        labels = inputs.pop("labels", None)
        if count is not None and self.model_accepts_loss_kwargs:
            inputs = {**inputs, "num_items_in_batch": count}
        if not (fuses and self._takes_loss_fn()):
            if self._takes_loss_fn() and model.training:
                obstacle = "a subclass asks for the outputs of compute_loss_func; pass fuse=False"
                report_unfused(type(self._scoring.task.model).__name__, obstacle, strict=False)
            outputs = model(**inputs)
            return function(outputs, labels, num_items_in_batch=count), outputs
        as_outside = torch.autocast(device, enabled=torch.is_autocast_enabled(device))

        def loss_fn(outputs: object) -> dict[str, Tensor]:
            outputs = convert_to_fp32(outputs) if self.accelerator.native_amp else outputs
            with as_outside:
                return {"loss": function(outputs, labels, num_items_in_batch=count)}

        outputs = model(**inputs, loss_fn=loss_fn)
        return outputs["loss"], outputs

    def _get_num_items_in_batch(
        self, batch_samples: Sequence[Batch], device: torch.device
    ) -> Tensor | None:
        """Before version 5, the base also counts the first label of a row, which is not scored."""
        scoring = self._scoring
        wanted = self.model_accepts_loss_kwargs or self.compute_loss_func is not None
        labelled = [x for x in batch_samples if isinstance(x, Mapping) and "labels" in x]
        targets = [x for x in map(scoring.task.targets, labelled) if x is not None]
        if not (wanted and targets):
            return None
        count = torch.stack([(x != IGNORED).sum().to(device) for x in targets]).sum()
        # Where the loss is not multiplied by the number of ranks, their average makes it exact.
        copies = self.accelerator.num_processes // scoring.count_factor
        total: Tensor = self.accelerator.reduce(count, "sum")
        scoring.stock_count = total = total if copies == 1 else total / copies
        return total

    def _fuse_model(self) -> None:
        task = self._scoring.task
        if self._fuse and task.is_language and not is_fused(task.model):
            fuse_loss(task.model)

    def _is_ligers(self) -> bool:
        return "liger_kernel" in takeover.packages_in(self._scoring.task.model.forward)

    def _takes_loss_fn(self) -> bool:
        return is_fused(self._scoring.task.model) and not self._is_ligers()

    def _share_with_liger(self) -> None:
        """Liger gets the layers, and the loss only if it was asked for by name."""
        asked = self.args.liger_kernel_config or {}
        if not any(asked.get(name) for name in takeover.LIGER_LOSSES):
            self.args.liger_kernel_config = asked | dict.fromkeys(takeover.LIGER_LOSSES, False)
            return
        model = self._scoring.task.model
        strict = last_installed(model).plan.strict  # type: ignore[union-attr]
        report_unfused(type(model).__name__, takeover.BY_LIGER, strict)
        self._fuse = False
        set_plan(model, None)


def _takes(name: str, model: nn.Module) -> bool:
    parameters = inspect.signature(model.forward).parameters.values()
    return any(x.name == name or x.kind is x.VAR_KEYWORD for x in parameters)


def _check_version() -> None:
    """A step observes what the base does to a loss, so another version is exact or raises."""
    version = transformers.__version__
    if not _OLDEST <= tuple(map(int, version.split(".")[:2])) <= _NEWEST:
        warnings.warn(
            "shardloss's Trainer is tested with transformers {}.{} to {}.{}, and this is {}".format(
                *_OLDEST, *_NEWEST, version
            ),
            stacklevel=3,
        )
