"""Says why a head was not fused."""

import warnings

from shardloss import _private


@_private.compiler.runs_while_tracing
def report_unfused(name: str, obstacle: str, strict: bool) -> None:
    message = f"shardloss cannot fuse the head of {name}: {obstacle}"
    if strict:
        raise ValueError(f"{message}. With strict=False, the model runs unfused")
    warnings.warn(f"{message}. It runs unfused, with the same results", stacklevel=2)
