"""Finds a framework's running call on the stack, where it offers no hook that would tell.

These are private names of other packages too. The tests of each framework's steps pin them.
"""

import sys
import threading
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any

from torch.autograd.graph import Node

_ENGINE = ("torch.autograd.graph", "_engine_run_backward")
_SCHEDULES = "torch.distributed.pipelining.schedules"
LIGHTNING = ("lightning.pytorch", "pytorch_lightning")


def _own_stack() -> Iterable[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(sys._getframe()))


def _backward_stacks() -> Iterable[FrameType]:
    """This thread's frames. A GPU's backward has its own thread, so there its caller's follow."""
    yield from _own_stack()
    # Python did not start that thread, and so has only a stand-in for it.
    if isinstance(threading.current_thread(), threading._DummyThread):
        for top in sys._current_frames().values():
            stack = [frame for frame, _ in traceback.walk_stack(top)]
            if _call_of(stack, *_ENGINE) is not None:
                yield from stack


def _call_of(frames: Iterable[FrameType], module: str, *functions: str) -> FrameType | None:
    """The innermost running call of one of these functions."""
    for frame in frames if module in sys.modules else ():
        if frame.f_code.co_name in functions and frame.f_globals.get("__name__") == module:
            return frame
    return None


def _receiver(frame: FrameType | None) -> Any:
    return None if frame is None else frame.f_locals["self"]


def backward_roots() -> list[Node]:
    """The nodes from which the running backward pass has started."""
    frame = _call_of(_backward_stacks(), *_ENGINE)
    roots = [] if frame is None else frame.f_locals["t_outputs"]
    nodes = [getattr(root, "node", None) or root.grad_fn for root in roots]  # or a `GradientEdge`
    return [node for node in nodes if node is not None]


# Pipelines


def running_schedule() -> Any:
    return _receiver(_call_of(_own_stack(), _SCHEDULES, "_step_microbatches"))


def schedule_in_backward() -> Any:
    return _receiver(_call_of(_backward_stacks(), _SCHEDULES, "_step_microbatches"))


def pipeline_is_inferring_shapes() -> bool:
    """Whether a schedule is trying a stage and its loss out, on activations that mean nothing."""
    functions = ("_prepare_forward_infra", "_prepare_backward_infra")
    return _call_of(_own_stack(), "torch.distributed.pipelining.stage", *functions) is not None


class MegatronMicroBatch:
    """One that a schedule of Megatron's is running. Keeping it keeps that call's tensors."""

    def __init__(self, frame: FrameType) -> None:
        self._frame, given = frame, frame.f_locals
        self.index: int | None = given.get("current_microbatch")  # not known inside `loss_func`
        self.in_step = int(given["num_microbatches"])
        # What the schedule divides a loss by, if `loss_func` returns two values.
        self.loss_divisor = self.in_step / int(given["cp_group_size"] or 1)

    def has_a_token_count(self) -> bool:
        """Once `loss_func` has returned: whether it gave one. Megatron's stand-in is a CPU zero."""
        count = self._frame.f_locals["num_tokens"]
        return not getattr(count, "is_cpu", True) or bool(count)


def megatron_micro_batch() -> MegatronMicroBatch | None:
    functions = ("forward_step", "forward_step_calc_loss")
    frame = _call_of(_own_stack(), "megatron.core.pipeline_parallel.schedules", *functions)
    return None if frame is None else MegatronMicroBatch(frame)


# accelerate, Lightning and DeepSpeed


def accelerator_in_backward() -> Any:
    return _receiver(_call_of(_backward_stacks(), "accelerate.accelerator", "backward"))


def accelerate_is_choosing_to_sync() -> bool:
    """Whether `accumulate()` is being entered."""
    return _call_of(_own_stack(), "accelerate.accelerator", "_do_sync") is not None


def lightning_in_backward() -> tuple[Any, bool] | None:
    """Under automatic optimization: the trainer, and whether its optimizer comes next."""
    for module in (f"{package}.loops.optimization.automatic" for package in LIGHTNING):
        if (loop := _receiver(_call_of(_backward_stacks(), module, "backward_fn"))) is not None:
            return loop.trainer, not loop.trainer.fit_loop._should_accumulate()
    return None


def deepspeed_in_backward() -> tuple[Any, bool] | None:
    """The engine, and whether it divides by its accumulation steps."""
    frame = _call_of(_backward_stacks(), "deepspeed.runtime.engine", "backward")
    return None if frame is None else (_receiver(frame), frame.f_locals["scale_wrt_gas"])
