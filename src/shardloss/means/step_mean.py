"""What `GlobalMean` and `DeferredMean` share: a mean over all of an optimizer step."""

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardloss import _private
from shardloss._checks import is_dtensor
from shardloss._ops import define
from shardloss.means.data_parallel import read_data_ranks
from shardloss.sharding.collectives import Axis, usable_device
from shardloss.sharding.layout import Layout


class Counting(NamedTuple):
    """The arguments by which a loss decided what each token counts for."""

    ignore_index: int | None  # None without class indices
    class_weight: Tensor | None
    token_weighted: bool


def _record(sums: Tensor, total: Tensor, count: Tensor) -> None:
    if not _private.in_backward():  # else checkpointing is running the loss again
        sums += torch.stack([total, count])


_record_op = define("record_loss_", _record, lambda *_: None, results=0)


class StepMean(abc.ABC):
    """A `normalizer` that adds up the losses it is given."""

    def __init__(
        self, model: nn.Module | None, group: Any, grad_reduction: str | None, device: torch.device
    ) -> None:
        self._axes, self._divisor = read_data_ranks(model, group, grad_reduction)
        device = usable_device(self._axes, device)
        self._sums = torch.zeros(2, dtype=torch.float64, device=device)  # of losses, and of counts
        self._dtype = torch.float32

    def _finish(self, layout: Layout, counting: Counting, total: Tensor, count: Tensor) -> Tensor:
        """The loss to return, for a call's sum of losses and its own denominator."""
        self._check_apart("input", layout.token_axes, layout.classes.axes)
        self._check_counting(layout, counting, count.detach())
        # Raise before recording, so that bad input changes nothing.
        factor = self._factor()
        loss = layout.replicated_result(total * factor.to(total, non_blocking=factor.is_cpu))
        _record_op(self._sums, *(x.detach().to(self._sums.device) for x in (total, count)))
        if self._dtype != total.dtype:
            self._dtype = total.dtype
        return loss

    @abc.abstractmethod
    def _factor(self) -> Tensor: ...

    @abc.abstractmethod
    def _check_counting(self, layout: Layout, counting: Counting, count: Tensor) -> None: ...

    def _check_apart(
        self, name: str, token_axes: Sequence[Axis], class_axes: Sequence[Axis]
    ) -> None:
        for data in self._axes:
            # Copies of a count cancel against a divisor that includes them too.
            averaged = self._divisor == data.ranks
            for axis in (*token_axes, *(() if averaged else class_axes)):
                if len(set(axis.members) & set(data.members)) > 1:
                    raise ValueError(
                        f"{type(self).__name__} spans ranks {data.members}, but {name} is already "
                        f"split over {axis.members}, so tokens would count twice; give it only the "
                        "ranks that call the loss on other tokens, or no group"
                    )


def device_of(model: nn.Module | None) -> torch.device | None:
    """Where the model computes; with FSDP's CPU offload that is not where its parameters lie."""
    if isinstance(model, nn.Module):
        for parameter in model.parameters():
            if is_dtensor(parameter):
                return torch.device(parameter.device_mesh.device_type)  # type: ignore[attr-defined]
            return parameter.device
    return None


def default_device(model: nn.Module | None) -> torch.device:
    return device_of(model) or torch.accelerator.current_accelerator(True) or torch.device("cpu")
