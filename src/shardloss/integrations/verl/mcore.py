"""Supplies what verl leaves out when it scores a Megatron model from its head's weight alone."""

import contextvars
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardloss import _private
from shardloss.integrations.megatron.head import logit_scale, why_not_a_matmul

_RUNNING: contextvars.ContextVar[Any] = contextvars.ContextVar("the GPTModel", default=None)
# The options by which the bridges' configs change the logits, and the value that does not.
_CHANGES = {
    "final_logit_softcapping": 0,
    "logit_scale": 1,
    "logits_scaling": 1,
    "lm_head_multiplier": 1,
}


def follow(model: nn.Module) -> None:
    """Has `rest_of_head` know each `GPTModel` in `model` while it runs, or raises on all stages."""
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel

    last = [x for x in model.modules() if isinstance(x, GPTModel) and x.post_process]
    group = parallel_state.get_pipeline_model_parallel_group()
    problems = [next(filter(None, map(_problem_with, last)), None)] * group.size()
    if group.size() > 1:
        dist.all_gather_object(problems, problems[0], group)
    if problem := next(filter(None, problems), None):
        raise ValueError(
            f"verl's fused kernels read only the weight of a model's head, but {problem}; "
            "set model.use_fused_kernels=False"
        )
    for each in last:
        each.register_forward_pre_hook(_enter)
        each.register_forward_hook(_leave, always_call=True)


def rest_of_head(hidden: Tensor) -> tuple[Tensor | None, float, str]:
    """The running model's bias and logit scale, and the `hidden_grad` that suits its layout."""
    model = _RUNNING.get()
    if model is None:
        return None, 1.0, "partial"  # as verl's own kernel
    layer, scale = model.output_layer, logit_scale(model)
    # The backward of verl's sequence-parallel gather sums the hidden gradient.
    is_summed = model.config.sequence_parallel or _comes_from_a_copy(hidden)
    return None if layer.skip_bias_add else layer.bias, scale, "partial" if is_summed else "reduce"


def _comes_from_a_copy(hidden: Tensor) -> bool:
    """Megatron's way to sum the gradient, which a later verl may take for itself."""
    from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region as copy

    return type(hidden.grad_fn) is type(copy(torch.empty(0, requires_grad=True)).grad_fn)


def _problem_with(model: Any) -> str | None:
    from megatron.core.models.gpt import GPTModel

    end = _private.megatron.GPT_POSTPROCESS
    if getattr(type(model), end, None) is not getattr(GPTModel, end, None):
        return f"{type(model).__name__} makes its logits in a {end} of its own"
    for name, neutral in _CHANGES.items():
        if (value := getattr(model.config, name, None)) not in (None, neutral):
            return f"the model has {name}={value}"
    return why_not_a_matmul(model.output_layer)


def _enter(model: nn.Module, args: object) -> None:
    _RUNNING.set(model)


def _leave(model: nn.Module, args: object, output: object) -> None:
    _RUNNING.set(None)
