"""Which backend runs a call."""

import collections
import contextlib
import dataclasses
import functools
import importlib
import math
import threading
import warnings
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor

from shardloss import _private
from shardloss.kernels import torch_tokens
from shardloss.kernels.contract import Backend

_NAMES = ("torch", "numba", "triton", "triton_matmul")
# Below this, a call is too quick to be worth a wait for the JIT.
_NUMBA_MIN_ELEMENTS = 2**19
_NUMBA_MIN_CLASSES = 256  # where the number of rows may not count


@dataclasses.dataclass
class _Block:
    """One `use_backend` block, with the numbers of the autograd nodes made under it."""

    name: str
    first: int
    end: float = math.inf
    device_types: set[str] = dataclasses.field(default_factory=set)  # of its losses


class _Choice(threading.local):
    def __init__(self) -> None:
        self.name = "auto"
        self.block: _Block | None = None


_choice = _Choice()
_recent_blocks: collections.deque[_Block] = collections.deque(maxlen=4096)


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's losses, and their backward passes, on the named kernels.

    That includes a checkpoint's second forward, wherever and whenever it runs.

    Without it, CUDA and ROCm inputs use ``"triton"``, large CPU inputs ``"numba"`` and the rest
    ``"torch"``. float64 always runs on ``"torch"``. ``"triton_matmul"`` is ``"triton"``, but makes
    a half-precision layer's logits with a Triton matmul, which keeps float32 logits out of memory.

    >>> with shardloss.use_backend("torch"):
    ...     shardloss.cross_entropy(torch.zeros(1, 2), torch.tensor([0]))
    tensor(0.6931)
    """
    if name not in _NAMES:
        raise ValueError(f"backend must be one of {_NAMES}, got {name!r}")
    previous, _choice.name = _choice.name, name
    eager = not torch.compiler.is_compiling()
    if eager:
        outer, block = _choice.block, _Block(name, _private.next_node_number())
        _choice.block = block
        _recent_blocks.append(block)
    try:
        yield
    finally:
        _choice.name = previous
        if eager:
            _choice.block, block.end = outer, _private.next_node_number()


def requested_backend(device: torch.device) -> str:
    """The name given to `use_backend`, or ``"auto"``. Backward reuses its forward's answer."""
    if torch.compiler.is_compiling():
        return _choice.name
    if _choice.block is not None:
        _choice.block.device_types.add(device.type)
    # A checkpoint runs its forward again inside a node's backward: after the block has ended, or
    # on a GPU's own thread. The node's number says in which block it was made.
    elif _recent_blocks and (node := _private.running_node_number()) is not None:
        for block in reversed(list(_recent_blocks)):
            # Another thread's block may hold the same numbers, so it must have served this device.
            if block.first <= node < block.end and device.type in block.device_types:
                return block.name
    return _choice.name


def for_any_rows(name: str, device: torch.device, classes: int) -> str:
    """`name`, with ``"auto"`` decided by the classes alone, so that more rows change no bits."""
    if name != "auto" or device.type != "cpu":
        return name
    return "numba" if classes >= _NUMBA_MIN_CLASSES else "torch"


def resolve(name: str, logits: Tensor, *others: Tensor | None) -> str:
    """The backend that serves a kernel's arguments when `name` is requested."""
    on_cpu = logits.device.type == "cpu"
    if name == "numba" and not on_cpu:
        raise ValueError(
            f"backend 'numba' needs CPU tensors, got input on {logits.device}; use 'torch'"
        )
    for tensor in (logits, *others):
        if tensor is not None and tensor.dtype == torch.float64:
            return "torch"
    if name.startswith("triton"):
        _check_triton_serves(logits)
        return "triton"
    if name != "auto":
        return name
    if logits.device.type == "cuda":  # ROCm too
        return _default_for_gpus()
    return "numba" if on_cpu and logits.numel() >= _NUMBA_MIN_ELEMENTS else "torch"


def run_for_tokens(function: str, *arguments: Any) -> Any:
    """Call this `function` of the `TokenBackend` that the last argument asks for.

    Plain torch serves even where that backend cannot, since `nll_loss` needs no other kernel.
    """
    *rest, name = arguments
    first = rest[0] if isinstance(rest[0], Tensor) else rest[0][0]
    kernels: Any = torch_tokens
    if name.startswith("triton") or not first.is_cpu:
        with contextlib.suppress(ValueError):
            if resolve(name, first.new_empty(0, dtype=torch.bool)) == "triton":
                kernels = load("triton")
    results = getattr(kernels, function)(*rest)
    if isinstance(results, Tensor):
        return results
    contiguous = []  # as a compiler expects them
    for result in results:
        contiguous.append(result if result is None else result.contiguous())
    return tuple(contiguous)


@functools.cache
def load(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"shardloss.kernels.{name}_backend"))


@functools.cache  # so it warns once
def _default_for_gpus() -> str:
    try:
        importlib.import_module("triton")
    except ImportError as error:
        warnings.warn(
            f"shardloss cannot import Triton ({error}), so it uses its slower torch kernels on "
            "this GPU; install the triton that matches your torch",
            stacklevel=2,
        )
        return "torch"
    return "triton"


def _check_triton_serves(logits: Tensor) -> None:
    try:
        from shardloss.kernels.triton_backend.launch import INTERPRETED
    except ImportError as error:
        raise ValueError(
            f"backend 'triton' cannot import Triton ({error}); install it, or use 'torch'"
        ) from error
    if not (logits.device.type == "cuda" or (INTERPRETED and logits.device.type == "cpu")):
        raise ValueError(
            f"backend 'triton' needs CUDA or ROCm tensors, got input on {logits.device}; use "
            "'torch', or for CPU tensors set TRITON_INTERPRET=1 before Triton is imported"
        )
