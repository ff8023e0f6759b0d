"""The private names of other packages that shardloss uses. tests/test_private.py pins each one.

Imports are local, since most of these modules take longer to load than all of shardloss.
"""

import math
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.tensor import Placement

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Result = TypeVar("_Result")


def runs_while_tracing(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, which would import all of Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


# Collectives. The functional ones are what torch.compile and LocalTensorMode understand.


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


def assert_on_device(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)


# Autograd


def is_batched(gradient: Tensor | None) -> bool:
    """Whether autograd is running several upstream gradients at once, as for a Jacobian."""
    if gradient is None or torch.compiler.is_compiling():
        return False
    return is_legacy_batched(gradient) or torch._C._functorch.is_batchedtensor(gradient)


# `is_grads_batched` runs under the vmap that came before `torch.func`'s. This is its dispatch key.
LEGACY_BATCHING = "Batched"
_LEGACY_LEVEL = 1  # only a second derivative would nest it


def is_legacy_batched(tensor: Tensor) -> bool:
    return torch._C._functorch.is_legacy_batchedtensor(tensor)


def without_legacy_batch(tensor: Tensor) -> Tensor:
    """With the batch, if it has one, as its first dimension."""
    if not is_legacy_batched(tensor):
        return tensor
    return torch._remove_batch_dim(tensor, _LEGACY_LEVEL, 0, 0)


def with_legacy_batch(tensor: Tensor) -> Tensor:
    return torch._add_batch_dim(tensor, 0, _LEGACY_LEVEL)


def in_backward() -> bool:
    """Whether autograd is running, as it is when a checkpointed forward runs again."""
    return torch._C._current_graph_task_id() != -1


def backward_id() -> int:
    """Each backward pass has its own."""
    return torch._C._current_graph_task_id()


def after_backward(callback: Callable[[], None]) -> None:
    """Call it as the running backward ends: after DDP and FSDP, which may queue theirs later."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(callback))


def output_shapes(node: Any) -> list[Sequence[int]]:
    return [output.shape for output in node._input_metadata]


def has_reduction(node: Any) -> bool:
    """Whether this is the node of a native loss, such as `mse_loss`."""
    return hasattr(type(node), "_saved_reduction")


def count_of_mean(node: Any) -> Tensor | int | None:
    """What the node of `Tensor.mean` or of a native loss divides by. None if it is no mean."""
    if node.name().startswith("MeanBackward"):
        return math.prod(node._saved_self_sym_sizes)  # type: ignore[no-any-return]
    if not has_reduction(node) or node._saved_reduction != torch.nn._reduction.get_enum("mean"):
        return None
    if node.name().startswith("NllLoss"):
        total: Tensor = node._saved_total_weight
        if total.dtype.itemsize > 2 or node._saved_weight is not None:
            return total
        ignored = (node._saved_ignore_index + 2**63) % 2**64 - 2**63  # it comes unsigned
        return (node._saved_target != ignored).sum()  # type: ignore[no-any-return]
    shape = node._saved_self.shape
    by_row = node.name().startswith(("MultiMargin", "MultilabelMargin"))
    return math.prod(shape[:-1] if by_row else shape)


def saved_operand(node: Any, first: bool = False) -> Tensor | float:
    """The second of a product or a quotient, or else the first."""
    return node._saved_self if first else node._saved_other  # type: ignore[no-any-return]


def was_a_number(operand: Tensor | float) -> bool:
    """Whether a `saved_operand` was a Python number, whose dtype yields to any other."""
    if not isinstance(operand, Tensor):
        return True
    narrow = torch.half if operand.is_floating_point() else torch.int8
    return (
        operand.dtype.itemsize == 8
        and torch.result_type(operand, torch.zeros((), dtype=narrow)) == narrow
    )


def backward_keeps_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def saved_tensors_are_hooked() -> bool:
    """Whether checkpointing or offloading is on. Autograd then checks no version counter."""
    return saved_tensor_hooks() is not None


def outside_selective_checkpoint(function: Callable[..., _Result], *args: object) -> _Result:
    """Call it unseen by a checkpoint's policy, which could keep a buffer that is written again."""
    if torch.compiler.is_compiling() or not torch._C._len_torch_dispatch_stack():
        return function(*args)
    from torch.utils import _python_dispatch as modes
    from torch.utils import checkpoint

    hidden = (checkpoint._CachingTorchDispatchMode, checkpoint._CachedTorchDispatchMode)
    if not any(isinstance(x, hidden) for x in modes._get_current_dispatch_mode_stack()):
        return function(*args)
    with modes._disable_current_modes() as active, ExitStack() as stack:
        for mode in reversed(active):
            if not isinstance(mode, hidden):
                stack.enter_context(mode)
        return function(*args)


def ctc_losses_and_gradient(
    log_probs: Tensor, targets: Tensor, frames: list[int], labels: list[int], *options: Any
) -> tuple[Tensor, Tensor]:
    """`ctc_loss` and its gradient, for use inside an op, where autograd is off."""
    blank, zero_infinity = options
    call = (log_probs, targets, frames, labels)
    losses, alpha = torch._ctc_loss(*call, blank, zero_infinity)
    backward = torch.ops.aten._ctc_loss_backward
    gradient = backward(torch.ones_like(losses), *call, losses, alpha, blank, zero_infinity)
    return losses.masked_fill(losses == torch.inf, 0) if zero_infinity else losses, gradient


# Tracing and simulated ranks


def is_traced(tensor: Tensor) -> bool:
    """Whether `tensor` has no values yet, under torch.compile or another tracer."""
    if torch.compiler.is_compiling():
        return True
    return type(tensor) is not Tensor and torch._subclasses.fake_tensor.is_fake(tensor)


def is_transforming() -> bool:
    """Whether torch.compile, export, `torch.jit.trace` or `torch.func` is running this code."""
    return (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


@runs_while_tracing
def func_transforms() -> tuple[str, ...]:
    """Those of `torch.func` that are running this code: grad, jvp, vmap or functionalize."""
    stack = torch._C._functorch.get_interpreter_stack()
    return tuple(level.key().name.lower() for level in stack) if stack else ()


def in_dual_level() -> bool:
    """Whether forward-mode differentiation is on."""
    return torch.autograd.forward_ad._current_level >= 0


def is_eager() -> bool:
    """Whether ops simply run: nothing transforms them, and no mode is watching."""
    return not (
        is_transforming()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
    )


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


# DTensor


def local_tensor(dtensor: Any) -> Tensor:
    """`to_local()`, with no autograd node."""
    local: Tensor = dtensor._local_tensor
    return local


def version_counter(dtensor: Tensor) -> Callable[[], int]:
    """Reads its version at any later time, without keeping its memory."""
    alias = dtensor.detach()
    alias._local_tensor = None  # type: ignore[attr-defined]
    return lambda: version_of(alias)


def is_dtensor_slot(name: str) -> bool:
    """Whether DTensor keeps a part of its state in the attribute `name`."""
    from torch.distributed.tensor import DTensor

    return name in DTensor.__slots__


def is_strided_shard(placement: Any) -> bool:
    from torch.distributed.tensor.placement_types import _StridedShard

    return isinstance(placement, _StridedShard)


def moved_shard(placement: Any, dim: int) -> "Placement":
    """A `Shard` or strided shard, on another tensor dimension."""
    from torch.distributed.tensor.placement_types import Shard, _StridedShard

    if is_strided_shard(placement):
        return _StridedShard(dim, split_factor=placement.split_factor)
    return Shard(dim)


def shards_in_mesh_order(tensor: Any) -> bool:
    """False if a DTensor splits one dimension over mesh axes in an order its placements hide."""
    if torch.compiler.is_compiling():
        return True
    order = tensor._spec.shard_order or ()
    return all(list(entry.mesh_dims) == sorted(entry.mesh_dims) for entry in order)


# Data parallelism

# What DDP, torch.compile and the checkpoint wrapper put into a parameter's name.
WRAPPER_ATTRIBUTES = ("module", "_orig_mod", "_checkpoint_wrapped_module")


def fsdp_reductions(module: torch.nn.Module) -> list[tuple[Any, float]]:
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


def undo_double_division(module: Any, divisor: float) -> None:
    """Have FSDP2 divide by `divisor` once, where it was told to and would do so twice."""
    for group in _fsdp_groups(module):
        if group.gradient_divide_factor == divisor != _fsdp_divisor(group):
            group.gradient_divide_factor = math.sqrt(divisor)


def communication_hooks(wrapper: Any) -> list[Callable[..., Any]]:
    """The Python hooks that DDP or FSDP1 calls in place of its own reduction."""
    hooks = [hook for hook, _ in vars(wrapper).get("_comm_hooks", ())]
    return [hook for hook in (*hooks, vars(wrapper).get("_comm_hook")) if hook is not None]


def fsdp1_replicas(module: Any) -> list[dist.ProcessGroup]:
    """The group across which hybrid sharding replicates, if there is one."""
    group = vars(module).get("_inter_node_pg")
    return [] if group is None else [group]


def flattened_group(mesh: Any) -> dist.ProcessGroup:
    """One group of all the ranks of `mesh`. The first call makes it, so every rank must call."""
    group: dist.ProcessGroup = mesh._flatten().get_group()
    return group


# Pipelines


def pipeline_stages(schedule: Any) -> Any:
    """This rank's stages, or None if that is no schedule."""
    return [schedule._stage] if hasattr(schedule, "_stage") else getattr(schedule, "_stages", None)


def pipeline_micro_batches(schedule: Any) -> int:
    return schedule._n_microbatches  # type: ignore[no-any-return]


def pipeline_progress(schedule: Any) -> int:
    """How many micro-batches the running step has scored."""
    return len(schedule._internal_losses)


# Megatron


def output_hooks(module: torch.nn.Module) -> list[Callable[..., object]]:
    """Those that see the module's output, or its gradient."""
    kinds = (module._forward_hooks, module._backward_hooks, module._backward_pre_hooks)
    return [hook for hooks in kinds for hook in hooks.values()]


# DeepSpeed

ZERO_MARKS = ("ds_id", "_hp_mapping")  # on a parameter: of stage 3, and of the others
ZERO_OUTPUTS, ZERO_INPUTS = "pre_bwd_fn", "post_bwd_fn"  # on a module: what stage 3 wraps them in


def zero_gradients(engine: Any) -> Callable[[], list[Tensor]] | None:
    """Reads the reduced gradients that the engine's optimizer keeps, or None if parameters do."""
    optimizer = engine.optimizer
    if hasattr(optimizer, "fp32_groups_gradients_flat"):
        return lambda: list(optimizer.fp32_groups_gradients_flat)
    if hasattr(optimizer, "averaged_gradients"):
        return lambda: [x for group in optimizer.averaged_gradients.values() for x in group or ()]
    return None


def linear_before_zero() -> Any:
    """torch's own `F.linear` if ZeRO-3's has taken its place, and otherwise None."""
    replaced = getattr(torch.nn.functional.linear, "__name__", "") == "zero3_linear_wrap"
    return torch._C._nn.linear if replaced else None


def run_backward_of(output: Tensor) -> None:
    """Call the backward of the custom function that made `output`, outside autograd."""
    output.grad_fn.apply(output.detach())  # type: ignore[union-attr]


def is_deepspeed_hook(hook: Callable[..., Any]) -> bool:
    """Whether this is the hook that an engine puts on each output, to hear of backward."""
    return getattr(hook, "__qualname__", "").startswith("OutputBackwardHookManager.")


# Patching

# What a loss in `torch.nn.functional` calls first: the test for an override, then the hand-over.
OVERRIDE_STEPS = ("has_torch_function_variadic", "handle_torch_function")


def legacy_reduction(size_average: bool | None, reduce: bool | None) -> str:
    """The reduction that the deprecated arguments stand for, with torch's warning."""
    return torch.nn._reduction.legacy_get_string(size_average, reduce)


def dynamo_is_capturing() -> bool:
    """Whether Dynamo is at work in this thread, if only to run a function on fake tensors."""
    module = sys.modules.get("torch._dynamo.symbolic_convert")
    return module is not None and getattr(module.tls, "current_tx", None) is not None


def after_each_compilation(callback: Callable[[Any], None]) -> None:
    """Register `callback`, unless it still is. `torch.compiler.reset` forgets it."""
    from torch._dynamo.callback import callback_handler

    if callback not in callback_handler.end_callbacks:
        callback_handler.register_end_callback(callback)


# Watching collectives

_COLLECTIVES = ("allgather", "allreduce", "reducescatter", "alltoall", "broadcast", "scatter")


def watch_collectives(observer: Callable[[str, Tensor], None]) -> AbstractContextManager[Any]:
    """A block in which `observer` gets each collective's kind and what this rank puts into it."""
    from torch.distributed.tensor import DTensor
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if DTensor in types:
                return NotImplemented  # DTensor goes first, and comes back with local ops
            if op.namespace in ("c10d", "_c10d_functional", "_dtensor"):
                name = op.name().replace("_", "")
                if kind := next((kind for kind in _COLLECTIVES if kind in name), None):
                    observer(kind, [x for x in tree_leaves(args) if isinstance(x, Tensor)][-1])
            return op(*args, **(kwargs or {}))

    return Watcher()


def import_compiler() -> None:
    """Load now what `watch_collectives` and DTensor would load on first use."""
    import torch._dynamo  # noqa: F401


# Lazy logits


# Sets what compiles this thread's Python frames, or None, and returns what did so before.
swap_compiler = torch._C._dynamo.eval_frame.set_eval_frame


def starts_no_graph(function: _Function) -> _Function:
    """Dynamo may trace it as part of a caller, but never compiles it by itself."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(function.__code__)
    return function


def breaks_graph(function: _Function) -> _Function:
    """Like `torch.compiler.disable`, but it leaves the compiler as the function sets it."""
    from torch._dynamo.decorators import skip

    return skip(function)  # type: ignore[return-value]


@runs_while_tracing
def can_break_graph() -> bool:
    """Whether Dynamo is tracing, and may end its graph here."""
    from torch._dynamo import symbolic_convert, utils

    tracer = getattr(symbolic_convert.tls, "current_tx", None)
    return tracer is not None and not (tracer.one_graph or utils._get_error_on_graph_break())


def saved_tensor_hooks() -> Any:
    """The pack and unpack hooks in force, or None. Each checkpointed region has its own."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def in_function_forward() -> bool:
    """Whether the forward of a `torch.autograd.Function` is running, as against mere `no_grad`."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def outside_transforms() -> AbstractContextManager[Any]:
    """A block in which `torch.func` wraps no new tensor."""
    from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

    return temporarily_clear_interpreter_stack()


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def versions_of_unscaling(device: torch.device) -> int:
    """By how much a `GradScaler` raises the version of a gradient that it unscales."""
    gradient, overflow, factor = (torch.ones(1, dtype=torch.float32, device=device) for _ in "123")
    torch._amp_foreach_non_finite_check_and_unscale_([gradient], overflow, factor)
    return version_of(gradient)


def tensor_without_values(cls: type[Tensor], like: Tensor, device: torch.device) -> Any:
    return Tensor._make_wrapper_subclass(
        cls, like.shape, strides=like.stride(), dtype=like.dtype, device=device
    )


def innermost_function_mode() -> object:
    return torch.overrides._get_current_function_mode()


def without_subclass_overrides() -> AbstractContextManager[Any]:
    return torch._C.DisableTorchFunctionSubclass()


def map_instances(cls: type, function: Callable[[Any], Any], tree: Any) -> Any:
    """`tree`, with `function` applied to each `cls` in its tuples, dicts and model outputs."""
    from torch.utils._pytree import tree_map_only

    return tree_map_only(cls, function, tree)


def is_fsdp_hook(hook: Callable[..., Any]) -> bool:
    """Whether this is the tensor hook by which FSDP learns that a module's backward begins."""
    module = getattr(getattr(hook, "func", hook), "__module__", None)  # FSDP1's is a partial
    return str(module).startswith("torch.distributed.fsdp.")


# numba


def set_numba_cache(compiled: Any, cache: Any) -> None:
    """Make a jitted function load from and save to `cache`."""
    compiled._cache = cache


# spmd_types


def spmd_checker() -> Any:
    """The `spmd_types` module if its checker is on, and otherwise None. It is never imported."""
    module = None if torch.compiler.is_compiling() else sys.modules.get("spmd_types")
    return module if module is not None and module.is_type_checking() else None


def spmd_checks_globally() -> bool:
    from spmd_types import _state

    return bool(_state._is_global())


def spmd_is_strict() -> bool:
    from spmd_types import _state

    return bool(_state.is_strict())


# torchtitan, accelerate, Lightning, TRL and verl

GPT_POSTPROCESS = "_postprocess"  # where Megatron's GPTModel makes the logits that verl skips
# The name under which `trl.trainer.utils` calls its fused output layer.
TRL_KERNEL = "_ChunkedLogProbFunction"
TRL_DIVERGENCE = "_chunked_divergence_loss"  # the caller of its distillation kernel


def torchtitan_matmul_method(head: Any) -> str | None:
    """If `head` is torchtitan's plain or float32-output layer, its method that is `F.linear`."""
    # Importing the models takes packages that the losses do not need.
    module = sys.modules.get("torchtitan.models.common.linear")
    if module is None or type(head).forward is not module.Linear.forward:
        return None
    wide = getattr(sys.modules.get("torchtitan.models.common"), "HiMidLoLinear", module.Linear)
    known = [getattr(kind, "_linear", None) for kind in (module.Linear, wide)]
    plain = getattr(type(head), "_linear", False) in known and "_linear" not in vars(head)
    return "_linear" if plain and head.num_linears == 1 else None


def is_inside_fsdp(module: torch.nn.Module) -> bool:
    """Whether its parameters belong to an FSDP unit: its own, or that of a module above it."""
    return getattr(module, "_is_fsdp_managed_module", False)


def is_prepared_by_accelerate(value: object) -> bool:
    return bool(vars(value).get("_is_accelerate_prepared")) if hasattr(value, "__dict__") else False


def add_accelerate_loader(state: Any, loader: object) -> None:
    """Make it the one that a `GradientState` asks whether the data has ended."""
    state._add_dataloader(loader)


def remove_accelerate_loader(state: Any, loader: object) -> None:
    state._remove_dataloader(loader)


def lightning_trainer(module: torch.nn.Module) -> Any:
    """The trainer that a LightningModule is attached to, and otherwise None."""
    packages = [sys.modules.get(name) for name in ("lightning.pytorch", "pytorch_lightning")]
    kinds = tuple(package.LightningModule for package in packages if package is not None)
    return vars(module).get("_trainer") if isinstance(module, kinds) else None


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether by `torch.compile`, or in place."""
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def let_accelerate_prepare_again(model: torch.nn.Module) -> None:
    vars(model).pop("_is_accelerate_prepared", None)
