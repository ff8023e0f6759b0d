"""Routes `torch.nn.functional` losses on DTensors to shardloss.

Each of those functions starts by asking whether an argument overrides it, and hands over the call
if so. The patch gives the function a copy of its own code that looks up these two steps under
other names, which lead here. It stays the same object with the same source, so names imported
earlier, other threads, checkpointing, pickling and TorchScript all work, and torch.compile sees the
new code and compiles again. A torch function mode would break checkpointing, and rebinding native
functions would miss the losses that are written in Python.
"""

import functools
import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from types import CodeType, FunctionType
from typing import ParamSpec, TypeVar

import torch
import torch.nn.functional as F
from torch.overrides import handle_torch_function, has_torch_function_variadic

from shardloss import _private
from shardloss._checks import is_dtensor
from shardloss._derivatives import refuse_transforms

LOSS_NAMES = (
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "cosine_embedding_loss",
    "cross_entropy",
    "ctc_loss",
    "gaussian_nll_loss",
    "hinge_embedding_loss",
    "huber_loss",
    "kl_div",
    "l1_loss",
    "margin_ranking_loss",
    "mse_loss",
    "multi_margin_loss",
    "multilabel_margin_loss",
    "multilabel_soft_margin_loss",
    "nll_loss",
    "poisson_nll_loss",
    "smooth_l1_loss",
    "soft_margin_loss",
    "triplet_margin_loss",
    "triplet_margin_with_distance_loss",
    *(["linear_cross_entropy"] if hasattr(F, "linear_cross_entropy") else []),  # new in torch 2.13
)

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_RUNS_LATER = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)

_lock = threading.RLock()
_users: list["_Patch"] = []
_stock_code: dict[FunctionType, CodeType] = {}  # by function, while patched
_parameters: dict[str, tuple[str, ...]] = {}  # by the function's name


def _is_overridden(*arguments: object) -> bool:
    if _private.functorch.transforms() and not torch.compiler.is_compiling():
        # torch.func hides a DTensor in a plain wrapper, which would get torch's own loss.
        tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
        if any(is_dtensor(torch.func.debug_unwrap(x)) for x in tensors):
            refuse_transforms(tensors)
    for argument in arguments:
        if is_dtensor(argument):
            return True
    return has_torch_function_variadic(*arguments)


def _hand_over(
    function: FunctionType, tensors: Sequence[object], *args: object, **kwargs: object
) -> object:
    sharded = [tensor for tensor in tensors if is_dtensor(tensor)]
    if not sharded:
        return handle_torch_function(function, tensors, *args, **kwargs)
    from shardloss.patching.compile_cache import separate_from_other_graphs
    from shardloss.patching.torch_losses import exact_loss

    name = function.__name__
    call = {**dict(zip(_parameters[name], args, strict=False)), **kwargs}
    if name == "l1_loss" and "weight" not in call:
        # torch forgets to hand this one over.
        call["weight"] = sys._getframe(1).f_locals["weight"]
    separate_from_other_graphs(sharded[0])
    return exact_loss(name, call)


_HOOKS = {"shardloss_is_overridden": _is_overridden, "shardloss_hand_over": _hand_over}
_RENAMED = dict(zip(_private.tensors.OVERRIDE_STEPS, _HOOKS, strict=True))


@functools.cache  # torch.compile keeps a graph for each code object, so reuse them
def _rerouted(code: CodeType) -> CodeType:
    return code.replace(co_names=tuple(_RENAMED.get(name, name) for name in code.co_names))


def _find(name: str) -> FunctionType:
    function = inspect.unwrap(getattr(F, name, None))  # type: ignore[arg-type]
    if not (
        inspect.isfunction(function)
        and function.__globals__ is vars(F)
        and set(_RENAMED) <= set(function.__code__.co_names)
    ):
        raise RuntimeError(
            f"cannot patch torch.nn.functional.{name}: in torch {torch.__version__} it is "
            f"{'missing' if function is None else 'replaced'}, so nothing was patched; "
            "use a torch release that shardloss supports, and patch before other libraries do"
        )
    return function


class _Patch:
    """One user of the patch, from its making until its block ends or it decorates a function."""

    def __init__(self) -> None:
        self._entered = False
        self._hold()

    def __enter__(self) -> None:
        with _lock:
            if self._entered or self not in _users:
                self._hold()
            self._entered = True

    def __exit__(self, *exception: object) -> None:
        with _lock:
            if self in _users:
                _users.remove(self)
                if not _users:
                    unpatch()

    def __call__(self, function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        with _lock:
            if not self._entered:
                self.__exit__()
        if any(runs_later(function) for runs_later in _RUNS_LATER):
            raise TypeError(
                "patch() cannot decorate a generator or coroutine, whose body runs after the call; "
                "write `with shardloss.patch():` inside it"
            )

        @functools.wraps(function)
        def patched(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            with _Patch():
                return function(*args, **kwargs)

        return patched

    def _hold(self) -> None:
        with _lock:
            if not _users:
                _reroute_all()
            _users.append(self)


def _reroute_all() -> None:
    functions = [_find(name) for name in LOSS_NAMES]
    vars(F).update(_HOOKS)
    for function in functions:
        _parameters[function.__name__] = function.__code__.co_varnames
        _stock_code[function] = function.__code__
        function.__code__ = _rerouted(function.__code__)


def patch() -> _Patch:
    """Make every loss in `torch.nn.functional`, and its `torch.nn` module, exact on DTensors.

    It holds for the whole process until its last user, in any thread, has left. A ``with`` block
    leaves at its end, a function under ``@patch()`` when it returns, and a bare call at `unpatch`.
    Calls on plain tensors run PyTorch's code as before.

    Raises:
        RuntimeError: If this torch lacks something that the patch needs. Nothing is changed then.
    """
    return _Patch()


def unpatch() -> None:
    """Undo `patch`, however many users it has."""
    with _lock:
        for function, code in _stock_code.items():
            function.__code__ = code
        _stock_code.clear()
        _users.clear()
        if not _hooks_are_in_use():
            for name in _HOOKS:
                vars(F).pop(name, None)


def _hooks_are_in_use() -> bool:
    """Whether a thread is inside a patched call, and so may yet look them up."""
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    names = (frame.f_code.co_names for stack in stacks for frame, _ in stack)
    return any(not _HOOKS.keys().isdisjoint(used) for used in names)
