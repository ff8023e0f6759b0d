"""A Trainer whose gradients equal those of one process on the whole batch."""

from typing import Any

import torch
import transformers
from torch import Tensor, nn

from shardloss._checks import check_floats
from shardloss.integrations.deferred.fuse import is_fused
from shardloss.integrations.deferred.tensor import DeferredTensor
from shardloss.integrations.transformers.fuse import fuse_loss, pretrained_model
from shardloss.kernels.contract import compute_dtype
from shardloss.losses.cross_entropy import cross_entropy
from shardloss.losses.shift import shift_labels

_IGNORED = -100


class TrainerMixin:
    """Put it before a `transformers.Trainer` among the bases of a class.

    The loss of a micro-batch is its own mean, times its share of all that the optimizer step
    scores on all ranks. The base keeps batches without ``labels``, and a `compute_loss_func`.

    Args:
        class_weight: A weight for each class, as in `torch.nn.functional.cross_entropy`.
        fuse: Whether to call `fuse_loss` on a model that has an output layer over a vocabulary.
        next_token: Whether the model scores each position against the next label. By default it
            does if it can generate and has no encoder.
    """

    # Set by the base.
    args: Any
    model: Any
    accelerator: Any
    compute_loss_func: Any
    label_smoother: Any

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
        self._fuse_model()

    def train(self, *args: Any, **kwargs: Any) -> Any:
        # After an evaluation, accelerate takes the model for prepared and leaves out DDP, so that
        # each rank would silently train alone.
        if self.accelerator.distributed_type.name.startswith("MULTI_"):
            vars(self.model).pop("_is_accelerate_prepared", None)
        return super().train(*args, **kwargs)  # type: ignore[misc]

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        batches, items = super().get_batch_samples(*args, **kwargs)  # type: ignore[misc]
        if batches and self._takes(batches[0]):
            self._step_count = self._count_on_average_rank(batches)
        return batches, items

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        if not self._takes(inputs):
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)  # type: ignore[misc]
        # Set here, so that a subclass which computes its own loss is scaled as the base would.
        self.loss_is_scaled_for_ga = True
        self._fuse_model()  # `model_init` makes a new one for each run
        count = self._count(inputs)
        total = self._step_count if model.training else self._count_on_average_rank([inputs])
        if self._class_weight is None and self.label_smoother is None:
            outputs = model(**inputs)
            _check_count(outputs, count)
        else:
            outputs = self._with_own_loss(model, inputs)
        mean = outputs["loss"] if isinstance(outputs, dict) else outputs[0]
        share = torch.where(count == 0, 0, count / (count if total is None else total))
        # Selection, since a mean over nothing is NaN.
        loss = torch.where(count == 0, 0, mean) * share.to(compute_dtype(mean.dtype))
        return (loss, outputs) if return_outputs else loss

    def _transformer(self) -> Any:
        """The transformers model whose outputs the Trainer gets, or None for any other module."""
        model = getattr(self.model, "get_base_model", lambda: self.model)()  # under PEFT
        return model if isinstance(model, transformers.PreTrainedModel) else None

    def _fuse_model(self) -> None:
        model = self._transformer()
        has_head = model is not None and model.get_output_embeddings() is not None
        if self._fuse and has_head and not is_fused(model):
            fuse_loss(model)

    def _takes(self, batch: Any) -> bool:
        return self.compute_loss_func is None and isinstance(batch.get("labels"), Tensor)

    def _targets(self, batch: Any) -> Tensor:
        """The labels, in line with the logits."""
        if batch.get("shift_labels") is not None:
            return batch["shift_labels"]  # type: ignore[no-any-return]
        labels: Tensor = batch["labels"]
        shifts = self._next_token
        if shifts is None:
            model = pretrained_model(self.model)
            generates = model is not None and model.can_generate() and labels.dim() > 1
            shifts = generates and not model.config.is_encoder_decoder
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

    def _with_own_loss(self, model: nn.Module, inputs: dict[str, Any]) -> Any:
        """For options that a model's loss lacks. The model gets no labels, as in the base."""
        targets = self._targets(inputs)
        inputs = {key: x for key, x in inputs.items() if key not in ("labels", "shift_labels")}

        def loss_fn(outputs: Any) -> Any:
            logits = outputs["logits"] if isinstance(outputs, dict) else outputs[0]
            mean = cross_entropy(
                logits,
                targets.reshape(logits.shape[:-1]),
                self._class_weight,
                class_dim=-1,
                label_smoothing=self.args.label_smoothing_factor,
            )
            if isinstance(outputs, dict):
                return type(outputs)(loss=mean, **outputs)
            return (mean, *outputs)

        if (transformer := self._transformer()) is not None and is_fused(transformer):
            return model(**inputs, loss_fn=loss_fn)
        return loss_fn(model(**inputs))


class Trainer(TrainerMixin, transformers.Trainer):  # type: ignore[misc]
    """`transformers.Trainer` with `TrainerMixin`."""


def _check_count(outputs: Any, count: Tensor) -> None:
    """A fused head has seen which targets the model's own loss scored."""
    logits = outputs.get("logits") if isinstance(outputs, dict) else None
    if isinstance(logits, DeferredTensor) and len(logits.value.scope.targets) == 1:
        target, ignored = logits.value.scope.targets[0]
        if (scored := (target != ignored).sum().item()) != count.item():
            raise ValueError(
                f"the model scored {scored} labels, but the Trainer counted {count.item():.0f}; "
                "pass next_token=False if it scores the first label of a row, and True if not"
            )
