"""Cross entropy from hidden states, with torch's signature."""

from typing import TYPE_CHECKING, Literal, overload

from torch import Tensor

from shardloss.linear.logits import LinearLogits, SpatialLinearLogits
from shardloss.losses.call import Normalizer
from shardloss.losses.cross_entropy import CrossEntropyOptions, cross_entropy
from shardloss.losses.token_stats import TokenStats
from shardloss.sharding.vocab import Vocab

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _Options(CrossEntropyOptions, total=False):
    linear_bias: Tensor | None
    weight: Tensor | None
    ignore_index: int | None
    options: object
    hidden_grad: str
    workspace_bytes: int | None
    skip_ignored: bool | None


@overload
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    return_stats: Literal[False] = ...,
    **others: "Unpack[_Options]",
) -> Tensor: ...
@overload
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    return_stats: Literal[True],
    **others: "Unpack[_Options]",
) -> tuple[Tensor, TokenStats]: ...
@overload
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    return_stats: bool,
    **others: "Unpack[_Options]",
) -> Tensor | tuple[Tensor, TokenStats]: ...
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
    options: object = None,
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
    return_stats: bool = False,
) -> Tensor | tuple[Tensor, TokenStats]:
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
    return cross_entropy(
        logits,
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
        return_stats=return_stats,
    )
