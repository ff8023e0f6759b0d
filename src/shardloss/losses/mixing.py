"""Refuses a user's function whose result would depend on how the tokens are chunked or sharded.

A trace of pointwise calls proves that it does not. Any other is probed when it first appears.
"""

import functools
import math

import torch
from torch import Tensor

from shardloss import _private
from shardloss._records import map_tensors, present, tensors_in
from shardloss.kernels.statistics import Stats
from shardloss.linear.passes import Take
from shardloss.losses.token_function import TokenFunction
from shardloss.losses.tracing import Trace, Tracer
from shardloss.sharding.layout import Layout

# A term whose learned or scheduled factor was still zero can hide from a probe, so it comes back.
_CALLS_BETWEEN_PROBES = 100
_MOST_TRACES = 1024
_calls_left: dict[object, int] = {}  # until the next probe, by trace


def checked_losses(
    function: TokenFunction, stats: Stats, layout: Layout, tracer: Tracer | None
) -> Tensor:
    """``function.losses(stats)``, after which a function that mixes tokens has left a fault.

    `tracer` has also seen any calls on chunks.
    """
    shares_parameters = layout.token_axes and torch.is_grad_enabled()
    constants = map_tensors(stats, torch.detach) if shares_parameters else None
    if constants is not None and function.losses(constants, torch.detach).requires_grad:
        raise ValueError(
            "fn uses a tensor that requires grad, and input is sharded by token, so it would "
            "get only this rank's part of its gradient; pass it to token_loss as an extra"
        )
    losses = function.losses(stats, compute=tracer)
    trace = None if tracer is None else _common(tracer.traces)
    if (trace is not None and trace.pointwise) or _private.simulation.is_simulated():
        return losses
    if trace is None:
        _probe(function, stats, layout)
        return losses
    key = (trace.calls, len(layout.local_tokens), torch.is_grad_enabled())
    if _calls_left.get(key):
        _calls_left[key] -= 1
        return losses
    _probe(function, stats, layout)
    # On a device, a fault ends the process.
    record = layout.faults.record
    if losses.numel() > 3 and not (record is not None and record.is_cpu and record[0]):
        if len(_calls_left) >= _MOST_TRACES:
            _calls_left.clear()
        _calls_left[key] = _CALLS_BETWEEN_PROBES
    return losses


def _common(traces: list[Trace]) -> Trace | None:
    """The one that all calls have, if it tells all."""
    return traces[0] if traces[0].complete and all(x == traces[0] for x in traces) else None


def _probe(function: TokenFunction, stats: Stats, layout: Layout) -> None:
    """Two unequal runs of tokens must give the same losses and gradients as all at once."""
    dims, count = len(layout.local_tokens), math.prod(layout.local_tokens)
    places = torch.arange(count, device=layout.device).view(layout.local_tokens)
    filled = functools.partial(_filled, places % 2 == 1, (places % 7 + 4) / 16)
    whole, cut = _results(function, stats, filled), (count + 2) // 3
    for start, stop in ((0, cut), (cut, count)):
        if stop > start:
            run = functools.partial(_run_and_decoy, dims, count, start, stop)
            parts = _results(function, stats, functools.partial(_in_turn, filled, run))
            for part, everything in zip(parts, whole, strict=True):
                mine, theirs = part[:-1], run(everything)[:-1]
                size = theirs.nan_to_num(0, 0, 0).abs()
                differs = (mine - theirs).abs() > 1e-5 * (size + size.mean())
                layout.faults.check("mixing", differs, mine, theirs)


def _filled(chosen: Tensor, made_up: Tensor, tensor: Tensor) -> Tensor:
    """With no blanks at the `chosen` tokens, or a batch of padding or zeros would pass anything."""
    shape = (*chosen.shape, *[1] * (tensor.dim() - chosen.dim()))
    chosen, tensor = chosen.view(shape), tensor.detach()
    if tensor.dtype == torch.bool:
        return tensor | chosen
    if not tensor.is_floating_point():
        return tensor.masked_fill(chosen & (tensor < 0), 0)
    return torch.where(chosen & (tensor == 0), made_up.view(shape).to(tensor.dtype), tensor)


def _in_turn(first: Take, second: Take, tensor: Tensor) -> Tensor:
    return second(first(tensor))


def _run_and_decoy(dims: int, count: int, start: int, stop: int, tensor: Tensor) -> Tensor:
    """A run of tokens and one made-up token, since this rank's own might all look alike."""
    run = tensor.detach().reshape(count, *tensor.shape[dims:])[start:stop]
    # Halving keeps a probability or its log in range.
    return torch.cat([run, run[:1] / 2 if run.is_floating_point() else run[:1]])


def _results(function: TokenFunction, stats: Stats, take: Take) -> list[Tensor]:
    stats = map_tensors(stats, take)
    if _private.compiler.is_traced(present(stats.logsumexp)) or not torch.is_grad_enabled():
        return [function.losses(stats, take).detach()]
    losses, grads = function.losses_and_grads(stats, take)
    return [losses, *tensors_in(grads)]
