"""Lets Megatron-Core run without Transformer Engine or apex, and without a GPU if there is none."""

import contextlib
from unittest import mock

import torch
from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
from megatron.core.transformer import multi_token_prediction
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.torch_norm import WrappedTorchNorm


def _norm(cls, config, hidden_size, eps, **options):
    """Megatron's own refuses sequence parallelism."""
    norm = torch.nn.RMSNorm(hidden_size, eps)
    norm.weight.sequence_parallel = config.sequence_parallel
    return norm


def _on_cpu(factory):
    def make(*args, **options):
        if str(options.get("device")).startswith("cuda"):
            options["device"] = "cpu"
        return factory(*args, **options)

    return make


@contextlib.contextmanager
def replaced(stand_ins):
    with contextlib.ExitStack() as stack:
        for owner, name, value in stand_ins:
            stack.enter_context(mock.patch.object(owner, name, value, create=True))
        yield


@contextlib.contextmanager
def for_device(device):
    stand_ins = [
        (WrappedTorchNorm, "__new__", _norm),
        (moe_utils, "te_general_gemm", None),
        (multi_token_prediction, "is_inference_column_parallel_linear", lambda layer: False),
        (CudaRNGStatesTracker, "fork", contextlib.nullcontext),  # there is no dropout
    ]
    if torch.device(device).type == "cpu":
        stand_ins += [
            (torch.cuda, "current_device", lambda: "cpu"),
            (torch.cuda, "synchronize", lambda *device: None),
            *[(torch.cuda, x, mock.MagicMock()) for x in ("Stream", "current_stream", "stream")],
            (torch.Tensor, "record_stream", lambda self, stream: None),
            (torch.Tensor, "cuda", lambda self, *device, **options: self),
            *[(torch, x, _on_cpu(getattr(torch, x))) for x in ("zeros", "empty", "tensor")],
        ]
    # Compiling Megatron's small fused functions would take longer than all else.
    with replaced(stand_ins), torch.compiler.set_stance("force_eager"):
        yield
