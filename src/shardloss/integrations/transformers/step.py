"""Makes the optimizer steps of a transformers Trainer exact, whoever computes their loss."""

import collections
import contextlib
import math
from collections.abc import Iterator

import torch
import transformers
from torch import Tensor, nn

from shardloss.integrations.transformers import repeats
from shardloss.integrations.transformers.reading import (
    SCALE_IT,
    STOCK,
    UNEVEN,
    Reading,
    are_in_proportion,
)
from shardloss.integrations.transformers.repeats import Batch, RealPart
from shardloss.integrations.transformers.scoring import Scoring
from shardloss.integrations.transformers.swapping import swapped
from shardloss.integrations.transformers.tracking import StepCount, Steps
from shardloss.means.gradients import are_reachable
from shardloss.means.weighing import Weighing
from shardloss.means.wrappers import reductions_in


class ExactSteps:
    """Runs around the trainer's own two methods, and weighs each loss on its way to backward."""

    def __init__(self, trainer: transformers.Trainer, scoring: Scoring) -> None:
        self._trainer, self._scoring = trainer, scoring
        self._weighing = Weighing()
        self._waiting: collections.deque[RealPart] = collections.deque()
        self._parts = 1  # micro-batches in this step
        self._first: tuple[Reading, Tensor] | None = None  # of this micro-batch, and its weight
        self._means: list[Tensor] = []  # this rank's in this step, weighed
        self._is_off = False  # whether the gradients still need the step's correction

    @property
    def methods(self) -> dict[str, object]:
        """To be put on the trainer itself, outside every subclass's overrides."""
        return {"get_batch_samples": self.get_batch_samples, "training_step": self.training_step}

    def get_batch_samples(
        self, epoch_iterator: Iterator[Batch], *args: object, **kwargs: object
    ) -> tuple[list[Batch], object]:
        trainer, parts = self._trainer, []
        repeats.follow(trainer.callback_handler.train_dataloader)
        if self._waiting or self._first is not None:  # the step before was cut short
            self._weighing, self._first, self._means = Weighing(), None, []

        def real_batches() -> Iterator[Batch]:
            for batch in epoch_iterator:
                parts.append(repeats.real_part(batch, trainer.accelerator))
                yield parts[-1].batch

        # A generator that is dropped leaves the loader's own iterator as it is.
        batches, count = type(trainer).get_batch_samples(trainer, real_batches(), *args, **kwargs)
        if len(parts) != len(batches):  # a subclass has regrouped them
            parts = [RealPart(batch) for batch in batches]
        parts = [part._replace(batch=batch) for part, batch in zip(parts, batches, strict=True)]
        self._waiting, self._parts = collections.deque(parts), len(parts)
        self._weighing.expect([0 if x.is_filler else self._scoring.ahead(x.batch) for x in parts])
        self._scoring.begin_step(parts)
        return batches, count

    def training_step(
        self, model: nn.Module, inputs: Batch, num_items_in_batch: object = None
    ) -> Tensor:
        """Gives nothing of the step's mean until its last micro-batch, and then all of it."""
        trainer, scoring = self._trainer, self._scoring
        accelerator, count = trainer.accelerator, StepCount(num_items_in_batch)
        part = self._waiting.popleft() if self._waiting else RealPart(inputs)
        last = accelerator.sync_gradients and not self._waiting
        current, steps = Steps(self._parts), Steps(trainer.args.gradient_accumulation_steps)
        alone = steps == 1 and scoring.data_ranks == 1
        backward, watching = accelerator.backward, scoring.watching()

        scaled: list[Tensor] = []

        def weighed_backward(loss: Tensor, **options: object) -> None:
            used = [x.real for x in (current, steps) if x.used]
            reading = scoring.read(loss, part, count, watching, alone, self._parts, used)
            weight = self._weigh(reading, part, last, model)
            # Selection, since a mean over nothing is NaN.
            self._means.append((reading.mean.to(weight) * weight).where(weight != 0, 0))
            scaled.append(torch.zeros_like(weight) if part.is_filler else reading.scaled.to(weight))
            backward(_weighed(loss, reading, weight, part.is_filler), **options)

        with contextlib.ExitStack() as stack:
            stack.enter_context(swapped(accelerator, backward=weighed_backward))
            stack.enter_context(swapped(trainer, current_gradient_accumulation_steps=current))
            stack.enter_context(swapped(trainer.args, gradient_accumulation_steps=steps))
            stack.enter_context(scoring.around(part, watching, model, without_gradients=False))
            loss: Tensor = type(trainer).training_step(trainer, model, inputs, count.given)
        if self._first is None:
            if alone:
                return loss
            raise RuntimeError(
                "this training_step has not called self.accelerator.backward(loss), so its loss "
                f"could not be weighed; call that, or {STOCK}"
            )
        self._first, total = None, torch.stack(scaled).sum()
        if last:
            correction = self._weighing.correction()
            total = total + torch.stack(self._means).sum() * (
                1 if correction is None else correction
            )
            self._correct()
            self._weighing.finish()
            self._means = []
        return total.to(trainer.args.device, torch.float32)

    def _weigh(self, reading: Reading, part: RealPart, last: bool, model: nn.Module) -> Tensor:
        if self._first is not None:  # another pass over the micro-batch, as in adversarial training
            if not math.isclose(reading.count, self._first[0].count, rel_tol=1e-6):
                raise ValueError(
                    "this training_step runs backward on losses over different counts; add them up "
                    f"for one backward, or {SCALE_IT}"
                )
            return self._first[1]
        count, sums = (0, [0, 0]) if part.is_filler else (reading.count, reading.sums())
        extra = [*sums, reading.nodes is not None]
        weight = self._weighing.weigh(reading.mean, count, self._parts, last, extra)
        self._first = reading, weight
        if last:
            self._check(model)
        return weight

    def _check(self, model: nn.Module) -> None:
        """On every rank alike, and before the last backward, which may run the optimizer too."""
        correction = self._weighing.correction()
        _, count, others, squares, scaled = self._weighing.totals().tolist()
        if not are_in_proportion(count, others, squares):
            raise ValueError(UNEVEN)
        self._is_off = bool(count) and correction is not None and abs(correction.item() - 1) > 1e-6
        if not self._is_off:
            return
        if scaled or not are_reachable([model]) or self._trainer.accelerator.has_lomo_optimizer:
            cause = (
                "a part of the loss is already scaled for the step; return the micro-batch's plain "
                "mean, or"
                if scaled
                else "this optimizer keeps the gradients out of reach;"
            )
            raise ValueError(
                f"the loss has scored other labels than the batches hold, and {cause} make the "
                "labels in the collator. Pass next_token=False if a row's first label is scored"
            )
        for reduction in reductions_in([model]):
            reduction.before_step(self._correct)

    def _correct(self) -> None:
        if self._is_off:
            trainer, self._is_off = self._trainer, False
            trained = [x for group in trainer.optimizer.param_groups for x in group["params"]]
            self._weighing.correct([trainer.model_wrapped], trained)


def _weighed(loss: Tensor, reading: Reading, weight: Tensor, is_filler: bool) -> Tensor:
    if reading.nodes is None:
        return loss * (weight * reading.factor).to(
            loss.device, torch.float32 if loss.dtype.itemsize < 8 else None
        )
    for node in reading.nodes:
        node.register_prehook(lambda gradients: (gradients[0] * weight.to(gradients[0]),))
    return loss * (0 if is_filler else reading.factor)
