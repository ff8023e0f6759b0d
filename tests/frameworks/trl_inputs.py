"""Tiny models and data sets for TRL's trainers."""

import datasets
import pyarrow
import tokenizers
import torch
import transformers

CLASSES, FEATURES = 300, 16
GEMMA = {"kind": "Gemma2", "head_dim": 8, "final_logit_softcapping": 3.0}
COHERE = {"kind": "Cohere", "logit_scale": 0.6}
PHI = {"kind": "Phi"}  # its head has a bias


def language_model(kind="Llama", seed=0, classes=CLASSES, **options):
    torch.manual_seed(seed)
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=classes,
        hidden_size=FEATURES,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        initializer_range=0.2,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=1,
        **options,
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def tokenizer():
    words = {word: i for i, word in enumerate(["<pad>", "<eos>", *map(str, range(2, CLASSES))])}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="<pad>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", eos_token="<eos>"
    )


def dataset(name, size=16):
    def texts(shift):
        return [" ".join(str(2 + 7 * i + shift * j) for j in range(2 + i % 4)) + " " for i in rows]

    rows = range(size)
    columns = {
        "SFT": {"completion": texts(3)},
        "DPO": {"chosen": texts(3), "rejected": texts(5)[::-1]},
        "KTO": {"completion": texts(3), "label": [i % 3 > 0 for i in rows]},
    }.get(name, {})
    return datasets.Dataset(
        pyarrow.table({"prompt": texts(2), **columns}), fingerprint=f"{name}{size}"
    )
