"""A graph for the scalar arithmetic of a loss that is computed without gradients."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeGuard, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from shardloss import _private

_Tree = TypeVar("_Tree")
_REDUCTIONS = frozenset(["sum", "mean", "nansum"])
_ARITHMETIC = frozenset(
    spelling.format(name)
    for spelling in ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")
    for name in """
    add sub mul div truediv true_divide neg abs where nan_to_num clamp sqrt pow exp log
    sum mean to float double half bfloat16 type_as cpu clone detach contiguous
    stack cat view reshape squeeze unsqueeze
    """.split()  # noqa: SIM905
)


class Shadows:
    """Each such scalar has a twin with a graph, which its owner never sees."""

    def __init__(self) -> None:
        self._twins = WeakTensorKeyDictionary()

    def of(self, tensor: Tensor) -> Tensor:
        twin: Tensor = self._twins.get(tensor, tensor)
        return twin

    def start(self, scalar: Tensor) -> None:
        with _recording():
            self._twins[scalar] = _leaf(scalar).clone()

    def run(
        self,
        function: Callable[..., object],
        args: Sequence[object],
        kwargs: Mapping[str, object],
        is_loss: bool,
    ) -> object:
        """Calls `function`, and gives its result a twin if it is a reduction or follows one."""
        name = getattr(function, "__name__", "")
        if not (is_loss or name in _REDUCTIONS or (self._twins and name in _ARITHMETIC)):
            return function(*args, **kwargs)
        listed = args[0] if args and isinstance(args[0], (list, tuple)) else ()
        tensors = [x for x in (*listed, *args, *kwargs.values()) if isinstance(x, Tensor)]
        follows = any(x in self._twins for x in tensors)
        if follows and all(x in self._twins or x.numel() == 1 for x in tensors):
            with _recording():  # on copies, since the function may work in place
                copies, named = _private.tensors.map_instances(Tensor, self._copy, (args, kwargs))
                divides = "div" in name and "__r" not in name and len(args) == 2
                if divides and isinstance(copies[1], Tensor):
                    # Here a mask's sum cannot be told from a loss's, but by its being a divisor.
                    copies = copies[0], copies[1].detach()
                twin = copies[0] if name.startswith("detach") else function(*copies, **named)
            result = function(*args, **kwargs)
        else:
            result = function(*args, **kwargs)
            reduces = (is_loss or name in _REDUCTIONS) and args and _is_float(args[0])
            if not (reduces and _is_float(result) and not result.dim()):
                return result
            with _recording():
                twin = function(_leaf(tensors[0]), *_usable(args[1:]), **_usable(kwargs))
        if _is_float(result):
            self._twins[result] = twin
        return result

    def _copy(self, tensor: Tensor) -> Tensor:
        return self.of(tensor).clone()


@contextlib.contextmanager
def _recording() -> Iterator[None]:
    with torch.inference_mode(False), torch.enable_grad():
        yield


def _leaf(tensor: Tensor) -> Tensor:
    return _usable(tensor.detach()).requires_grad_()


def _usable(tree: _Tree) -> _Tree:
    """Autograd saves no tensor from inference mode."""
    return _private.tensors.map_instances(
        Tensor, lambda x: x.clone() if x.is_inference() else x, tree
    )


def _is_float(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.is_floating_point()
