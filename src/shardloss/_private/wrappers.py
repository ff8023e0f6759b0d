"""torch's DDP, FSDP1 and FSDP2."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

# What DDP, torch.compile and the checkpoint wrapper put into a parameter's name.
WRAPPER_ATTRIBUTES = ("module", "_orig_mod", "_checkpoint_wrapped_module")


def fsdp_reductions(module: torch.nn.Module) -> list[tuple[DeviceMesh, float]]:
    """The mesh and the gradient divisor of each FSDP2 parameter group that `module` owns."""
    return [(group.mesh_info.mesh, _fsdp_divisor(group)) for group in _fsdp_groups(module)]


def _fsdp_groups(module: Any) -> list[Any]:
    if not hasattr(module, "_get_fsdp_state"):
        return []
    state = module._get_fsdp_state()
    # torch 2.11 has one group a module.
    groups = vars(state).get("_fsdp_param_groups", [vars(state).get("_fsdp_param_group")])
    return [group for group in groups if group is not None]


def _fsdp_divisor(group: Any) -> float:
    info, factor = group.mesh_info, group.gradient_divide_factor
    if not factor:
        return info.mesh.size()  # type: ignore[no-any-return]
    if getattr(info, "shard_mesh_size", 1) > 1 or torch.__version__ >= "2.16":
        return factor  # type: ignore[no-any-return]
    # With a shard group of one rank, these versions divide by it once more around the reduction.
    policy = group.mp_policy
    dtype = policy.reduce_dtype or policy.param_dtype or group.fsdp_params[0].sharded_param.dtype
    around = group.force_sum_reduction_for_comms or dtype not in (torch.float32, torch.bfloat16)
    return factor**2 if around else factor  # type: ignore[no-any-return]


def undo_double_division(module: torch.nn.Module, divisor: float) -> None:
    """Have FSDP2 divide by `divisor` once, where it was told to and would do so twice."""
    for group in _fsdp_groups(module):
        if group.gradient_divide_factor == divisor != _fsdp_divisor(group):
            group.gradient_divide_factor = math.sqrt(divisor)


def communication_hooks(wrapper: torch.nn.Module) -> list[Callable[..., object]]:
    """The Python hooks that DDP or FSDP1 calls in place of its own reduction."""
    hooks = [hook for hook, _ in vars(wrapper).get("_comm_hooks", ())]
    return [hook for hook in (*hooks, vars(wrapper).get("_comm_hook")) if hook is not None]


def fsdp1_replicas(module: torch.nn.Module) -> list[dist.ProcessGroup]:
    """The group across which hybrid sharding replicates, if there is one."""
    group = vars(module).get("_inter_node_pg")
    return [] if group is None else [group]


def is_fsdp_hook(hook: object) -> bool:
    """Whether this is the tensor hook by which FSDP learns that a module's backward begins."""
    module = getattr(getattr(hook, "func", hook), "__module__", None)  # FSDP1's is a partial
    return str(module).startswith("torch.distributed.fsdp.")


def is_inside_fsdp(module: torch.nn.Module) -> bool:
    """Whether its parameters belong to an FSDP unit: its own, or that of a module above it."""
    return getattr(module, "_is_fsdp_managed_module", False)
