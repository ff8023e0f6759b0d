"""numba."""

from typing import Any


def set_cache(compiled: Any, cache: Any) -> None:
    """Make a jitted function load from and save to `cache`."""
    compiled._cache = cache
