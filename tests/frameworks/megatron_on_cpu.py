"""Stand-ins for what Megatron needs of CUDA, beyond those of the example."""

import contextlib
import functools
import sys
import types
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.distributed.fsdp import mcore_fsdp_adapter
from megatron.core.tensor_parallel import layers, random
from torch.distributed.device_mesh import DeviceMesh

from examples import megatron_stand_ins

_FSDP = "megatron.core.distributed.fsdp.src.megatron_fsdp"
_groups = {}  # Megatron's globals for each layout


def _add_weight_gradient(input, gradient, main_grad):
    main_grad.addmm_(gradient.T, input)


def _cpu_mesh(group, device_type, *args, stock=DeviceMesh.from_group, **options):
    return stock(group, "cpu", *args, **options)


@functools.cache
def _group_of(ranks):
    return dist.distributed_c10d.new_group(ranks and list(ranks))


def _new_group(ranks=None, **options):
    """A layout has dozens of groups, and each of gloo's keeps a thread awake. Equal ones share."""
    return _group_of(ranks and tuple(ranks))


class _Cpu(str):
    """Megatron-FSDP also writes the current device into "cuda:{}"."""

    def __format__(self, spec):
        return "0"


def _all_to_all(output, input, output_split_sizes=None, input_split_sizes=None, **options):
    """Megatron turns the sizes into lists only on their way from a GPU."""
    sizes = [x if x is None else list(map(int, x)) for x in (output_split_sizes, input_split_sizes)]
    return dist.distributed_c10d.all_to_all_single(output, input, *sizes, **options)


def context_positions(length, group):
    """Those that each context rank holds, in rank order."""
    chunks = torch.arange(length).chunk(2 * group.size())
    return [torch.cat([chunks[rank], chunks[-1 - rank]]) for rank in range(group.size())]


class _GatherContext(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        ctx.group, parts = group, [torch.empty_like(x) for _ in range(group.size())]
        dist.all_gather(parts, x, group)
        return torch.cat(parts)

    @staticmethod
    def backward(ctx, gradient):
        dist.all_reduce(gradient := gradient.contiguous().clone(), group=ctx.group)
        return gradient.chunk(ctx.group.size())[ctx.group.rank()], None


class Attention(torch.nn.Module):
    """Causal attention over context shards, which Megatron has only from Transformer Engine."""

    def __init__(self, *args, **options):
        super().__init__()

    def forward(self, query, key, value, *args, packed_seq_params=None, **options):
        if packed_seq_params is not None:  # of sequences that are equally long
            rows = len(packed_seq_params.cu_seqlens_q) - 1
            unpacked = (x.unflatten(0, (rows, -1)).transpose(0, 1) for x in (query, key, value))
            return self.forward(*unpacked).transpose(0, 1).flatten(0, 1)
        group = parallel_state.get_context_parallel_group()
        positions = context_positions(len(query) * group.size(), group)
        key, value = (_GatherContext.apply(x.contiguous(), group) for x in (key, value))
        visible = positions[group.rank()][:, None] >= torch.cat(positions)
        heads = (x.permute(1, 2, 0, 3) for x in (query, key, value))
        return F.scaled_dot_product_attention(*heads, visible).permute(2, 0, 1, 3).flatten(2)


def _of_the_second_fsdp():
    if (
        context := getattr(sys.modules.get(f"{_FSDP}.experimental.context"), "FsdpContext", 0)
    ) == 0:
        return []

    def start(self, *args, stock=context.__init__, **options):
        stock(self, *args, **options | {"device": torch.device("cuda")})  # only for its streams

    return [(context, "__init__", start)]


@contextlib.contextmanager
def parallel(tensor, stages=1, **layout):
    apex = types.SimpleNamespace(wgrad_gemm_accum_fp32=_add_weight_gradient)
    queues = ("Event", "default_stream", "nvtx", "set_rng_state")
    stand_ins = [
        (layers, "fused_weight_gradient_mlp_cuda", apex),
        (layers, "_grad_accum_fusion_available", True),
        (DeviceMesh, "from_group", staticmethod(_cpu_mesh)),
        (torch.cuda, "current_device", lambda: _Cpu("cpu")),
        (torch.cuda, "is_current_stream_capturing", lambda: False),
        (torch.cuda, "get_rng_state", torch.get_rng_state),
        (mcore_fsdp_adapter, "TELinear", ()),
        (dist, "new_group", _new_group),
        (dist, "all_to_all_single", _all_to_all),
        (random, "_get_all_rng_states", tuple),
        (random, "_set_all_rng_states", tuple),
        *[(torch.cuda, name, mock.MagicMock()) for name in queues],
        *_of_the_second_fsdp(),
    ]
    with megatron_stand_ins.for_device("cpu"), megatron_stand_ins.replaced(stand_ins):
        state, key = vars(parallel_state), (tensor, stages, *layout.items())
        state.update(_groups.setdefault("none", dict(state)))
        if key not in _groups:
            parallel_state.initialize_model_parallel(tensor, stages, **layout)
        state.update(_groups.setdefault(key, dict(state)))
        yield parallel_state
