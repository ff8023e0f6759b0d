"""torchtitan."""

import sys
from typing import Any


def matmul_method(head: Any) -> str | None:
    """If `head` is torchtitan's plain or float32-output layer, its method that is `F.linear`."""
    # Importing the models takes packages that the losses do not need.
    module = sys.modules.get("torchtitan.models.common.linear")
    if module is None or type(head).forward is not module.Linear.forward:
        return None
    wide = getattr(sys.modules.get("torchtitan.models.common"), "HiMidLoLinear", module.Linear)
    known = [getattr(kind, "_linear", None) for kind in (module.Linear, wide)]
    plain = getattr(type(head), "_linear", False) in known and "_linear" not in vars(head)
    return "_linear" if plain and head.num_linears == 1 else None
