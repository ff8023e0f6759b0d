"""What `GlobalMean` and `DeferredMean` share: a mean over all of an optimizer step."""

import abc
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardloss import _private
from shardloss._checks import is_dtensor
from shardloss._ops import define
from shardloss.means.data_parallel import Model, modules_of, read_data_ranks
from shardloss.sharding.collectives import Axes, Axis, axes_of_group, usable_device
from shardloss.sharding.layout import Layout


class Counting(NamedTuple):
    """The arguments by which a loss decided what each token counts for."""

    ignore_index: int | None  # None without class indices
    class_weight: Tensor | None
    token_weighted: bool


def _record(sums: Tensor, total: Tensor, count: Tensor) -> None:
    # A checkpoint runs the loss again in backward, and a pipeline once before its first step.
    if not (_private.in_backward() or _private.pipeline_is_inferring_shapes()):
        sums += torch.stack([total, count])


_record_op = define("record_loss_", _record, lambda *_: None, results=0)


class StepMean(abc.ABC):
    """A `normalizer` that adds up the losses it is given."""

    # Pickles of the first release lack these.
    _stage_axes: Axes = ()
    _is_last_stage = True
    _schedule: Any = None
    _scored_before = 0  # micro-batches of the schedule's step, at the last loss
    _read_loss_divisor: Callable[[], float] | None = None
    _loss_divisor = 1.0

    def __init__(
        self, model: Model, group: Any, grad_reduction: str | None, schedule: Any, device: Any
    ) -> None:
        ranks = read_data_ranks(model, group, grad_reduction, schedule)
        self._axes, self._divisor, self._read_loss_divisor, stages = ranks
        self._schedule = schedule
        if stages is not None:
            self._stage_axes = axes_of_group(stages)
            self._is_last_stage = (
                stages.rank() == stages.size() - 1
                if schedule is None
                else any(stage.is_last for stage in _private.pipeline_stages(schedule))
            )
        device = usable_device(self._all_axes, torch.device(device))
        self._sums = torch.zeros(2, dtype=torch.float64, device=device)  # of losses, and of counts
        self._dtype = torch.float32

    @property
    def _all_axes(self) -> Axes:
        return (*self._axes, *self._stage_axes)

    def _finish(self, layout: Layout, counting: Counting, total: Tensor, count: Tensor) -> Tensor:
        """The loss to return, for a call's sum of losses and its own denominator."""
        self._check_apart("input", layout.token_axes, layout.classes.axes)
        self._check_counting(layout, counting, count.detach())
        # Raise before recording, so that bad input changes nothing.
        factor = self._factor()
        if self._schedule is not None or self._read_loss_divisor is not None:
            factor = factor * self._divided_later()
        loss = layout.replicated_result(total * factor.to(total, non_blocking=factor.is_cpu))
        _record_op(self._sums, *(x.detach().to(self._sums.device) for x in (total, count)))
        if self._dtype != total.dtype:
            self._dtype = total.dtype
        return loss

    def _divided_later(self) -> float:
        """What a schedule or an engine will divide this loss, or its gradients, by."""
        # A checkpoint's second run is outside the framework's call, and must get the same.
        if self._read_loss_divisor is not None and not _private.in_backward():
            self._loss_divisor = self._read_loss_divisor()
        if self._schedule is None or not self._schedule.scale_grads:
            return self._loss_divisor
        return self._loss_divisor * self._micro_batches()

    def _micro_batches(self) -> int:
        count = _private.pipeline_micro_batches(self._schedule)
        if not torch.compiler.is_compiling() and torch.is_grad_enabled():
            scored = _private.pipeline_progress(self._schedule)
            if scored < self._scored_before and not _private.in_backward():
                raise RuntimeError(
                    "with scale_grads=True, each schedule.step() divides the earlier steps' "
                    "gradients again; to accumulate over several, build it with scale_grads=False"
                )
            self._scored_before = scored
        return count

    @abc.abstractmethod
    def _factor(self) -> Tensor: ...

    @abc.abstractmethod
    def _check_counting(self, layout: Layout, counting: Counting, count: Tensor) -> None: ...

    def _check_apart(
        self, name: str, token_axes: Sequence[Axis], class_axes: Sequence[Axis]
    ) -> None:
        # Copies of a count cancel against a divisor that includes them too.
        averaged = self._axes and self._divisor == math.prod([data.ranks for data in self._axes])
        for data in self._axes:
            for axis in (*token_axes, *(() if averaged else class_axes)):
                if len(set(axis.members) & set(data.members)) > 1:
                    raise ValueError(
                        f"{type(self).__name__} spans ranks {data.members}, but {name} is already "
                        f"split over {axis.members}, so tokens would count twice; give it only the "
                        "ranks that call the loss on other tokens, or no group"
                    )


def device_of(model: Model, schedule: Any) -> torch.device | None:
    """Where the model computes; with FSDP's CPU offload that is not where its parameters lie."""
    for module in modules_of(model, schedule):
        if isinstance(device := getattr(module, "compute_device", None), torch.device):  # FSDP1's
            return device
        for parameter in module.parameters():
            if is_dtensor(parameter):
                return torch.device(parameter.device_mesh.device_type)  # type: ignore[attr-defined]
            return parameter.device
    return None


def default_device(model: Model, schedule: Any) -> torch.device:
    found = device_of(model, schedule)
    return found or torch.accelerator.current_accelerator(True) or torch.device("cpu")
