"""Each loss subclasses the torchtitan loss that it replaces.

Scaling, type annotations and the control of FSDP therefore stay torchtitan's own, and only the
arithmetic changes.
"""

import contextlib
import dataclasses
import functools
import logging
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import spmd_types as spmd
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torchtitan.components import loss as stock
from torchtitan.distributed.batch_invariant import is_in_batch_invariant_mode

from shardloss import _private
from shardloss.integrations.hooks import StandIn
from shardloss.integrations.torchtitan import scoring, trials
from shardloss.integrations.torchtitan.head import handing_over, matmul_method

_logger = logging.getLogger(__name__)
_LOGPROBS = "compute_logprobs"


class CrossEntropyLoss(stock.CrossEntropyLoss):  # type: ignore[misc]
    """torchtitan's `CrossEntropyLoss` on `shardloss.cross_entropy`, whose options it adds."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(stock.CrossEntropyLoss.Config):  # type: ignore[misc]
        label_smoothing: float = 0.0
        softcap: float | None = None
        z_loss: float = 0.0
        log_stats: bool = False
        """Adds "accuracy/mean" and "entropy/mean" to the loss's metrics."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._logged: list[Tensor] | None = [] if config.log_stats else None
        self.fn = _cross_entropy(
            label_smoothing=config.label_smoothing,
            softcap=config.softcap,
            z_loss=config.z_loss,
            logged=self._logged,
        )

    def __call__(
        self,
        pred: Tensor,
        labels: Tensor,
        global_loss_token_counts: Tensor | None = None,
        **loss_inputs: object,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        loss, metrics = super().__call__(pred, labels, global_loss_token_counts, **loss_inputs)
        if not self._logged:
            return loss, metrics
        with spmd.no_typecheck():  # like the loss, they add up over micro-batches and ranks
            sums, count = self._logged.pop()[:2].float(), global_loss_token_counts
            accuracy, entropy = sums if count is None else sums / count
        return loss, metrics | {"accuracy/mean": accuracy, "entropy/mean": entropy}


class FusedCrossEntropyLoss(stock.ChunkedLossWrapper):  # type: ignore[misc]
    """torchtitan's `ChunkedLossWrapper`, with the `lm_head`'s matmul fused into the loss.

    The head is called once for each prediction, with all its hooks. One that is not a plain linear
    layer makes its own logits instead, in `num_chunks` chunks.
    """

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(stock.ChunkedLossWrapper.Config):  # type: ignore[misc]
        loss_fn: stock.BaseLoss.Config = dataclasses.field(default_factory=CrossEntropyLoss.Config)
        """A `CrossEntropyLoss`, or torchtitan's `MTPLoss`, `DAPOLoss` or `GRPOLoss`."""

        workspace_bytes: int | None = None
        """As for `shardloss.LinearLogits`."""

        skip_ignored: bool | None = None
        """As for `shardloss.LinearLogits`. True rules out CUDA graphs: it reads from the device."""

    def __init__(self, config: Config) -> None:
        trials.check_cross_entropy()
        super().__init__(config)
        self._config, self._is_linear = config, False
        function = getattr(self.loss_fn, "fn", None)
        if function is stock.cross_entropy_loss:
            self.loss_fn.fn = _cross_entropy()
        elif not isinstance(function, StandIn):
            _check_policy_loss(self.loss_fn, type(config.loss_fn).__qualname__)

    def set_lm_head(self, lm_head: nn.Module) -> None:
        super().set_lm_head(lm_head)
        method = matmul_method(lm_head)
        self._is_linear = method is not None and trials.is_linear(lm_head, method)
        if not self._is_linear:
            _logger.warning(
                "lm_head is a %s, not a plain linear layer, so it is not fused: "
                "it will make its logits in %d chunks",
                type(lm_head).__name__,
                self._config.num_chunks,
            )

    def __call__(
        self,
        pred: Tensor | tuple[Tensor, ...],
        labels: Tensor | tuple[Tensor, ...],
        global_loss_token_counts: Tensor | None = None,
        **loss_inputs: Any,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        head, config = self.lm_head, self._config
        method = matmul_method(head) if self._is_linear else None
        # The fused loss cuts its own chunks, and sums their gradients in float32.
        self.num_chunks = 1 if method else config.num_chunks
        with contextlib.ExitStack() as stack:
            if method:
                options = config.workspace_bytes, config.skip_ignored
                stack.enter_context(handing_over(head, method, *options))
            if isinstance(head, FSDPModule) or _private.wrappers.is_inside_fsdp(head):
                stack.enter_context(_reduction_checked(head))
            if not isinstance(getattr(self.loss_fn, "fn", None), StandIn):
                # The loss's own code stays, and finds our function under the name that it imported.
                for module in _importers_of_logprobs(self.loss_fn):
                    stack.callback(setattr, module, _LOGPROBS, stock.compute_logprobs)
                    setattr(module, _LOGPROBS, trials.checked_logprobs())
            loss, metrics = super().__call__(pred, labels, global_loss_token_counts, **loss_inputs)
        if loss.requires_grad:
            with spmd.no_typecheck():
                loss.register_hook(_check_unscaled)
        return loss, metrics


def _cross_entropy(**options: Any) -> StandIn:
    trials.check_cross_entropy()
    ours = functools.partial(scoring.cross_entropy_loss, **options)
    return StandIn(trials.TORCHTITAN, stock.cross_entropy_loss, ours)


def _importers_of_logprobs(loss: object) -> set[ModuleType]:
    """The modules of its classes that have imported torchtitan's `compute_logprobs`."""
    modules = {sys.modules[kind.__module__] for kind in type(loss).__mro__} - {stock}
    return {x for x in modules if vars(x).get(_LOGPROBS) is stock.compute_logprobs}


def _check_policy_loss(loss: object, name: str) -> None:
    if not _importers_of_logprobs(loss):
        raise TypeError(
            f"loss_fn must be a cross entropy, or use {_LOGPROBS} as DAPOLoss does, got {name}; "
            "use torchtitan's ChunkedLossWrapper for other losses"
        )
    if is_in_batch_invariant_mode():
        raise ValueError(
            "in batch-invariant mode the trainer must round as the generator does, and a fused "
            "loss does not; use torchtitan's ChunkedLossWrapper"
        )
    trials.checked_logprobs()


def _check_unscaled(upstream: Tensor) -> None:
    """The head's gradient is already summed with other ranks' and micro-batches'."""
    _private.tensors.assert_on_device(
        upstream == 1,
        "FusedCrossEntropyLoss was scaled before backward, but it has finished its gradients; "
        "divide global_loss_token_counts by the factor instead, or use CrossEntropyLoss",
    )


@contextlib.contextmanager
def _reduction_checked(head: nn.Module) -> Iterator[None]:
    """Raises if FSDP leaves the head's gradient where the optimizer never sees it.

    A head that shares its FSDP unit is reduced by a hook on its input, if that needs a gradient.
    """
    gathered: list[Tensor] = []

    def note(module: nn.Module, args: tuple[Tensor, ...]) -> None:
        gathered[:] = [] if args[0].requires_grad else module.parameters()

    with head.register_forward_pre_hook(note):
        yield
    if torch.is_grad_enabled() and any(parameter.grad is not None for parameter in gathered):
        raise ValueError(
            "the decoder is frozen and lm_head shares an FSDP unit, so FSDP does not reduce its "
            "gradient; use CrossEntropyLoss, or train the final norm too"
        )
