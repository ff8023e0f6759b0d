"""A small GPTModel under any layout, and its step in one float64 process with Megatron's losses."""

import re

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.multi_token_prediction import MTPLossAutoScaler, MTPLossLoggingHelper

SETTINGS = {
    "num_layers": 2,
    "hidden_size": 16,
    "num_attention_heads": 2,
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "add_bias_linear": False,
    "use_cpu_initialization": True,
    "pipeline_dtype": torch.float32,
    "transformer_impl": "local",
    "moe_aux_loss_coeff": 0.0,
}


def config_of(**options):
    """For the layout that `parallel_state` holds."""
    layout = {
        "tensor_model_parallel_size": parallel_state.get_tensor_model_parallel_world_size(),
        "pipeline_model_parallel_size": parallel_state.get_pipeline_model_parallel_world_size(),
        "context_parallel_size": parallel_state.get_context_parallel_world_size(),
        "expert_model_parallel_size": parallel_state.get_expert_model_parallel_world_size(),
        "expert_tensor_parallel_size": parallel_state.get_expert_tensor_parallel_world_size(),
    }
    MTPLossLoggingHelper.tracker.clear()  # Megatron's logs take the first model for the only one
    routers = getattr(moe_utils, "get_moe_metrics_tracker", None)
    (routers().metrics if routers else moe_utils.get_moe_layer_wise_logging_tracker()).clear()
    return TransformerConfig(**SETTINGS | layout | options)


def gpt(classes, length, tied=False, attention=None, vp_stage=None, **options):
    """This rank's part."""
    config = config_of(**options)
    spec, parts = gpt_layer_specs.get_gpt_layer_local_spec(config.num_moe_experts), {}
    if attention is not None:
        spec.submodules.self_attention.submodules.core_attention = attention
    if config.mtp_num_layers:
        parts["mtp_block_spec"] = gpt_layer_specs.get_gpt_mtp_block_spec(
            config, spec, False, vp_stage
        )
    parts["pre_process"] = parallel_state.is_pipeline_first_stage(False, vp_stage)
    parts["post_process"] = parallel_state.is_pipeline_last_stage(False, vp_stage)
    parts |= {"share_embeddings_and_output_weights": tied, "position_embedding_type": "none"}
    return GPTModel(config, spec, classes, length, vp_stage=vp_stage, **parts)


def part_of(whole, model, name, shape):
    """What this rank's parameter `name` holds of one process's tensors."""
    path = name
    if found := re.match(r"decoder\.layers\.(\d+)", path):
        layer = model.get_submodule(found[0]).layer_number - 1
        name = name.replace(found[0], f"decoder.layers.{layer}")
    if found := re.match(r"(.*)\.experts\.local_experts\.(\d+)", path):
        expert = model.get_submodule(found[1]).local_expert_indices[int(found[2])]
        name = name.replace(f"local_experts.{found[2]}", f"local_experts.{expert}")
    tensor = whole.get(name, whole["embedding.word_embeddings.weight"])  # or a tied head
    dims = [i for i, size in enumerate(shape) if size != tensor.shape[i]]
    group = parallel_state.get_tensor_model_parallel_group()
    return tensor.chunk(group.size(), *dims)[group.rank()] if dims else tensor


def load(model, weights):
    for name, parameter in model.named_parameters():
        parameter.data.copy_(part_of(weights, model, name, parameter.shape))
    return model


def random_weights(model):
    return {name: torch.randn(x.shape) * 0.5 for name, x in model.named_parameters()}


def whole_step(model, batch, classes=None, main_weight=1):
    """The mean loss at each depth, and the gradients of all terms, from one call."""
    losses, device = [], batch["labels"].device

    def cross_entropy(labels, logits):  # Megatron's own computes in float32
        each = F.cross_entropy(logits[..., :classes].permute(1, 2, 0), labels, reduction="none")
        losses.append(each.detach())
        return each

    model.double().zero_grad()
    model.compute_language_model_loss, mask = cross_entropy, batch["loss_mask"]
    MTPLossAutoScaler.set_loss_scale(torch.tensor(float(main_weight), device=device))
    moe_utils.MoEAuxLossAutoScaler.main_loss_backward_scale = torch.ones(1, device=device)
    ((model(**batch) * mask).sum() / mask.sum().clamp(min=1) * main_weight).backward()
    masks, valid, inputs = [mask], 1, batch.get("mtp_input_mask", torch.ones_like(mask))
    for _ in losses[1:]:
        mask, inputs = (F.pad(x[:, 1:], (0, 1)) for x in (mask, inputs))
        valid = valid * inputs
        masks.append(mask * valid)
    means = [(x * m).sum() / m.sum() for x, m in zip([losses.pop(), *losses], masks, strict=True)]
    gradients = {
        k: torch.zeros_like(x) if x.grad is None else x.grad for k, x in model.named_parameters()
    }
    return means, gradients
