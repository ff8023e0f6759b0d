"""The plan of a call: what its backward pass starts from, and how much memory its logits get.

It follows from sizes that all class shards know alike, so their collectives match.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from shardloss.kernels import matmul
from shardloss.kernels.contract import TILE, compute_dtype
from shardloss.linear.layer import Layer
from shardloss.softmax.statistics import Request

KEPT = "kept"  # forward keeps all logits, packed; three matmuls
AT_ONCE = "at once"  # each chunk of tokens finishes its gradients in forward; three matmuls
AGAIN = "again"  # backward makes the logits again; four matmuls

_CPU_WORKSPACE_BYTES = 128 * 2**20  # for the student, and again for a teacher
# On a GPU the default is what stored logits would need, but within these bounds. Chunks that add
# to a float32 weight gradient read and write all of it, so they should be larger than others.
_LEAST_BYTES = 2**28
_MOST_BYTES = {KEPT: 13 * 2**28, AT_ONCE: 10 * 2**28, AGAIN: 2**30}
# In sixteenths of a byte: a packed logit with its tile's sums, and the least float32 scratch space.
PACKED_SIXTEENTHS, _SCRATCH_SIXTEENTHS = 33, 8


class Plan(NamedTuple):
    mode: str
    workspace_bytes: int


class Sizes:
    """Those of one call, as if its classes were split evenly."""

    def __init__(self, layers: Sequence[Layer], request: Request) -> None:
        self.layers, self._request = layers, request
        self.tokens = math.prod(layers[0].hidden.shape[:-1])
        ranks = math.prod([axis.ranks for axis in request.classes.axes])
        self.width = divide_up(request.classes.size, ranks)
        self.operands = [
            matmul.operands(x.hidden.device, x.precision, request.backend) for x in layers
        ]
        # Whether a block of classes can be read with nothing beside it.
        self.plain = len(layers) == 1 and request.soft.probs is None and not request.top
        self.may_skip = request.scored is not None and all([x.skip_ignored for x in layers])  # noqa: C419

    def packs(self, mode: str) -> bool:
        """Whether a chunk's logits are held packed, in memory that their gradient takes over."""
        return mode != AGAIN and len(self.layers) == 1 and self.operands[0].itemsize == 2

    def logit_bytes(self, index: int = 0) -> int:
        """A logit that is not packed, and its gradient if that cannot overwrite it."""
        wide, operand = compute_dtype(self.layers[index].precision), self.operands[index]
        return wide.itemsize + (0 if operand == wide else operand.itemsize)

    def token_bytes(self, mode: str) -> int:
        probs = self._request.soft.probs
        copied = self.width * probs.dtype.itemsize if self.may_skip and probs is not None else 0
        if self.packs(mode):
            return copied + divide_up(self.width * (PACKED_SIXTEENTHS + _SCRATCH_SIXTEENTHS), 16)
        for index, layer in enumerate(self.layers):
            if layer.weight is None:  # a copy of its stored row, and one for the gradient
                copied += 2 * self.width * layer.hidden.dtype.itemsize
            else:  # its logits, its hidden state and that one's gradient
                hidden = layer.hidden.shape[-1] * compute_dtype(layer.precision).itemsize
                copied += self.width * self.logit_bytes(index) + 2 * hidden
        return copied

    def tiles_by_classes(self, workspace_bytes: int) -> bool:
        """Whether all tokens can go through blocks of classes, and that gives the squarer tiles."""
        fits = self.tokens * TILE * self.logit_bytes() <= workspace_bytes
        return self.plain and fits and self.tokens <= self.width


def choose(sizes: Sizes, summed: bool, trains: bool, can_finish: bool) -> Plan:
    """For losses that are `summed`, or not, with a weight that `trains`, or not.

    `can_finish` says that the gradient of their sum can be worked out inside the loop.
    """
    student, given = sizes.layers[0], [x.workspace_bytes for x in sizes.layers if x.workspace_bytes]
    stored = sizes.tokens * sizes.width * sizes.operands[0].itemsize
    weight_bytes = sum_bytes = 0
    if trains and student.weight is not None:
        elements = sizes.width * student.hidden.shape[-1]
        weight_bytes = elements * student.weight.dtype.itemsize
        sum_bytes = elements * compute_dtype(student.precision).itemsize

    def plan(mode: str, room: int, most: int) -> Plan:
        if given or student.hidden.is_cpu:
            return Plan(mode, min(given) if given else _CPU_WORKSPACE_BYTES * len(sizes.layers))
        return Plan(mode, max(_LEAST_BYTES, min(room, most)))

    if len(sizes.layers) > 1:  # a teacher doubles the bytes a token, and takes no other schedule
        most = _MOST_BYTES[KEPT]
        return plan(AT_ONCE if summed and can_finish else AGAIN, most, most)
    again = plan(AGAIN, stored, _MOST_BYTES[AGAIN])
    if not summed:
        return again
    # The scratch space is gone before the weight's gradient comes. Up to the size of a float32
    # weight, kept logits are also smaller than the sums of chunks.
    kept = plan(KEPT, stored + weight_bytes, max(_MOST_BYTES[KEPT], sum_bytes * 4 // 3))
    fits = sizes.tokens * sizes.token_bytes(KEPT) <= kept.workspace_bytes
    if trains and fits and sizes.packs(KEPT):  # wider logits would save nothing
        return kept
    # Who asks for less than the weight's size is not served by a float32 copy of it.
    frugal = len(given) > 0 and sum_bytes > weight_bytes and again.workspace_bytes < weight_bytes
    if not can_finish or (frugal and sizes.tiles_by_classes(again.workspace_bytes)):
        return again
    most = _MOST_BYTES[AT_ONCE if trains else AGAIN]
    return plan(AT_ONCE, stored + weight_bytes - sum_bytes, most)


def divide_up(a: int, b: int) -> int:
    return (a + b - 1) // b
