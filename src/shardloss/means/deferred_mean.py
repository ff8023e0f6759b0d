"""`DeferredMean`."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from shardloss._checks import is_dtensor
from shardloss.means.step_mean import Counting, StepMean, default_device
from shardloss.sharding import collectives, spmd
from shardloss.sharding.layout import Layout


class DeferredMean(StepMean):
    """`GlobalMean` for a loop that cannot see a step's targets ahead. Pass it as `normalizer`.

    Each loss is then a plain sum. After the last backward, and before clipping or the optimizer,
    `scale_gradients` turns the gradients into those of the global mean. That scales every gradient,
    so add no other term to these losses. `model`, `group` and `grad_reduction` are as in
    `GlobalMean`; `device` is where the counts live: by default the model's, or the accelerator.

    >>> logprobs, mean = torch.zeros(4, 1, requires_grad=True), shardloss.DeferredMean()
    >>> shardloss.nll_loss(logprobs, torch.zeros(4).long(), normalizer=mean).backward()
    >>> mean.scale_gradients([logprobs])
    >>> logprobs.grad[0]
    tensor([-0.2500])
    """

    @spmd.unchecked
    def __init__(
        self,
        *,
        model: nn.Module | None = None,
        group: Any = None,
        grad_reduction: str | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__(
            model, group, grad_reduction, torch.device(device or default_device(model))
        )
        self._model = model
        self._value: Tensor | None = None

    @spmd.unchecked
    def scale_gradients(self, parameters: Iterable[Tensor] | None = None) -> None:
        """Scale the gradients of `parameters`, by default the model's. One all-reduce."""
        self._check_unfinished()
        if parameters is None:
            if self._model is None:
                raise ValueError("this DeferredMean has no model; pass the parameters to scale")
            parameters = self._model.parameters()
        total, count = collectives.all_reduce(self._sums.clone(), self._axes)
        inverse = torch.where(count == 0, 0, 1 / count)
        self._value, factor = (total * inverse).to(self._dtype), self._divisor * inverse
        for parameter in dict.fromkeys(parameters):  # a tied weight is scaled once
            if (grad := parameter.grad) is not None:
                local = grad.detach().to_local() if is_dtensor(grad) else grad.detach()  # type: ignore[attr-defined]
                local.mul_(factor.to(local.device))

    def value(self) -> Tensor:
        """The step's exact loss, once `scale_gradients` has run."""
        if self._value is None:
            raise RuntimeError("the step has not been counted yet; call scale_gradients first")
        return self._value

    def _factor(self) -> Tensor:
        return self._sums.new_ones(())

    def _check_counting(self, layout: Layout, counting: Counting, count: Tensor) -> None:
        self._check_unfinished()

    def _check_unfinished(self) -> None:
        if self._value is not None:
            raise RuntimeError(
                "this DeferredMean has scaled its step; make a new one for each step"
            )
