"""Cross entropy from hidden states, with torch's signature."""

import math
from typing import Any

import torch
from torch import Tensor

from shardloss._torch_private import is_on_host
from shardloss.kernels.backends import NUMBA_MIN_ELEMENTS, is_small
from shardloss.losses.cross_entropy import cross_entropy
from shardloss.losses.reduction import Normalizer
from shardloss.sharding.vocab import Vocab
from shardloss.softmax.linear_logits import LinearLogits, SpatialLinearLogits, precision_of

# Up to here, the matmuls take less time than the steps that put them in chunks.
_FEW_MULTIPLICATIONS = 2**24


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: Any = None,
    class_dim: int | None = None,
    token_weight: Tensor | None = None,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    z_loss: float = 0.0,
    vocab: Vocab | None = None,
    normalizer: Normalizer = None,
    inplace_backward: bool = False,
    hidden_grad: str = "reduce",
    workspace_bytes: int | None = None,
    skip_ignored: bool | None = None,
) -> Tensor:
    """``cross_entropy(LinearLogits(input, linear_weight, linear_bias), target, ...)``.

    It takes all that `torch.nn.functional.linear_cross_entropy` takes, and hidden states with any
    number of token dimensions. torch's `options` only tune its own chunking, and are not used. For
    a weight ``[classes, d1, ..., features]``, this rank's logits are stored, as they are in torch.

    >>> shardloss.linear_cross_entropy(torch.ones(3, 8), torch.zeros(4, 8), torch.tensor([0, 1, 2]))
    tensor(1.3863)
    """
    spatial = isinstance(linear_weight, Tensor) and linear_weight.dim() > 2
    logits = (SpatialLinearLogits if spatial else LinearLogits)(
        input,
        linear_weight,
        linear_bias,
        hidden_grad=hidden_grad,
        workspace_bytes=workspace_bytes,
        skip_ignored=skip_ignored,
    )
    stored = None
    if vocab is None and class_dim in (None, -1) and _is_quicker_stored(logits):
        # Copies, since a fused mean lets the caller change these before backward.
        stored = torch.nn.functional.linear(input.clone(), linear_weight.clone(), linear_bias)
        class_dim, inplace_backward = -1, False
    return cross_entropy(
        logits if stored is None else stored,
        target,
        weight,
        ignore_index=-100 if ignore_index is None else ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        class_dim=class_dim,
        token_weight=token_weight,
        softcap=softcap,
        temperature=temperature,
        z_loss=z_loss,
        vocab=vocab,
        normalizer=normalizer,
        inplace_backward=inplace_backward,
    )


def _is_quicker_stored(logits: LinearLogits) -> bool:
    hidden, weight, bias = logits.hidden, logits.weight, logits.bias
    return (
        (logits.workspace_bytes is None and logits.skip_ignored is None)
        and (is_small(hidden) and is_small(weight) and weight.dim() == 2)
        and hidden.numel() * len(weight) <= _FEW_MULTIPLICATIONS
        and hidden.numel() // hidden.shape[-1] * len(weight) < NUMBA_MIN_ELEMENTS
        and (bias is None or (is_on_host(bias) and bias.shape == weight.shape[:1]))
        # `F.linear` would round half-precision logits, and spread an ignored token's NaN.
        and precision_of(logits).itemsize >= 4
        and math.isfinite(hidden.detach().sum().item())
    )
