"""The output layer's three matmuls, a chunk of tokens at a time."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from shardloss.kernels import matmul, memory
from shardloss.kernels.contract import compute_dtype
from shardloss.linear.layer import Layer
from shardloss.linear.schedule import Chunk, Schedule
from shardloss.sharding import collectives
from shardloss.softmax.statistics import Request

_CONVERTED_BLOCK_ELEMENTS = 2**21
_ROW_ALIGNMENT = 64  # elements; an odd vocabulary would otherwise get slow matmul kernels


class Matmuls:
    """Makes each chunk's logits in one buffer, and sums the gradients that come back in float32.

    `wanted` says which of hidden, weight and bias need a gradient.
    """

    def __init__(
        self, layer: Layer, schedule: Schedule, request: Request, wanted: Sequence[bool]
    ) -> None:
        hidden, weight, bias = layer.tensors
        self._layer = layer
        self._operand = matmul.operand_dtype(hidden.device, layer.precision)
        self._dtype = compute_dtype(layer.precision)
        self._width = width = request.classes.width
        self._capacity = schedule.capacity
        self._scored = None if schedule.skips else request.scored  # where chunks hold other rows
        self._weight = weight.detach()[:width]
        if self._operand == layer.precision:
            self._weight = self._weight.to(self._operand)
        self._bias = None if bias is None else self._convert(bias.detach()[:width])
        self._logits = self._matrix(self._dtype)
        self._narrow_gradient: Tensor | None = None
        self._fp16_scale: Tensor | None = None
        self._started = False

        self._grads = [
            memory.empty(tensor.shape, self._dtype, hidden.device)
            if want and tensor is not None
            else None
            for tensor, want in zip(layer.tensors, wanted, strict=True)
        ]
        for_hidden, for_weight, for_bias = self._grads
        if for_hidden is not None and schedule.skips:
            for_hidden.zero_()
        if for_weight is not None:
            for_weight[width:].zero_()  # the first chunk writes the rest
        if for_bias is not None:
            for_bias.zero_()

    def project(self, chunk: Chunk) -> Tensor:
        """The chunk's logits, without padding. They last until the next call."""
        self._rows = self._convert(chunk.take(self._layer.hidden))
        if self._scored is not None:
            # An ignored token's zero gradient would not cancel a NaN here in the weight's matmul.
            self._rows = self._rows.where(chunk.take(self._scored)[:, None], 0)
        logits = self._logits[: chunk.size]
        if chunk.size:
            for classes, block in self._weight_blocks():
                matmul.multiply(logits[:, classes], self._rows, block.T)
            if self._bias is not None:
                logits += self._bias
        return logits

    def gradient_buffer(self, logits: Tensor) -> Tensor:
        """Where to write the gradient of `logits`: over them, unless the matmuls need it narrow."""
        if self._operand == self._dtype:
            return logits
        if self._narrow_gradient is None:
            self._narrow_gradient = self._matrix(self._operand)
        return self._narrow_gradient[: len(logits)]

    def fp16_scale(self, bound: Callable[[], Tensor]) -> Tensor | None:
        """What to multiply the next gradient by, or None. `bound` gives its rows' largest sizes.

        In fp16, a small probability's gradient would underflow long before a loss scale arrives.
        """
        if self._operand != torch.float16:
            return None
        # A token that is not finite may have no gradient, and must not spoil the others'.
        largest = torch.nn.functional.pad(bound().nan_to_num(0, 0, 0).flatten(), (0, 1)).amax()
        factor = torch.exp2((14 - largest.log2().ceil()).clamp(-60, 60))
        if self._fp16_scale is not None:
            factor = torch.minimum(factor, self._fp16_scale)
            if self._started and self._grads[1] is not None:
                self._grads[1].mul_(factor / self._fp16_scale)
        self._fp16_scale = factor
        return factor

    def backpropagate(self, chunk: Chunk, gradient: Tensor) -> None:
        """Take the gradient of the logits last projected back through the layer."""
        for_hidden, for_weight, for_bias = self._grads
        if for_hidden is not None:
            if chunk.size:
                new = for_hidden.new_empty if self._width else for_hidden.new_zeros
                rows = new((chunk.size, for_hidden.shape[-1]))
                for classes, block in self._weight_blocks():
                    matmul.multiply(rows, gradient[:, classes], block, accumulate=classes.start > 0)
                chunk.put(for_hidden, self._unscaled_(rows))
            if chunk.last:  # runs beside the weight's matmul
                collectives.start_sum_(for_hidden, self._layer.reduce_axes)
        if for_weight is not None and chunk.size:
            out = for_weight[: self._width]
            matmul.multiply(out, gradient.T, self._rows, accumulate=self._started)
            self._started = True
        if for_bias is not None:
            for_bias[: self._width] += self._unscaled_(gradient.sum(0, dtype=self._dtype))

    def gradients(self) -> list[Tensor | None]:
        """Those of hidden, weight and bias, after the last chunk."""
        for_hidden, for_weight, _ = self._grads
        if for_weight is not None:
            self._unscaled_(for_weight if self._started else for_weight.zero_())
        if for_hidden is not None:
            collectives.finish_sum_(for_hidden, self._layer.reduce_axes)
        return self._grads

    def _unscaled_(self, gradient: Tensor) -> Tensor:
        return gradient if self._fp16_scale is None else gradient.div_(self._fp16_scale)

    def _convert(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._layer.precision).to(self._operand)

    def _weight_blocks(self) -> Iterator[tuple[slice, Tensor]]:
        """The weight as an operand; in blocks if it needs converting, so as not to copy it all."""
        step = self._width
        if self._operand != self._layer.precision:
            step = _CONVERTED_BLOCK_ELEMENTS // max(1, self._weight.shape[1])
        for start in range(0, self._width, max(1, step)):
            classes = slice(start, start + max(1, step))
            yield classes, self._convert(self._weight[classes])

    def _matrix(self, dtype: torch.dtype) -> Tensor:
        stride = -(-self._width // _ROW_ALIGNMENT) * _ROW_ALIGNMENT
        padded = memory.empty((self._capacity, stride), dtype, self._layer.hidden.device)
        return padded[:, : self._width]


class StoredRows:
    """Stored logits beside a layer, as in distillation, with the methods of `Matmuls`."""

    def __init__(self, logits: Tensor, wanted: bool) -> None:
        self._logits = logits
        self._gradient = None
        if wanted:
            self._gradient = memory.empty(logits.shape, logits.dtype, logits.device).zero_()

    def project(self, chunk: Chunk) -> Tensor:
        return chunk.take(self._logits)

    def gradient_buffer(self, logits: Tensor) -> Tensor:
        return logits.new_empty(logits.shape)

    def fp16_scale(self, bound: Callable[[], Tensor]) -> None:
        return None

    def backpropagate(self, chunk: Chunk, gradient: Tensor) -> None:
        chunk.put(self._gradient, gradient)  # type: ignore[arg-type]

    def gradients(self) -> list[Tensor | None]:
        return [self._gradient, None, None]
