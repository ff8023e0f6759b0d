"""verl's fused log-probability and entropy on `token_stats`, for its FSDP and Megatron engines."""

import functools
import os
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import torch.distributed as dist
from torch import Tensor

from shardloss._checks import check_choice
from shardloss.integrations.hooks import Hooks
from shardloss.linear.logits import LinearLogits
from shardloss.losses.token_stats import token_stats
from shardloss.sharding.vocab import Vocab

__all__ = ["patch", "unpatch"]

# verl imports the modules in this list. It would swallow the errors of an entry point.
_VARIABLE, _PLUGIN = "VERL_USE_EXTERNAL_MODULES", "shardloss.integrations.verl_plugin"


def patch() -> None:
    """Make verl's fused kernels, whichever backend is configured, run on shardloss.

    It holds for this process and those that it starts later, such as the workers of a local Ray.
    On a Ray cluster that is already running, name `shardloss.integrations.verl_plugin` in the
    workers' ``VERL_USE_EXTERNAL_MODULES``. Calling it again does nothing. Raises `RuntimeError`,
    with the supported versions, if one of verl's hooks has changed.
    """
    _HOOKS.install()
    _list_plugin(True)


def unpatch() -> None:
    """Give verl its own functions back, in this process and those that it starts later."""
    _HOOKS.remove()
    _list_plugin(False)


def _list_plugin(listed: bool) -> None:
    others = [
        name for name in os.environ.pop(_VARIABLE, "").split(",") if name not in ("", _PLUGIN)
    ]
    if names := others + [_PLUGIN] * listed:
        os.environ[_VARIABLE] = ",".join(names)


def _forward(
    self: Any,
    hidden_states: Tensor,
    vocab_weights: Tensor,
    input_ids: Tensor,
    temperature: float = 1.0,
) -> tuple[Tensor, Tensor]:
    logits = LinearLogits(hidden_states, vocab_weights)
    stats: Any = token_stats(logits, input_ids.long(), entropy=True, temperature=temperature)
    return stats.logprob, stats.entropy.to(hidden_states.dtype)


def _linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    temperature: float = 1.0,
    reduction: str = "none",
    dist_process_group: dist.ProcessGroup | None = None,
) -> tuple[Tensor, Tensor]:
    """Flat results. Despite the name, the first is the log-probability and not its negative."""
    reduction, group = reduction.lower(), dist_process_group
    check_choice("reduction", reduction, ("none", "sum", "mean"))
    # Shards are equal, and verl counts Megatron's padding rows as classes.
    vocab = None if group is None else Vocab(len(weight) * group.size(), group)
    # The backward of the caller's sequence-parallel gather sums the hidden gradient.
    logits = LinearLogits(hidden.reshape(-1, hidden.shape[-1]), weight, hidden_grad="partial")
    stats: Any = token_stats(
        logits, labels.reshape(-1), entropy=True, temperature=temperature, vocab=vocab
    )
    logprob = stats.logprob if reduction == "none" else getattr(stats.logprob, reduction)()
    return logprob, stats.entropy


def _refuse(*args: Any) -> NoReturn:
    raise RuntimeError(
        "verl's own LinearCrossEntropy was called although shardloss has patched verl; call "
        "verl.utils.kernel.linear_cross_entropy.linear_cross_entropy, or unpatch() first"
    )


def _with_warnings(stock: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock)
    def configure(self: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        if self.model_type == "language_model" and (problem := _problem_with(self)):
            warnings.warn(problem, stacklevel=2)

    return configure


def _problem_with(worker: Any) -> str | None:
    engine = worker.engine_config
    strategy = "fsdp" if engine is None else engine.strategy  # None leaves the choice until later
    if not getattr(worker.model_config, "use_fused_kernels", False):
        return "verl will not call shardloss; set model.use_fused_kernels=True"
    if strategy not in ("fsdp", "fsdp2", "fsdp_turbo", "megatron"):
        return f"verl's {strategy} engine will not call shardloss; use fsdp, fsdp2 or megatron"
    is_split = strategy == "megatron" and engine.tensor_model_parallel_size > 1
    if is_split and not engine.sequence_parallel and not engine.forward_only:
        return (
            "verl's fused kernels give wrong gradients under tensor parallelism without sequence "
            "parallelism, with or without shardloss; set megatron.sequence_parallel=True"
        )
    return None


_MODULE = "verl.utils.experimental.torch_functional:FusedLinearForPPO.forward"
_FUNCTION = "verl.utils.kernel.linear_cross_entropy:linear_cross_entropy"
_KERNEL = "verl.utils.kernel.linear_cross_entropy:LinearCrossEntropy.forward"
_MODELS = "verl.models.transformers.dense_common"
_HOOKS = Hooks(
    "verl",
    "0.9.1",
    parameters={
        _MODULE: "hidden_states, vocab_weights, input_ids, temperature",
        _FUNCTION: "hidden, weight, labels, temperature, reduction, dist_process_group",
    },
    callers={
        f"{_MODELS}:forward_with_torch_backend": "FusedLinearForPPO",
        f"{_MODELS}:forward_with_triton_backend": "linear_cross_entropy",
    },
    replacements={
        _MODULE: lambda stock: _forward,
        _FUNCTION: lambda stock: _linear_cross_entropy,
        _KERNEL: lambda stock: staticmethod(_refuse),  # for references that cannot be rebound
        "verl.workers.config.engine:TrainingWorkerConfig.__init__": _with_warnings,
    },
    imported=(_FUNCTION,),
)
