"""What each data-parallel wrapper does to gradients. No framework is imported to find out."""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from shardloss import _private
from shardloss._records import present
from shardloss.means import megatron

if TYPE_CHECKING:
    from torch.distributed.fsdp import FullyShardedDataParallel

Groups = Sequence[dist.ProcessGroup | DeviceMesh]


class Reduction(NamedTuple):
    """How one wrapped module reduces its gradients."""

    groups: Groups  # which together span its data ranks
    divisor: float  # of their gradients' sum
    # What the framework also divides the present loss by, on its way to backward.
    loss_divisor: Callable[[], float] | None = None
    stages: dist.ProcessGroup | None = None  # its own pipeline, whose last rank has the loss
    unfinished: str | None = None  # the call that must end a reduction which is under way
    # Puts back the parameters that hold the gradients, where gathered ones may stand in for them.
    reshard: Callable[[], None] = lambda: None
    broken_by: str | None = None  # an action of torch's pipelines that makes it miss gradients
    unread_hook: str | None = None  # a hook that takes over the reduction, and so the divisor
    settled: bool = False  # whether each parameter has its reduced gradient as backward returns
    kept_gradients: Callable[[], list[Tensor]] | None = None  # if the parameters never have them
    reachable: bool = True  # whether they can still be scaled after the last backward
    # Takes a function to call once, if the wrapper runs the optimizer itself, just before it does.
    before_step: Callable[[Callable[[], None]], None] = lambda function: None


_Reader = Callable[[Any], list[Reduction]]  # each takes its own framework's wrapper


def _ddp(module: nn.parallel.DistributedDataParallel) -> list[Reduction]:
    # A separate backward for the weights writes their gradients unseen by its hooks.
    group = module.process_group
    broken_by, hook = "BACKWARD_WEIGHT", _unread_hook(module)
    return [Reduction([group], group.size(), broken_by=broken_by, unread_hook=hook, settled=True)]


def _unread_hook(wrapper: nn.Module) -> str | None:
    for hook in _private.wrappers.communication_hooks(wrapper):
        # torch's wrappers for half precision leave the reduction to the hook that they hold.
        while _is_averaging(hook) and (inner := inspect.getclosurevars(hook).nonlocals.get("hook")):
            hook = inner
        if not _is_averaging(hook):
            return getattr(hook, "__qualname__", repr(hook))
    return None


def _is_averaging(hook: object) -> bool:
    """torch's own hooks are, but for two: one does nothing, and one averages over a subgroup."""
    package, _, name = getattr(hook, "__module__", "").rpartition(".")
    own = package.startswith("torch.distributed.algorithms.") and inspect.isfunction(hook)
    return own and name not in ("debugging_hooks", "post_localSGD_hook")


def _fsdp1(module: "FullyShardedDataParallel") -> list[Reduction]:
    groups = [present(module.process_group), *_private.wrappers.fsdp1_replicas(module)]
    divisor = groups[0].size() * (groups[1].size() if groups[1:] else 1)
    # It needs a forward before each backward, and schedules run their forwards ahead.
    return [Reduction(groups, divisor, broken_by="FORWARD", unread_hook=_unread_hook(module))]


def _fsdp2(module: Any) -> list[Reduction]:
    found = _private.wrappers.fsdp_reductions(module)
    return [Reduction([mesh], x, reshard=module.reshard, settled=True) for mesh, x in found]


def _deepspeed(engine: Any) -> list[Reduction]:
    if engine.pipeline_parallelism:
        raise ValueError(
            "model is DeepSpeed's pipeline engine, whose stages cannot be read; make a "
            'GlobalMean on its last stage, with its data group=, grad_reduction="mean" and '
            "local=True"
        )
    group = engine.seq_data_parallel_group
    divisor = group.size() / engine.sequence_parallel_size if engine.gradient_average else 1
    kept = _private.deepspeed.zero_gradients(engine)
    # These have used the gradients, or their norm, by the end of backward.
    offload = engine.zero_offload_optimizer()
    early = (offload and offload.device != "none") or engine.optimizer_name() == "muon"
    return [
        Reduction(
            [group],
            divisor,
            engine.gradient_accumulation_steps,
            kept_gradients=kept,
            reachable=kept is None or not early,
            before_step=functools.partial(_before_deepspeeds_step, engine),
        )
    ]


def _before_deepspeeds_step(engine: Any, function: Callable[[], None]) -> None:
    def step(*args: object, **kwargs: object) -> object:
        if engine.is_gradient_accumulation_boundary():
            del engine.step
            if (alive := reference()) is not None:
                alive()
        return type(engine).step(engine, *args, **kwargs)

    reference, engine.step = weakref.WeakMethod(function), step


def _megatron_ddp(module: Any) -> list[Reduction]:
    buckets = (*module.bucket_groups, *module.expert_parallel_bucket_groups)
    busy = any(each.grad_reduce_handle is not None for each in buckets)
    reduction = _megatron(module, module.dp_cp_group, module.pp_group)
    return [reduction._replace(unfinished="finish_grad_sync()" if busy else None)]


def _megatron_fsdp(module: Any) -> list[Reduction]:
    megatron.check_experts_under_fsdp(module)
    groups = megatron.process_groups(module)
    index = getattr(module, "megatron_fsdp_dist_index", None)  # its second version has none
    return [_megatron(module, index.get_dp_group() if index else groups.dp_cp, groups.pp)]


def _megatron_torch_fsdp(module: Any) -> list[Reduction]:
    if module.config.expert_model_parallel_size > 1:
        raise ValueError(
            "TorchFullyShardedDataParallel mixes up the experts of different ranks; with expert "
            "parallelism use Megatron's DistributedDataParallel or FullyShardedDataParallel"
        )
    stages = megatron.process_groups(module).pp
    # It leaves the reduction to FSDP2, which does not know of calculate_per_token_loss.
    return [
        each._replace(loss_divisor=megatron.loss_divisor, stages=stages, settled=False)
        for each in _fsdp2(module.module)
    ]


def _megatron(module: Any, group: dist.ProcessGroup, stages: dist.ProcessGroup) -> Reduction:
    divisor = 1 if module.config.calculate_per_token_loss else group.size()
    return Reduction([group], divisor, megatron.loss_divisor, stages)


_MEGATRON_FSDP = "megatron.core.distributed.fsdp.mcore_fsdp_adapter"
_WRAPPERS: dict[tuple[str, str], _Reader] = {
    ("torch.nn.parallel", "DistributedDataParallel"): _ddp,
    ("torch.distributed.fsdp", "FullyShardedDataParallel"): _fsdp1,
    ("torch.distributed.fsdp", "FSDPModule"): _fsdp2,
    ("deepspeed", "DeepSpeedEngine"): _deepspeed,
    ("megatron.core.distributed", "DistributedDataParallel"): _megatron_ddp,
    ("megatron.core.distributed", "TorchFullyShardedDataParallel"): _megatron_torch_fsdp,
    (_MEGATRON_FSDP, "FullyShardedDataParallel"): _megatron_fsdp,  # later, a function
    (_MEGATRON_FSDP, "FullyShardedDataParallelV1"): _megatron_fsdp,
    (_MEGATRON_FSDP, "FullyShardedDataParallelV2"): _megatron_fsdp,
}


def _loaded() -> dict[type, _Reader]:
    found = {getattr(sys.modules.get(x), name, None): f for (x, name), f in _WRAPPERS.items()}
    return {wrapper: read for wrapper, read in found.items() if isinstance(wrapper, type)}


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


def uses_fp16(modules: Sequence[nn.Module]) -> bool:
    """Whether a framework trains these in fp16, and so under a loss scale."""
    for module in modules:
        if _private.accelerate.is_prepared(module):
            if sys.modules["accelerate.state"].AcceleratorState().mixed_precision == "fp16":
                return True
        elif _loaded().get(type(module)) is _deepspeed and module.fp16_enabled():  # type: ignore[operator]
            return True
    trainers = [_private.lightning.trainer_of(x) for module in modules for x in module.modules()]
    return any(getattr(x.precision_plugin, "scaler", None) is not None for x in trainers if x)
