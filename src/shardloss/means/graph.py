"""Reads the autograd graph around a loss, to see what has been done with it."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch import nn
from torch.autograd.graph import Node

from shardloss import _private

_SUMS = ("AddBackward", "SubBackward", "StackBackward", "CatBackward")


def inputs_of(node: Node) -> list[Node]:
    return [each for each, _ in node.next_functions if each is not None]


def gives_a_scalar(node: Node) -> bool:
    return any(math.prod(shape) == 1 for shape in _private.autograd.output_shapes(node))


class Use(NamedTuple):
    """What one backward pass does with the losses of one mean."""

    other_terms: bool  # whether anything else with a gradient was added to them
    divisions: int  # of all of them together
    multiplications: int


def use_of(roots: Sequence[Node], is_loss: Callable[[Node], bool]) -> Use:
    """Only the arithmetic on scalars is read, so this takes a few steps however deep the model."""
    parents: dict[Node, list[Node]] = {root: [] for root in roots}
    waiting, losses = list(parents), []
    while waiting:
        node = waiting.pop()
        if is_loss(node):
            losses.append(node)
        elif gives_a_scalar(node) or node.name().startswith(_SUMS[2:]):
            for child in inputs_of(node):
                waiting += [] if child in parents else [child]
                parents.setdefault(child, []).append(node)
    above = _with_ancestors(losses, parents)
    between = above - set(losses)
    terms = [x for node in between if node.name().startswith(_SUMS) for x in inputs_of(node)]
    others = bool(losses) and not above.issuperset([*roots, *terms])
    common = _with_ancestors(losses[:1], parents) & _with_ancestors(losses[-1:], parents) & between
    names = [node.name()[:11] for node in common]
    return Use(others, names.count("DivBackward"), names.count("MulBackward"))


def _with_ancestors(nodes: list[Node], parents: dict[Node, list[Node]]) -> set[Node]:
    found, waiting = set(nodes), list(nodes)
    while waiting:
        new = set(parents[waiting.pop()]) - found
        found |= new
        waiting += new
    return found


def all_nodes(start: Node | None) -> Iterator[Node]:
    """`start` and all that it was made from, first inputs first."""
    waiting = [] if start is None else [start]
    seen = set(waiting)
    while waiting:
        yield (node := waiting.pop())
        new = [x for x in inputs_of(node) if x not in seen]
        seen.update(new)
        waiting += reversed(new)


def first_parameter(start: Node) -> nn.Parameter | None:
    leaves = (getattr(node, "variable", None) for node in all_nodes(start))
    return next((leaf for leaf in leaves if isinstance(leaf, nn.Parameter)), None)
