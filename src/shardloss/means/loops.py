"""What the training loop that runs a backward pass divides it by.

A model does not show which loop will train it, and no loop has a hook that would say. So a loss
looks at who has called backward, and corrects its gradient for that.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from shardloss import _frames, _private
from shardloss._autograd import Context
from shardloss._ops import define


class Loop(NamedTuple):
    owner: object
    divisor: float
    ends_step: bool | None = None  # whether the optimizer follows this backward, if that is known
    in_graph: bool = False  # whether it has divided the loss itself, and not the gradients
    scaler: torch.amp.GradScaler | None = None


def running_loops() -> list[Loop]:
    """Call it in backward. accelerate and Lightning can run DeepSpeed's, so there may be two."""
    loops = []
    if (accelerator := _frames.accelerator_in_backward()) is not None:
        divides = accelerator.distributed_type.name not in ("DEEPSPEED", "MEGATRON_LM")
        steps = accelerator.gradient_accumulation_steps if divides else 1
        loops.append(
            Loop(accelerator, steps, accelerator.sync_gradients, divides, accelerator.scaler)
        )
    if (found := _frames.lightning_in_backward()) is not None:
        trainer, ends_step = found
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        loops.append(Loop(trainer, trainer.accumulate_grad_batches, ends_step, True, scaler))
    if (found := _frames.deepspeed_in_backward()) is not None:
        engine, divides = found
        steps = engine.gradient_accumulation_steps() if divides else 1
        ends = None if engine.pipeline_parallelism else engine.is_gradient_accumulation_boundary()
        loops.append(Loop(engine, steps, ends, divides))
    if (schedule := _frames.schedule_in_backward()) is not None:
        steps = _private.pipelining.micro_batches(schedule) if schedule.scale_grads else 1
        loops.append(Loop(schedule, steps))
    return loops


def correction(loops: list[Loop], expected: float) -> float:
    """For a loss that has the `expected` divisor as a factor. With no loop seen, that holds."""
    return math.prod(loop.divisor for loop in loops) / expected if loops else 1.0


def callers_share(loops: list[Loop], gradient: Tensor) -> Tensor:
    """A loss's gradient, without what the loops themselves have done to that loss."""
    share = gradient.detach() * math.prod(loop.divisor for loop in loops if loop.in_graph)
    for scaler in [loop.scaler for loop in loops if loop.scaler is not None]:
        share = share / scaler.scale(torch.ones_like(share))
    return share


def corrected_in_graph(loss: Tensor, expected: float) -> Tensor:
    """`loss`, whose gradient gets its `correction` in compiled code, which can have no hook."""
    result: Tensor = _Corrected.apply(loss, expected)
    return result


def _correct(gradient: Tensor, expected: float) -> Tensor:
    return gradient * correction(running_loops(), expected)


_correct_op = define("correct_gradient", _correct, lambda x, _: torch.empty_like(x))


class _Corrected(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context[float], loss: Tensor, expected: float) -> Tensor:
        ctx.state = expected
        return loss.clone()

    @staticmethod
    def backward(ctx: Context[float], gradient: Tensor) -> tuple[Tensor, None]:
        return _correct_op(gradient, ctx.state), None
