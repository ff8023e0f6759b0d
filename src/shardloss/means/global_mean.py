"""`GlobalMean`."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from shardloss import _private
from shardloss._checks import as_integer, check_floats
from shardloss._private.pipelining import Schedule
from shardloss._records import map_tensors
from shardloss.means import graph, ledger, megatron
from shardloss.means.accumulation import Window, window_for
from shardloss.means.counting import count_micro_batches
from shardloss.means.data_parallel import Group, Model, modules_of
from shardloss.means.step_mean import (
    Counting,
    Scored,
    StepMean,
    close,
    default_device,
    device_of,
    is_one_in,
    size_of,
    step_faults,
)
from shardloss.means.watch import Watch
from shardloss.sharding import collectives, spmd
from shardloss.sharding.layout import Layout, whole, without


class GlobalMean(StepMean):
    """The mean over all micro-batches of a step, on all data ranks. Pass it as `normalizer`.

    Make one for each optimizer step, on every rank: it counts `targets` with one all-reduce. Each
    loss is then its sum over the step's total, times whatever the framework divides it by. So the
    accumulated gradients equal those of one process on the whole batch. A step with no scored
    target gives zero. Ranks that the arguments leave out must hold the same tokens, or it raises.

    Args:
        targets: This rank's targets for the step: a tensor, or one for each micro-batch. None
            counts `token_weight` alone, for losses without targets.
        weight, token_weight, ignore_index: As the loss gets them; `token_weight` is laid out like
            `targets`.
        model: From which to read the data ranks: a model under DDP, FSDP or a Megatron wrapper,
            one that accelerate has prepared, a LightningModule, a DeepSpeed engine, or a list of
            this rank's parts.
        group: The data ranks, as a process group or 1-D mesh. Without `model`, it needs
            `grad_reduction`.
        grad_reduction: ``"mean"`` if gradients are averaged over `group`, ``"sum"`` if added.
        class_dim: For probability targets, as the loss gets it.
        device: Where the losses will be: by default the model's device, or else the targets'.
        schedule: One of `torch.distributed.pipelining`. Every stage then makes this mean, and its
            stages stand for `model`.
        local: This process holds the whole batch, whatever other ranks there are, so nothing is
            sent. With `group`, no rank outside it counts.

    >>> batches = [torch.tensor([0]), torch.tensor([0, 0, -100, 0])]
    >>> mean = shardloss.GlobalMean(batches)
    >>> for target, loss in zip(batches, [5.0, 1.0]):
    ...     _ = shardloss.nll_loss(torch.full((len(target), 1), -loss), target, normalizer=mean)
    >>> mean.value()
    tensor(2.)
    """

    _scales_gradients = False
    _window: Window | None = None
    _tokens_scored = 0

    @spmd.unchecked
    def __init__(
        self,
        targets: Tensor | Iterable[Tensor] | None,
        *,
        weight: Tensor | None = None,
        token_weight: Tensor | Iterable[Tensor] | None = None,
        ignore_index: int = -100,
        model: Model = None,
        group: Group = None,
        grad_reduction: str | None = None,
        class_dim: int | None = None,
        device: torch.device | str | None = None,
        schedule: Schedule | None = None,
        local: bool = False,
    ) -> None:
        ignore_index = as_integer("ignore_index", ignore_index)
        class_dim = None if class_dim is None else as_integer("class_dim", class_dim)
        if weight is not None:
            check_floats("weight", weight)
            weight = whole(weight.detach())
        counting = Counting(ignore_index, weight, token_weight is not None)
        faults, hashed = step_faults(), not local and bool(collectives.world_beyond(()))
        settings = (counting, class_dim, faults, default_device(model, schedule), hashed)
        batches, counting = count_micro_batches(targets, token_weight, *settings)
        sizes, counts = [math.prod(shape) for shape in batches.token_shapes], batches.counts
        wanted = device or device_of(model, schedule) or counts.device
        super().__init__(model, group, grad_reduction, schedule, wanted, local)
        device, from_host = self._sums.device, counts.is_cpu
        self._batches, self._counting = batches, map_tensors(counting, lambda x: x.to(device))
        self._check_apart("targets", batches.axes, ())
        own = counts.sum().view(1)
        checksum = own if batches.checksum is None else batches.checksum
        modules = modules_of(model, schedule)
        if self._is_last_stage:
            megatron.check_even_sizes(modules, sizes, self._axes, device, faults)
        else:
            own, checksum = torch.zeros_like(own), torch.zeros_like(checksum)
        self._total = faults.settle(self._totals(own, faults, checksum, slice(1))[0])
        self._own = own[0].to(device, non_blocking=from_host)
        self._largest = torch.full((), max(sizes), device=device)
        largest = [count for size, count in zip(sizes, counts, strict=True) if size == max(sizes)]
        self._largest_counts = torch.stack(largest).to(device, non_blocking=from_host)
        self._start_watching(model)
        if not isinstance(token_weight if targets is None else targets, Tensor):
            self._window = window_for(modules, len(sizes))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_own": state["_batches"].counts.sum().to(state["_total"]), **state})

    @spmd.unchecked
    def value(self) -> Tensor:
        """The step's exact loss, by one all-reduce. Call it on every rank, after the last loss.

        If several losses shared this object, it is their sum.
        """
        axes = self._world or self._all_axes
        sums = collectives.all_reduce(self._sums.clone(), axes)
        row = _of_the_step(sums * (size_of(self._all_axes) / size_of(axes)), self._total)
        _check_complete(row[ledger.COUNTS].sum(), self._total)
        self._watch.over = True
        if self._window is not None:
            self._window.close()
        return torch.where(self._total == 0, 0, row[ledger.TOTAL] / self._total).to(self._dtype)

    def _check_used(self) -> None:
        """For a caller who knows that the step is over. Until then it may have been made ahead."""
        if self._watch.stepped and not self._watch.passes:  # a compiled loss shows no pass
            _private.tensors.assert_on_device(
                self._sums.any() | (self._own == 0),
                "shardloss: the optimizer took a step, but no loss got that step's mean; pass it "
                "to the loss as normalizer=, which a transformers model takes only after fuse_loss",
            )

    def _factor(self) -> Tensor:
        return torch.where(self._total == 0, 0, self._divisor / self._total)

    def _new_watch(self, parameters: list[torch.nn.Parameter]) -> Watch:
        at_step = functools.partial(_end_step, self._sums, self._own)
        return Watch(self, parameters, at_step, self._settled, self._scales_gradients)

    def _checksum(self, layout: Layout, scored: Scored) -> None:
        return None

    def _starts_anew(self, scored: Scored) -> bool:
        """Until all tokens are scored, a loop may just be moving gradients to its own buffers."""
        shapes = self._batches.token_shapes
        done = self._watch.passes >= len(shapes) and self._tokens_scored >= sum(
            map(math.prod, shapes)
        )
        return scored.total.requires_grad and done and self._watch.cleared()

    def _note_loss(self, layout: Layout, scored: Scored) -> None:
        self._tokens_scored += math.prod(layout.token_shape)

    def _note_use(self, use: graph.Use, share: Tensor | None) -> None:
        if share is not None:
            faults = step_faults()
            faults.check("divided", is_one_in(len(self._batches.token_shapes), share), share)
            faults.settle(share)

    def _check_counting(self, layout: Layout, scored: Scored) -> None:
        counting, count = scored.counting, scored.denominator
        layout.faults.check("none_counted", (self._own.to(count.device) == 0) & (count != 0), count)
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
                differs = ~close(counting.class_weight, theirs)
                layout.faults.check("class_weight", differs, counting.class_weight, theirs)
        # A call as large as the largest micro-batch is no part of one, so it must be one of them.
        whole = self._largest.to(count.device) == math.prod(layout.token_shape)
        known = close(count.double(), self._largest_counts.to(count.device)).any()
        layout.faults.check("count", whole & ~known, count)
        if not torch.compiler.is_compiling():  # there, each new shape would cause a recompile
            self._check_shape(layout.token_shape, counting.ignore_index is not None)
            if self._window is not None and not self._window.begun:  # as in an evaluation
                self._window.close()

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


def _is_complete(seen: Tensor, counted: Tensor) -> Tensor:
    """Each term of a step scores all that was counted, so the losses have seen a multiple of it."""
    rounds = torch.where(counted == 0, 1, seen / counted).round().clamp(min=1)
    return close(seen, rounds * counted)


def _check_complete(seen: Tensor, counted: Tensor) -> None:
    faults = step_faults()
    faults.check("step_count", ~_is_complete(seen, counted), seen, counted)
    faults.settle(seen)


def _of_the_step(sums: Tensor, counted: Tensor) -> Tensor:
    """A loss with no gradient is a metric, unless its micro-batch is missing from the rest."""
    row = ledger.of_the_step(sums)
    complete = _is_complete(row[ledger.COUNTS].sum(), counted)
    return row.where(complete | ~sums[ledger.TRAINED].any(), row + sums[ledger.CONSTANT])


def _end_step(sums: Tensor, counted: Tensor, watch: Watch) -> None:
    """With no loss yet, the mean may have been made ahead, for the next step."""
    seen = _of_the_step(sums, counted)[ledger.COUNTS].sum()
    watch.over = watch.passes > 0
    _check_complete(seen, counted.where(sums[ledger.TRAINED, ledger.COUNTS].any(), seen))


def _check_both(name: str, in_loss: bool, in_mean: bool) -> None:
    if in_loss != in_mean:
        given, missing = (
            ("the loss", "the GlobalMean") if in_loss else ("the GlobalMean", "the loss")
        )
        raise ValueError(f"{name} was given to {given} but not to {missing}; pass the same to both")
