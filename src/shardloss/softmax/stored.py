"""Logits that exist in memory."""

from typing import Any

import torch
from torch import Tensor

from shardloss import _torch_private
from shardloss._checks import check_floats, check_integer, is_dtensor
from shardloss.kernels import blocks, ops
from shardloss.kernels.contract import compute_dtype
from shardloss.sharding.layout import check_vocab, plain_layout
from shardloss.sharding.vocab import Vocab
from shardloss.softmax import statistics
from shardloss.softmax.attach import attach
from shardloss.softmax.source import Source, wants_gradient
from shardloss.softmax.statistics import Query, Summary


class StoredLogits(Source):
    def __init__(
        self, input: Tensor, class_dim: int | None, vocab: Vocab | None, in_place: bool = False
    ) -> None:
        check_floats("input", input)
        check_vocab(vocab)
        class_dim = _resolve_class_dim(input, class_dim)
        if is_dtensor(input):
            from shardloss.sharding.mesh_layout import read_logits

            local, mesh_layout = read_logits(input, class_dim, vocab)  # type: ignore[arg-type]
            super().__init__(mesh_layout, compute_dtype(input.dtype))
        else:
            local, layout = input, plain_layout(input.shape, class_dim, input.device, vocab)
            super().__init__(layout, compute_dtype(input.dtype))
        self.values = local if class_dim == input.dim() - 1 else local.movedim(class_dim, -1)
        self.in_place = in_place and _may_overwrite(self.values)
        if self.in_place and wants_gradient(local) and local is not input:
            # A DTensor keeps a version counter apart from its local tensor's.
            local.register_hook(lambda _: torch.autograd.graph.increment_version(input))

    def _summary(self, query: Query) -> Summary:
        classes = self.layout.classes
        summary = statistics.summarize(self.values, query, classes, self.backend)
        settings = (classes.start, classes.size, self.in_place, self.backend)
        return attach(summary, query, (self.values,), _gradients, settings)


def _gradients(
    inputs: tuple[Tensor, ...],
    wanted: tuple[bool, ...],
    query: Query,
    sparse: Tensor,
    numbers: Tensor,
    settings: Any,
) -> tuple[Tensor | None, ...]:
    start, size, in_place, backend = settings
    logits = query.logits(inputs[0].detach(), start, size)
    for_probs = statistics.probs_gradient(logits, query.dense, numbers) if wanted[1] else None
    if not wanted[0]:
        return None, for_probs
    rest = (*logits[1:], *query.dense, query.targets, sparse, numbers, query.entropy, backend)
    if not in_place:
        return ops.logit_grad(logits.values, *rest), for_probs
    ops.logit_grad_(logits.values, None, *rest)
    return logits.values, for_probs


def _may_overwrite(values: Tensor) -> bool:
    """Whether the gradient can take the logits' memory, with any later misuse sure to raise."""
    if _torch_private.is_traced(values) or _torch_private.is_simulated():
        return False
    return not (blocks.may_overlap(values) or _torch_private.saved_tensors_are_hooked())


def _resolve_class_dim(input: Tensor, class_dim: int | None) -> int:
    ndim = input.dim()
    if ndim == 0:
        raise ValueError("input is a scalar; it needs a dimension of classes")
    if class_dim is None:
        return min(1, ndim - 1)
    check_integer("class_dim", class_dim)
    if not -ndim <= class_dim < ndim:
        raise ValueError(
            f"class_dim must be from {-ndim} to {ndim - 1} for input of shape "
            f"{tuple(input.shape)}, got {class_dim}"
        )
    return class_dim % ndim
