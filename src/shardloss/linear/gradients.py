"""Takes the gradient of each block of logits back through the layer's other two matmuls."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardloss.kernels import matmul, memory
from shardloss.kernels.contract import compute_dtype
from shardloss.linear.layer import Layer
from shardloss.linear.plan import AT_ONCE
from shardloss.linear.projection import Projection
from shardloss.linear.schedule import Chunk, Schedule
from shardloss.sharding import collectives
from shardloss.sharding.collectives import Axes
from shardloss.softmax.statistics import Request


def start_hidden_sum(whole: Tensor, chunk: Chunk, schedule: Schedule, axes: Axes) -> None:
    """Begin to sum the hidden gradient over the class shards, as far as this chunk has made it."""
    # Ranks with bad input may skip other tokens, and then only the whole has the same size on all.
    if axes and (chunk.last or not schedule.may_skip):
        collectives.start_sum_(whole if schedule.may_skip else chunk.take(whole), axes)


class LayerGradients:
    """Those of the layer's tensors, as `wanted`. Every sum across blocks is in float32.

    In a backward pass the loss scale is known, so they are rounded to their tensors' dtypes.
    """

    def __init__(
        self, layer: Layer, schedule: Schedule, request: Request, wanted: Sequence[bool]
    ) -> None:
        hidden, weight, bias, _ = layer.tensors
        self._layer, self._schedule, self._width = layer, schedule, request.classes.width
        self._operand = matmul.operands(hidden.device, layer.precision, request.backend)
        self._wide, self._rounds = compute_dtype(layer.precision), schedule.mode != AT_ONCE
        self._fp16_scale: Tensor | None = None
        # The features of each matrix that trains, and its gradient, by place in `layer.tensors`.
        places = {1: slice(weight.shape[1]), 3: slice(weight.shape[1], None)}
        self._features = {place: places[place] for place in places if wanted[place]}
        self._for_matrices: dict[int, Tensor] = {}
        self._matrices_have_sums = False
        self._for_hidden = self._new(hidden, self._wide) if wanted[0] else None
        self._rows: Any = None  # the present chunk's part of the hidden gradient
        self._for_bias = self._new(bias, self._wide).zero_() if wanted[2] else None
        if self._for_hidden is not None and (schedule.skips or not self._width):
            self._for_hidden.zero_()

    def fp16_scale(self, bound: Callable[[], Tensor]) -> Tensor | None:
        """What to multiply the next chunk's gradient by, or None. `bound` gives its rows' largest.

        In fp16, a small probability's gradient would underflow long before a loss scale arrives.
        """
        if self._operand != torch.float16:
            return None
        # A token that is not finite may have no gradient, and must not spoil the others'.
        largest = torch.nn.functional.pad(bound().nan_to_num(0, 0, 0).flatten(), (0, 1)).amax()
        factor = torch.exp2((14 - largest.log2().ceil()).clamp(-60, 60))
        if self._fp16_scale is not None:
            factor = torch.minimum(factor, self._fp16_scale)
            for gradient in self._for_matrices.values():
                gradient.mul_(factor / self._fp16_scale)
        self._fp16_scale = factor
        return factor

    def add(self, chunk: Chunk, source: Projection, first: int, gradient: Tensor) -> None:
        """`gradient` is that of the chunk's logits from the column `first` on."""
        classes = slice(first, first + gradient.shape[1])
        last = classes.stop >= self._schedule.columns
        if self._for_hidden is not None:
            self._add_to_hidden(self._for_hidden, chunk, source.weight, classes, gradient, last)
        if chunk.size:
            for place, features in self._features.items():
                self._add_to_matrix(place, source.rows[:, features], classes, gradient)
            self._matrices_have_sums |= last

    def add_to_bias(self, first: int, terms: Any) -> None:
        """The columns of `terms` have the same sums as a block's gradient."""
        if self._for_bias is not None:
            sums = self._unscaled_(terms.sum(0, dtype=self._wide))
            self._for_bias[first : first + len(sums)] += sums

    def finish(self) -> list[Tensor | None]:
        results: Any = [self._for_hidden, None, self._for_bias, None]
        for place in self._features:
            results[place] = self._for_matrices.get(place)
            if results[place] is None:
                results[place] = self._new(self._layer.tensors[place], self._wide).zero_()
            elif results[place].dtype == self._wide:
                self._unscaled_(results[place])
        if self._for_hidden is not None:
            collectives.finish_sum_(self._for_hidden, self._layer.reduce_axes)
        pairs = zip(results, self._layer.tensors, strict=True)
        return [x.to(like.dtype) if self._rounds and x is not None else x for x, like in pairs]  # type: ignore[union-attr]

    def _add_to_hidden(
        self,
        whole: Tensor,
        chunk: Chunk,
        weight: matmul.Weight,
        classes: slice,
        gradient: Tensor,
        last: bool,
    ) -> None:
        rows = self._rows = chunk.take(whole) if classes.start == 0 else self._rows
        # Padding may hold NaN, which its zero gradient would not cancel.
        weight = weight.of(slice(classes.start, min(classes.stop, self._width)))
        if chunk.size:
            for span, part in weight.parts(self._operand):
                more = classes.start + span.start > 0
                matmul.multiply(rows, gradient[:, span], part, accumulate=more)
        if not last:
            return
        self._rows = None
        self._unscaled_(rows)
        if self._schedule.skips:
            chunk.put(whole, rows)
        # The sum runs beside the matmuls that follow.
        start_hidden_sum(whole, chunk, self._schedule, self._layer.reduce_axes)
        if self._rounds and chunk.last and not self._for_matrices and not self._layer.reduce_axes:
            self._for_hidden = whole.to(self._layer.hidden.dtype)  # makes room for the weight's

    def _add_to_matrix(self, place: int, rows: Tensor, classes: slice, gradient: Tensor) -> None:
        if place not in self._for_matrices:
            matrix: Any = self._layer.tensors[place]
            final = self._rounds and self._schedule.count == 1
            self._for_matrices[place] = self._new(matrix, matrix.dtype if final else self._wide)
            self._for_matrices[place][self._schedule.columns :].zero_()
        out = self._for_matrices[place][classes]
        direct = out.dtype == self._wide or (out.dtype == rows.dtype and self._fp16_scale is None)
        for span in matmul.spans(out, self._operand, in_blocks=not direct):
            part = out[span] if direct else torch.empty_like(out[span], dtype=self._wide)
            matmul.multiply(part, gradient[:, span].T, rows, accumulate=self._matrices_have_sums)
            if not direct:
                out[span] = self._unscaled_(part)

    def _unscaled_(self, gradient: Tensor) -> Tensor:
        return gradient if self._fp16_scale is None else gradient.div_(self._fp16_scale)

    @staticmethod
    def _new(like: Any, dtype: torch.dtype) -> Tensor:
        return memory.empty(like.shape, dtype, like.device)


class StoredGradient:
    """That of stored logits, with the methods of `LayerGradients`."""

    def __init__(self, logits: Tensor) -> None:
        self._gradient = memory.empty(logits.shape, logits.dtype, logits.device).zero_()

    def fp16_scale(self, bound: Callable[[], Tensor]) -> None:
        return None

    def add(self, chunk: Chunk, source: Any, first: int, gradient: Tensor) -> None:
        chunk.put(self._gradient, gradient)

    def add_to_bias(self, first: int, terms: Any) -> None:
        pass

    def finish(self) -> list[Tensor | None]:
        return [self._gradient, None, None, None]
