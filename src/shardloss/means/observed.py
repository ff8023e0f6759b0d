"""Finds what a micro-batch's loss is a mean over, from the graph that computed it."""

import dataclasses
import functools
import operator
import threading
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import Node

from shardloss import _private
from shardloss.means.graph import gives_a_scalar, inputs_of
from shardloss.means.shadows import Shadows
from shardloss.means.step_mean import is_a_step_means_loss

Count = Tensor | float
_NOTE, _STEPS = "shardloss term", "shardloss steps"  # in the metadata of a node
_STACKS = ("StackBackward", "CatBackward")
_REDUCERS = ("SumBackward", "MeanBackward", "NansumBackward", "DotBackward")
_CURVED = ("Sqrt", "Rsqrt", "Pow", "ExpBackward", "LogBackward", "Reciprocal", "Tanh", "Sigmoid")
# The lowest rank is the loss's main term.
OF_CLASSES, OF_TOKENS, OF_WEIGHTS, OF_NOTHING = range(4)
_NEARBY = 8  # steps from a cross entropy for each token to its mean


class _Observing(threading.local):
    """Off by default, since a loss that is kept would keep its tokens' shares."""

    on = False
    shadows: Shadows | None = None  # the graph of a loss that has no gradient


observing = _Observing()


@dataclasses.dataclass(frozen=True, eq=False)
class Note:
    """What is known of a scalar where it is made, so that its graph need not be read."""

    count: Count | None = None  # None for a sum
    scaled: bool = False  # whether it is already divided by the whole step's count
    others: Count = 0  # as `others_of` gives them, for a scalar that has several terms
    value: Tensor | None = None
    bare: bool = False  # whether it is just a sum over the step's count, with no other factor


@dataclasses.dataclass(frozen=True, eq=False)
class Term:
    """One of the scalars that a loss adds up, with the constants on the way from it to the loss."""

    node: Node
    rank: int = OF_WEIGHTS
    note: Note | None = None
    sizes: tuple[Count, ...] = ()  # what `Tensor.mean` has divided by, dim by dim
    divisors: tuple[Count, ...] = ()
    factors: tuple[Count, ...] = ()
    steps: int = 1  # the accumulation steps, if they were seen to divide it
    averaged: Node | None = None  # what may average it with other terms
    curved: bool = False  # as under a square root, which no weight can pass

    @property
    def scaled(self) -> bool:
        return self.note is not None and self.note.scaled

    @property
    def is_a_sum(self) -> bool:
        return not self.sizes and (self.note is None or self.note.count is None)

    @property
    def count(self) -> Count | None:
        """What it is a mean over. A sum's count is all that it is divided by."""
        if self.curved or self.scaled:
            return None
        if not self.is_a_sum and self.note is not None:
            return self.note.count
        numbers = (*self.sizes, *self.divisors)
        return functools.reduce(operator.mul, numbers) if numbers else None

    def is_averaged_with(self, other: "Term") -> bool:
        alike = (self.rank, self.node.name()) == (other.rank, other.node.name())
        means = not (self.is_a_sum or other.is_a_sum)
        return alike and means and self.averaged is not None and self.averaged is other.averaged


def node_of(loss: Tensor) -> Node | None:
    shadows = observing.shadows
    return loss.grad_fn if shadows is None or loss.requires_grad else shadows.of(loss).grad_fn


def noted(scalar: Tensor, note: Note) -> Tensor:
    if observing.shadows is not None and not scalar.requires_grad:
        observing.shadows.start(scalar)
    if (node := node_of(scalar)) is not None:
        _private.autograd.metadata_of(node)[_NOTE] = note
    return scalar


def note_steps(quotient: Tensor, steps: int) -> None:
    _private.autograd.metadata_of(quotient.grad_fn)[_STEPS] = steps


def mean_of(mean: Tensor, shares: Count | None) -> Tensor:
    """`mean`, noted to be a sum over that of `shares`, or with None over nothing yet."""
    if torch.compiler.is_compiling() or not observing.on:
        return mean
    return noted(mean, Note(shares.detach().sum() if isinstance(shares, Tensor) else shares))


def terms_of(loss: Node) -> list[Term]:
    """Before backward. The main one leads: the first cross entropy, or else the first mean."""
    terms = list(_terms_in(loss))
    curved = {term.node for term in terms if term.curved}
    return sorted((x for x in terms if x.curved or x.node not in curved), key=order)


def terms_of_loss(loss: Tensor) -> list[Term]:
    """Empty if it has no graph."""
    return [] if (root := node_of(loss)) is None else terms_of(root)


def order(term: Term) -> tuple[int, ...]:
    unknown = term.count is None and not term.scaled
    return (term.rank != OF_CLASSES, unknown and term.rank != OF_CLASSES, term.rank)


def others_of(terms: Sequence[Term], every_mean: bool = False) -> Count:
    """A mix of the counts of the terms that stand level with the main one.

    One weight suits them all only if this is the same multiple of the main count in every part of
    a step. Any other term is taken to go with the main term's tokens.
    """
    main, total = terms[0], 0.0
    level = [x for x in terms[1:] if every_mean or x.rank == OF_CLASSES or x.is_averaged_with(main)]
    parts = [x.count for x in level] + [x.note.others for x in (main, *level) if x.note]
    for i, part in enumerate(x for x in parts if x is not None):
        total = total + (part.double() if isinstance(part, Tensor) else part) * (i + 2) ** 0.5
    return total


def shield_empty(terms: Sequence[Term]) -> None:
    """A sum over a count of zero would get the gradient 0 / 0."""
    for term in terms:
        if term.divisors and term.is_a_sum and not (term.curved or term.scaled):
            empty = torch.as_tensor(functools.reduce(operator.mul, term.divisors)) == 0
            term.node.register_prehook(functools.partial(_unless, empty))


def _unless(empty: Tensor, gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    return tuple(x if x is None else x.masked_fill(empty.to(x.device), 0) for x in gradients)


def _terms_in(loss: Node) -> Iterator[Term]:
    """From left to right."""
    waiting, seen = [Term(loss)], set()
    while waiting:
        term = waiting.pop()
        node, name = term.node, term.node.name()
        if (node, term.curved) in seen:
            continue
        seen.add((node, term.curved))
        metadata = _private.autograd.metadata_of(node)
        note = Note(scaled=True) if is_a_step_means_loss(node) else metadata.get(_NOTE)
        # A wrapper's node has further outputs, and so inputs that are no part of the loss.
        parts = [x for x in inputs_of(node) if gives_a_scalar(x) or x.name().startswith(_STACKS)]
        if note is not None:
            yield dataclasses.replace(term, rank=OF_CLASSES, note=note)
        elif _is_zeroed(node):  # as for a batch with no labels
            yield Term(node, OF_NOTHING, Note(0))
        elif _reduces(node) and not _takes_scalars(node):
            yield _at_reduction(term)
        elif not parts:
            yield dataclasses.replace(term, curved=True)
        else:
            if (steps := metadata.get(_STEPS)) is not None:
                term = dataclasses.replace(term, steps=term.steps * steps)
            elif name.startswith("DivBackward") and _has_a_constant(node):
                divisors = (*term.divisors, _private.autograd.saved_operand(node))
                term = dataclasses.replace(term, divisors=divisors, averaged=term.averaged or node)
            elif name.startswith("MulBackward") and (factor := _factor_of(node)) is not None:
                term = dataclasses.replace(term, factors=(*term.factors, factor))
            elif name.startswith("MeanBackward"):
                term = dataclasses.replace(term, averaged=term.averaged or node)
            elif name.startswith(_CURVED):
                term = dataclasses.replace(term, curved=True)
            waiting += [dataclasses.replace(term, node=x) for x in reversed(parts)]


def _at_reduction(term: Term) -> Term:
    node, rank, sizes = term.node, _rank_of(term.node), []
    if (
        _private.autograd.has_reduction(node)
        and (count := _private.autograd.count_of_mean(node)) is not None
    ):
        return dataclasses.replace(term, rank=rank, note=Note(count))
    while node.name().startswith(("MeanBackward", "SumBackward")):
        if (each := _private.autograd.count_of_mean(node)) is not None:
            sizes.append(each)
        (node,) = inputs_of(node)
    return dataclasses.replace(term, rank=rank, sizes=tuple(sizes))


def _rank_of(node: Node) -> int:
    nodes = [node]
    for _ in range(_NEARBY):
        if any(x.name().startswith("NllLoss") for x in nodes):
            return OF_CLASSES
        nodes = list({x for each in nodes for x in inputs_of(each)})
    while len(node.next_functions) == 1 and "Embedding" not in node.name():
        (node,) = inputs_of(node) or [node]
    return OF_TOKENS if node.next_functions else OF_WEIGHTS


def _reduces(node: Node) -> bool:
    return node.name().startswith(_REDUCERS) or _private.autograd.has_reduction(node)


def _takes_scalars(node: Node) -> bool:
    """As the mean of a loss does, or that of a stack of terms."""
    source, index = node.next_functions[0]
    if source is None or _private.autograd.has_reduction(node):
        return False
    stacks = source.name().startswith(_STACKS) and all(map(gives_a_scalar, inputs_of(source)))
    return stacks or not _private.autograd.output_shapes(source)[index]


def _has_a_constant(node: Node) -> bool:
    return inputs_of(node) == [node.next_functions[0][0]]


def _factor_of(node: Node) -> Count | None:
    if len(inputs_of(node)) != 1:
        return None
    return _private.autograd.saved_operand(node, first=not _has_a_constant(node))


def _is_zeroed(node: Node) -> bool:
    if not node.name().startswith("MulBackward") or (factor := _factor_of(node)) is None:
        return False
    return torch.as_tensor(factor).is_cpu and not torch.as_tensor(factor).any()
