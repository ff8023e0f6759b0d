"""The losses as modules."""

from typing import TypedDict

from torch import Tensor, nn

from shardloss.linear.logits import LinearLogits
from shardloss.losses.call import Normalizer, checked_normalizer
from shardloss.losses.cross_entropy import cross_entropy
from shardloss.losses.nll_loss import nll_loss
from shardloss.sharding.vocab import Vocab


class _Shared(TypedDict):
    weight: Tensor | None
    ignore_index: int
    reduction: str
    class_dim: int | None
    vocab: Vocab | None
    token_weight: Tensor | None
    normalizer: Normalizer


class _ClassLoss(nn.Module):
    weight: Tensor | None
    token_weight: Tensor | None

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        class_dim: int | None = None,
        vocab: Vocab | None = None,
        token_weight: Tensor | None = None,
        normalizer: Normalizer = None,
    ) -> None:
        super().__init__()
        self.register_buffer("weight", weight)  # the same state_dict key as torch's modules
        self.register_buffer("token_weight", token_weight, persistent=False)
        self.ignore_index = ignore_index
        self.reduction = reduction
        self.class_dim = class_dim
        self.vocab = vocab
        self.normalizer = checked_normalizer(reduction, normalizer)

    def _shared(self, token_weight: Tensor | None, normalizer: Normalizer) -> _Shared:
        return {
            "weight": self.weight,
            "ignore_index": self.ignore_index,
            "reduction": self.reduction,
            "class_dim": self.class_dim,
            "vocab": self.vocab,
            "token_weight": self.token_weight if token_weight is None else token_weight,
            "normalizer": self.normalizer if normalizer is None else normalizer,
        }


class NLLLoss(_ClassLoss):
    """`nll_loss` as a module. What changes from step to step can be given to `forward`."""

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        *,
        token_weight: Tensor | None = None,
        normalizer: Normalizer = None,
    ) -> Tensor:
        return nll_loss(input, target, **self._shared(token_weight, normalizer))


class CrossEntropyLoss(_ClassLoss):
    """`cross_entropy` as a module. What changes from step to step can be given to `forward`.

    >>> loss = shardloss.CrossEntropyLoss(class_dim=-1)
    >>> loss(torch.zeros(1, 3, 2), torch.tensor([[0, 1, -100]]))
    tensor(0.6931)
    """

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        class_dim: int | None = None,
        token_weight: Tensor | None = None,
        softcap: float | None = None,
        temperature: float | Tensor = 1.0,
        z_loss: float = 0.0,
        vocab: Vocab | None = None,
        normalizer: Normalizer = None,
        inplace_backward: bool = False,
    ) -> None:
        super().__init__(
            weight,
            ignore_index=ignore_index,
            reduction=reduction,
            class_dim=class_dim,
            vocab=vocab,
            token_weight=token_weight,
            normalizer=normalizer,
        )
        self.label_smoothing = label_smoothing
        self.softcap = softcap
        self.temperature = temperature
        self.z_loss = z_loss
        self.inplace_backward = inplace_backward

    def forward(
        self,
        input: Tensor | LinearLogits,
        target: Tensor,
        *,
        token_weight: Tensor | None = None,
        temperature: float | Tensor | None = None,
        normalizer: Normalizer = None,
    ) -> Tensor:
        return cross_entropy(
            input,
            target,
            label_smoothing=self.label_smoothing,
            softcap=self.softcap,
            temperature=self.temperature if temperature is None else temperature,
            z_loss=self.z_loss,
            inplace_backward=self.inplace_backward,
            **self._shared(token_weight, normalizer),
        )
