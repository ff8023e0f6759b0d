"""`Layout`: turns a call's arguments into local tensors, and its local results into the caller's.

This is the version for plain tensors. `shardloss.sharding.mesh_layout` has the one for DTensors.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardloss import _torch_private
from shardloss._checks import check_tensor, is_dtensor
from shardloss.sharding import collectives
from shardloss.sharding.classes import ClassShard
from shardloss.sharding.collectives import Axis
from shardloss.sharding.faults import RECORD_SIZE, Faults
from shardloss.sharding.vocab import Vocab, place


class Layout:
    """Where the logits of one call lie. Local tensors always have their classes last."""

    def __init__(
        self,
        shape: Sequence[int],
        class_dim: int,
        device: torch.device,
        classes: ClassShard,
        local_tokens: Sequence[int],
        token_axes: tuple[Axis, ...] = (),
    ) -> None:
        self.shape = tuple(shape)  # of the logits, as the caller sees them
        self.class_dim = class_dim
        self.token_shape = without(shape, class_dim)
        self.local_tokens = tuple(local_tokens)
        self.device = device
        self.classes = classes
        self.faults = classes.faults
        self.token_axes = token_axes

    # Arguments

    def per_token(self, name: str, tensor: Tensor, *, trailing: int = 0) -> Tensor:
        """This rank's part of an argument shaped like the tokens, plus `trailing` dimensions."""
        check_tensor(name, tensor)
        extra = tuple(tensor.shape[tensor.dim() - trailing :])
        expected, local = (*self.token_shape, *extra), (*self.local_tokens, *extra)
        # In a sharded matrix with its classes last, a match would be chance, on this rank alone.
        usual = self.classes.axes and len(self.shape) == 2 and self.class_dim == 1
        if tuple(tensor.shape) != expected and not usual:
            for dim in range(len(self.shape)):
                if tuple(tensor.shape) == (*without(self.shape, dim), *extra):
                    # Not deferred: with the wrong class_dim, the ranks' messages differ in size.
                    raise ValueError(
                        f"{name} has shape {tuple(tensor.shape)}, which does not fit input of "
                        f"shape {self.shape} with its classes in dimension {self.class_dim}; "
                        f"if they are in dimension {dim}, pass class_dim={dim}"
                    )
        if not self._fits(name, tensor, expected, "one value for each token of input"):
            return self._stand_in(tensor, local)
        part = self._token_part(name, tensor)
        fits = self._fits(f"this rank's shard of {name}", part, local, "to match input's shard")
        return part if fits else self._stand_in(tensor, local)

    def per_logit(self, name: str, tensor: Tensor) -> Tensor:
        """This rank's part of an argument shaped like the logits."""
        local = (*self.local_tokens, self.classes.columns)
        if not self._fits(name, tensor, self.shape, "the shape of input"):
            return self._stand_in(tensor, local)
        part = self._logit_part(name, tensor).movedim(self.class_dim, -1)
        fits = self._fits(f"this rank's shard of {name}", part, local, "to match input's shard")
        return part if fits else self._stand_in(tensor, local)

    def per_class(self, name: str, tensor: Tensor) -> Tensor:
        """All of an argument that has one value for each class of the vocabulary."""
        expected = (self.classes.size,)
        if not self._fits(name, tensor, expected, "one value for each class of the vocabulary"):
            return self._stand_in(tensor, expected)
        return self.whole(name, tensor)

    def shared_by_tokens(self, name: str, tensor: Tensor) -> Tensor:
        """All of an argument that every token uses, so that its gradient sums over the tokens."""
        return self.whole(name, tensor)

    def whole(self, name: str, tensor: Tensor) -> Tensor:
        """All of an argument that every rank uses in the same way."""
        if is_dtensor(tensor):
            raise TypeError(
                f"{name} is a DTensor but input is a plain tensor; "
                f"pass input as a DTensor too, or take .to_local() or .full_tensor() of {name}"
            )
        return tensor

    def linear_parts(self, name: str, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        """This rank's operands of a constant output layer that gives logits of this layout."""
        return self.whole(name, hidden), weight, bias, ()

    def _token_part(self, name: str, tensor: Tensor) -> Tensor:
        return self.whole(name, tensor)

    def _logit_part(self, name: str, tensor: Tensor) -> Tensor:
        return self.whole(name, tensor)

    def _fits(self, name: str, tensor: Tensor, shape: tuple[int, ...], reason: str) -> bool:
        if tuple(tensor.shape) != shape:
            self.reject(f"{name} has shape {tuple(tensor.shape)}; it must be {shape}, {reason}")
        elif tensor.device != self.device:
            self.reject(f"{name} is on {tensor.device}; move it to input's device, {self.device}")
        else:
            return True
        return False

    def _stand_in(self, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        return torch.ones((), dtype=tensor.dtype, device=self.device).expand(shape)

    def reject(self, message: str, error: type[Exception] = ValueError) -> None:
        """Fail this call, but first let it make the collectives that other ranks wait in."""
        if torch.compiler.is_compiling() or not (self.classes.axes or self.token_axes):
            raise error(message)
        self.faults.defer(error(message), self.device)

    # Results

    def sum_over_tokens(self, sums: Sequence[Tensor]) -> list[Tensor]:
        return self.sum_over(self.token_axes, sums)

    def sum_over(self, axes: Sequence[Axis], sums: Sequence[Tensor]) -> list[Tensor]:
        """The totals of local `sums` of one shape, by one all-reduce an axis."""
        if not axes:
            return list(sums)
        if not sums[0].dim() and _torch_private.is_on_host(sums[0]):
            numbers = self.sum_numbers(axes, [x.item() for x in sums])
            return [_with_value(x, total) for x, total in zip(sums, numbers, strict=True)]
        local = torch.stack(list(sums))
        message = torch.cat([self.faults.to_send(self.device), local.detach().flatten().double()])
        message = collectives.all_reduce(message, axes)
        self.faults.hear(message.narrow(0, 0, RECORD_SIZE))
        totals = message.narrow(0, RECORD_SIZE, local.numel()).view(local.shape)
        return list(collectives.as_sum_of(local, totals).unbind())

    def sum_numbers(self, axes: Sequence[Axis], numbers: Sequence[float]) -> list[float]:
        """`sum_over` for Python numbers. Other ranks get the same message."""
        record = [0.0] * RECORD_SIZE if self.faults.record is None else self.faults.record.tolist()
        message = torch.tensor([*record, *numbers], dtype=torch.float64)
        message = collectives.all_reduce(message, axes)
        totals: list[float] = message.tolist()
        if totals[0]:
            self.faults.hear(message[:RECORD_SIZE])
        return totals[RECORD_SIZE:]

    def token_result(self, local: Tensor) -> Tensor:
        """For a value a token. Like the two below, it raises any fault, so it comes last."""
        return self.faults.settle(local)

    def partial_result(self, local: Tensor) -> Tensor:
        """For a sum over this rank's tokens."""
        return self.faults.settle(local)

    def replicated_result(self, local: Tensor) -> Tensor:
        """For a value that all ranks share."""
        return self.faults.settle(local)

    def like_logits(self, local: Tensor) -> Tensor:
        """For the gradient of the local logits."""
        return local


def _with_value(local: Tensor, total: float) -> Tensor:
    """`collectives.as_sum_of`, with a native autograd node, which costs far less than ours."""
    value = torch.tensor(total, dtype=local.dtype)
    if not local.requires_grad:
        return value
    result = local.clone()
    result.detach().copy_(value)
    return result


def plain_layout(
    shape: Sequence[int], class_dim: int, device: torch.device, vocab: Vocab | None
) -> Layout:
    columns = shape[class_dim]
    start, axes = (0, ()) if vocab is None else place(vocab)
    if not axes and start:
        raise ValueError(f"Vocab start is {start}, but its group has no other rank; pass start=0")
    size = vocab.size if vocab is not None and axes else true_size(columns, vocab)
    classes = ClassShard(start, columns, size, axes, Faults())
    return Layout(shape, class_dim, device, classes, without(shape, class_dim))


def whole(tensor: Tensor) -> Tensor:
    """All of a tensor that may be a DTensor."""
    if not is_dtensor(tensor):
        return tensor
    from torch.distributed.tensor import Replicate

    from shardloss.sharding.dtensors import redistributed

    sharded: Any = tensor
    return redistributed(sharded, [Replicate()] * sharded.device_mesh.ndim).full_tensor()


def true_size(columns: int, vocab: Vocab | None) -> int:
    """The number of classes, when `columns` is all there are."""
    if vocab is not None and vocab.size > columns:
        raise ValueError(
            f"vocab has size {vocab.size}, but input has only {columns} classes; "
            "for one class shard of a plain tensor, pass Vocab(size, group)"
        )
    if columns == 0:
        raise ValueError("input has 0 classes; it needs at least one")
    return columns if vocab is None else vocab.size


def check_vocab(vocab: Any) -> None:
    if vocab is not None and not isinstance(vocab, Vocab):
        raise TypeError(f"vocab must be a shardloss.Vocab, got {vocab!r}; write Vocab(size, group)")


def without(shape: Sequence[int], dim: int) -> tuple[int, ...]:
    return (*shape[:dim], *shape[dim + 1 :])
