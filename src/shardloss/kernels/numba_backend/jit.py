"""How this backend's functions are compiled."""

import contextlib
from collections.abc import Callable
from typing import Any

import numba


def inlined(function: Callable[..., Any]) -> Any:
    """A helper that only compiled code calls. Constant arguments fold away in its caller."""
    return numba.njit(
        forceinline=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True
    )(function)


def kernel(function: Callable[..., Any]) -> Any:
    """An entry point: compiled on first use, cached on disk, and free of the GIL.

    Call each with one set of argument types only. Ranks that start together race on numba's cache
    files, which is harmless as long as they all write the same thing.
    """
    compiled = numba.njit(nogil=True, error_model="numpy")(function)
    with contextlib.suppress(RuntimeError):  # raised when no cache directory is writable
        compiled.enable_caching()
    return compiled
