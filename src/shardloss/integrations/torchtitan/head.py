"""Makes a linear head return its operands in place of its logits."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from shardloss import _private
from shardloss.linear.buffer import GradBuffer
from shardloss.linear.logits import FrameworkLinearLogits, LinearLogits

_NO_LOGITS = (
    "FusedCrossEntropyLoss makes no logits, but a hook on lm_head or loss_fn uses them; "
    "use torchtitan's ChunkedLossWrapper, whose loss_fn may be shardloss's CrossEntropyLoss"
)


def refuse(*args: object, **kwargs: object) -> NoReturn:
    raise TypeError(_NO_LOGITS)


class _Operands(NamedTuple):
    hidden: Tensor  # [tokens, features]
    weight: Tensor
    bias: Tensor | None
    workspace_bytes: int | None
    skip_ignored: bool | None
    buffer: GradBuffer | None
    temperature: Tensor | None = None  # [tokens]


class UnmadeLogits(_Operands):
    """What a fused head returns.

    FSDP finds the tensors in a tuple and hangs its backward hooks on them. Code that would change
    the logits fails, where a stand-in tensor would let the change be lost.
    """

    __add__ = __sub__ = __mul__ = refuse  # type: ignore[assignment]
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = refuse  # type: ignore[assignment]
    __torch_function__ = classmethod(refuse)  # type: ignore[var-annotated]

    def __truediv__(self, divisor: object) -> "UnmadeLogits":
        """The RL losses divide by each token's temperature."""
        by_token = (*self.hidden.shape[:-1], 1)
        if (
            not isinstance(divisor, Tensor)
            or divisor.shape != by_token
            or self.temperature is not None
        ):
            refuse()
        return self._replace(temperature=divisor.squeeze(-1))

    def __getattr__(self, name: str) -> Any:
        if name == "new_zeros":  # MTPLoss starts its sum with this
            return self.hidden.new_zeros
        raise AttributeError(f"{name}: {_NO_LOGITS}")

    def layer(self) -> LinearLogits:
        return FrameworkLinearLogits(
            self.hidden,
            self.weight,
            self.bias,
            hidden_grad="partial",  # the layer that replicated the hidden states over TP sums it
            workspace_bytes=self.workspace_bytes,
            skip_ignored=self.skip_ignored,
            buffer=self.buffer,
        )


def matmul_method(head: nn.Module | None) -> str | None:
    """The method that is `F.linear` and no more, if it is all that `head` computes."""
    kind: Any = type(head)
    if not isinstance(head, nn.Linear):
        return None
    if kind.forward is nn.Linear.forward:
        return None if "forward" in vars(head) else "forward"
    # Here torchtitan wraps the instance's `forward` to redistribute its input, so that must run.
    return _private.torchtitan.matmul_method(head)


@contextlib.contextmanager
def handing_over(
    head: nn.Module,
    method: str,
    workspace_bytes: int | None = None,
    skip_ignored: bool | None = None,
) -> Iterator[None]:
    """A block in which `head` runs with all its hooks, and returns `UnmadeLogits`."""
    setattr(head, method, functools.partial(_hand_over, head, workspace_bytes, skip_ignored))
    try:
        yield
    finally:
        delattr(head, method)


def _hand_over(
    head: Any,
    workspace_bytes: int | None,
    skip_ignored: bool | None,
    input: Tensor,
    *parameters: Tensor,
) -> UnmadeLogits:
    weight, bias = parameters or (head.weight, head.bias)
    hidden = input.to(torch.promote_types(input.dtype, weight.dtype))  # as the float32 head does
    # FSDP gives a gathered weight the `grad_dtype` in which it reduces.
    is_plain_leaf = type(weight) in (Tensor, nn.Parameter) and weight.is_leaf
    accumulates = is_plain_leaf and weight.grad_dtype == torch.float32
    buffer = GradBuffer(weight, "grad") if accumulates else None
    # Views, because a backward hook on a parameter itself would outlive the step.
    weight, bias = weight.view_as(weight), None if bias is None else bias.view(-1)
    return UnmadeLogits(hidden, weight, bias, workspace_bytes, skip_ignored, buffer)
