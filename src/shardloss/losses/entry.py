"""What may stand between a call and its steps: a fused head, a checkpoint or a type checker."""

import functools
from collections.abc import Callable
from typing import TypeVar

from torch import Tensor

from shardloss import _private
from shardloss.losses.call import Call
from shardloss.losses.typecheck import typechecked

Result = TypeVar("Result")


class LazyLogits(Tensor):
    """Logits that a fused head, in a higher layer, has not computed."""

    def run_loss(self, run: Callable[[Call], Result], call: Call) -> Result:
        """``run(call)``, with no lazy logits left in `call`."""
        raise NotImplementedError


def enter(steps: Callable[[Call], Result], call: Call) -> Result:
    for value in call.arguments():
        if isinstance(value, LazyLogits):
            return value.run_loss(functools.partial(_run, steps), call)
    return _run(steps, call)


def _run(steps: Callable[[Call], Result], call: Call) -> Result:
    if _private.spmd_types.checker() is not None:
        steps = functools.partial(typechecked, steps)
    return _private.autograd.outside_selective_checkpoint(steps, call)
