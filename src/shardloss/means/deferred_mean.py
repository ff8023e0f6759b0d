"""`DeferredMean`."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from shardloss._checks import is_dtensor
from shardloss.means.data_parallel import Model, modules_of
from shardloss.means.step_mean import Counting, StepMean, default_device
from shardloss.means.wrappers import gradients_of, reductions_in
from shardloss.sharding import collectives, spmd
from shardloss.sharding.faults import Faults
from shardloss.sharding.layout import Layout


class DeferredMean(StepMean):
    """`GlobalMean` for a loop that cannot see a step's targets ahead. Pass it as `normalizer`.

    Each loss is then a plain sum. After the last backward, and before clipping or the optimizer,
    `scale_gradients` turns the gradients into those of the global mean. That scales every gradient,
    so add no other term to these losses. It cannot serve DeepSpeed's ZeRO. `device` is where the
    counts live: by default the model's, or the accelerator. The rest is as in `GlobalMean`.

    >>> logprobs, mean = torch.zeros(4, 1, requires_grad=True), shardloss.DeferredMean()
    >>> shardloss.nll_loss(logprobs, torch.zeros(4).long(), normalizer=mean).backward()
    >>> mean.scale_gradients([logprobs])
    >>> logprobs.grad[0]
    tensor([-0.2500])
    """

    _had_backward = False

    @spmd.unchecked
    def __init__(
        self,
        *,
        model: Model = None,
        group: Any = None,
        grad_reduction: str | None = None,
        device: torch.device | str | None = None,
        schedule: Any = None,
    ) -> None:
        device = device or default_device(model, schedule)
        super().__init__(model, group, grad_reduction, schedule, device)
        self._model = model
        self._value: Tensor | None = None
        for module in modules_of(model, schedule):  # to refuse ZeRO before a step is spent
            for parameter in module.parameters():
                gradients_of(parameter)

    @spmd.unchecked
    @torch.no_grad()  # not `detach`, since a write to a detached sparse gradient is lost
    def scale_gradients(self, parameters: Iterable[Tensor] | None = None) -> None:
        """Scale the gradients of `parameters`, by default the model's. One all-reduce."""
        self._check_unfinished()
        faults = Faults()
        gradients = self._local_gradients(parameters, faults)
        total, count = collectives.all_reduce(self._sums.clone(), self._all_axes)
        # A step that scores nothing leaves zeros. A few gradients will do to tell it from a slip.
        for gradient in sorted(gradients, key=Tensor.numel)[:4]:
            faults.check("uncounted", (count == 0) & gradient.any().to(count.device), count)
        inverse = faults.settle(torch.where(count == 0, 0, 1 / count))
        self._value, factor = (total * inverse).to(self._dtype), self._divisor * inverse
        for gradient in gradients:
            gradient.mul_(factor.to(gradient.device))

    def _local_gradients(self, parameters: Iterable[Tensor] | None, faults: Faults) -> list[Tensor]:
        modules = modules_of(self._model, self._schedule)
        for reduction in reductions_in(modules):
            if reduction.unfinished:
                raise RuntimeError(
                    f"gradients are being reduced; call {reduction.unfinished} first"
                )
            reduction.reshard()
        if parameters is None:
            if not modules:
                raise ValueError("this DeferredMean has no model; pass the parameters to scale")
            parameters = [parameter for module in modules for parameter in module.parameters()]
        distinct = dict.fromkeys(parameters)  # a tied weight is scaled once
        found = [x for parameter in distinct for x in gradients_of(parameter)]
        if (
            self._had_backward
            and not found
            and any(x.requires_grad and x.numel() for x in distinct)
        ):
            error = RuntimeError(
                "backward has run, but no parameter has a gradient to scale; call scale_gradients "
                "once they have been reduced, and before the optimizer"
            )
            faults.raise_later(error, self._sums.device)
        return [x.to_local() if is_dtensor(x) else x for x in found]  # type: ignore[attr-defined]

    def value(self) -> Tensor:
        """The step's exact loss, once `scale_gradients` has run."""
        if self._value is None:
            raise RuntimeError("the step has not been counted yet; call scale_gradients first")
        return self._value

    def _finish(self, *arguments: Any) -> Tensor:  # type: ignore[override]
        loss = super()._finish(*arguments)
        if loss.requires_grad and not torch.compiler.is_compiling():
            loss.register_hook(lambda _: setattr(self, "_had_backward", True))
        return loss

    def _factor(self) -> Tensor:
        return self._sums.new_ones(())

    def _check_counting(self, layout: Layout, counting: Counting, count: Tensor) -> None:
        self._check_unfinished()

    def _check_unfinished(self) -> None:
        if self._value is not None:
            raise RuntimeError(
                "this DeferredMean has scaled its step; make a new one for each step"
            )
