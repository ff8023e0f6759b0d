"""Which backend runs a call."""

import contextlib
import functools
import importlib
import threading
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from shardloss import _private
from shardloss.kernels import torch_backend, torch_tokens
from shardloss.kernels.contract import Backend
from shardloss.kernels.statistics import RowStats
from shardloss.kernels.token_contract import TokenBackend

_NAMES = ("torch", "numba", "triton", "triton_matmul")
# Below this, a call is too quick to be worth a wait for the JIT.
_NUMBA_MIN_ELEMENTS = 2**19
_NUMBA_MIN_CLASSES = 256  # where the number of rows may not count


class _Choice(threading.local):
    def __init__(self) -> None:
        self.name = "auto"


_choice = _Choice()
_open_blocks: dict[object, str] = {}  # of all threads, in order


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's losses, and their backward passes, on the named kernels.

    A checkpoint runs its losses again in backward, so call ``backward()`` inside the block too.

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
        _open_blocks[block := object()] = name
    try:
        yield
    finally:
        _choice.name = previous
        if eager:
            del _open_blocks[block]


def requested_backend() -> str:
    """The name given to `use_backend`, or ``"auto"``. Backward reuses its forward's answer."""
    if _choice.name != "auto" or torch.compiler.is_compiling():
        return _choice.name
    # On a GPU, a checkpoint's second forward runs on a thread of autograd's, which has no block.
    names = list(_open_blocks.values())
    return names[-1] if names and _private.autograd.in_backward() else "auto"


def for_any_rows(name: str, device: torch.device, classes: int) -> str:
    """`name`, with ``"auto"`` decided by the classes alone, so that more rows change no bits."""
    if name != "auto" or device.type != "cpu":
        return name
    return "numba" if classes >= _NUMBA_MIN_CLASSES else "torch"


def resolve(name: str, logits: Tensor, *others: Tensor | None) -> str:
    """The backend that serves a kernel's arguments when `name` is requested."""
    if name == "numba" and not logits.is_cpu:
        raise ValueError(
            f"backend 'numba' needs CPU tensors, got input on {logits.device}; use 'torch'"
        )
    for tensor in (logits, *others):
        if tensor is not None and tensor.dtype == torch.float64:
            return "torch"
    return _for_device(name, logits)


def _for_device(name: str, logits: Tensor) -> str:
    if name.startswith("triton"):
        _check_triton_serves(logits)
        return "triton"
    if name != "auto":
        return name
    if logits.is_cuda:  # ROCm too
        return _default_for_gpus()
    return "numba" if logits.is_cpu and logits.numel() >= _NUMBA_MIN_ELEMENTS else "torch"


def resolve_for_sums(name: str, out: RowStats, logits: Tensor, *others: Tensor | None) -> str:
    """`resolve`, for `row_stats`. numba leaves to torch any sum that it has no code for."""
    name = resolve(name, logits, *others)
    if name != "numba":
        return name
    from shardloss.kernels.numba_backend import SUMS

    known = all(x is None or field in SUMS for field, x in out._asdict().items())
    return name if known else "torch"


@functools.cache
def load(name: str) -> Backend:
    if name == "triton":
        from shardloss.kernels import triton_backend

        return triton_backend
    if name == "numba":
        from shardloss.kernels import numba_backend

        return numba_backend
    return torch_backend


def load_for_tokens(name: str, like: Tensor) -> TokenBackend:
    """Plain torch serves even where that backend cannot, since `nll_loss` needs no other kernel."""
    if name.startswith("triton") or not like.is_cpu:
        with contextlib.suppress(ValueError):
            if _for_device(name, like) == "triton":
                return _load_triton()
    return torch_tokens


@functools.cache
def _load_triton() -> TokenBackend:
    from shardloss.kernels import triton_backend

    return triton_backend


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
