"""Losses for torchtitan 0.4's `config.loss`.

Each subclasses the torchtitan loss that it replaces. Scaling, type annotations and the control of
FSDP therefore stay torchtitan's own, and only the arithmetic changes.
"""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torchtitan.components import loss as stock
from torchtitan.distributed.spmd_types import spmd_mesh_group

from shardloss import _private
from shardloss.linear.layer import Layer
from shardloss.linear.logits import LinearLogits
from shardloss.losses.cross_entropy import cross_entropy
from shardloss.sharding.vocab import Vocab, place

__all__ = ["CrossEntropyLoss", "FusedCrossEntropyLoss"]

_logger = logging.getLogger(__name__)


class CrossEntropyLoss(stock.CrossEntropyLoss):  # type: ignore[misc]
    """torchtitan's `CrossEntropyLoss` on `shardloss.cross_entropy`, whose options it adds."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(stock.CrossEntropyLoss.Config):  # type: ignore[misc]
        label_smoothing: float = 0.0
        softcap: float | None = None
        z_loss: float = 0.0

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.fn = functools.partial(
            _summed_loss,
            label_smoothing=config.label_smoothing,
            softcap=config.softcap,
            z_loss=config.z_loss,
        )


class FusedCrossEntropyLoss(stock.ChunkedLossWrapper):  # type: ignore[misc]
    """torchtitan's `ChunkedLossWrapper`, with the `lm_head`'s matmul fused into the loss.

    The head is called once for each prediction, with all its hooks. One that is not a plain linear
    layer makes its own logits instead, in `num_chunks` chunks.
    """

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(stock.ChunkedLossWrapper.Config):  # type: ignore[misc]
        loss_fn: stock.BaseLoss.Config = dataclasses.field(default_factory=CrossEntropyLoss.Config)
        """This module's or torchtitan's `CrossEntropyLoss`, or torchtitan's `MTPLoss`."""

        workspace_bytes: int | None = None
        """As for `shardloss.LinearLogits`."""

        skip_ignored: bool | None = None
        """As for `shardloss.LinearLogits`. True rules out CUDA graphs: it reads from the device."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._config = config
        summed: Any = getattr(self.loss_fn, "fn", None)
        if summed is stock.cross_entropy_loss:
            summed = _summed_loss
        elif getattr(summed, "func", None) is not _summed_loss:
            raise TypeError(
                f"loss_fn must be a cross entropy, got {type(config.loss_fn).__qualname__}; "
                "use torchtitan's ChunkedLossWrapper for other losses"
            )
        self.loss_fn.fn = functools.partial(
            summed, workspace_bytes=config.workspace_bytes, skip_ignored=config.skip_ignored
        )

    def set_lm_head(self, lm_head: nn.Module) -> None:
        super().set_lm_head(lm_head)
        if _matmul_method(lm_head) is None:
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
        head = self.lm_head
        method = _matmul_method(head)
        # The fused loss cuts its own chunks, and sums their gradients in float32.
        self.num_chunks = 1 if method else self._config.num_chunks
        with contextlib.ExitStack() as stack:
            if method:
                setattr(head, method, functools.partial(_hand_over, head))
                stack.callback(delattr, head, method)
            if isinstance(head, FSDPModule):
                stack.enter_context(_reduction_checked(head))
            loss, metrics = super().__call__(pred, labels, global_loss_token_counts, **loss_inputs)
        return loss, metrics


@contextlib.contextmanager
def _reduction_checked(head: Any) -> Iterator[None]:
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


def _matmul_method(head: nn.Module | None) -> str | None:
    """The method that is `F.linear` and no more, if it is all that `head` computes."""
    kind: Any = type(head)
    if not isinstance(head, nn.Linear):
        return None
    if kind.forward is nn.Linear.forward:
        return None if "forward" in vars(head) else "forward"
    # Here torchtitan wraps the instance's `forward` to redistribute its input, so that must run.
    return _private.torchtitan_matmul_method(head)


_NO_LOGITS = (
    "FusedCrossEntropyLoss makes no logits, but a hook on lm_head or loss_fn uses them; "
    "use torchtitan's ChunkedLossWrapper with shardloss's CrossEntropyLoss as its loss_fn"
)


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise TypeError(_NO_LOGITS)


class _UnmadeLogits(Layer):
    """What a fused head returns.

    FSDP finds the tensors in a tuple and hangs its backward hooks on them. Code that would change
    the logits fails, where a stand-in tensor would let the change be lost.
    """

    __add__ = __sub__ = __mul__ = __truediv__ = _refuse  # type: ignore[assignment]
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = _refuse  # type: ignore[assignment]
    __torch_function__ = classmethod(_refuse)  # type: ignore[var-annotated]

    def __getattr__(self, name: str) -> Any:
        if name == "new_zeros":  # MTPLoss starts its sum with this
            return self.hidden.new_zeros
        raise AttributeError(f"{name}: {_NO_LOGITS}")


def _hand_over(head: nn.Linear, input: Tensor, *parameters: Tensor) -> _UnmadeLogits:
    weight, bias = parameters or (head.weight, head.bias)
    # Views, because a backward hook on a parameter itself would outlive the step.
    return _UnmadeLogits(input, weight.view_as(weight), bias if bias is None else bias.view(-1))


def _summed_loss(
    pred: Tensor | _UnmadeLogits,
    labels: Tensor,
    *,
    global_vocab_size: int | None = None,
    reduction: str = "sum",
    workspace_bytes: int | None = None,
    skip_ignored: bool | None = None,
    **options: Any,
) -> Tensor:
    """Takes the place of torchtitan's `cross_entropy_loss`."""
    vocab = None
    if (group := spmd_mesh_group("tp")) is not None:
        if global_vocab_size is None:
            raise ValueError(
                "global_vocab_size is None, but tensor parallelism splits the vocabulary; "
                "set it to the model's vocab_size"
            )
        vocab = Vocab(global_vocab_size, group)

    logits: Tensor | LinearLogits
    if isinstance(pred, _UnmadeLogits):
        # The layer that replicated the hidden states over TP sums their gradient.
        logits = LinearLogits(
            pred.hidden,
            pred.weight,
            pred.bias,
            hidden_grad="partial",
            workspace_bytes=workspace_bytes,
            skip_ignored=skip_ignored,
        )
    else:
        logits = pred
    loss = cross_entropy(
        logits,
        labels,
        ignore_index=stock.IGNORE_INDEX,
        reduction=reduction,
        class_dim=-1,
        vocab=vocab,
        **options,
    )
    if vocab is not None:
        # torchtitan has no padding columns. Checked last, so that no peer is left in a collective.
        width = len(pred.weight) if isinstance(pred, _UnmadeLogits) else pred.shape[-1]
        if width and (end := place(vocab)[0] + width) > vocab.size:
            raise ValueError(
                f"global_vocab_size is {vocab.size}, but this rank's logits end at class {end}; "
                "set it to the model's vocab_size"
            )
    return loss
