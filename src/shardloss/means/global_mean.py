"""`GlobalMean`."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from shardloss._checks import as_integer, check_floats
from shardloss.means.counting import count_micro_batches
from shardloss.means.data_parallel import Model
from shardloss.means.step_mean import Counting, StepMean, default_device, device_of
from shardloss.sharding import collectives, spmd
from shardloss.sharding.faults import Faults
from shardloss.sharding.layout import Layout, whole, without

# Losses add up their counts in float32.
_COUNT_TOLERANCE = 1e-5


class GlobalMean(StepMean):
    """The mean over all micro-batches of a step, on all data ranks. Pass it as `normalizer`.

    Make one for each optimizer step, on every rank: it counts `targets` with one all-reduce. Each
    loss is then ``k * local_sum / total``, where ``k`` is what the framework divides it by.
    So the accumulated gradients equal those of one process on the whole batch. Do not divide the
    loss again. A step with no scored target gives zero.

    Args:
        targets: This rank's targets for the step: a tensor, or one for each micro-batch. None
            counts `token_weight` alone, for losses without targets.
        weight, token_weight, ignore_index: As the loss gets them; `token_weight` is laid out like
            `targets`.
        model: From which to read the group and ``k``: a model under DDP, FSDP or Megatron's DDP, a
            DeepSpeed engine, or a list of this rank's parts.
        group: The data ranks, as a process group or 1-D mesh. Without `model`, it needs
            `grad_reduction`.
        grad_reduction: ``"mean"`` if gradients are averaged over `group`, ``"sum"`` if added.
        class_dim: For probability targets, as the loss gets it.
        device: Where the losses will be: by default the model's device, or else the targets'.
        schedule: One of `torch.distributed.pipelining`. Every stage then makes this mean, and its
            stages stand for `model`.

    >>> batches = [torch.tensor([0]), torch.tensor([0, 0, -100, 0])]
    >>> mean = shardloss.GlobalMean(batches)
    >>> for target, loss in zip(batches, [5.0, 1.0]):
    ...     _ = shardloss.nll_loss(torch.full((len(target), 1), -loss), target, normalizer=mean)
    >>> mean.value()
    tensor(2.)
    """

    @spmd.unchecked
    def __init__(
        self,
        targets: Tensor | Iterable[Tensor] | None,
        *,
        weight: Tensor | None = None,
        token_weight: Tensor | Iterable[Tensor] | None = None,
        ignore_index: int = -100,
        model: Model = None,
        group: Any = None,
        grad_reduction: str | None = None,
        class_dim: int | None = None,
        device: torch.device | str | None = None,
        schedule: Any = None,
    ) -> None:
        ignore_index = as_integer("ignore_index", ignore_index)
        class_dim = None if class_dim is None else as_integer("class_dim", class_dim)
        if weight is not None:
            check_floats("weight", weight)
            weight = whole(weight.detach())
        self._counting = Counting(ignore_index, weight, token_weight is not None)
        faults = Faults()
        settings = (self._counting, class_dim, faults, default_device(model, schedule))
        self._batches = batches = count_micro_batches(targets, token_weight, *settings)
        sizes, counts = [math.prod(shape) for shape in batches.token_shapes], batches.counts
        wanted = device or device_of(model, schedule) or counts.device
        super().__init__(model, group, grad_reduction, schedule, wanted)
        device, from_host = self._sums.device, counts.is_cpu
        self._check_apart("targets", batches.axes, ())
        counted = counts if self._is_last_stage else counts[:0]
        message = torch.cat([faults.to_send(counts.device), counted.sum().view(1)])
        message = collectives.all_reduce(message.to(device, non_blocking=from_host), self._all_axes)
        faults.record = message[:-1]
        self._total = faults.settle(message[-1])
        self._largest = torch.full((), max(sizes), device=device)
        largest = [count for size, count in zip(sizes, counts, strict=True) if size == max(sizes)]
        self._largest_counts = torch.stack(largest).to(device, non_blocking=from_host)

    @spmd.unchecked
    def value(self) -> Tensor:
        """The step's exact loss, by one all-reduce. Call it on every rank, after the last loss.

        If several losses shared this object, it is their sum.
        """
        total, seen = collectives.all_reduce(self._sums.clone(), self._all_axes)
        rounds = torch.where(self._total == 0, 1, seen / self._total).round().clamp(min=1)
        faults = Faults()
        faults.check("step_count", ~_close(seen, rounds * self._total), seen, self._total)
        return faults.settle(torch.where(self._total == 0, 0, total / self._total).to(self._dtype))

    def _factor(self) -> Tensor:
        return torch.where(self._total == 0, 0, self._divisor / self._total)

    def _check_counting(self, layout: Layout, counting: Counting, count: Tensor) -> None:
        mine = self._counting
        if counting.ignore_index is not None:
            if counting.ignore_index != mine.ignore_index:
                raise ValueError(
                    f"ignore_index is {counting.ignore_index}, but the GlobalMean counted with "
                    f"{mine.ignore_index}; pass the same to both"
                )
            _check_both("weight", counting.class_weight is not None, mine.class_weight is not None)
            _check_both("token_weight", counting.token_weighted, mine.token_weighted)
            if counting.class_weight is not None and mine.class_weight is not None:
                theirs = mine.class_weight.to(counting.class_weight)
                if theirs.shape != counting.class_weight.shape:
                    raise ValueError(
                        f"weight has shape {tuple(counting.class_weight.shape)}, but the "
                        f"GlobalMean's has {tuple(theirs.shape)}; pass the same to both"
                    )
                differs = ~_close(counting.class_weight, theirs)
                layout.faults.check("class_weight", differs, counting.class_weight, theirs)
        # A call as large as the largest micro-batch is no part of one, so it must be one of them.
        whole = self._largest.to(count.device) == math.prod(layout.token_shape)
        known = _close(count.double(), self._largest_counts.to(count.device)).any()
        layout.faults.check("count", whole & ~known, count)
        if not torch.compiler.is_compiling():  # there, each new shape would cause a recompile
            self._check_shape(layout.token_shape, counting.ignore_index is not None)

    def _check_shape(self, shape: tuple[int, ...], one_index_a_token: bool) -> None:
        """Other shapes may be parts of what was counted, but these two are slips."""
        if shape in self._batches.token_shapes:
            return
        if (
            len(shape) > 1
            and shape[-1] > 1
            and (*shape[:-1], shape[-1] + 1) in self._batches.token_shapes
        ):
            raise ValueError(
                f"target has shape {shape}, one position shorter than the GlobalMean's; "
                "shift the labels before they are counted, as shift_labels does"
            )
        for given in () if one_index_a_token else self._batches.given_shapes:
            if any(without(given, dim) == shape for dim in range(1, len(given))):
                raise ValueError(
                    f"the loss has tokens of shape {shape}, but the GlobalMean read targets of "
                    f"shape {given} otherwise; give it class_dim= for probabilities, or for K "
                    "targets a token count a mask: GlobalMean(None, token_weight=mask)"
                )


def _close(a: Tensor, b: Tensor) -> Tensor:
    return torch.isclose(a, b, rtol=_COUNT_TOLERANCE, atol=0)


def _check_both(name: str, in_loss: bool, in_mean: bool) -> None:
    if in_loss != in_mean:
        given, missing = (
            ("the loss", "the GlobalMean") if in_loss else ("the GlobalMean", "the loss")
        )
        raise ValueError(f"{name} was given to {given} but not to {missing}; pass the same to both")
