"""Makes the optimizer steps of a transformers Trainer exact, whoever computes their loss."""

import collections
import functools
import math
from collections.abc import Callable, Iterator
from typing import cast

import torch
import transformers
from torch import Tensor, nn

from shardloss.integrations.transformers import repeats
from shardloss.integrations.transformers.balance import StepBalance
from shardloss.integrations.transformers.conventions import SCALE_IT, STOCK
from shardloss.integrations.transformers.reading import (
    UNEVEN,
    Reading,
    are_in_proportion,
)
from shardloss.integrations.transformers.repeats import Batch, RealPart
from shardloss.integrations.transformers.scoring import Scoring
from shardloss.integrations.transformers.swapping import swapped
from shardloss.integrations.transformers.tracking import StepCount, Steps
from shardloss.kernels.contract import compute_dtype
from shardloss.means.gradients import are_reachable
from shardloss.means.weighing import Weighing, ratio
from shardloss.means.wrappers import reductions_in

Samples = tuple[list[Batch], object]  # a step's micro-batches, and its `num_items_in_batch`


class ExactSteps:
    """Runs around the trainer's own two methods, and weighs each loss on its way to backward."""

    def __init__(
        self, trainer: transformers.Trainer, scoring: Scoring, balances: bool = False
    ) -> None:
        self._trainer, self._scoring = trainer, scoring
        self._balance = StepBalance(scoring, is_on=balances)
        self._weighing = Weighing()
        self._waiting: collections.deque[RealPart] = collections.deque()
        self._parts = 1  # micro-batches in this step
        self._assigned: dict[str, Callable[..., object]] = {}
        self._running: set[str] = set()
        self._is_off = False  # whether the gradients still need the step's correction

    @property
    def methods(self) -> dict[str, object]:
        """To be put on the trainer itself, outside every override, and any that it has there."""
        ours = {"get_batch_samples": self.get_batch_samples, "training_step": self.training_step}
        assigned = {k: x for k, x in vars(self._trainer).items() if k in ours and x != ours[k]}
        self._assigned |= assigned
        return dict(ours)

    def _inner(self, name: str, *args: object, **kwargs: object) -> object:
        """An assigned method may call what it has replaced, which is ours again."""
        method = functools.partial(getattr(type(self._trainer), name), self._trainer)
        outermost = name not in self._running
        with swapped(self, _running={*self._running, name}):
            return (self._assigned.get(name, method) if outermost else method)(*args, **kwargs)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Batch], *args: object, **kwargs: object
    ) -> Samples:
        if "get_batch_samples" in self._running:
            return cast(Samples, self._inner("get_batch_samples", epoch_iterator, *args, **kwargs))
        trainer, parts = self._trainer, []
        repeats.follow(trainer.callback_handler.train_dataloader)
        if self._waiting:  # the step before was cut short
            self._weighing = Weighing()

        state = trainer.accelerator.gradient_state  # a resumed epoch has a loader of its own

        def real_batches() -> Iterator[Batch]:
            for batch in epoch_iterator:
                parts.append(repeats.real_part(batch, state.active_dataloader))
                yield parts[-1].as_counted()

        batches, count = cast(
            Samples, self._inner("get_batch_samples", real_batches(), *args, **kwargs)
        )
        if len(parts) != len(batches):  # a subclass has regrouped them
            parts = [RealPart(batch) for batch in batches]
        elif parts and parts[-1].is_filler:
            batches[-1] = parts[-1].with_labels(batches[-1])
        parts = [part._replace(batch=batch) for part, batch in zip(parts, batches, strict=True)]
        self._waiting, self._parts = collections.deque(parts), len(parts)
        self._weighing.expect([0 if x.is_filler else self._scoring.ahead(x.batch) for x in parts])
        self._scoring.begin_step(parts)
        self._balance.begin_step(parts)
        return batches, count

    def training_step(
        self, model: nn.Module, inputs: Batch, num_items_in_batch: object = None
    ) -> Tensor:
        """Gives zero until the step's last micro-batch, and then the whole step's loss."""
        if "training_step" in self._running:
            return cast(Tensor, self._inner("training_step", model, inputs, num_items_in_batch))
        try:
            return self._run(model, inputs, StepCount(num_items_in_batch))
        except BaseException:  # as when `auto_find_batch_size` starts again
            self._weighing, self._is_off = Weighing(), False
            raise

    def _run(self, model: nn.Module, inputs: Batch, count: StepCount) -> Tensor:
        trainer, scoring, accelerator = self._trainer, self._scoring, self._trainer.accelerator
        part = self._waiting.popleft() if self._waiting else RealPart(inputs)
        last = accelerator.sync_gradients and not self._waiting
        current, steps = Steps(self._parts), Steps(trainer.args.gradient_accumulation_steps)
        alone = steps == 1 and scoring.data_ranks == 1
        backward, watching = accelerator.backward, scoring.watching()
        passes: list[tuple[Reading, Tensor]] = []  # several, as in adversarial training

        def weighed_backward(loss: Tensor, **options: object) -> None:
            escaped = [x.real for x in (current, steps) if x.escaped and x > 1]
            reading = scoring.read(loss, part, count, watching, alone, self._parts, escaped)
            if passes and not math.isclose(reading.count, passes[0][0].count, rel_tol=1e-6):
                raise ValueError(
                    "this training_step runs backward on losses over different counts; add them up "
                    f"for one backward, or {SCALE_IT}"
                )
            weight = passes[0][1] if passes else self._weigh(reading, last, model)
            passes.append((reading, weight))
            loss = _weighed(loss, reading, weight, part.is_filler)
            # A subclass that scales its loss itself gives all micro-batches the same weight.
            used = 1 / self._parts if reading.nodes == () else weight
            backward(self._balance.with_weight(loss, used), **options)

        with (
            self._balance.around(model, [part, *self._waiting]),
            swapped(accelerator, backward=weighed_backward),
            swapped(trainer, current_gradient_accumulation_steps=current),
            swapped(trainer.args, gradient_accumulation_steps=steps),
            scoring.around(part, watching, model, without_gradients=False),
        ):
            loss = cast(Tensor, self._inner("training_step", model, inputs, count.given))
        if not passes:
            if alone:
                return loss
            raise RuntimeError(
                "this training_step has not called self.accelerator.backward(loss), so its loss "
                f"could not be weighed; call that, or {STOCK}"
            )
        total = torch.zeros((), device=trainer.args.device)
        for reading, weight in passes[1:]:
            total += ((reading.mean * weight).where(weight != 0, 0) + reading.scaled).to(total)
        if last:
            self._correct()
            losses, labels, *_, scaled = self._weighing.totals()
            total += (ratio(losses, labels) + scaled).to(total)
            self._weighing.finish()
        return total

    def _weigh(self, reading: Reading, last: bool, model: nn.Module) -> Tensor:
        extra = [*reading.sums(), reading.nodes is not None, reading.scaled]
        weight = self._weighing.weigh(reading.mean, reading.count, self._parts, last, extra)
        if last:
            self._check(model)
        return weight

    def _check(self, model: nn.Module) -> None:
        """On every rank alike, and before the last backward, which may run the optimizer too."""
        correction = self._weighing.correction()
        _, count, others, squares, scaled, _ = self._weighing.totals().tolist()
        if not are_in_proportion(count, others, squares):
            raise ValueError(UNEVEN)
        self._is_off = bool(count) and correction is not None and abs(correction.item() - 1) > 1e-6
        self._balance.check(self._is_off)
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
            model = trainer.model_wrapped
            self._weighing.correct([model], [*model.parameters(), *trained])


def _weighed(loss: Tensor, reading: Reading, weight: Tensor, is_filler: bool) -> Tensor:
    if reading.nodes is None:
        return loss * (weight * reading.factor).to(loss.device, compute_dtype(loss.dtype))
    for node in reading.nodes:
        node.register_prehook(lambda gradients: (gradients[0] * weight.to(gradients[0]),))
    return loss * (0 if is_filler else reading.factor)
