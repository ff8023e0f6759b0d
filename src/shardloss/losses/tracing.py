"""Records the torch calls that a user's function makes, which launches nothing."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardloss import _private
from shardloss._records import present
from shardloss.kernels.statistics import Stats

# By name, without an operator's underscores. torch's own pointwise tag would also let in `max` and
# `equal`, which can reduce. In-place forms are left out, since they can keep state between calls.
_POINTWISE = frozenset(
    """
    abs add and clamp clamp_max clamp_min clip clone detach div double eq exp expm1 float ge gt
    invert le lerp log log1p log_sigmoid lt masked_fill maximum minimum mul nan_to_num ne neg or pow
    rdiv reciprocal relu rpow rsub sigmoid sign softplus sqrt square sub tanh to where
    """.split()  # noqa: SIM905
)
_METADATA = frozenset(["get", "size", "dim", "len", "numel"])  # `get` reads an attribute


class Trace(NamedTuple):
    """What one call of a function did."""

    calls: tuple[object, ...]  # each with its arguments, but of a float only whether it is zero
    floats: tuple[float, ...]
    complete: bool  # whether these made its result, with nothing out of sight
    pointwise: bool  # and on its per-token arguments and scalars alone


class Tracer(TorchFunctionMode):
    """Stands in for `fn`, and leaves a `Trace` of each call in `traces`."""

    def __init__(self, fn: Callable[..., Tensor]) -> None:
        super().__init__()
        self._fn = fn
        self.traces: list[Trace] = []

    def __call__(self, stats: Stats, *extras: object) -> Tensor:
        given = [x for x in (*stats, *extras) if isinstance(x, Tensor)]
        shape = present(stats.logsumexp).shape
        self._tensors = given  # holding one keeps its id from being reused
        self._places = {id(x): i for i, x in enumerate(given)}
        self._per_token = {id(x) for x in given if x.shape == shape}
        self._calls: list[object] = [tuple([x.dim() - len(shape) for x in given if x.dim()])]
        self._floats: list[float] = []
        self._complete = self._pointwise = True
        with self:
            result = self._fn(stats, *extras)
        complete = self._complete and id(result) in self._places
        pointwise = complete and self._pointwise and id(result) in self._per_token
        calls = (*self._calls, self._places.get(id(result)))
        self.traces.append(Trace(calls, tuple(self._floats), complete, pointwise))
        self._tensors = []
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
            self._note(function, (*args, *kwargs.items()), result)
        return result

    def _note(self, function: object, arguments: tuple[object, ...], result: object) -> None:
        name = getattr(function, "__name__", "").replace("__", "")
        if name in _METADATA and not isinstance(result, Tensor):
            # A size depends on the other tokens.
            self._pointwise = self._pointwise and isinstance(result, (torch.dtype, torch.device))
            return
        self._pointwise = self._pointwise and name in _POINTWISE
        self._calls.append((function, self._described(arguments)))
        parts = result if isinstance(result, (tuple, list)) else [result]
        tensors = [x for x in parts if isinstance(x, Tensor)]
        # Python could do anything with a value that it has read, and so could a custom backward.
        if _private.autograd.in_function_forward() or len(tensors) < len(parts):
            self._complete = False
            return
        for tensor in tensors:
            self._places[id(tensor)] = len(self._tensors)
            self._tensors.append(tensor)
        self._per_token.add(id(result))

    def _described(self, value: object) -> object:
        if isinstance(value, Tensor):
            place = self._places.get(id(value))
            if value.dim() and id(value) not in self._per_token:
                self._pointwise = False
            if place is None and value.dim() and not value.is_leaf:  # perhaps of compiled code
                self._complete = False
            return tuple(value.shape) if place is None else place
        if isinstance(value, (tuple, list)):
            return (..., *map(self._described, value))
        if isinstance(value, float):
            self._floats.append(value)
            return "0.0" if value == 0 else "float"
        return repr(value)
