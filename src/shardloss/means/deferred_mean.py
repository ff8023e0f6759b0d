"""`DeferredMean`."""

import functools
from collections.abc import Iterable

import torch
from torch import Tensor

from shardloss._checks import is_dtensor
from shardloss._private.pipelining import Schedule
from shardloss.kernels.torch_tokens import checksum
from shardloss.means import graph, ledger
from shardloss.means.data_parallel import Group, Model, modules_of
from shardloss.means.gradients import check_reachable, gradients_of
from shardloss.means.step_mean import (
    CHECKSUMS,
    Scored,
    StepMean,
    close,
    default_device,
    is_one_in,
    step_faults,
)
from shardloss.means.watch import Watch
from shardloss.means.wrappers import reductions_in, uses_fp16
from shardloss.sharding import spmd
from shardloss.sharding.faults import Faults
from shardloss.sharding.layout import Layout

# A loss scale is chosen for a mean, and a sum would overflow fp16. This stands for the count.
_USUAL_COUNT = 1024
# What one rank may see, and all must raise for. The first that is found is raised.
_SLIPS = ("other_terms", "two_means", "changed", "divided")


class DeferredMean(StepMean):
    """`GlobalMean` for a loop that cannot see a step's targets ahead. Pass it as `normalizer`.

    Each loss is then a plain sum. After the last backward, and before clipping or the optimizer,
    `scale_gradients` turns the gradients into those of the global mean. That scales every gradient,
    so it raises if the step has another term. `device` is where the counts live: by default the
    model's, or the accelerator. The rest is as in `GlobalMean`.

    >>> logprobs, mean = torch.zeros(4, 1, requires_grad=True), shardloss.DeferredMean()
    >>> shardloss.nll_loss(logprobs, torch.zeros(4).long(), normalizer=mean).backward()
    >>> mean.scale_gradients([logprobs])
    >>> logprobs.grad[0]
    tensor([-0.2500])
    """

    _scales_gradients = True
    _provisional = 1  # what the losses are divided by until the count is known
    _has_other_terms = False
    _given: tuple[tuple[object, str], ...] = ()  # by the losses since the last backward
    _shares: tuple[Tensor, ...] = ()  # as in `_note_use`
    _scaled_for_the_caller = False

    @spmd.unchecked
    def __init__(
        self,
        *,
        model: Model = None,
        group: Group = None,
        grad_reduction: str | None = None,
        device: torch.device | str | None = None,
        schedule: Schedule | None = None,
        local: bool = False,
    ) -> None:
        device = device or default_device(model, schedule)
        super().__init__(model, group, grad_reduction, schedule, device, local)
        self._model = model
        self._value: Tensor | None = None
        modules = modules_of(model, schedule)
        check_reachable(modules)  # before a step is spent
        self._provisional = _USUAL_COUNT if uses_fp16(modules) else 1
        self._start_watching(model)
        for reduction in reductions_in(modules):
            reduction.before_step(self._scale_before_the_step)

    @spmd.unchecked
    @torch.no_grad()  # not `detach`, since a write to a detached sparse gradient is lost
    def scale_gradients(self, parameters: Iterable[Tensor] | None = None) -> None:
        """Scale the gradients of `parameters`, by default the model's. Call it on every rank."""
        if self._scaled_for_the_caller:
            self._scaled_for_the_caller = False
            return
        if self._value is not None:
            raise RuntimeError(
                "this DeferredMean has scaled its step; make a new one for each step"
            )
        faults = step_faults()
        gradients = self._local_gradients(parameters, faults)
        total, count = self._count(faults)
        # A step that scores nothing leaves zeros. A few gradients will do to tell it from a slip.
        for gradient in sorted(gradients, key=Tensor.numel)[:4]:
            faults.check("uncounted", (count == 0) & gradient.any().to(count.device), count)
        inverse = faults.settle(torch.where(count == 0, 0, 1 / count))
        self._value, self._watch.over = (total * inverse).to(self._dtype), True
        factor = self._divisor * self._provisional * inverse
        for gradient in gradients:
            gradient.mul_(factor.to(gradient.device))

    def value(self) -> Tensor:
        """The step's exact loss, once `scale_gradients` has run."""
        if self._value is None:
            raise RuntimeError("the step has not been counted yet; call scale_gradients first")
        return self._value

    def _scale_before_the_step(self) -> None:
        """accelerate has DeepSpeed step inside its `backward`, where no caller can come between."""
        if self._value is None:
            self.scale_gradients()
            self._scaled_for_the_caller = True

    def _count(self, faults: Faults) -> tuple[Tensor, Tensor]:
        """The step's sum of losses, and what to divide it by."""
        shares, sums = self._shares, self._sums
        divided = bool(shares) and is_one_in(self._watch.passes, torch.stack(shares)).any()
        # Gradients that are too small for now may pass unchanged through a clip that they need.
        changed = (self._provisional != 1 and self._watch.written()) or self._watch.changed()
        seen = (self._has_other_terms, self._watch.shared, changed, divided)
        slips = [
            x.to(sums).view(1) if isinstance(x, Tensor) else sums.new_full((1,), bool(x))
            for x in seen
        ]
        values, hashed = torch.cat([sums.flatten(), *slips]), sums[:, ledger.CHECKSUM].sum()
        totals = self._totals(values, faults, hashed, ledger.COUNTS)
        for kind, slip in zip(_SLIPS, totals[sums.numel() :], strict=True):
            faults.check(kind, slip > 0, slip)
        sums = totals[: sums.numel()].view_as(sums)
        trained, _, constant = sums[:, ledger.COUNTS].sum(1)
        faults.check("constant", (trained != 0) & (constant != 0), constant)
        row = ledger.of_the_step(sums)
        # Losses of several kinds are terms of one step, each of which needs the same scale.
        counts = row[ledger.COUNTS]
        count = counts.amax()
        faults.check("unequal_terms", (counts != 0) & ~close(counts, count), counts, count)
        return row[ledger.TOTAL], count

    def _local_gradients(self, parameters: Iterable[Tensor] | None, faults: Faults) -> list[Tensor]:
        modules = modules_of(self._model, self._schedule)
        if parameters is None and not modules:
            raise ValueError("this DeferredMean has no model; pass the parameters to scale")
        found, trainable = gradients_of(modules, parameters)
        if self._watch.passes and trainable and not found:
            error = RuntimeError(
                "backward has run, but no parameter has a gradient to scale; call scale_gradients "
                "once they have been reduced, and before the optimizer"
            )
            faults.raise_later(error, self._sums.device)
        return [x.to_local() if is_dtensor(x) else x for x in found]

    def _factor(self) -> Tensor:
        return self._sums.new_full((), 1 / self._provisional)

    def _new_watch(self, parameters: list[torch.nn.Parameter]) -> Watch:
        at_step = functools.partial(_refuse_unscaled, self._sums)
        watch = Watch(self, parameters, at_step, self._settled, self._scales_gradients)
        watch.over = self._value is not None
        return watch

    def _check_counting(self, layout: Layout, scored: Scored) -> None:
        """It has no count of its own to compare."""

    def _checksum(self, layout: Layout, scored: Scored) -> Tensor | None:
        if not self._world or layout.token_axes:  # whose ranks share a count, but not their targets
            return None
        return (checksum(scored.targets) % CHECKSUMS).to(self._sums.device)

    def _starts_anew(self, scored: Scored) -> bool:
        return scored.total.requires_grad and self._watch.cleared()

    def _note_loss(self, layout: Layout, scored: Scored) -> None:
        """Counts tell losses of two kinds apart, but not a second one of the same kind."""
        if scored.given is not None:
            self._has_other_terms |= any(
                x is scored.given and k == scored.kind for x, k in self._given
            )
            self._given += ((scored.given, scored.kind),)

    def _note_use(self, use: graph.Use, share: Tensor | None) -> None:
        self._has_other_terms |= use.other_terms
        self._given = ()
        if share is not None:
            self._shares += (share.double(),)


def _refuse_unscaled(sums: Tensor, watch: Watch) -> None:
    if watch.cleared():  # that step was given up
        return
    faults = step_faults()
    # The host knows of an eager backward, and so can raise. A compiled loss shows only in the sums.
    trained = sums[ledger.TRAINED, ledger.COUNTS].any()
    trained = torch.ones((), dtype=torch.bool, device="cpu") if watch.passes else trained
    faults.check("unscaled", trained, trained)
    faults.settle(sums)
