"""Finds what a micro-batch's loss is a mean over, from the graph that computed it."""

import threading
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from shardloss import _private
from shardloss.means.graph import inputs_of
from shardloss.means.step_mean import is_a_step_means_loss

Count = Tensor | float
_COUNT = "shardloss count"  # in the metadata of the node of one of our own means


class _Observing(threading.local):
    """Off by default, since a loss that is kept would keep its tokens' shares."""

    on = False


observing = _Observing()


class _Mean(NamedTuple):
    denominator: Count
    of_classes: bool  # whether it is a cross entropy, or one of our own losses


def mean_of(mean: Tensor, shares: Count) -> Tensor:
    """`mean`, noted to be a sum over that of `shares`."""
    if not torch.compiler.is_compiling() and observing.on and mean.grad_fn is not None:
        count = shares.detach().sum() if isinstance(shares, Tensor) else shares
        mean.grad_fn.metadata[_COUNT] = count  # type: ignore[index]
    return mean


def count_of(loss: Node) -> Count | None:
    """That of its first cross entropy, or else of its first mean. Call it before backward."""
    means = list(_means_in(loss))
    return next((x.denominator for x in sorted(means, key=lambda x: not x.of_classes)), None)


def _means_in(loss: Node) -> Iterator[_Mean]:
    """From left to right. Each waiting node has the division that is nearest above it, if any."""
    waiting: list[tuple[Node, Node | None]] = [(loss, None)]
    seen = set()
    while waiting:
        node, division = waiting.pop()
        name, inputs = node.name(), inputs_of(node)
        if node in seen:
            continue
        seen.add(node)
        if is_a_step_means_loss(node):
            raise ValueError(
                "this loss is already a part of a GlobalMean or DeferredMean, and would be weighed "
                "twice; drop its normalizer=, or the callback"
            )
        if _COUNT in node.metadata:  # type: ignore[operator]
            yield _Mean(node.metadata[_COUNT], True)  # type: ignore[index]
        elif all(map(_private.gives_a_scalar, inputs)) and not _reduces(node):
            divides = name.startswith("DivBackward") and inputs == [node.next_functions[0][0]]
            waiting += [(x, node if divides else division) for x in reversed(inputs)]
        elif name.startswith(("StackBackward", "CatBackward")):
            waiting += [(x, None) for x in reversed(inputs)]
        elif _reduces(node) and _is_stack_of_scalars(inputs[0]):
            waiting.append((inputs[0], None))
        elif (count := _private.count_of_mean(node)) is not None:
            yield _Mean(count, name.startswith("NllLoss"))
        elif division is not None and _reduces(node):
            yield _Mean(_private.saved_divisor(division), name.startswith("NllLoss"))
        elif not _reduces(node):  # a wrapper's, with further outputs
            waiting += [(x, division) for x in reversed(inputs) if _private.gives_a_scalar(x)]


def _reduces(node: Node) -> bool:
    name = node.name()
    reducers = ("SumBackward", "MeanBackward", "NansumBackward", "DotBackward", "_WeightedSum")
    return name.startswith(reducers) or _private.has_reduction(node)


def _is_stack_of_scalars(node: Node) -> bool:
    stacks = node.name().startswith("StackBackward")
    return stacks and all(map(_private.gives_a_scalar, inputs_of(node)))
