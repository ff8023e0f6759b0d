"""Stand-ins for what Megatron needs of CUDA."""

import contextlib
import types
from unittest import mock

import torch
from megatron.core import parallel_state
from megatron.core.tensor_parallel import layers
from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
from megatron.core.transformer.multi_token_prediction import MTPLossAutoScaler
from megatron.core.transformer.torch_norm import WrappedTorchNorm

_groups = {}  # Megatron's globals for each layout, since new groups are never freed


def _norm(cls, config, hidden_size, eps):
    """Megatron's own refuses sequence parallelism."""
    norm = torch.nn.RMSNorm(hidden_size, eps)
    norm.weight.sequence_parallel = config.sequence_parallel
    return norm


def _add_weight_gradient(input, gradient, main_grad):
    main_grad.addmm_(gradient.T, input)


def _on_cpu(factory):
    def make(*args, device=None, **options):
        return factory(*args, device=None if device == "cuda" else device, **options)

    return make


def reset_mtp_scale():
    MTPLossAutoScaler.set_loss_scale(torch.ones(()))


@contextlib.contextmanager
def parallel(tensor, stages=1):
    apex = types.SimpleNamespace(wgrad_gemm_accum_fp32=_add_weight_gradient)
    stand_ins = [
        (torch.cuda, "current_device", lambda: "cpu"),
        (torch.cuda, "synchronize", lambda: None),
        (torch.Tensor, "cuda", lambda self: self),
        (torch, "zeros", _on_cpu(torch.zeros)),
        (CudaRNGStatesTracker, "fork", contextlib.nullcontext),
        (WrappedTorchNorm, "__new__", _norm),
        (layers, "fused_weight_gradient_mlp_cuda", apex),
        (layers, "_grad_accum_fusion_available", True),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, value in stand_ins:
            stack.enter_context(mock.patch.object(owner, name, value, create=True))
        state = vars(parallel_state)
        state.update(_groups.setdefault("none", dict(state)))
        if (tensor, stages) not in _groups:
            parallel_state.initialize_model_parallel(tensor, stages)
        state.update(_groups.setdefault((tensor, stages), dict(state)))
        yield parallel_state
