"""torch's LocalTensorMode, which simulates ranks in one process."""

import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def _simulation() -> Any:
    module = sys.modules.get("torch.distributed._local_tensor")
    return module and module.enabled_local_tensor_mode()


def is_simulated() -> bool:
    """Whether LocalTensorMode is on, so that a size or a rank may differ by simulated rank."""
    return not torch.compiler.is_compiling() and _simulation() is not None


def one_for_each_rank(tensor: Tensor) -> Tensor:
    """`tensor`, in a form that can be cut differently for each simulated rank."""
    if not is_simulated():
        return tensor
    from torch.distributed._local_tensor import LocalTensor

    if isinstance(tensor, LocalTensor):
        return tensor
    return LocalTensor(dict.fromkeys(_simulation().ranks, tensor))


def rank_in(group: dist.ProcessGroup) -> int:
    """``group.rank()``, which under LocalTensorMode would be rank 0's answer for everyone."""
    if not is_simulated():
        return group.rank()
    from torch.distributed._local_tensor import LocalIntNode
    from torch.distributed._local_tensor._c10d import _prepare_collective_groups

    members, offsets = _prepare_collective_groups(group)[:2]  # torch 2.16 returns no more
    ranks = {offset + member: i for offset in offsets for i, member in enumerate(members)}
    return torch.SymInt(LocalIntNode(ranks))  # type: ignore[return-value]
