"""Notices when TRL or Liger-Kernel computes the loss of a model that was fused.

Users' pickles name `Watch`.
"""

import sys
from typing import Any

import torch
from torch import nn

from shardloss import _private
from shardloss.fusion.forward import FusedForward, last_installed
from shardloss.fusion.report import report_unfused

LIGER_LOSSES = ("fused_linear_cross_entropy", "cross_entropy")
BY_LIGER = (
    "Liger-Kernel computes its loss; turn that off with "
    'liger_kernel_config={"fused_linear_cross_entropy": False}, or call fuse_loss after Liger'
)
_BY_TRL = "TRL computes its loss; call shardloss.integrations.trl.patch() in place of fuse_loss"


class Watch:
    """A hook for the backbone. Both libraries call that, and PEFT skips the model's own hooks."""

    def __init__(self, model: nn.Module, strict: bool) -> None:
        self.model, self.strict, self.said = model, strict, False

    def __call__(self, *_: object) -> None:
        if torch.is_grad_enabled():
            self._report()

    @_private.compiler.runs_while_tracing
    def _report(self) -> None:
        if not self.said and (obstacle := _takeover(self.model)):
            report_unfused(type(self.model).__name__, obstacle, self.strict)
            self.said = True


def _takeover(model: nn.Module) -> str | None:
    ours, above = last_installed(model), packages_in(model.forward)
    below = packages_in(ours and ours.previous)
    if "trl" in above | below:
        adapter = sys.modules.get("shardloss.integrations.trl")
        return None if adapter is not None and adapter.is_patched() else _BY_TRL
    return BY_LIGER if "liger_kernel" in above else None


def packages_in(forward: Any) -> set[str]:
    """Those of a function and of all that it wraps, down to ours."""
    if forward is None or isinstance(forward, FusedForward):
        return set()
    module = getattr(forward, "__globals__", {}).get("__name__", "")
    return {module.partition(".")[0]} | packages_in(getattr(forward, "__wrapped__", None))
