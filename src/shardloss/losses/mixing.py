"""Refuses a user's function whose result would depend on how the tokens are chunked or sharded."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardloss import _private
from shardloss._records import map_tensors, present, tensors_in
from shardloss.kernels.statistics import Stats
from shardloss.linear.passes import Take
from shardloss.losses.token_function import TokenFunction
from shardloss.sharding.layout import Layout

# By name, without an operator's underscores. torch's own pointwise tag would also let in `max` and
# `equal`, which can reduce. In-place forms are left out, since they can keep state between calls.
_POINTWISE = frozenset(
    """
    abs add and clamp clamp_max clamp_min clip clone detach div double eq exp expm1 float ge gt
    invert le lerp log log1p log_sigmoid lt masked_fill maximum minimum mul nan_to_num ne neg or pow
    rdiv reciprocal relu rpow rsub sigmoid sign softplus sqrt square sub tanh to where
    """.split()  # noqa: SIM905
)


def checked_losses(function: TokenFunction, stats: Stats, layout: Layout, once: bool) -> Tensor:
    """``function.losses(stats)``, after which a function that mixes tokens has left a fault.

    `once` says that this is its only call.
    """
    shares_parameters = layout.token_axes and torch.is_grad_enabled()
    constants = map_tensors(stats, torch.detach) if shares_parameters else None
    if constants is not None and function.losses(constants, torch.detach).requires_grad:
        raise ValueError(
            "fn uses a tensor that requires grad, and input is sharded by token, so it would "
            "get only this rank's part of its gradient; pass it to token_loss as an extra"
        )
    # Chunks call the function again, and watching one call cannot show that the next is the same.
    traced = _private.compiler.is_transforming() or _private.compiler.is_traced(
        present(stats.logsumexp)
    )
    watch = _PointwiseWatch(function.compute) if once and not traced else None
    losses = function.losses(stats, compute=watch)
    if (watch is not None and watch.proven) or _private.simulation.is_simulated():
        return losses
    # Two unequal runs of tokens must give the same losses and gradients as all at once.
    dims, count = len(layout.local_tokens), math.prod(layout.local_tokens)
    whole, cut = _probe(function, stats, torch.detach), (count + 2) // 3
    for start, stop in ((0, cut), (cut, count)):
        if stop > start:
            take = functools.partial(_run_and_decoy, dims, count, start, stop)
            for part, everything in zip(_probe(function, stats, take), whole, strict=True):
                mine, theirs = part[:-1], take(everything)[:-1]
                size = theirs.nan_to_num(0, 0, 0).abs()
                differs = (mine - theirs).abs() > 1e-5 * (size + size.mean())
                layout.faults.check("mixing", differs, mine, theirs)
    return losses


def _run_and_decoy(dims: int, count: int, start: int, stop: int, tensor: Tensor) -> Tensor:
    """A run of tokens and one made-up token, since this rank's own might all look alike."""
    run = tensor.detach().reshape(count, *tensor.shape[dims:])[start:stop]
    # Halving keeps a probability or its log in range.
    return torch.cat([run, run[:1] / 2 if run.is_floating_point() else run[:1]])


def _probe(function: TokenFunction, stats: Stats, take: Take) -> list[Tensor]:
    stats = map_tensors(stats, take)
    if _private.compiler.is_traced(present(stats.logsumexp)) or not torch.is_grad_enabled():
        return [function.losses(stats, take).detach()]
    losses, grads = function.losses_and_grads(stats, take)
    return [losses, *tensors_in(grads)]


class _PointwiseWatch(TorchFunctionMode):
    """Stands in for one call of `fn`.

    `proven` then says that it made only pointwise calls, on its per-token arguments and scalars.
    """

    def __init__(self, fn: Callable[..., Tensor]) -> None:
        super().__init__()
        self._fn = fn
        self._known: dict[int, Tensor] = {}  # holding a tensor keeps its id from being reused
        self.proven = False

    def __call__(self, stats: Stats, *extras: object) -> Tensor:
        shape = present(stats.logsumexp).shape
        self._known = {
            id(x): x for x in (*stats, *extras) if isinstance(x, Tensor) and x.shape == shape
        }
        self.proven = True
        with self:
            result = self._fn(stats, *extras)
        self.proven = self.proven and id(result) in self._known
        self._known = {}
        return result

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if not torch.compiler.is_compiling():  # what compiled code returns stays unknown
            tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and x.dim()]
            self.proven = (
                self.proven
                and isinstance(result, Tensor)
                and getattr(function, "__name__", "").replace("__", "") in _POINTWISE
                and all(id(x) in self._known for x in tensors)
                and not _private.autograd.in_function_forward()  # whose backward could do anything
            )
            if self.proven and isinstance(result, Tensor):
                self._known[id(result)] = result
        return result
