"""Runs a loss forward and backward on placed arguments, and compares with unsharded float64."""

from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves

from tests.support.placing import ClassShards, place
from tests.support.reference import assert_near, double, whole


class Outcome(NamedTuple):
    result: Any  # as the loss returned it: a tensor, or a tuple or dict of them
    upstream: list  # the gradient that each differentiable result was given
    gradients: dict  # of the arguments that got one


def positive(output, generator):
    return torch.rand(output.shape, generator=generator) + 0.5


def signed(output, generator):
    return torch.randn(output.shape, generator=generator)


def accumulated(outputs, leaves, upstream):
    torch.autograd.backward(outputs, upstream)
    return [leaf.grad for leaf in leaves]


def evaluate(function, call, draw=positive, backward=accumulated, seed=1):
    """`draw` makes the upstream gradients, which are the same for any layout, dtype and device."""
    result, generator = function(**call), torch.Generator().manual_seed(seed)
    outputs = [whole(x) for x in tree_leaves(result) if x is not None and x.requires_grad]
    upstream = [draw(x, generator).to(x.device, x.dtype) for x in outputs]
    leaves = {key: x for key, x in call.items() if getattr(x, "requires_grad", False)}
    found = backward(outputs, list(leaves.values()), upstream) if outputs else []
    gradients = {key: x for key, x in zip(leaves, found, strict=False) if x is not None}
    for key, gradient in gradients.items():
        if isinstance(call[key], DTensor) and not any(p.is_partial() for p in call[key].placements):
            assert gradient.placements == call[key].placements, f"d {key} is misplaced"
    return Outcome(result, upstream, gradients)


def expected(function, call, draw=positive):
    """`evaluate`, on whole float64 copies."""
    return evaluate(function, {key: double(value) for key, value in call.items()}, draw)


def check(ours, exact, call, layout=None, *, given=None, floor=0.0, floors=None, draw=positive):
    """`ours` under `layout` has the results and gradients of `exact`. Returns its result.

    `given` has arguments that the test has placed itself. `floor` is that of `assert_near`, and
    `floors` has another for some arguments' gradients.
    """
    answer, _, gradients = expected(exact, call, draw)
    found = evaluate(ours, place(call, layout) | (given or {}), draw)
    for mine, theirs in zip(tree_leaves(found.result), tree_leaves(answer), strict=True):
        if theirs is None:
            assert mine is None
        elif theirs.is_floating_point():
            assert_near(mine, theirs, floor=floor)
        else:
            assert torch.equal(whole(mine).cpu(), theirs)
    if isinstance(layout, ClassShards):
        gradients, _ = layout.cut(call, gradients)
    assert found.gradients.keys() == gradients.keys()
    for key, gradient in gradients.items():
        assert_near(found.gradients[key], gradient, floor=(floors or {}).get(key, floor))
    return found.result
