"""Gives a MoE model the balance loss of the whole step, in place of each micro-batch's own.

That loss is the product of the experts' load and their mean probability. The load has no gradient,
so once it is known, each micro-batch adds a part that does not depend on the others.
"""

import collections
import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import NamedTuple

import torch
import transformers
from accelerate.utils import send_to_device
from torch import Tensor, nn

from shardloss.integrations.transformers.repeats import RealPart
from shardloss.integrations.transformers.scoring import Scoring
from shardloss.integrations.transformers.swapping import swapped
from shardloss.integrations.transformers.task import LABELS
from shardloss.kernels.contract import compute_dtype
from shardloss.means.step_mean import size_of
from shardloss.means.weighing import ratio
from shardloss.sharding import collectives

OWN = 'pass balance_loss="micro_batch" for each micro-batch\'s own balance loss'
_FUNCTION = "load_balancing_loss_func"  # in the model's module
_NOISE = 0.02  # the share of assignments that rounding may move from one forward to the next

_Function = Callable[..., Tensor]


class Routing(NamedTuple):
    """Sums over the tokens of all layers, without padding."""

    assigned: Tensor  # [experts]
    probs: Tensor  # [experts]
    tokens: Tensor

    def loss(self, step: "Routing") -> Tensor:
        """This part of `step`'s loss, in transformers' normalisation."""
        return len(self.probs) * ratio((step.assigned * self.probs).sum(), step.tokens**2)


def routing_of(
    logits: Sequence[Tensor], experts: int, top_k: int = 2, mask: Tensor | None = None
) -> Routing:
    device = logits[0].device
    weights = torch.ones(len(logits[0]), device=device) if mask is None else mask.flatten()
    weights = weights.to(device, torch.float64)
    assigned, probs = weights.new_zeros(experts), weights.new_zeros(experts)
    for layer in logits:
        each = layer.to(device).softmax(-1)
        assigned.index_add_(0, each.topk(top_k).indices.flatten(), weights.repeat_interleave(top_k))
        wide = compute_dtype(each.dtype)
        probs = probs + (each.to(wide) * weights.to(wide)[:, None]).sum(0)
    return Routing(assigned, probs, weights.sum() * len(logits))


class StepBalance:
    def __init__(self, scoring: Scoring, is_on: bool) -> None:
        self._scoring, self._is_on, self._world = scoring, is_on, collectives.world_beyond(())
        self._stand_ins: dict[
            ModuleType, _Function
        ] = {}  # kept, or a compiled model would recompile
        self._weight: Tensor | float = 1.0
        self._shares: list[Tensor] = []  # of the present micro-batch, until its backward
        self._is_filler = False
        self._ahead: list[Routing] | None = None  # while the step is being counted
        self.begin_step(())

    def begin_step(self, parts: Sequence[RealPart]) -> None:
        self._parts, self._has_begun = max(len(parts), 1), False
        self._step: Routing | None = None  # a rank's average, once it is known
        self._seen: list[Tensor] = []  # the assignments of the step's own forwards
        self._random_states: collections.deque[list[Tensor]] = collections.deque()

    @contextlib.contextmanager
    def around(self, model: nn.Module, parts: Sequence[RealPart]) -> Iterator[None]:
        """The first of `parts`, which are those that the step has left."""
        is_split = self._parts > 1 or self._scoring.data_ranks > 1
        homes = _homes(self._scoring.task.model) if self._is_on and is_split else []
        with contextlib.ExitStack() as stack:
            for home in homes:
                ours = functools.partial(self._loss, getattr(home, _FUNCTION))
                stack.enter_context(
                    swapped(home, **{_FUNCTION: self._stand_ins.setdefault(home, ours)})
                )
            if homes and not self._has_begun and parts[1:] and self._is_asked_for(parts[0]):
                self._count(model, parts)
            self._has_begun, self._is_filler, self._shares = True, parts[0].is_filler, []
            if self._random_states:
                self._set_random_state(self._random_states.popleft())
            yield

    def with_weight(self, loss: Tensor, weight: Tensor | float) -> Tensor:
        """For the micro-batch's `loss`, which has been multiplied by `weight`."""
        self._weight, shares, self._shares = weight, self._shares, []
        if shares and isinstance(weight, Tensor):  # with no label, the model's loss is dropped
            lost = (
                torch.stack(shares).sum() * (weight == 0) * _coefficient(self._scoring.task.model)
            )
            return loss + lost.to(loss.device, compute_dtype(loss.dtype))
        return loss

    def check(self, is_corrected: bool) -> None:
        """On every rank, before the step's last backward."""
        if self._step is None or self._parts == 1 or not self._seen:
            return
        seen = self._average(torch.stack(self._seen).sum(0))
        moved = (seen - self._step.assigned).abs().sum() > _NOISE * self._step.assigned.sum()
        if is_corrected or moved:
            raise ValueError(
                "the step has run the model on other inputs or labels than its batches hold, so "
                f"its experts' load was not known ahead; make them in the collator, or {OWN}"
            )

    def _is_asked_for(self, part: RealPart) -> bool:
        config = self._scoring.task.model.config.get_text_config()
        usual = getattr(config, "output_router_logits", False)
        return isinstance(part.batch, Mapping) and bool(
            part.batch.get("output_router_logits", usual)
        )

    def _count(self, model: nn.Module, parts: Sequence[RealPart]) -> None:
        """One more forward for each micro-batch, without gradients or the head."""
        parameters = inspect.signature(self._scoring.task.model.forward).parameters
        options = {"logits_to_keep": 1, "use_cache": False}
        options = {name: x for name, x in options.items() if name in parameters}
        found: list[Routing] = []
        with torch.no_grad(), swapped(self, _ahead=found):
            for part in parts:
                assert isinstance(part.batch, Mapping)
                inputs = {name: x for name, x in part.batch.items() if name not in LABELS}
                self._random_states.append(self._random_state())
                self._is_filler = part.is_filler
                model.train()(**send_to_device(inputs, self._scoring.trainer.args.device) | options)
        self._step = self._average_of(found) if found else None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _loss(self, stock: _Function, *args: object, **kwargs: object) -> Tensor:
        """The whole step's value, with this micro-batch's part of its gradient."""
        given = inspect.signature(stock).bind(*args, **kwargs).args
        trains = isinstance(given[0], tuple) and any(x.requires_grad for x in given[0])
        if self._ahead is None and not trains:  # a teacher's, say
            return stock(*args, **kwargs)
        _check_function(stock)
        own = routing_of(*given)
        own = Routing(*(x * 0 for x in own)) if self._is_filler else own
        if self._ahead is not None:
            self._ahead.append(own)
            return own.loss(own)
        if self._parts == 1:
            self._step = self._average_of([own])
        elif self._step is None:
            raise ValueError(
                "the model was asked for its balance loss inside compute_loss, too late to count "
                f"the step's load; set output_router_logits in its config, or {OWN}"
            )
        self._seen.append(own.assigned)
        self._shares.append(share := own.loss(self._step))
        change = share - share.detach()
        if change.requires_grad:  # it has its own weight, and must not get the labels' too
            change.register_hook(lambda x: ratio(x, torch.as_tensor(self._weight).to(x)))
        return (self._step.loss(self._step) + change).float()

    def _average_of(self, parts: Sequence[Routing]) -> Routing:
        sums = torch.stack([torch.cat([*x[:2], x.tokens.view(1)]) for x in parts]).sum(0)
        assigned, probs, tokens = self._average(sums.detach()).split(len(parts[0].assigned))
        return Routing(assigned, probs, tokens[0])

    def _average(self, values: Tensor) -> Tensor:
        return collectives.all_reduce(values, self._world) / size_of(self._world)

    def _random_state(self) -> list[Tensor]:
        device = self._scoring.trainer.args.device
        others = (
            [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
        )
        return [torch.get_rng_state(), *others]

    def _set_random_state(self, states: list[Tensor]) -> None:
        device = self._scoring.trainer.args.device
        torch.set_rng_state(states[0])
        for state in states[1:]:
            torch.get_device_module(device).set_rng_state(state, device)


def _homes(model: transformers.PreTrainedModel) -> list[ModuleType]:
    """The modules from which it may call a balance loss that counts.

    A model with an encoder keeps its own, since it has two. Switch Transformers' is one a row.
    """
    if not _coefficient(model) or model.config.is_encoder_decoder:
        return []
    modules = {sys.modules.get(cls.__module__) for cls in type(model).__mro__}
    return [module for module in modules if module and hasattr(module, _FUNCTION)]


def _coefficient(model: nn.Module) -> float:
    config = getattr(getattr(model, "config", None), "get_text_config", lambda: None)()
    places = [
        (model, "router_aux_loss_coef"),
        (model, "aux_loss_coef"),
        (config, "router_aux_loss_coef"),
    ]
    return float(next((getattr(x, name) for x, name in places if hasattr(x, name)), 0) or 0)


@functools.cache
def _check_function(stock: _Function) -> None:
    with torch.autocast("cpu", enabled=False):
        logits = tuple(torch.arange(48.0, device="cpu").square().sin().view(2, 6, 4))
        trial = (logits, 4, 2, torch.tensor([[1, 1, 0], [1, 0, 1]], device="cpu"))
        own = routing_of(*trial)
        fits = len(inspect.signature(stock).parameters) == len(trial)
        if not (fits and torch.isclose(stock(*trial).double(), own.loss(own), rtol=1e-4)):
            raise ValueError(f"{stock.__module__} has a balance loss of another kind; {OWN}")
