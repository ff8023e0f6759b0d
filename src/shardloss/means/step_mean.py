"""What `GlobalMean` and `DeferredMean` share: a mean over all of an optimizer step."""

import abc
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from shardloss import _frames, _private
from shardloss._checks import is_dtensor
from shardloss._private.pipelining import Schedule
from shardloss._records import present
from shardloss.kernels.token_contract import RECORD_SIZE
from shardloss.means import graph, ledger, loops, megatron
from shardloss.means.data_parallel import Group, Model, modules_of, read_data_ranks, stages_of
from shardloss.means.watch import Watch
from shardloss.sharding import collectives
from shardloss.sharding.collectives import Axes, Axis, axes_of_group, usable_device
from shardloss.sharding.faults import Faults
from shardloss.sharding.layout import Layout

COUNT_TOLERANCE = 1e-5  # losses add up their counts in float32
CHECKSUMS = 2**30  # so few that float64 adds those of all ranks exactly
_MARK = "shardloss mean"  # in the metadata of a loss's node

_clock = itertools.count()
# For each loop that is in the middle of a step, the time and watch of its latest backward.
_in_mid_step: weakref.WeakKeyDictionary[object, tuple[int, Watch]] = weakref.WeakKeyDictionary()


class Counting(NamedTuple):
    """The arguments by which a loss decided what each token counts for. Pickles name this class."""

    ignore_index: int | None  # None without class indices
    class_weight: Tensor | None
    token_weighted: bool


class Scored(NamedTuple):
    """What one loss gives its mean."""

    total: Tensor  # of its tokens' losses
    denominator: Tensor  # of its own mean
    counting: Counting
    kind: str  # one of `ledger.KINDS`
    targets: Tensor  # integers that tell this rank's tokens from others
    given: object  # the caller's own target, or else token_weight


class StepMean(abc.ABC):
    """A `normalizer` that adds up the losses it is given."""

    _scales_gradients: ClassVar[bool]  # all of them, after the last backward
    # What pickles of earlier releases lack.
    _stage_axes: Axes = ()
    _world: Axes = ()  # if there are ranks besides, which must hold copies of the same tokens
    _is_last_stage = True
    _schedule: Schedule | None = None
    _scored_before = 0  # micro-batches of the schedule's step, at the last loss
    _read_loss_divisor: Callable[[], float] | None = None
    _loss_divisor = 1.0
    _settled = False  # as in `Watch`
    # No pickle has these.
    _watch: Watch
    _use: tuple[int, graph.Use] | None = None  # by the backward pass with this id

    def __init__(
        self,
        model: Model,
        group: Group,
        grad_reduction: str | None,
        schedule: Schedule | None,
        device: torch.device | str,
        local: bool,
    ) -> None:
        ranks = read_data_ranks(model, group, grad_reduction, schedule, local)
        megatron.check_attached_losses(modules_of(model, schedule), self._scales_gradients)
        self._axes, self._divisor, self._settled = ranks.axes, ranks.divisor, ranks.settled
        self._read_loss_divisor, self._schedule = ranks.loss_divisor, schedule
        if (stages := ranks.stages) is not None:
            self._stage_axes = axes_of_group(stages)
            self._is_last_stage = (
                stages.rank() == stages.size() - 1
                if schedule is None
                else any(stage.is_last for stage in stages_of(schedule))
            )
        self._world = () if local else collectives.world_beyond(self._all_axes)
        self._sums = ledger.empty(usable_device((*self._all_axes, *self._world), device))
        self._dtype = torch.float32

    def _start_watching(self, model: Model) -> None:
        """The last step of making a mean, or of loading one."""
        parameters = [x for part in modules_of(model, self._schedule) for x in part.parameters()]
        self._made_at, self._watch = next(_clock), self._new_watch(parameters)

    def __getstate__(self) -> dict[str, object]:
        return {k: x for k, x in vars(self).items() if k not in ("_watch", "_use", "_window")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _sums=ledger.upgraded(state["_sums"]))
        self._start_watching(None)

    @property
    def _all_axes(self) -> Axes:
        return (*self._axes, *self._stage_axes)

    def _finish(self, layout: Layout, scored: Scored) -> Tensor:
        """The loss to return, for a call's sum of losses and its own denominator."""
        eager = not torch.compiler.is_compiling()
        again = eager and _private.autograd.in_backward()  # as a checkpoint runs it
        if not again and (self._watch.over or (eager and self._starts_anew(scored))):
            raise RuntimeError(
                f"this {type(self).__name__} has finished its step; make a new one for each "
                "optimizer step and each pass over its batch, and call value() after the last loss"
            )
        self._check_apart("input", layout.token_axes, layout.classes.axes)
        self._check_counting(layout, scored)
        total, factor, expected = scored.total, self._factor(), self._divided_later()
        factor = factor if expected == 1 else factor * expected
        loss = total * factor.to(total, non_blocking=factor.is_cpu)
        if loss.requires_grad and not eager:
            loss = loops.corrected_in_graph(loss, expected)
        # Raise before recording, so that bad input changes nothing.
        result = layout.replicated_result(loss)
        unseen_stages = bool(self._world) and self._schedule is None
        own, count = (x.detach().to(self._sums.device) for x in (total, scored.denominator))
        kind, checksum = ledger.KINDS.index(scored.kind), self._checksum(layout, scored)
        ledger.record(self._sums, own, count, checksum, kind, ledger.row_for(loss), unseen_stages)
        if self._dtype != total.dtype:
            self._dtype = total.dtype
        if eager and loss.grad_fn is not None and not _frames.pipeline_is_inferring_shapes():
            self._follow(loss, expected, scored.kind)
            if not again:
                self._note_loss(layout, scored)
        return result

    def _follow(self, loss: Tensor, expected: float, kind: str) -> None:
        node = present(loss.grad_fn)
        if not self._watch.knows_parameters and not self._watch.passes:
            self._watch.add_parameter(graph.first_parameter(node))
        _private.autograd.metadata_of(node)[_MARK] = self._made_at
        in_megatron = megatron.follow(loss)
        loss.register_hook(functools.partial(self._in_backward, expected, kind, in_megatron))

    def _in_backward(
        self, expected: float, kind: str, in_megatron: bool, gradient: Tensor | None
    ) -> Tensor | None:
        if gradient is None:
            return None
        running = loops.running_loops()
        for loop in running:
            self._check_whole_step(loop)
        factor = loops.correction(running, expected)
        if not _private.functorch.is_batched(gradient):
            # Distillation is often multiplied by its temperature's square, which may well be 4.
            correction = 1 if kind == "distillation" else factor
            self._check_use(running, gradient, correction, in_megatron)
        self._watch.note_backward()
        return None if factor == 1 else gradient * factor

    def _check_use(
        self, running: list[loops.Loop], gradient: Tensor, correction: float, in_megatron: bool
    ) -> None:
        """A caller who allows for the micro-batches too would have them count twice."""
        if (
            self._use is None or self._use[0] != _private.autograd.backward_id()
        ):  # once for all its losses
            self._use = (
                _private.autograd.backward_id(),
                graph.use_of(_frames.backward_roots(), self._is_own),
            )
        use, scalers = self._use[1], sum(loop.scaler is not None for loop in running)
        if correction > 1 and use.multiplications > scalers and not use.other_terms:
            faults, share = step_faults(), loops.callers_share(running, gradient)
            faults.check("multiplied", close(share, torch.full_like(share, correction)), share)
            faults.settle(share)
        divided = use.divisions > sum(loop.in_graph for loop in running)
        # The divisions of Megatron and of DeepSpeed's own loop are not in sight.
        divided = divided and self._read_loss_divisor is None and not in_megatron
        self._note_use(use, loops.callers_share(running, gradient) if divided else None)

    def _is_own(self, node: torch.autograd.graph.Node) -> bool:
        return bool(_private.autograd.metadata_of(node).get(_MARK) == self._made_at)

    def _check_whole_step(self, loop: loops.Loop) -> None:
        if loop.ends_step is None:
            return
        time, watch = _in_mid_step.pop(loop.owner, (math.inf, self._watch))
        if time < self._made_at and not watch.cleared():
            raise RuntimeError(
                f"this {type(self).__name__} was made in the middle of an optimizer step, so the "
                "step would be a sum of its micro-batches' means; make one mean for all of them, "
                "before the first"
            )
        if not loop.ends_step:
            _in_mid_step[loop.owner] = next(_clock), self._watch

    def _divided_later(self) -> float:
        """What a schedule or an engine is expected to divide this loss, or its gradients, by."""
        eager = not torch.compiler.is_compiling()
        # A checkpoint's second run is outside the framework's call, and must get the same.
        # Megatron's schedules also run models that have none of its wrappers.
        read = self._read_loss_divisor or (megatron.loss_divisor if eager else None)
        if read is not None and not _private.autograd.in_backward():
            self._loss_divisor = read()
        if eager and torch.is_grad_enabled() and not _private.autograd.in_backward():
            self._check_one_run(_frames.running_schedule())
        if self._schedule is None or not self._schedule.scale_grads:
            return self._loss_divisor
        return self._loss_divisor * _private.pipelining.micro_batches(self._schedule)

    def _check_one_run(self, schedule: Schedule | None) -> None:
        if schedule is not None and schedule.scale_grads:
            scored = _private.pipelining.progress(schedule)
            if scored < self._scored_before:
                raise RuntimeError(
                    "with scale_grads=True, each schedule.step() divides the earlier steps' "
                    "gradients again; to accumulate over several, build it with scale_grads=False"
                )
            self._scored_before = scored

    def _totals(self, values: Tensor, faults: Faults, checksum: Tensor, counts: slice) -> Tensor:
        """`values` summed over the step's ranks, once all others are seen to hold copies of them.

        Copies have the same `checksum`, and the same `counts` among their values.
        """
        parts = [faults.to_send(values.device), values, *[checksum.view(1)] * bool(self._world)]
        message = torch.cat(parts).to(self._sums.device, non_blocking=values.is_cpu)
        message = collectives.all_reduce(message, self._all_axes)
        if not self._world:
            faults.record = message[:RECORD_SIZE]
            return message[RECORD_SIZE:]
        message[-1] %= CHECKSUMS
        everyone, ranks = collectives.all_reduce(message, self._world), self._world[0].ranks
        faults.record = message[:RECORD_SIZE]
        faults.receive(everyone[:RECORD_SIZE])
        own, mean = message[RECORD_SIZE:-1], everyone[RECORD_SIZE:-1] / ranks
        differs = ~close(own[counts], mean[counts]).all() | (everyone[-1] != message[-1] * ranks)
        faults.check("left_over", differs, self._sums.new_full((), size_of(self._all_axes)), ranks)
        return mean

    @abc.abstractmethod
    def _factor(self) -> Tensor: ...

    @abc.abstractmethod
    def _new_watch(self, parameters: list[torch.nn.Parameter]) -> Watch: ...

    @abc.abstractmethod
    def _check_counting(self, layout: Layout, scored: Scored) -> None: ...

    @abc.abstractmethod
    def _checksum(self, layout: Layout, scored: Scored) -> Tensor | None:
        """Of a loss's tokens, if they have not been compared with other ranks' ahead."""

    # The rest see eager code alone.

    @abc.abstractmethod
    def _starts_anew(self, scored: Scored) -> bool:
        """Whether this loss belongs to a later step, though no optimizer has said so."""

    @abc.abstractmethod
    def _note_loss(self, layout: Layout, scored: Scored) -> None:
        """For a loss with a gradient."""

    @abc.abstractmethod
    def _note_use(self, use: graph.Use, share: Tensor | None) -> None:
        """In backward. `share` is the loss's gradient, if the caller has divided the loss."""

    def _check_apart(
        self, name: str, token_axes: Sequence[Axis], class_axes: Sequence[Axis]
    ) -> None:
        # Copies of a count cancel against a divisor that includes them too.
        averaged = self._axes and self._divisor == size_of(self._axes)
        for data in self._axes:
            for axis in (*token_axes, *(() if averaged else class_axes)):
                if len(set(axis.members) & set(data.members)) > 1:
                    raise ValueError(
                        f"{type(self).__name__} spans ranks {data.members}, but {name} is already "
                        f"split over {axis.members}, so tokens would count twice; give it only the "
                        "ranks that call the loss on other tokens, or no group"
                    )


def is_a_step_means_loss(node: torch.autograd.graph.Node) -> bool:
    return _MARK in _private.autograd.metadata_of(node)


def step_faults() -> Faults:
    return Faults(
        assertion="shardloss: a step's mean left out ranks with other tokens (pass model=, group= "
        "or local=True), counted other targets than were scored, or its gradients were rescaled, "
        "added to, clipped early or not scaled; run the step on the CPU for the details"
    )


def size_of(axes: Axes) -> int:
    return math.prod([axis.ranks for axis in axes])


def close(a: Tensor, b: Tensor) -> Tensor:
    return torch.isclose(a, b, rtol=COUNT_TOLERANCE, atol=0)


def is_one_in(parts: int, share: Tensor) -> Tensor:
    return close(share * parts, torch.ones_like(share)) & (parts > 1)


def device_of(model: Model, schedule: object) -> torch.device | None:
    """Where the model computes; with FSDP's CPU offload that is not where its parameters lie."""
    for module in modules_of(model, schedule):
        if isinstance(device := getattr(module, "compute_device", None), torch.device):  # FSDP1's
            return device
        for parameter in module.parameters():
            if is_dtensor(parameter):
                return torch.device(parameter.device_mesh.device_type)
            return parameter.device
    return None


def default_device(model: Model, schedule: object) -> torch.device:
    return device_of(model, schedule) or _accelerator_or_cpu()


@functools.cache  # with Lightning imported, torch loads NVML anew for each question
def _accelerator_or_cpu() -> torch.device:
    return torch.accelerator.current_accelerator(True) or torch.device("cpu")
