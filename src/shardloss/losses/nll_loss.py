"""Negative log likelihood. There is no softmax, so it is a masked gather."""

from typing import Any

import torch
from torch import Tensor

from shardloss.kernels import pick
from shardloss.losses import arguments, small
from shardloss.losses.reduction import Normalizer, check_reduction, reduce
from shardloss.losses.step_mean import Counting
from shardloss.losses.typecheck import typechecked
from shardloss.sharding.collectives import as_sum_of
from shardloss.sharding.vocab import Vocab
from shardloss.softmax.inputs import open_stored
from shardloss.softmax.source import only_scored, refuse_double_backward


@typechecked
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
    check_reduction(reduction, normalizer)
    basic = token_weight is None and vocab is None and normalizer is None
    if basic and small.serves(input, target, weight, ignore_index, class_dim):
        return small.loss(input, target, weight, ignore_index, reduction, softmax=False)
    source = open_stored(input, class_dim, vocab)
    indices, tokens = arguments.read_targets(source, target, ignore_index, token_weight)
    class_weight = arguments.read_class_weight(source, weight)
    shares = arguments.weight_of_targets(tokens, class_weight, indices)
    counting = Counting(ignore_index, class_weight, token_weight is not None)

    classes = source.layout.classes
    picked = _Pick.apply(source.values, indices, classes.start)
    if classes.axes:
        (shards,) = classes.exchange([picked.detach()], indices)
        picked = as_sum_of(picked, shards.sum(0))
    losses = only_scored(-picked * shares, tokens.scored)
    return reduce(
        source.layout, reduction, normalizer, shares, counting, lambda: losses, lambda: losses.sum()
    )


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
