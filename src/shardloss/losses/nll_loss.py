"""Negative log likelihood. There is no softmax, so it is a masked gather."""

from typing import Any

import torch
from torch import Tensor

from shardloss._checks import check_tensor, refuse_double_backward
from shardloss.kernels import pick
from shardloss.losses.arguments import Normalizer
from shardloss.losses.per_token import per_token
from shardloss.sharding.faults import Faults
from shardloss.sharding.vocab import Vocab
from shardloss.softmax.statistics import Request, Stats


def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    class_dim: int | None = None,
    token_weight: Tensor | None = None,
    vocab: Vocab | None = None,
    normalizer: Normalizer = None,
) -> Tensor:
    """`torch.nn.functional.nll_loss`, exact under any sharding, with no gather of `input`.

    A token's loss is ``-token_weight * weight[target] * input[target]``. `input` holds
    log-probabilities and `target` class indices; the rest is as in `cross_entropy`.

    >>> logprobs = torch.tensor([[-1.0, -2.0], [-3.0, -4.0]])
    >>> shardloss.nll_loss(logprobs, torch.tensor([0, 1]), torch.tensor([1.0, 3.0]))
    tensor(3.2500)
    """
    check_tensor("input", input)
    return per_token(  # type: ignore[no-any-return]
        input,
        target,
        {"logprob": -1.0},
        read_stats=_at_targets,
        weight=weight,
        ignore_index=ignore_index,
        reduction=reduction,
        class_dim=class_dim,
        token_weight=token_weight,
        vocab=vocab,
        normalizer=normalizer,
    )


def _at_targets(logprobs: Tensor, request: Request, faults: Faults) -> Stats:
    picked = _Pick.apply(logprobs, request.targets, request.classes.start)
    return Stats(request.classes.total(picked, request.targets, faults, request.backend))


class _Pick(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, targets: Tensor, start: int) -> Any:
        ctx.save_for_backward(values, targets)
        ctx.start = start
        return pick.pick(values, targets, start)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        refuse_double_backward()
        return pick.place(*ctx.saved_tensors, ctx.start, grad), None, None
