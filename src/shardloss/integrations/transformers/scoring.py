"""`Scoring`: how training and evaluation find out what a trainer's loss has scored."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
import transformers
from torch import Tensor, nn

from shardloss import _private
from shardloss.fusion.forward import is_fused
from shardloss.integrations.transformers import reading, repeats
from shardloss.integrations.transformers.conventions import Conventions
from shardloss.integrations.transformers.reading import Reading
from shardloss.integrations.transformers.repeats import Batch, RealPart
from shardloss.integrations.transformers.swapping import swapped
from shardloss.integrations.transformers.task import Task
from shardloss.integrations.transformers.tracking import StepCount, source_of
from shardloss.integrations.transformers.watching import Watching, count_of
from shardloss.means import observed
from shardloss.means.observed import Count


class Scoring:
    """The settings and the state that a trainer's steps, evaluations and `compute_loss` share."""

    def __init__(
        self,
        trainer: transformers.Trainer,
        class_weight: Tensor | None = None,
        smoothing: float = 0.0,
        next_token: bool | None = None,
        logs_stats: bool = False,
    ) -> None:
        self.trainer, self.class_weight, self.smoothing = trainer, class_weight, smoothing
        self.next_token, self.logs_stats = next_token, logs_stats
        self.stats: Tensor | int = 0  # the `stat_sums` since they were last taken
        self.stock_count: Tensor | None = None  # the last `num_items_in_batch` that was ours
        self.active: Watching | None = None  # around the present micro-batch
        self.loss_only = False  # whether an evaluation wants nothing else of it
        self._task: tuple[nn.Module, Task] | None = None

    @property
    def task(self) -> Task:
        model = self.trainer.model  # which `model_init` and FSDP replace
        if self._task is None or self._task[0] is not model:
            inner = self.trainer.accelerator.unwrap_model(model, keep_torch_compile=False)
            self._task = model, Task(inner, self.next_token)
        return self._task[1]

    @property
    def data_ranks(self) -> int:
        return int(self.trainer.accelerator.num_processes // self.trainer.get_tp_size())

    @property
    def count_factor(self) -> int:
        """What the stock Trainer multiplies a loss by that has used `num_items_in_batch`."""
        return self.data_ranks if self.trainer.args.average_tokens_across_devices else 1

    @property
    def is_declared_scaled(self) -> bool:
        # Before transformers had the attribute, a string in place of the function said the same.
        declared = getattr(self.trainer, "loss_is_scaled_for_ga", None)
        return bool(declared) or isinstance(self.trainer.compute_loss_func, str)

    def ahead(self, batch: Batch) -> Count:
        """A guess of what `batch` will score, in any unit."""
        if not isinstance(batch, Mapping):
            return 1
        if (targets := self.task.targets(batch)) is None:
            return next((len(x) for x in batch.values() if isinstance(x, Tensor) and x.dim()), 1)
        if not targets.is_floating_point():
            return count_of(targets, self.class_weight)
        if self.class_weight is not None:
            raise TypeError(f"class_weight needs int64 labels, got {targets.dtype}")
        return targets.numel()

    def begin_step(self, parts: Iterable[RealPart]) -> None:
        """Called with all of a step's or an evaluation's batches, before the first runs."""

    def watching(self) -> Watching:
        return Watching(self.class_weight, self.smoothing, self.logs_stats)

    def take_stats(self, prefix: str = "") -> dict[str, float]:
        """Over all ranks, which must all call it."""
        sums, self.stats = self.stats, 0
        if not self.logs_stats:
            return {}
        sums = torch.zeros(3, dtype=torch.float64, device=self.trainer.args.device) + sums
        right, entropy, count = self.trainer.accelerator.reduce(sums, "sum").tolist()
        found = {"mean_token_accuracy": right, "entropy": entropy} if count else {}
        return {prefix + name: total / count for name, total in found.items()}

    @contextlib.contextmanager
    def around(
        self, part: RealPart, watching: Watching, model: nn.Module, without_gradients: bool
    ) -> Iterator[None]:
        """One micro-batch, from its forward until its loss has been read."""
        accelerator, inner = self.trainer.accelerator, self.task.model
        compiled = any(map(_private.compiler.is_compiled, model.modules()))
        with contextlib.ExitStack() as stack:
            if part.is_ragged:
                stack.enter_context(
                    swapped(accelerator, gather=repeats.padding_gather(accelerator))
                )
            if without_gradients and hasattr(inner, "generate"):
                stack.enter_context(swapped(inner, generate=watching.unwatched(inner.generate)))
            backbone = self.task.backbone
            if (
                backbone is not None
                and not compiled
                and (without_gradients or watching.has_options)
            ):
                stack.enter_context(swapped(backbone, forward=watching.unwatched(backbone.forward)))
            if self.class_weight is not None:  # which a subclass's use of this one would miss
                stack.enter_context(swapped(self.trainer, label_smoother=None))
            offloading = getattr(self.trainer, "maybe_activation_offload_context", None)
            if isinstance(offloading, torch.autograd.graph.saved_tensors_hooks):
                stack.enter_context(_keeping_scalars(offloading))
            stack.enter_context(swapped(self, active=watching))
            compiled = compiled and not is_fused(inner)  # which ends the compiler's graph itself
            stack.enter_context(
                watching.observing(without_gradients=without_gradients, compiled=compiled)
            )
            yield

    @contextlib.contextmanager
    def watched(self) -> Iterator[Watching]:
        """For a `compute_loss`, which may also be called outside any step."""
        if self.active is not None:
            yield self.active
            return
        with self.watching() as watching:
            yield watching

    def noted(self, loss: Tensor, inputs: Batch, over_labels: bool = False) -> Tensor:
        """The model's loss as one term, which is zero if it has scored nothing."""
        terms = observed.terms_of_loss(loss)
        if any(term.scaled for term in terms):
            return loss
        if terms and (count := terms[0].count) is not None:
            count = reading.without_a_floor(terms[0], count, self.task.targets(inputs))
            # A language model's further means, such as a router's, go with its tokens.
            others = observed.others_of(terms, every_mean=not self.task.is_language)
        elif self.next_token is not None or over_labels:
            count, others = self.ahead(inputs), 0
        else:
            return loss
        observed.shield_empty(terms)
        loss = torch.where(torch.as_tensor(count).to(loss.device) == 0, 0, loss.reshape(()))
        return observed.noted(loss, observed.Note(count, others=others, value=loss.detach()))

    def for_all_ranks(self, loss: Tensor, batch: Batch, count: object) -> Tensor:
        """As the stock `compute_loss` ends, but only for a loss that has used `count`."""
        rules = Conventions(batch, None, source_of(count), self.count_factor)
        multiplies = count is not None and rules.ranks > 1 and reading.is_scaled(loss, rules)
        return loss * rules.ranks if multiplies else loss

    def read(
        self,
        loss: Tensor,
        part: RealPart,
        count: StepCount,
        watching: Watching,
        alone: bool,
        parts: int = 1,
        escaped_steps: Sequence[int] = (),
    ) -> Reading:
        """A loss that is `alone` in its step is exact whatever it is."""
        if self.class_weight is not None and not watching.changed:
            raise ValueError(
                "class_weight would be ignored, since the loss calls no F.cross_entropy over "
                f"{len(self.class_weight)} classes"
            )
        self.stats = sum([] if part.is_filler else watching.stats, self.stats)
        watching.stats = []
        if alone:
            return reading.whole_mean(loss, 1)
        steps = self.trainer.args.gradient_accumulation_steps.real if loss.requires_grad else 1
        rules = Conventions(
            batch=part.batch,
            targets=self.task.targets(part.batch) if isinstance(part.batch, Mapping) else None,
            count=count,
            ranks=self.count_factor,
            supplies_ranks=count.value is self.stock_count,
            declared=self.is_declared_scaled and loss.requires_grad,
            parts=parts,
            steps=steps,
            escaped_steps=escaped_steps,
        )
        try:
            found = reading.read(loss, rules)
        except ValueError:
            if rules.declared or not self.is_declared_scaled:
                raise
            # An evaluation is weighed if it can be. Otherwise the subclass has taken that over.
            found = reading.read(loss, dataclasses.replace(rules, declared=True))
        if part.is_filler:
            return dataclasses.replace(
                found, count=0, others=0, scaled=torch.zeros_like(found.scaled)
            )
        return (
            dataclasses.replace(found, others=0)
            if self.is_declared_scaled and not rules.declared
            else found
        )


def _keeping_scalars(
    hooks: torch.autograd.graph.saved_tensors_hooks,
) -> contextlib.AbstractContextManager[None]:
    """TRL's offloading gives each tensor back only once, and a loss's constants are read early."""
    pack, unpack = hooks.pack_hook, hooks.unpack_hook
    return swapped(
        hooks,
        pack_hook=lambda x: [pack(x)] if x.dim() else x.detach() if x.requires_grad else x,
        unpack_hook=lambda x: x if isinstance(x, Tensor) else unpack(x[0]),
    )


def splits_sequences(trainer: transformers.Trainer) -> bool:
    """Whether a batch is cut up after it has left the loader, also by `DataParallel`."""
    split = trainer.accelerator.parallelism_config
    names = ("cp_enabled", "sp_enabled")
    return bool(trainer.args.n_gpu > 1 or any(getattr(split, name, False) for name in names))
