"""How this backend's functions are compiled."""

import contextlib
from collections.abc import Callable

import numba
from numba.core.dispatcher import Dispatcher

from shardloss import _private
from shardloss.kernels.numba_backend.cache import DiskCache


def inlined(function: Callable[..., object]) -> Dispatcher:
    """A helper that only compiled code calls. Constant arguments fold away in its caller."""
    return numba.njit(
        forceinline=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True
    )(function)


def kernel(function: Callable[..., object]) -> Dispatcher:
    """An entry point: compiled on first use, cached on disk, and free of the GIL.

    Call each with one set of argument types only, since another takes seconds to compile.
    """
    compiled = numba.njit(nogil=True, error_model="numpy")(function)
    with contextlib.suppress(RuntimeError):
        _private.numba.set_cache(compiled, DiskCache(function))
    return compiled
