"""What each data-parallel wrapper does to gradients. No framework is imported to find out."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn

from shardloss import _private


class Reduction(NamedTuple):
    """How one wrapped module reduces its gradients."""

    groups: Sequence[Any]  # process groups or meshes, which together span its data ranks
    divisor: float  # of their gradients' sum
    # What the framework also divides the present loss by, on its way to backward.
    loss_divisor: Callable[[], float] | None = None
    stages: dist.ProcessGroup | None = None  # its own pipeline, whose last rank has the loss
    unfinished: str | None = None  # the call that must end a reduction which is under way
    # Puts back the parameters that hold the gradients, where gathered ones may stand in for them.
    reshard: Callable[[], None] = lambda: None
    broken_by: str | None = None  # an action of torch's pipelines that makes it miss gradients


def _ddp(module: Any) -> list[Reduction]:
    # A separate backward for the weights writes their gradients unseen by its hooks.
    group = module.process_group
    return [Reduction([group], group.size(), broken_by="BACKWARD_WEIGHT")]


def _fsdp1(module: Any) -> list[Reduction]:
    groups = [module.process_group, *_private.fsdp1_replicas(module)]
    divisor = groups[0].size() * (groups[1].size() if groups[1:] else 1)
    # It needs a forward before each backward, and schedules run their forwards ahead.
    return [Reduction(groups, divisor, broken_by="FORWARD")]


def _fsdp2(module: Any) -> list[Reduction]:
    found = _private.fsdp_reductions(module)
    return [Reduction([mesh], divisor, reshard=module.reshard) for mesh, divisor in found]


def _deepspeed(engine: Any) -> list[Reduction]:
    if engine.pipeline_parallelism:
        raise ValueError(
            "model is DeepSpeed's pipeline engine, whose stages cannot be read; pass group= with "
            "grad_reduction=, and multiply the loss by gradient_accumulation_steps()"
        )
    group = engine.seq_data_parallel_group
    divisor = group.size() / engine.sequence_parallel_size if engine.gradient_average else 1
    return [Reduction([group], divisor, engine.gradient_accumulation_steps)]


def _megatron(module: Any) -> list[Reduction]:
    group = module.dp_cp_group
    sequence_shards = group.size() / module.dp_group.size()

    def loss_divisor() -> float:
        micro_batches = _private.megatron_micro_batches()
        return 1 if micro_batches is None else micro_batches / sequence_shards

    divisor = 1 if module.config.calculate_per_token_loss else group.size()
    buckets = (*module.bucket_groups, *module.expert_parallel_bucket_groups)
    busy = any(each.grad_reduce_handle is not None for each in buckets)
    unfinished = "finish_grad_sync()" if busy else None
    return [Reduction([group], divisor, loss_divisor, module.pp_group, unfinished)]


_WRAPPERS = {
    ("torch.nn.parallel", "DistributedDataParallel"): _ddp,
    ("torch.distributed.fsdp", "FullyShardedDataParallel"): _fsdp1,
    ("torch.distributed.fsdp", "FSDPModule"): _fsdp2,
    ("deepspeed", "DeepSpeedEngine"): _deepspeed,
    ("megatron.core.distributed", "DistributedDataParallel"): _megatron,
}


def _loaded() -> dict[Any, Callable[[Any], list[Reduction]]]:
    found = {getattr(sys.modules.get(x), name, None): f for (x, name), f in _WRAPPERS.items()}
    return {wrapper: read for wrapper, read in found.items() if wrapper is not None}


def unwrapped(model: nn.Module) -> nn.Module:
    """The module whose forward a wrapper calls. FSDP2 changes that one in place."""
    wrappers = tuple(wrapper for wrapper, read in _loaded().items() if read is not _fsdp2)
    return model.module if isinstance(model, wrappers) else model  # type: ignore[return-value]


def reductions_in(modules: Sequence[nn.Module]) -> list[Reduction]:
    """Those of all wrappers among `modules` and inside them."""
    readers = _loaded()
    return [
        reduction
        for root in modules
        for module in root.modules()
        for wrapper, read in readers.items()
        if isinstance(module, wrapper)
        for reduction in read(module)
    ]


def gradients_of(parameter: Tensor) -> list[Tensor]:
    """Wherever they are kept. Megatron moves them to `main_grad`."""
    if any(hasattr(parameter, name) for name in _private.ZERO_MARKS):
        raise ValueError(
            "DeepSpeed's ZeRO keeps gradients in its optimizer, where a DeferredMean cannot scale "
            "them; use GlobalMean(targets, model=engine)"
        )
    return [x for x in (parameter.grad, getattr(parameter, "main_grad", None)) if x is not None]
