"""The mean over all that an evaluation's data set scores."""

import inspect
import itertools
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from transformers.trainer_utils import EvalLoopOutput

from shardloss.integrations.transformers import repeats
from shardloss.integrations.transformers.reading import (
    UNEVEN,
    Reading,
    are_in_proportion,
    whole_mean,
)
from shardloss.integrations.transformers.repeats import Batch, RealPart
from shardloss.integrations.transformers.scoring import Scoring
from shardloss.integrations.transformers.swapping import swapped
from shardloss.integrations.transformers.tracking import StepCount
from shardloss.means import observed
from shardloss.means.weighing import as_doubles

Prediction = tuple[Tensor | None, object, object]


def evaluate(
    scoring: Scoring, loop: Callable[..., EvalLoopOutput], *args: object, **kwargs: object
) -> EvalLoopOutput:
    """Runs the stock `evaluation_loop`, which averages the batches' means and their repeats."""
    trainer, given = scoring.trainer, inspect.signature(loop).bind(*args, **kwargs).arguments
    loader = given["dataloader"]
    repeats.follow(loader)
    batches = itertools.chain(loader)  # a further pass, which starts only if someone reads it
    scoring.begin_step(repeats.real_part(batch, loader) for batch in batches)
    evaluation = _Evaluation(scoring, loader)
    prefix = given.get("metric_key_prefix", "eval")
    with (
        swapped(trainer, prediction_step=evaluation.step, compute_loss=evaluation.compute_loss),
        swapped(scoring, stats=0),  # those of training wait for its next log
    ):
        output = loop(*args, **kwargs)
        output.metrics.update(scoring.take_stats(f"{prefix}_"))
    if evaluation.sums is not None:
        sums = trainer.accelerator.reduce(evaluation.sums, "sum").tolist()
        total, count, others, squares, scaled, step_counts = sums
        if not are_in_proportion(count, others, squares):
            raise ValueError(UNEVEN)
        loss = (count and total / count) + (step_counts and scaled / step_counts)
        output.metrics[f"{prefix}_loss"] = float(loss)
    return output


class _Evaluation:
    def __init__(self, scoring: Scoring, loader: Iterable[Batch]) -> None:
        self._scoring, self._loader = scoring, loader
        self._step: Callable[..., Prediction] = scoring.trainer.prediction_step
        self._compute_loss: Callable[..., object] = scoring.trainer.compute_loss
        self._count, self._is_first = StepCount(None), True
        self.sums: Tensor | None = None

    def compute_loss(self, *args: object, **kwargs: object) -> object:
        if kwargs.get("num_items_in_batch") is not None:
            self._count = StepCount(kwargs["num_items_in_batch"])
            kwargs["num_items_in_batch"] = self._count.given
        return self._compute_loss(*args, **kwargs)

    def step(
        self, model: nn.Module, inputs: Batch, prediction_loss_only: bool, **kwargs: object
    ) -> Prediction:
        part = repeats.real_part(inputs, self._loader)
        if prediction_loss_only or not part.is_ragged:
            return self._scored(model, part, prediction_loss_only, kwargs)
        # Predictions are gathered with their repeats, so the real examples run again, alone.
        prediction = self._scored(model, RealPart(inputs), False, kwargs, counts=False)
        if prediction[0] is not None:
            self._scored(model, part, True, kwargs)
        return prediction

    def _scored(
        self,
        model: nn.Module,
        part: RealPart,
        loss_only: bool,
        kwargs: dict[str, object],
        counts: bool = True,
    ) -> Prediction:
        scoring, self._count = self._scoring, StepCount(None)
        ends = repeats.has_ended(self._loader)
        alone, watching = self._is_first and ends and scoring.data_ranks == 1, scoring.watching()
        count = scoring.trainer._get_num_items_in_batch

        def without_a_filler(batches: list[Batch], device: torch.device) -> object:
            return count([part._replace(batch=x).as_counted() for x in batches], device)

        with (
            swapped(scoring, loss_only=loss_only),
            swapped(scoring.trainer, _get_num_items_in_batch=without_a_filler),
            scoring.around(part, watching, model, True),
        ):
            loss, *rest = self._step(model, part.batch, loss_only, **kwargs)
            if loss is not None and counts:
                # A step that only generates may give a plain zero.
                if observed.node_of(loss) is None and not loss.any():
                    self._add(whole_mean(loss, 0))
                else:
                    self._add(scoring.read(loss, part, self._count, watching, alone))
        self._is_first = False
        return loss if loss is None else loss.as_subclass(Tensor), rest[0], rest[1]

    def _add(self, reading: Reading) -> None:
        # A scaled part is a sum over the batch's `num_items_in_batch`.
        given = self._count.value if isinstance(self._count.value, (Tensor, int, float)) else 1
        values = [reading.mean, reading.count, *reading.sums(), reading.scaled, given]
        mean, count, others, squares, scaled, step_count = (
            x.as_subclass(Tensor) for x in as_doubles(values, self._scoring.trainer.args.device)
        )
        total, scaled = (
            (mean * count).where(count != 0, 0),
            (scaled * step_count).where(step_count != 0, 0),
        )
        sums = torch.stack([total, count, others, squares, scaled, step_count])
        self.sums = sums if self.sums is None else self.sums + sums
