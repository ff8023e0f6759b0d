"""An `Objective` for any per-token function, differentiated by autograd inside each chunk."""

from collections.abc import Callable

import torch
from torch import Tensor

from shardloss.softmax.source import Take
from shardloss.softmax.statistics import Stats, Summary


def all_tokens(tensor: Tensor) -> Tensor:
    """The `Take` of the one evaluation that joins the caller's graph. Any other detaches."""
    return tensor


class Differentiated:
    """`function` gets statistics and a `Take` that cuts its own per-token inputs to match."""

    def __init__(self, function: Callable[[Summary, Take], Tensor]) -> None:
        self._function = function

    def losses(self, summary: Summary) -> Tensor:
        return self._function(summary, all_tokens)

    def upstream(self, summary: Summary, take: Take) -> Stats:
        return self.evaluate(summary, take)[1]

    def evaluate(self, summary: Summary, take: Take) -> tuple[Tensor, Stats]:
        """The losses and their `upstream`, with no link to the caller's graph."""
        # Under activation checkpointing, this small graph must not join the checkpointed one.
        own_graph = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
        with own_graph, torch.enable_grad():
            stats = [None if x is None else x.detach().requires_grad_() for x in summary.stats]
            losses = self._function(summary._replace(stats=Stats._make(stats)), take)
            leaves = [x for x in stats if x is not None]
            found = [torch.zeros_like(leaf) for leaf in leaves]
            if losses.requires_grad:
                found = list(torch.autograd.grad(losses.sum(), leaves, materialize_grads=True))
        return losses.detach(), Stats._make(None if x is None else found.pop(0) for x in stats)
