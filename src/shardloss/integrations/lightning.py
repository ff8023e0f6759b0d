"""A Lightning callback that makes each optimizer step exact."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from shardloss import _frames
from shardloss._records import present
from shardloss.integrations.lightning_repeats import WithoutRepeats
from shardloss.means import observed
from shardloss.means.data_parallel import modules_of, read_data_ranks
from shardloss.means.gradients import check_reachable
from shardloss.means.graph import inputs_of
from shardloss.means.step_mean import size_of
from shardloss.means.weighing import Weighing

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

__all__ = ["ExactMean"]

# Lightning comes under two names, and each one's trainer takes only its own callbacks.
_INSTALLED = [x for x in _frames.LIGHTNING if importlib.util.find_spec(x.partition(".")[0])]
_CALLBACKS = [importlib.import_module(x).Callback for x in _INSTALLED or _frames.LIGHTNING]


class ExactMean(*_CALLBACKS):  # type: ignore[misc]
    """Makes a step's gradients those of one mean over all ranks and accumulated batches.

    `training_step` returns its batch's own mean, with any further terms. All of that is weighed by
    what the mean divides by, which is read from the loss: the count of its first cross entropy, or
    else of its first mean. An example that a `DistributedSampler` repeats is taken out again.

    Args:
        log_as: The name under which to log the step's loss, or None.
        count: Gives that denominator for a batch, where it cannot be read, as under torch.compile.
    """

    def __init__(
        self,
        *,
        log_as: str | None = "step_loss",
        count: Callable[[Any], Tensor | float] | None = None,
    ) -> None:
        self._log_as, self._count = log_as, count
        self._weighing: Any = None
        self._batch: Any = None
        self._repeats: WithoutRepeats | None = None
        self._ends_step = False
        self._summed = 1.0  # the loss's factor, if the wrapper does not average over its ranks

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if not module.automatic_optimization:
            raise ValueError(
                "ExactMean cannot tell where a step of manual optimization ends; give the loss "
                "normalizer=shardloss.DeferredMean(model=self) or a GlobalMean"
            )
        modules = modules_of(module, None)
        if trainer.accumulate_grad_batches > 1:
            check_reachable(modules)
        ranks = read_data_ranks(modules, None, None, None, False)
        self._weighing, self._summed = Weighing(), ranks.divisor / size_of(ranks.axes)
        self._repeats = vars(trainer.strategy)["batch_to_device"] = WithoutRepeats(trainer)

    def on_train_batch_start(
        self, trainer: Trainer, module: LightningModule, batch: Any, index: int
    ) -> None:
        self._batch, observed.observing.on = batch, True

    def on_before_backward(self, trainer: Trainer, module: LightningModule, loss: Tensor) -> None:
        """`loss` has been divided by the number of batches, and may carry a loss scale."""
        loop, parts = _frames.lightning_in_backward(), trainer.accumulate_grad_batches
        assert loop is not None, "Lightning's automatic optimization has changed"
        self._ends_step, mean = loop[1], loss.detach().double() * parts
        if (scaler := getattr(trainer.precision_plugin, "scaler", None)) is not None:
            mean = mean / scaler.scale(torch.ones_like(mean))
        count = self._scored(loss) * (not present(self._repeats).is_filler)
        weight = self._weighing.weigh(mean, count, parts, self._ends_step)
        weight = weight * (parts * self._summed)
        if trainer.strategy.handles_gradient_accumulation:  # DeepSpeed divides once more
            weight = weight * parts
        loss.register_hook(lambda gradient: gradient * weight.to(gradient))

    def on_after_backward(self, trainer: Trainer, module: LightningModule) -> None:
        if self._ends_step:  # before any other hook reads or clips the gradients
            self._finish(module)

    def on_before_optimizer_step(
        self, trainer: Trainer, module: LightningModule, optimizer: object
    ) -> None:
        if not trainer.strategy.handles_gradient_accumulation:  # the last batch may be skipped
            self._finish(module)

    def on_train_batch_end(self, *_: object) -> None:
        self._batch, observed.observing.on = None, False

    def on_exception(self, trainer: Trainer, module: LightningModule, _: BaseException) -> None:
        self.on_train_batch_end()
        self.on_train_end(trainer, module)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self._repeats is not None:
            del trainer.strategy.batch_to_device
        self._weighing = self._repeats = None

    def _scored(self, loss: Tensor) -> Tensor | float:
        if self._count is not None:
            return self._count(self._batch)
        node: Any = loss.grad_fn
        while not node.name().startswith("DivBackward"):  # Lightning's own, under the loss scale
            (node,) = inputs_of(node)
        terms = observed.terms_of(*inputs_of(node))
        if any(term.scaled for term in terms):
            raise ValueError(
                "this loss is already a part of a GlobalMean or DeferredMean, and would be weighed "
                "twice; drop its normalizer=, or the callback"
            )
        observed.shield_empty(terms)
        count = terms[0].count
        if count is None or any(term.is_averaged_with(terms[0]) for term in terms[1:]):
            raise ValueError(
                "ExactMean cannot tell what training_step's loss is a mean over, as for a sum, an "
                "average of means or a compiled step; pass ExactMean(count=...), a function that "
                "gives the number of tokens or examples in a batch"
            )
        return count

    def _finish(self, module: LightningModule) -> None:
        self._weighing.correct(modules_of(module, None), None)
        loss = self._weighing.finish()
        if loss is not None and self._log_as is not None:
            module.log(self._log_as, loss, on_step=True, on_epoch=False, prog_bar=True)
