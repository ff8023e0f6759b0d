"""`Layout`: turns a call's arguments into local tensors, and its local results into the caller's.

This is the version for plain tensors. `shardloss.sharding.mesh_layout` has the one for DTensors.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shardloss._checks import is_dtensor
from shardloss.kernels import backends
from shardloss.kernels.contract import compute_dtype
from shardloss.kernels.token_contract import RECORD_SIZE
from shardloss.sharding import collectives
from shardloss.sharding.classes import ClassShard
from shardloss.sharding.collectives import Axes
from shardloss.sharding.faults import Faults
from shardloss.sharding.vocab import Vocab, place

Shape = tuple[int, ...]
_Cut = Callable[[str, Tensor], Tensor]


class Layout:
    """Where the logits of one call lie. Local tensors always have their classes last."""

    def __init__(
        self,
        shape: Sequence[int],
        class_dim: int,
        like: Tensor,
        classes: ClassShard,
        local_tokens: Sequence[int] | None = None,
        token_axes: Axes = (),
    ) -> None:
        self.shape = tuple(shape)  # of the logits, as the caller sees them
        self.class_dim = class_dim
        self.token_shape = without(shape, class_dim)
        self.local_tokens = self.token_shape if local_tokens is None else tuple(local_tokens)
        self.device = like.device
        self.dtype = compute_dtype(like.dtype)  # of the statistics and the loss
        asked = backends.requested_backend()
        self.backend = "torch" if self.dtype == torch.float64 else asked
        self.classes = classes
        self.token_axes = token_axes
        self.has_peers = bool(classes.axes or token_axes)
        self.faults = Faults()

    # Arguments

    def per_token(self, name: str, tensor: Tensor, *, trailing: int = 0) -> Tensor:
        """This rank's part of an argument shaped like the tokens, plus `trailing` dimensions."""
        extra = tuple(tensor.shape[tensor.dim() - trailing :])
        expected, local = (*self.token_shape, *extra), (*self.local_tokens, *extra)
        # In a sharded matrix with its classes last, a match would be chance, on this rank alone.
        usual = self.classes.axes and len(self.shape) == 2 and self.class_dim == 1
        if tuple(tensor.shape) != expected and not usual:
            for dim in range(len(self.shape)):
                if tuple(tensor.shape) == (*without(self.shape, dim), *extra):
                    # Raised at once: with the wrong class_dim, the ranks' messages differ in size.
                    raise ValueError(
                        f"{name} has shape {tuple(tensor.shape)}, which does not fit input of "
                        f"shape {self.shape} with its classes in dimension {self.class_dim}; "
                        f"if they are in dimension {dim}, pass class_dim={dim}"
                    )
        reason = "one value for each token of input"
        return self._fitted(name, tensor, expected, reason, self._token_part, local)

    def per_logit(self, name: str, tensor: Tensor) -> Tensor:
        """This rank's part of an argument shaped like the logits."""
        local = (*self.local_tokens, self.classes.columns)
        return self._fitted(name, tensor, self.shape, "the shape of input", self._logit_part, local)

    def per_class(self, name: str, tensor: Tensor) -> Tensor:
        """All of an argument that has one value for each class of the vocabulary."""
        shape, reason = (self.classes.size,), "one value for each class of the vocabulary"
        return self._fitted(name, tensor, shape, reason, self.whole, shape)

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

    _token_part = whole

    def _logit_part(self, name: str, tensor: Tensor) -> Tensor:
        return self.whole(name, tensor).movedim(self.class_dim, -1)

    def _fitted(
        self, name: str, tensor: Tensor, shape: Shape, reason: str, part_of: _Cut, local: Shape
    ) -> Tensor:
        """`part_of` a tensor of this `shape`. One that does not fit is rejected, and replaced."""
        if tuple(tensor.shape) != shape:
            self.reject(f"{name} has shape {tuple(tensor.shape)}; it must be {shape}, {reason}")
        elif tensor.device != self.device:
            self.reject(f"{name} is on {tensor.device}; move it to input's device, {self.device}")
        elif tuple((part := part_of(name, tensor)).shape) != local:
            self.reject(
                f"this rank's shard of {name} has shape {tuple(part.shape)}; "
                f"it must be {local}, to match input's shard"
            )
        else:
            return part
        return torch.ones((), dtype=tensor.dtype, device=self.device).expand(local)

    def reject(self, error: str | Exception) -> None:
        """Fail this call, but first let it make the collectives that other ranks wait in."""
        error = ValueError(error) if isinstance(error, str) else error
        if torch.compiler.is_compiling():  # torch 2.11 cannot raise one from before a graph break
            raise type(error)(*error.args)
        if not self.has_peers:
            raise error
        self.faults.raise_later(error, self.device)

    # Results

    def sum_over(self, axes: Axes, sums: Sequence[Tensor]) -> list[Tensor]:
        """The totals of local `sums` of one shape, by one all-reduce an axis."""
        if not axes:
            return list(sums)
        local = torch.stack(list(sums))
        message = torch.cat([self.faults.to_send(self.device), local.detach().flatten().double()])
        message = collectives.all_reduce(message, axes)
        self.faults.receive(message.narrow(0, 0, RECORD_SIZE))
        totals = message.narrow(0, RECORD_SIZE, local.numel()).view(local.shape)
        return list(collectives.as_sum_of(local, totals).unbind())

    def token_result(self, local: Tensor) -> Tensor:
        """For a value a token. Like the two below, it raises any fault, so it comes last."""
        return self.faults.settle(local)

    partial_result = token_result  # for a sum over this rank's tokens
    replicated_result = token_result  # for a value that all ranks share


def plain_layout(shape: Sequence[int], class_dim: int, like: Tensor, vocab: Vocab | None) -> Layout:
    columns = shape[class_dim]
    columns = int(columns) if isinstance(columns, Tensor) else columns  # under `torch.jit.trace`
    start, axes = (0, ()) if vocab is None else place(vocab)
    if not axes and start:
        raise ValueError(f"Vocab start is {start}, but its group has no other rank; pass start=0")
    size = vocab.size if vocab is not None and axes else true_size(columns, vocab)
    return Layout(shape, class_dim, like, ClassShard(start, columns, size, axes))


def whole(tensor: Tensor) -> Tensor:
    """All of a tensor that may be a DTensor."""
    if not is_dtensor(tensor):
        return tensor
    from torch.distributed.tensor import Replicate

    from shardloss.sharding.dtensors import redistributed

    return redistributed(tensor, [Replicate()] * tensor.device_mesh.ndim).full_tensor()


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


def without(shape: Sequence[int], dim: int) -> Shape:
    return (*shape[:dim], *shape[dim + 1 :])
