"""torch's collectives. torch.compile and LocalTensorMode understand the functional ones."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from shardloss._private.compiler import runs_while_tracing
from shardloss._private.tensors import instances_in

_COLLECTIVES = ("allgather", "allreduce", "reducescatter", "alltoall", "broadcast", "scatter")


@runs_while_tracing
def backend_of(group_name: str, device_type: str) -> str | None:
    """The backend that this group has for tensors on such a device."""
    group = torch._C._distributed_c10d._resolve_process_group(group_name)  # type: ignore[arg-type]
    device = torch.device(device_type)
    return group._get_backend(device).name() if device in group._device_types else None


def all_gather(tensor: Tensor, ranks: int, group_name: str) -> Tensor:
    import torch.distributed._functional_collectives  # registers the fake kernels

    return wait(torch.ops._c10d_functional.all_gather_into_tensor(tensor, ranks, group_name))


def start_all_reduce_(tensor: Tensor, op: str, group_name: str) -> Tensor:
    """Begin to reduce the contiguous `tensor` in place. Pass the result to `wait`."""
    result: Tensor = torch.ops._c10d_functional.all_reduce_(tensor, op, group_name)
    return result


def all_reduce(tensor: Tensor, op: str, group_name: str) -> Tensor:
    import torch.distributed._functional_collectives  # registers the fake kernels

    return wait(torch.ops._c10d_functional.all_reduce(tensor, op, group_name))


def wait(tensor: Tensor) -> Tensor:
    result: Tensor = torch.ops._c10d_functional.wait_tensor(tensor)
    return result


def watch_collectives(observer: Callable[[str, Tensor], None]) -> AbstractContextManager[object]:
    """A block in which `observer` gets each collective's kind and what this rank puts into it."""
    from torch.distributed.tensor import DTensor
    from torch.utils._python_dispatch import TorchDispatchMode

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if DTensor in types:
                return NotImplemented  # DTensor goes first, and comes back with local ops
            if op.namespace in ("c10d", "_c10d_functional", "_dtensor"):
                name = op.name().replace("_", "")
                if kind := next((kind for kind in _COLLECTIVES if kind in name), None):
                    observer(kind, instances_in(Tensor, args)[-1])
            return op(*args, **(kwargs or {}))

    return Watcher()
