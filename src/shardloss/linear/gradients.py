"""From the gradients of a chunk's statistics, through its logits, to those of the inputs."""

from typing import NamedTuple

import torch
from torch import Tensor

from shardloss._records import map_tensors, present
from shardloss.kernels import matmul, memory
from shardloss.kernels.contract import compute_dtype
from shardloss.kernels.layer import layer_grad
from shardloss.kernels.statistics import Softmax, StatGrads
from shardloss.linear.buffer import GradBuffer
from shardloss.linear.hidden_sum import HiddenSum
from shardloss.linear.layer import Linear, Source, Stored
from shardloss.linear.plan import Job, NeedsGrad
from shardloss.linear.projection import Projection
from shardloss.linear.schedule import Chunk, Schedule
from shardloss.linear.tiles import Tiles
from shardloss.softmax import gradient
from shardloss.softmax.statistics import Request


class Grads(NamedTuple):
    """A gradient for each field of `NeedsGrad`."""

    hidden: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    adapter: Tensor | None = None
    logits: Tensor | None = None
    probs: Tensor | None = None


def inputs_of(student: Source, request: Request) -> Grads:
    """Each input, in the place of its gradient."""
    if isinstance(student, Stored):
        return Grads(logits=student.logits, probs=request.soft.probs)
    hidden, weight, bias, adapter = student.layer
    return Grads(hidden, weight, bias, adapter, probs=request.soft.probs)


class Gradients:
    """Adds up those that the job needs. It `rounds` them to their inputs' dtypes, or not."""

    def __init__(
        self,
        job: Job,
        schedule: Schedule,
        hidden_sum: HiddenSum,
        rounds: bool,
        buffer: GradBuffer | None = None,
    ) -> None:
        student, probs = job.student, job.request.soft.probs
        self._wants_bias = job.needs_grad.bias
        self._layer: _LayerGradients | None = None
        self._for_logits = self._for_probs = None
        if isinstance(student, Stored):
            self._for_logits = _new(student.logits, student.logits.dtype).zero_()
        else:
            self._layer = _LayerGradients(
                student, schedule, job.needs_grad, hidden_sum, rounds, buffer
            )
        if probs is not None and job.needs_grad.probs:
            self._for_probs = probs.new_zeros(probs.shape)

    def add(self, tiles: Tiles, softmax: Softmax, grads: StatGrads, overwrite: bool) -> None:
        """`overwrite` lets the gradient of the logits take their memory."""
        chunk, request, teacher = tiles.chunk, tiles.request, tiles.teacher_logits
        layer, scaled = self._layer, grads
        if layer is not None and layer.operand == torch.float16:
            scale = layer.fp16_scale(gradient.largest_of_logits(request, softmax, grads))
            scaled = map_tensors(grads, scale.mul)
        rows = gradient.coefficients(request, softmax, scaled) if teacher is None else None
        for first, logits, out, bias in tiles.student.blocks(overwrite):
            if self._for_probs is not None:  # then there is one block
                found = gradient.of_probs(logits.values, request, softmax, grads)
                chunk.put(self._for_probs[..., : found.shape[1]], found.to(self._for_probs))
            bias_terms: Tensor | None
            if rows is None:
                bias_terms = gradient.of_logits(logits, teacher, request, softmax, scaled, out)
            else:
                probs = request.soft.probs
                bias_terms = layer_grad(
                    out=out,
                    logits=logits,
                    bias=bias,
                    soft=request.soft._replace(probs=None if probs is None else probs[:, first:]),
                    targets=request.targets,
                    coefficients=rows,
                    sums_columns=self._wants_bias,
                    backend=request.backend,
                )
            if isinstance(tiles.student, Projection):
                present(layer).add_to_bias(first, bias_terms)
                del logits, bias_terms  # before the weight's gradient is allocated
                present(layer).add(chunk, tiles.student, first, out)
            else:
                chunk.put(present(self._for_logits), out)

    def finish(self) -> Grads:
        found = Grads(logits=self._for_logits) if self._layer is None else self._layer.finish()
        return found._replace(probs=self._for_probs)


class _LayerGradients:
    """Takes each block's gradient through the other two matmuls. Sums are in float32."""

    def __init__(
        self,
        source: Linear,
        schedule: Schedule,
        needs_grad: NeedsGrad,
        hidden_sum: HiddenSum,
        rounds: bool,
        buffer: GradBuffer | None,
    ) -> None:
        _, weight, bias, _ = self._layer = source.layer
        self._schedule, self._hidden_sum = schedule, hidden_sum
        self._rounded = set(source.layer._fields if rounds else ())
        self._buffer = None if buffer is None else buffer.tensor
        if buffer is not None:
            self._rounded.remove("weight")
        self._width = schedule.sizes.request.classes.width
        self.operand, self._wide = schedule.sizes.operand, compute_dtype(source.precision)
        self._fp16_scale: Tensor | None = None
        # The features of each matrix that trains, and its gradient once it has one.
        features = {"weight": slice(weight.shape[1]), "adapter": slice(weight.shape[1], None)}
        self._features = {name: x for name, x in features.items() if getattr(needs_grad, name)}
        self._for_matrices: dict[str, Tensor] = {}
        self._matrices_have_sums = False
        self._wants_hidden = needs_grad.hidden
        self._for_hidden: Tensor | None = None
        self._rows: Tensor | None = None  # the present chunk's part of the hidden gradient
        self._for_bias = _new(present(bias), self._wide).zero_() if needs_grad.bias else None

    def fp16_scale(self, bounds: Tensor) -> Tensor:
        """What to multiply the next chunk's gradient by, given its rows' largest.

        In fp16, a small probability's gradient would underflow long before a loss scale arrives.
        """
        # A token that is not finite may have no gradient, and must not spoil the others'.
        largest = torch.nn.functional.pad(bounds.nan_to_num(0, 0, 0).flatten(), (0, 1)).amax()
        factor = torch.exp2((14 - largest.log2().ceil()).clamp(-60, 60))
        if self._fp16_scale is not None:
            factor = torch.minimum(factor, self._fp16_scale)
            for found in self._for_matrices.values():
                found.mul_(factor / self._fp16_scale)
        self._fp16_scale = factor
        return factor

    def add(self, chunk: Chunk, source: Projection, first: int, block: Tensor) -> None:
        """`block` is the gradient of the chunk's logits from the column `first` on."""
        classes = slice(first, first + block.shape[1])
        last = classes.stop >= self._schedule.columns
        # The hidden gradient comes first, so that the weight's matmul hides its sum; unless a
        # masked copy of all hidden states would then lie beside both gradients.
        crowded = source.masks_late and self._buffer is None
        hidden_first = not (crowded and self._hidden_sum.axes)
        if self._wants_hidden and hidden_first:
            self._add_to_hidden(chunk, source.weight, classes, block, last)
        if chunk.size and self._features:
            self._add_to_matrices(source.masked_rows(), classes, block)
            self._matrices_have_sums |= last
        if self._wants_hidden and not hidden_first:
            self._add_to_hidden(chunk, source.weight, classes, block, last)

    def add_to_bias(self, first: int, terms: Tensor | None) -> None:
        """The columns of `terms` have the same sums as a block's gradient."""
        if self._for_bias is not None:
            sums = self._unscaled_(present(terms).sum(0, dtype=self._wide))
            self._for_bias[first : first + len(sums)] += sums

    def finish(self) -> Grads:
        found = dict(self._for_matrices)
        for name in self._features:
            if name == "weight" and self._buffer is not None:
                found[name] = self._buffer
            elif name not in found:
                found[name] = _new(getattr(self._layer, name), self._wide).zero_()
            elif found[name].dtype == self._wide:
                self._unscaled_(found[name])
        if self._for_hidden is not None:
            self._hidden_sum.finish(self._for_hidden)
            found["hidden"] = self._for_hidden
        if self._for_bias is not None:
            found["bias"] = self._for_bias
        for name in self._rounded & found.keys():
            found[name] = found[name].to(getattr(self._layer, name).dtype)
        return Grads(**found)

    def _add_to_hidden(
        self, chunk: Chunk, weight: matmul.Weight, classes: slice, block: Tensor, last: bool
    ) -> None:
        if self._for_hidden is None:
            self._for_hidden = _new(self._layer.hidden, self._wide)
            if self._schedule.skips or not self._width:
                self._for_hidden.zero_()
        whole, hidden_sum = self._for_hidden, self._hidden_sum
        rows = chunk.take(whole) if self._rows is None else self._rows
        self._rows = None if last else rows
        # Padding may hold NaN, which its zero gradient would not cancel.
        weight = weight.of(slice(classes.start, min(classes.stop, self._width)))
        for run in hidden_sum.runs(chunk):
            out = rows[run]
            for span, part in weight.parts(self.operand) if len(out) else ():
                more = classes.start + span.start > 0
                matmul.multiply(out, block[run, span], part, accumulate=more)
            if last:
                self._unscaled_(out)
                if self._schedule.skips:
                    chunk.put(whole, rows)
                hidden_sum.start(whole, chunk, run)
        done = last and chunk.last and not hidden_sum.axes
        if done and "hidden" in self._rounded and not self._for_matrices:
            self._for_hidden = whole.to(self._layer.hidden.dtype)  # makes room for the weight's

    def _add_to_matrices(self, rows: Tensor, classes: slice, block: Tensor) -> None:
        for name, features in self._features.items():
            if name == "weight" and self._buffer is not None:
                self._add_to_buffer(self._buffer[classes], rows[:, features], block)
            else:
                self._add_to_matrix(name, rows[:, features], classes, block)

    def _add_to_buffer(self, out: Tensor, rows: Tensor, block: Tensor) -> None:
        """What it holds has no fp16 scale, so a product with one is added by way of blocks."""
        direct = self._fp16_scale is None
        for span in matmul.spans(out, self.operand, in_blocks=not direct):
            part = out[span] if direct else torch.empty_like(out[span])
            matmul.multiply(part, block[:, span].T, rows, accumulate=direct)
            if not direct:
                out[span].add_(self._unscaled_(part))

    def _add_to_matrix(self, name: str, rows: Tensor, classes: slice, block: Tensor) -> None:
        if name not in self._for_matrices:
            matrix: Tensor = getattr(self._layer, name)
            final = name in self._rounded and self._schedule.count == 1
            self._for_matrices[name] = _new(matrix, matrix.dtype if final else self._wide)
            self._for_matrices[name][self._schedule.columns :].zero_()
        out = self._for_matrices[name][classes]
        direct = out.dtype == self._wide or (out.dtype == rows.dtype and self._fp16_scale is None)
        for span in matmul.spans(out, self.operand, in_blocks=not direct):
            part = out[span] if direct else torch.empty_like(out[span], dtype=self._wide)
            matmul.multiply(part, block[:, span].T, rows, accumulate=self._matrices_have_sums)
            if not direct:
                out[span] = self._unscaled_(part)

    def _unscaled_(self, found: Tensor) -> Tensor:
        return found if self._fp16_scale is None else found.div_(self._fp16_scale)


def _new(like: Tensor, dtype: torch.dtype) -> Tensor:
    return memory.empty(like.shape, dtype, like.device)
