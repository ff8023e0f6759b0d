"""Finds what a micro-batch's loss is a mean over, from the graph that computed it."""

import functools
import operator
import threading
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from shardloss import _private
from shardloss.means.graph import gives_a_scalar, inputs_of
from shardloss.means.step_mean import is_a_step_means_loss

Count = Tensor | float
_COUNT = "shardloss count"  # in the metadata of the node of one of our own means
_STACKS = ("StackBackward", "CatBackward")


class _Observing(threading.local):
    """Off by default, since a loss that is kept would keep its tokens' shares."""

    on = False


observing = _Observing()


class _Mean(NamedTuple):
    denominator: Count
    rank: int  # the lowest is the loss's main term
    name: str
    over: Node | None  # what averages it with other terms, if anything


_OF_CLASSES, _OF_TOKENS, _OF_WEIGHTS, _OF_NOTHING = range(4)
_NEARBY = 8  # steps from a cross entropy for each token to its mean


def mean_of(mean: Tensor, shares: Count) -> Tensor:
    """`mean`, noted to be a sum over that of `shares`."""
    if not torch.compiler.is_compiling() and observing.on and mean.grad_fn is not None:
        count = shares.detach().sum() if isinstance(shares, Tensor) else shares
        mean.grad_fn.metadata[_COUNT] = count  # type: ignore[index]
    return mean


def count_of(loss: Node) -> Count | None:
    """That of its first cross entropy, or else of its first mean. Call it before backward.

    None if there is none, or if an average of like means may be one over a batch's examples.
    """
    means = sorted(_means_in(loss), key=lambda mean: mean.rank)
    if not means or (means[0].over is not None and any(x[1:] == means[0][1:] for x in means[1:])):
        return None
    return means[0].denominator


def _means_in(loss: Node) -> Iterator[_Mean]:
    """From left to right. Each waiting node has the divisors above it, and its `_Mean.over`."""
    waiting: list[tuple[Node, tuple[Count, ...], Node | None]] = [(loss, (), None)]
    seen = set()
    while waiting:
        node, divisors, over = waiting.pop()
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
            yield _Mean(node.metadata[_COUNT], _OF_CLASSES, name, over)  # type: ignore[index]
        elif _is_zeroed(node):  # as for a batch with no labels
            yield _Mean(0, _OF_NOTHING, name, None)
        elif _reduces(node) and not _takes_scalars(node):
            yield from _mean_at(node, divisors, over)
        else:
            if name.startswith("DivBackward") and _has_a_constant(node):
                divisors, over = (*divisors, _private.saved_operand(node)), over or node
            elif name.startswith("MeanBackward"):
                over = over or node
            # A wrapper's node has further outputs, and so inputs that are no part of the loss.
            parts = [x for x in inputs if gives_a_scalar(x) or x.name().startswith(_STACKS)]
            waiting += [(x, divisors, over) for x in reversed(parts)]


def _mean_at(node: Node, divisors: tuple[Count, ...], over: Node | None) -> Iterator[_Mean]:
    """A sum's count is all that it is divided by. So is that of `Tensor.mean`, dim by dim."""
    count, name, rank = _private.count_of_mean(node), node.name(), _rank_of(node)
    if count is not None and _private.has_reduction(node):
        yield _Mean(count, rank, name, over)
        return
    while node.name().startswith(("MeanBackward", "SumBackward")):
        if (each := _private.count_of_mean(node)) is not None:
            divisors = (*divisors, each)
        (node,) = inputs_of(node)
    if divisors:
        product = functools.reduce(operator.mul, divisors)
        yield _Mean(product, rank, name, None if count is None else over)


def _rank_of(node: Node) -> int:
    nodes = [node]
    for _ in range(_NEARBY):
        if any(x.name().startswith("NllLoss") for x in nodes):
            return _OF_CLASSES
        nodes = list({x for each in nodes for x in inputs_of(each)})
    while len(node.next_functions) == 1 and "Embedding" not in node.name():
        (node,) = inputs_of(node) or [node]
    return _OF_TOKENS if node.next_functions else _OF_WEIGHTS


def _reduces(node: Node) -> bool:
    reducers = ("SumBackward", "MeanBackward", "NansumBackward", "DotBackward", "_WeightedSum")
    return node.name().startswith(reducers) or _private.has_reduction(node)


def _takes_scalars(node: Node) -> bool:
    """As the mean of a loss does, or that of a stack of terms."""
    source, index = node.next_functions[0]
    if source is None or _private.has_reduction(node):
        return False
    stacks = source.name().startswith(_STACKS) and all(map(gives_a_scalar, inputs_of(source)))
    return stacks or not _private.output_shapes(source)[index]


def _has_a_constant(node: Node) -> bool:
    return inputs_of(node) == [node.next_functions[0][0]]


def _is_zeroed(node: Node) -> bool:
    if not (node.name().startswith("MulBackward") and _has_a_constant(node)):
        return False
    factor = torch.as_tensor(_private.saved_operand(node))
    return factor.is_cpu and not factor.any()
