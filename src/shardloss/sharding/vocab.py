"""`Vocab`: how the classes of a plain tensor are laid out."""

import dataclasses

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardloss import _private
from shardloss._checks import as_integer
from shardloss.sharding.collectives import Axis, axes_of_group, process_group


@dataclasses.dataclass(frozen=True)
class Vocab:
    """The class dimension of the logits.

    Args:
        size: The true number of classes. Columns at or past it are padding: they get no
            probability and a zero gradient.
        group: A process group or 1-D device mesh. It says that a plain tensor is one class shard,
            and that the group's other ranks hold the rest for the same tokens.
        start: The class in this shard's first column; by default ``rank * ceil(size / ranks)``.

    With a DTensor, give only `size`.

    >>> padded = torch.zeros(1, 8)
    >>> shardloss.cross_entropy(padded, torch.tensor([0]), vocab=shardloss.Vocab(2))
    tensor(0.6931)
    """

    size: int
    group: dist.ProcessGroup | DeviceMesh | None = None
    start: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", as_integer("Vocab size", self.size, least=1))
        if self.start is not None:
            object.__setattr__(self, "start", as_integer("Vocab start", self.start, least=0))
        if self.group is not None:
            process_group("Vocab group", self.group)
        elif self.start:
            raise ValueError(
                f"Vocab start is {self.start}, but no rank holds earlier classes; pass group="
            )

    def __deepcopy__(self, memo: object) -> "Vocab":
        return self  # immutable, and a process group cannot be copied


def place(vocab: Vocab) -> tuple[int, tuple[Axis, ...]]:
    """This rank's first class, and the axes over which the others lie."""
    if vocab.group is None:
        return 0, ()
    group = process_group("Vocab group", vocab.group)
    axes = axes_of_group(group)
    if vocab.start is not None:
        return vocab.start, axes
    return _private.simulation.rank_in(group) * -(-vocab.size // group.size()), axes
