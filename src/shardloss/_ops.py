"""Registration of ``torch.ops.shardloss``.

An op is opaque to torch.compile, and under LocalTensorMode it runs once per rank on plain tensors
and ints. `torch.library.custom_op` would do, but it costs five times as much a call and imports
the compiler on first use.
"""

from collections.abc import Callable
from typing import Any

import torch

_library = torch.library.Library("shardloss", "FRAGMENT")


def define(schema: str, body: Callable[..., Any], shapes: Callable[..., Any]) -> Any:
    """Define an op for all devices, with no autograd formula. `shapes` runs on fake tensors."""
    name = schema.partition("(")[0]
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, body, "CompositeExplicitAutograd")
    torch.library.register_fake(f"shardloss::{name}", shapes, lib=_library)
    return getattr(torch.ops.shardloss, name).default
