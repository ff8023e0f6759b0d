"""Tiny transformers models with random weights."""

import transformers

CLASSES = 211

_SIZES = {
    "vocab_size": CLASSES,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_HEADS = {"num_key_value_heads": 2, "head_dim": 8}
_EXPERTS = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}

CAUSAL = {
    "llama": _HEADS,
    "mistral": _HEADS,
    "qwen2": _HEADS,
    "qwen3": {**_HEADS, "tie_word_embeddings": True},
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "gemma2": {**_HEADS, "final_logit_softcapping": 1.5},
    "gemma3_text": {**_HEADS, "final_logit_softcapping": 2.0},
    "cohere": {**_HEADS, "logit_scale": 0.25},
    "granite": {**_HEADS, "logits_scaling": 4.0},
    "mixtral": {**_HEADS, **_EXPERTS, "num_local_experts": 4},
    "qwen3_moe": {**_HEADS, **_EXPERTS, "num_experts": 4, "moe_intermediate_size": 8},
    "phi": {},  # its head has a bias
    "gpt_neox": {},
    "opt": {"ffn_dim": 24, "word_embed_proj_dim": 16, "dropout": 0},
    "mamba": {"state_size": 4},  # it shifts the logits itself
    "bart": {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8, "dropout": 0},
}
_OTHERS = {"bert": {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}}


def tiny(name, task="CausalLM", **options):
    config = transformers.AutoConfig.for_model(name, **_SIZES | (CAUSAL | _OTHERS)[name] | options)
    return from_config(config, task)


def from_config(config, task):
    # Grouped matmuls have no float64.
    extra = {} if transformers.__version__ < "5" else {"experts_implementation": "eager"}
    return getattr(transformers, f"AutoModelFor{task}").from_config(config, **extra)
