"""Runs torchtitan's hooks beside ours on a small input, so that any version that fits is used."""

import contextlib
import functools
import inspect
from collections.abc import Iterator

import spmd_types as spmd
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchtitan.components import loss as stock
from torchtitan.distributed.spmd_types import set_current_spmd_mesh

from shardloss.integrations.hooks import Framework, StandIn, refusing_errors
from shardloss.integrations.torchtitan import scoring
from shardloss.integrations.torchtitan.head import UnmadeLogits, handing_over

TORCHTITAN = Framework("torchtitan", "0.4")


@functools.cache
def check_cross_entropy() -> None:
    """The chunked loss must call the head once a chunk, and give the result to `loss_fn.fn`."""
    with _alone(), refusing_errors(TORCHTITAN, "ChunkedLossWrapper with CrossEntropyLoss"):
        # Unwrapped, or torchtitan might compile it for the CPU.
        plain = inspect.unwrap(stock.cross_entropy_loss)
        theirs, _ = _step(plain, fused=False)
        ours, outputs = _step(StandIn(TORCHTITAN, plain, scoring.cross_entropy_loss), fused=True)
        if outputs != [UnmadeLogits]:
            raise ValueError("it does not call lm_head once for one chunk")
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)
    TORCHTITAN.say_if_untested()


@functools.cache
def checked_logprobs() -> StandIn:
    hidden, weight, bias, labels = _operands()
    trial = {
        "logits": F.linear(hidden, weight, bias).requires_grad_(),
        "labels": labels,
        "vocab_parallel_group": None,
        "return_entropy": True,
    }
    ours = StandIn(TORCHTITAN, inspect.unwrap(stock.compute_logprobs), scoring.compute_logprobs)
    with _alone():
        return ours.check(trial)


def is_linear(head: nn.Module, method: str) -> bool:
    """Whether the method that we would replace still computes `F.linear`."""
    if method == "forward":  # torch's own
        return True
    operands = _operands()[:3]
    with _alone(), contextlib.suppress(Exception):
        torch.testing.assert_close(getattr(head, method)(*operands), F.linear(*operands))
        return True
    return False


def _step(function: object, fused: bool) -> tuple[list[Tensor | None], list[type]]:
    """The loss and its gradients, and what the head returned."""
    hidden, weight, bias, labels = _operands()
    head = nn.Linear(1, 1, device="meta")  # which draws no random numbers
    head.weight, head.bias = nn.Parameter(weight), nn.Parameter(bias)
    outputs: list[type] = []
    head.register_forward_hook(lambda module, args, output: outputs.append(type(output)))
    wrapper = stock.ChunkedLossWrapper.Config(num_chunks=2).build()
    wrapper.set_lm_head(head)
    wrapper.loss_fn.fn = function
    if fused:
        wrapper.num_chunks = 1
    with handing_over(head, "forward") if fused else contextlib.nullcontext():
        loss = wrapper(hidden.requires_grad_(), labels, labels.count_nonzero())[0]
    loss.backward()
    return [loss, hidden.grad, head.weight.grad, head.bias.grad], outputs


def _operands() -> tuple[Tensor, Tensor, Tensor, Tensor]:
    draw = functools.partial(
        torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu"
    )
    labels = torch.tensor([4, stock.IGNORE_INDEX, 0, 2], device="cpu")
    return draw(4, 3), draw(5, 3), draw(5), labels


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    """Outside the caller's mesh and modes."""
    with (
        set_current_spmd_mesh(None),
        spmd.no_typecheck(),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        yield
