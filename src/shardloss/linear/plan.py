"""The plan of a call: how it gets its gradients, and how much memory its logits get.

It follows from sizes that all class shards know alike, so their collectives match. Their first
message checks that.
"""

import math
from typing import NamedTuple

import torch

from shardloss.kernels import matmul
from shardloss.kernels.contract import TILE, compute_dtype
from shardloss.linear.layer import Linear, Source, Stored, rows_of
from shardloss.softmax.statistics import Request

# The strategies, with their matmuls.
NO_GRAD = "no gradient"  # one
SAVE_LOGITS = "save logits"  # three: forward saves them all, packed
GRAD_IN_FORWARD = "gradient in forward"  # three: each chunk finishes the gradients of a sum
RECOMPUTE = "recompute"  # four: backward makes the logits again
# Two, for a frozen layer. Forward finds each log-probability's gradient for its hidden state, and
# backward scales that. If another statistic gets a gradient too, backward recomputes.
SAVE_SLOPES = "save slopes"

# What a pass holds at a time.
ALL_ROWS = "all rows"  # the logits of all tokens
SOME_ROWS = "some rows"  # those of a chunk of tokens
BLOCK = "block"  # only what it is reading, which may be some classes of all tokens

_CPU_WORKSPACE_BYTES = 128 * 2**20  # for the student, and again for a teacher
# On a GPU the default is what stored logits would need, but within these bounds. Chunks that add
# to a float32 weight gradient read and write all of it, so they should be larger than others.
_LEAST_BYTES = 2**28
_MOST_BYTES = {ALL_ROWS: 13 * 2**28, SOME_ROWS: 10 * 2**28, BLOCK: 2**30}
# In sixteenths of a byte: a packed logit with its tile's sums, and the least float32 scratch space.
PACKED_SIXTEENTHS, _SCRATCH_SIXTEENTHS = 33, 8


class Tiling(NamedTuple):
    holds: str
    workspace_bytes: int


class Plan(NamedTuple):
    strategy: str
    forward: Tiling
    backward: Tiling  # of the pass that sums the hidden gradient, even if that is forward


class NeedsGrad(NamedTuple):
    hidden: bool = False
    weight: bool = False
    bias: bool = False
    adapter: bool = False
    logits: bool = False  # of a stored student, beside a linear teacher
    probs: bool = False


class Job(NamedTuple):
    """What all passes of one call share."""

    student: Source
    teacher: Source | None
    request: Request
    needs_grad: NeedsGrad
    plan: Plan


class Sizes:
    """Those of one call, as if its classes were split evenly."""

    def __init__(self, student: Source, teacher: Source | None, request: Request) -> None:
        self.student, self.teacher, self.request = student, teacher, request
        self.sources = [student] if teacher is None else [student, teacher]
        self.layers = [x for x in self.sources if isinstance(x, Linear)]
        self.token_shape = rows_of(student).shape[:-1]
        self.tokens = math.prod(self.token_shape)
        ranks = math.prod([axis.ranks for axis in request.classes.axes])
        self.width = divide_up(request.classes.size, ranks)
        self.operand = operand_of(student)
        # Whether a block of classes can be read with nothing beside it.
        self.plain = teacher is None and request.soft.probs is None and not request.top
        self.may_skip = request.scored is not None and all([x.skip_ignored for x in self.layers])  # noqa: C419

    def packs(self, holds: str) -> bool:
        """Whether a chunk's logits are held packed, in memory that their gradient takes over."""
        by_tiles = self.teacher is None and not self.request.top
        return holds != BLOCK and by_tiles and self.operand.itemsize == 2

    def token_bytes(self, holds: str) -> int:
        probs = self.request.soft.probs
        total = self.width * probs.dtype.itemsize if self.may_skip and probs is not None else 0
        if self.packs(holds):
            return total + divide_up(self.width * (PACKED_SIXTEENTHS + _SCRATCH_SIXTEENTHS), 16)
        for source in self.sources:
            if isinstance(source, Stored):  # a copy of its row, and one for the gradient
                total += 2 * self.width * source.logits.dtype.itemsize
            else:  # its logits, its hidden state and that one's gradient
                hidden = source.layer.hidden.shape[-1] * compute_dtype(source.precision).itemsize
                total += self.width * logit_bytes(operand_of(source)) + 2 * hidden
        return total

    def tiles_by_classes(self, tiling: Tiling) -> bool:
        """Whether all tokens can go through blocks of classes, and that gives the squarer tiles."""
        if tiling.holds != BLOCK or not self.plain:
            return False
        fits = self.tokens * TILE * logit_bytes(self.operand) <= tiling.workspace_bytes
        return fits and self.tokens <= self.width

    def chunks(self, tiling: Tiling) -> int:
        if tiling.holds == ALL_ROWS or self.tiles_by_classes(tiling):
            return 1
        most_tokens = max(1, tiling.workspace_bytes // self.token_bytes(tiling.holds))
        return max(1, divide_up(self.tokens, most_tokens))


def choose(sizes: Sizes, needs_grad: NeedsGrad, *, summed: bool, can_finish: bool) -> Plan:
    """The only decision, for losses that are `summed` or not.

    `can_finish` says that forward could work out each token's gradient for its statistics.
    Class shards may differ in what is frozen or under `no_grad`. So that they cut their tokens
    alike, `needs_grad` picks a shard's strategy but not its chunks.
    """
    student, sharded, wanted = sizes.student, bool(sizes.request.classes.axes), any(needs_grad)
    blocks = _tiling(sizes, BLOCK, _stored_bytes(sizes), _MOST_BYTES[BLOCK])
    recompute = Plan(RECOMPUTE if wanted else NO_GRAD, blocks, blocks)
    # A gradient as large as the logits is not worth holding from forward to backward.
    if isinstance(student, Stored) or needs_grad.probs or not (wanted or sharded):
        return recompute
    trains = needs_grad.weight or sharded
    all_rows = _all_rows(sizes, student) if trains else None
    if all_rows is not None:
        if wanted:
            return Plan(SAVE_LOGITS, all_rows, all_rows)
        # Blocks of classes are one chunk too, but smaller.
        return recompute if sizes.tiles_by_classes(blocks) else Plan(NO_GRAD, all_rows, all_rows)
    if not summed:
        frozen = needs_grad == NeedsGrad(hidden=True)
        if not (can_finish and _has_slopes(sizes) and (frozen or sharded)):
            return recompute
        strategy = SAVE_SLOPES if frozen else recompute.strategy
        return Plan(strategy, _frozen_rows(sizes), blocks)
    some_rows = _some_rows(sizes, student, trains, blocks) if can_finish else None
    if some_rows is None:
        return recompute
    return Plan(GRAD_IN_FORWARD if wanted else NO_GRAD, some_rows, some_rows)


def _all_rows(sizes: Sizes, student: Linear) -> Tiling | None:
    """If the logits are worth saving, and fit. Those that are not packed would save nothing."""
    if not (student.may_save and sizes.packs(ALL_ROWS)):
        return None
    weight_bytes, sum_bytes = _gradient_bytes(sizes, student)
    # The scratch space is gone before the weight's gradient comes. Up to the size of a float32
    # weight, saved logits are also smaller than the sums of chunks.
    room = _stored_bytes(sizes) + weight_bytes
    tiling = _tiling(sizes, ALL_ROWS, room, max(_MOST_BYTES[ALL_ROWS], sum_bytes * 4 // 3))
    needed = sizes.tokens * sizes.token_bytes(ALL_ROWS)
    if needed > tiling.workspace_bytes:
        return None
    # Beside a buffer no gradient comes, so the scratch space would be the peak.
    return Tiling(ALL_ROWS, needed) if student.has_grad_buffer else tiling


def _some_rows(sizes: Sizes, student: Linear, trains: bool, blocks: Tiling) -> Tiling | None:
    """For chunks that finish their gradients, unless that would take too much memory."""
    if sizes.teacher is not None:
        return blocks._replace(holds=SOME_ROWS)
    if not trains:
        return _frozen_rows(sizes)
    weight_bytes, sum_bytes = _gradient_bytes(sizes, student)
    # Who asks for less than the weight's size is not served by a float32 copy of it.
    given = student.workspace_bytes
    frugal = given is not None and sum_bytes > weight_bytes and given < weight_bytes
    if frugal and sizes.tiles_by_classes(blocks):
        return None
    room = _stored_bytes(sizes) + weight_bytes - sum_bytes
    return _tiling(sizes, SOME_ROWS, room, _MOST_BYTES[SOME_ROWS])


def _gradient_bytes(sizes: Sizes, student: Linear) -> tuple[int, int]:
    """Of the weight's gradient, and of its sum over chunks."""
    elements = sizes.width * student.layer.hidden.shape[-1]
    dtype, wide = student.layer.weight.dtype, compute_dtype(student.precision)
    return elements * dtype.itemsize, elements * wide.itemsize


def _frozen_rows(sizes: Sizes) -> Tiling:
    return _tiling(sizes, SOME_ROWS, _stored_bytes(sizes), _MOST_BYTES[BLOCK])


def _has_slopes(sizes: Sizes) -> bool:
    """Whether each token has one log-probability, and may well use no other statistic."""
    request = sizes.request
    other_terms = request.soft.used or "squared_logsumexp" in request.needs
    one_target = request.targets.dim() == len(sizes.token_shape)
    return sizes.teacher is None and one_target and not other_terms


def _tiling(sizes: Sizes, holds: str, room: int, most: int) -> Tiling:
    given = [x.workspace_bytes for x in sizes.layers if x.workspace_bytes is not None]
    if given:
        return Tiling(holds, min(given))
    if rows_of(sizes.student).is_cpu:
        return Tiling(holds, _CPU_WORKSPACE_BYTES * len(sizes.sources))
    if sizes.teacher is not None:  # which doubles the bytes a token
        return Tiling(holds, _MOST_BYTES[ALL_ROWS])
    return Tiling(holds, max(_LEAST_BYTES, min(room, most)))


def _stored_bytes(sizes: Sizes) -> int:
    return sizes.tokens * sizes.width * sizes.operand.itemsize


def operand_of(source: Source) -> torch.dtype:
    """The dtype in which its matmuls run. Stored logits have none, and count as wide."""
    if isinstance(source, Stored):
        return torch.float32
    return matmul.operand_dtype(source.layer.hidden.device, source.precision)


def logit_bytes(operand: torch.dtype) -> int:
    """A logit that is not packed, and its gradient if that cannot overwrite it."""
    wide = compute_dtype(operand)
    return wide.itemsize + (0 if operand == wide else operand.itemsize)


def divide_up(a: int, b: int) -> int:
    return (a + b - 1) // b
