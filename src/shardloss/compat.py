"""For teams that leave DTensor and must reproduce their loss curve bit for bit."""

import functools

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from shardloss._autograd import Context
from shardloss._checks import as_integer, check_choice, check_tensor
from shardloss._derivatives import refuse_double_backward, refuse_transforms
from shardloss.kernels.contract import locate
from shardloss.kernels.token_contract import NO_TARGET
from shardloss.losses.call import Call, Options
from shardloss.losses.prepare import open_input
from shardloss.losses.tokens import class_indices
from shardloss.losses.typecheck import typechecked
from shardloss.sharding.collectives import all_reduce
from shardloss.sharding.layout import Layout
from shardloss.sharding.sizes import larger, smaller
from shardloss.sharding.vocab import Vocab

__all__ = ["loss_parallel_cross_entropy"]


def loss_parallel_cross_entropy(
    logits: Tensor,
    labels: Tensor,
    group: dist.ProcessGroup | DeviceMesh,
    vocab_size: int,
    reduction: str = "sum",
    *,
    ignore_index: int = -100,
) -> Tensor:
    """`F.cross_entropy` under `loss_parallel()`, with the same bits, on plain class shards.

    It makes three all-reduces forward and none backward. `shardloss.cross_entropy` is faster and
    more precise; use this only where the bits must not change.

    Args:
        logits: ``[..., classes]``: this rank's `torch.chunk` of the classes. Leading dimensions
            count as flattened, as they would be for `loss_parallel()`.
        labels: ``[...]``, global class indices.
        group: The ranks that share the classes.
        vocab_size: The number of classes on all ranks together.
        reduction: ``"sum"`` or ``"none"``. The result has the dtype of `logits`.
    """
    check_choice("reduction", reduction, ("sum", "none"))
    ignore_index = as_integer("ignore_index", ignore_index)
    check_tensor("logits", logits)
    refuse_transforms([logits])
    vocab = Vocab(vocab_size, group)
    options = Options(ignore_index=ignore_index, reduction=reduction, class_dim=-1, vocab=vocab)
    call = Call(logits, labels, options, {"logprob": -1.0})
    return typechecked(functools.partial(_run, logits, vocab.size, group.size()), call)


def _run(logits: Tensor, vocab_size: int, ranks: int, call: Call) -> Tensor:
    _, layout = open_input(logits, -1, call.options.vocab)
    classes = layout.classes
    if logits.is_cpu and torch.is_autocast_enabled("cpu") and logits.dtype != torch.float64:
        logits = logits.float()  # as autocast does before F.cross_entropy
    labels = class_indices(call, layout, None).targets
    share = smaller(-(-vocab_size // ranks), larger(vocab_size - classes.start, 0))
    if classes.columns != share:
        layout.reject(
            f"logits has {classes.columns} classes, but this rank's chunk of vocab_size "
            f"{vocab_size} has {share}"
        )
    logprobs, losses = _forward(logits.detach(), labels, layout)
    losses = _Losses.apply(logits, logprobs, losses, labels, classes.start)
    return layout.faults.settle(losses.sum() if call.options.reduction == "sum" else losses)


def _forward(logits: Tensor, labels: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    # Each step rounds as in loss_parallel(), so neither their order nor their dtypes may change.
    classes = layout.classes
    x = logits.reshape(labels.numel(), classes.columns)
    wide = torch.promote_types(x.dtype, torch.float32)
    peak = x.amax(1, keepdim=True) if classes.columns else x.new_full((len(x), 1), -torch.inf)
    # Faults ride with the maxima: a longer message could change the order of a sum, and its bits.
    faulty = layout.faults.to_send(x.device)[:1].clamp(max=1).to(wide).view(1, 1)
    peak, faulty = all_reduce(torch.cat([peak.to(wide), faulty]), classes.axes, "max").split(
        [len(x), 1]
    )
    shifted = torch.sub(x, peak).contiguous()
    total = all_reduce(shifted.exp().sum(1, keepdim=True), classes.axes)
    logprobs = shifted.sub_(total.log()).to(x.dtype)

    if classes.columns:
        columns, held = locate(labels.reshape(-1, 1), classes.start, classes.columns)
        picked = logprobs.gather(1, columns).where(held, 0)
    else:
        picked = x.new_zeros((len(x), 1))
    losses = -all_reduce(picked, classes.axes).view(labels.shape)
    layout.faults.check("elsewhere", faulty > 0, faulty)
    return logprobs, losses.where(labels != NO_TARGET, 0)


class _Losses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context[int],
        logits: Tensor,
        logprobs: Tensor,
        losses: Tensor,
        labels: Tensor,
        start: int,
    ) -> Tensor:
        ctx.save_for_backward(logprobs, labels)
        ctx.state = start
        return losses.clone()

    @staticmethod
    def backward(ctx: Context[int], grad: Tensor) -> tuple[Tensor, None, None, None, None]:
        refuse_double_backward(grad)
        logprobs, labels = ctx.saved_tensors
        gradient, width = logprobs.exp(), logprobs.shape[1]
        if width:
            columns, held = locate(labels.reshape(-1, 1), ctx.state, width)
            gradient.scatter_add_(1, columns, -held.to(gradient.dtype))
        gradient.mul_(grad.where(labels != NO_TARGET, 0).reshape(-1, 1))
        return gradient.view(*labels.shape, width), None, None, None, None
