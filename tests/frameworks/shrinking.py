"""Any transformers architecture at a tiny size, with its other settings left as they are."""

import transformers

from tests.support.pretrained import CLASSES, from_config

_SIZES = {
    CLASSES: "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size",
    32: """hidden_size d_model n_embd embedding_size word_embed_proj_dim emb_dim dim
        intermediate_size ffn_dim d_ff hidden_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size
        moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        embed_dim out_hidden_size projection_dim""",
    16: "head_dim d_kv v_head_dim q_lora_rank kv_lora_rank",
    # A state-space layer's scan would take many GiB at its usual chunk size.
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim chunk_size mamba_chunk_size
        num_mel_bins max_source_positions""",
    4: "num_experts num_local_experts n_routed_experts",
    2: """num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers
        num_decoder_layers num_attention_heads num_key_value_heads num_heads n_head n_heads
        depth encoder_attention_heads decoder_attention_heads num_experts_per_tok""",
    1: "n_group topk_group first_k_dense_replace eos_token_id bos_token_id",
}


def _small(defaults):
    sizes = {key: size for size, keys in _SIZES.items() for key in keys.split() if key in defaults}
    if "qk_rope_head_dim" in sizes:
        sizes.pop("head_dim", None)
    # A model for speech or images has a config for each of its parts.
    for key, part in defaults.items():
        if key.endswith("_config") and isinstance(part, dict) and "model_type" in part:
            kept = {k: x for k, x in part.items() if k != "layer_types"}
            sizes[key] = kept | _small(part) | {"use_cache": False}
    return sizes | {"pad_token_id": 0}


def shrunk(name, task):
    """It stays in evaluation mode, so that it has no dropout."""
    config = transformers.AutoConfig.for_model(
        name, **_small(transformers.AutoConfig.for_model(name).to_dict())
    )
    if config.is_encoder_decoder:
        config.decoder_start_token_id = 1
    config.use_cache = False
    model = from_config(config, task).float().eval()
    model.train = _stay
    return model


def _stay(mode=True):
    pass
