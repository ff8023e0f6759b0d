"""A Trainer's step on two ranks, for each language model in transformers that runs when tiny."""

import collections
import copy
import functools
import itertools
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers import PrinterCallback
from transformers.models.auto import modeling_auto

from shardloss.integrations.transformers import Trainer
from shardloss.integrations.transformers.task import Task
from tests.frameworks.shrinking import shrunk
from tests.support.pretrained import CLASSES, tiny
from tests.support.ranks import Pool
from tests.support.trainer import Gradients, arguments, examples

# The models of each task, and how many of them must run with any version.
TASKS = {
    "CausalLM": (modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, 95),
    "MaskedLM": (modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, 35),
    "Seq2SeqLM": (modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, 15),
    "SpeechSeq2Seq": (modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES, 2),
    "ImageTextToText": (modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, 15),
}
COMMON = {
    "CausalLM": ["llama", "qwen3", "qwen3_moe", "mixtral", "gemma2", "cohere", "gpt2", "bart"],
    "MaskedLM": ["bert", "roberta", "mobilebert"],
    "Seq2SeqLM": ["t5", "bart"],
    "SpeechSeq2Seq": ["whisper"],
    "ImageTextToText": ["llava"],
}
# One scales each class, one calls log_softmax, and one reads its head's weight.
UNFUSED = {"dory", "prophetnet", "xlm-prophetnet", "mobilebert"}
RAISING = {"prophetnet", "xlm-prophetnet"}  # with smoothing, which their loss cannot take
# In version 4, two keep a graph between forwards, and one scores each row against the next.
BROKEN = {"mega", "recurrent_gemma", "moshi"} if transformers.__version__ < "5" else set()
ROWS, SMOOTHING = 8, 0.2


@pytest.fixture(scope="module")
def two_ranks():
    pool = Pool(size=2)
    yield pool
    pool.close()


def batches():
    """With unequal numbers of labels, and whichever inputs a model takes."""
    tokens = torch.randint(3, CLASSES, (ROWS, 16))
    labels = {
        "labels": tokens.where(torch.rand(ROWS, 16) < torch.linspace(0.3, 1, ROWS)[:, None], -100)
    }
    for inputs in (
        {"input_features": torch.randn(ROWS, 8, 16)},
        {"input_features": torch.randn(ROWS, 16, 80)},
        {"input_values": torch.randn(ROWS, 2000)},
        {"input_ids": tokens},
        {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)},
    ):
        yield inputs | labels


def whole_batch(model, batch, smoothing=0.0):
    """The loss and the gradients of one process, in the model's dtype."""
    model, cross_entropy = copy.deepcopy(model), F.cross_entropy
    batch = {
        k: x.to(model.dtype if x.is_floating_point() else x.dtype, copy=True)
        for k, x in batch.items()
    }

    def smoothed(*args, **kwargs):
        return cross_entropy(*args, **kwargs | {"label_smoothing": smoothing})

    with mock.patch.object(F, "cross_entropy", smoothed if smoothing else cross_entropy):
        (loss := model(**batch).loss).backward()
    return [loss.detach(), *(p.grad for p in model.parameters())]


def error(found, exact):
    floor = max(x.norm() for x in exact[1:] if x is not None) / 100
    pairs = [
        (0 if x is None else x, torch.zeros(()) if y is None else y)
        for x, y in zip(found, exact, strict=True)
    ]
    return torch.stack([(x - y).norm() / (y.norm() + floor) for x, y in pairs]).max().item()


def runnable(name, task):
    """The model, a batch, and its own error in float32; or None if it fails at this size."""
    try:
        with torch.device("meta"):
            if sum(p.numel() for p in shrunk(name, task).parameters()) > 5e6:
                return None
        model = shrunk(name, task)
    except Exception:
        return None
    for batch in batches():
        try:
            own_error = error(
                whole_batch(model, batch), whole_batch(copy.deepcopy(model).double(), batch)
            )
        except Exception:
            continue
        return (model, batch, own_error) if own_error < 1e-3 else None
    return None


def step(model, batch, smoothing, fuse):
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    settings |= {"ddp_find_unused_parameters": True, "label_smoothing_factor": smoothing}
    with arguments(**settings, logging_strategy="no") as args:
        data, seen = examples(None, batch), Gradients()
        trainer = Trainer(
            copy.deepcopy(model), args, train_dataset=data, callbacks=[seen], fuse=fuse
        )
        trainer.remove_callback(PrinterCallback)
        loss = trainer.train().training_loss
    return [torch.tensor(loss), *(p.grad for p in seen.model)]


def outcomes(name, task):
    """For each of the four steps: "fused", "unfused", "raised" or its error."""
    if name in BROKEN or (stock := runnable(name, task)) is None:
        return None
    (model, batch, own_error), found = stock, []
    for smoothing, fuse in itertools.product((0, SMOOTHING), (True, False)):
        exact = whole_batch(copy.deepcopy(model).double(), batch, smoothing)
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            try:
                off = error(step(model, batch, smoothing, fuse), exact)
            except ValueError as raised:
                if not any(
                    x in str(raised)
                    for x in ("would be ignored", "in proportion", "shardloss cannot tell")
                ):
                    raise
                found.append("raised")
                continue
        said = any("shardloss cannot fuse" in str(each.message) for each in seen)
        fused = fuse and Task(model, None).is_language and not said
        found.append(("fused" if fused else "unfused") if off <= max(2e-5, 2 * own_error) else off)
    return found


@pytest.mark.timeout(3000)
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("every", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_architectures(two_ranks, task, every, capsys):
    (names, least), found = TASKS[task], {}
    if not every:
        names, least = COMMON[task], len(COMMON[task])
    for name in names:
        try:
            first, second = two_ranks.run(outcomes, name, task)
        except AssertionError as failure:
            first = second = [str(failure)[-600:]] * 4
        if first:
            found[name] = [x if x == y else (x, y) for x, y in zip(first, second, strict=True)]
    usual = ["fused", "unfused"] * 2
    with capsys.disabled():
        counts = collections.Counter(x for each in found.values() for x in each)
        print(f"\n{task}: {len(found)} of {len(names)} ran; steps: {dict(counts)}")
        print({name: each for name, each in found.items() if each != usual})
    assert {x for each in found.values() for x in each} <= {*usual, "raised"}
    assert {name for name, each in found.items() if "raised" in each} <= RAISING
    assert {name for name, each in found.items() if each[0] == "unfused"} <= UNFUSED
    assert len(found) >= least


def qwen2_audio():
    """Its padding is marked in the mask alone."""
    tokens = torch.randint(3, CLASSES, (ROWS, 16))
    mask = torch.arange(16) < torch.arange(8, 8 + ROWS)[:, None]
    return shrunk("qwen2_audio", "Seq2SeqLM"), {
        "input_ids": tokens,
        "attention_mask": mask.long(),
        "labels": tokens,
    }


def llava():
    vision = {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4, "hidden_size": 8}
    vision |= {"intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=vision,
        text_config=tiny("llama").config,
        image_token_index=2,
        image_seq_length=4,
    )
    batch = list(batches())[3]
    batch["input_ids"][:, :4], batch["labels"][:, :4] = 2, -100
    return transformers.LlavaForConditionalGeneration(config), batch | {
        "pixel_values": torch.randn(ROWS, 3, 8, 8)
    }


def musicgen():
    """Its labels hold its pad id, alike in each codebook."""
    sizes = {"hidden_size": 16, "ffn_dim": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.MusicgenDecoderConfig(
        vocab_size=CLASSES,
        num_codebooks=2,
        pad_token_id=CLASSES,
        bos_token_id=CLASSES,
        dropout=0.0,
        **sizes,
    )
    labels = next(batches())["labels"][..., None].repeat(1, 1, 2)
    return transformers.MusicgenForCausalLM(config), {"labels": labels.where(labels > 0, CLASSES)}


@pytest.mark.parametrize("make", [qwen2_audio, llava, musicgen])
def test_models_that_choose_their_own_labels(two_ranks, make):
    def run():
        model, batch = make()
        for smoothing, fuse in itertools.product((0, SMOOTHING), (True, False)):
            exact = whole_batch(copy.deepcopy(model).double(), batch, smoothing)
            assert error(step(model, batch, smoothing, fuse), exact) < 2e-5

    two_ranks.run(run)


def test_router_losses_survive_smoothing(two_ranks):
    """Each micro-batch's count as much as its labels."""

    def run():
        sizes = {"vocab_size": CLASSES, "d_model": 16, "d_ff": 16, "d_kv": 8, "num_heads": 2}
        sizes |= {"num_layers": 2, "num_decoder_layers": 2, "num_experts": 2}
        sizes |= {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1}
        plain = {"dropout_rate": 0.0, "router_jitter_noise": 0.0, "decoder_start_token_id": 1}
        config = transformers.SwitchTransformersConfig(**sizes, **plain, router_z_loss_coef=0.5)
        model = transformers.SwitchTransformersForConditionalGeneration(config)
        batch = list(batches())[3]
        model.forward = functools.partial(with_router_losses, model)
        total, exact = (batch["labels"] != -100).sum(), None
        for rows in torch.arange(ROWS).split(2):
            part = {key: x[rows] for key, x in batch.items()}
            found = whole_batch(copy.deepcopy(model).double(), part, SMOOTHING)
            share = (part["labels"] != -100).sum() / total
            found = [torch.zeros(()) if x is None else x * share for x in found]
            exact = found if exact is None else [a + b for a, b in zip(exact, found, strict=True)]
        assert model(**batch).decoder_z_loss > 0
        assert error(step(model, batch, SMOOTHING, True), exact) < 2e-5

    two_ranks.run(run)


def with_router_losses(model, input_ids, labels):
    return type(model).forward(model, input_ids, labels=labels, output_router_logits=True)
