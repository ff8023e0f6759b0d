import copy
import inspect
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import shardloss as sl
from tests.support.devices import also_on_triton, current_device, sized
from tests.support.models import assert_gradients, expected
from tests.support.placing import place
from tests.support.ranks import mesh
from tests.support.reference import assert_near
from tests.support.traffic import Largest, Traffic

transformers = pytest.importorskip("transformers")

from shardloss.integrations.transformers import fuse_loss  # noqa: E402
from tests.support.pretrained import CAUSAL, CLASSES, tiny  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:shardloss cannot fuse")

# These models round to float32 in places even in float64.
TOLERANCE = 2e-5


def inputs(rows=8):
    tokens = torch.randint(3, CLASSES, (rows, 16))
    labels = tokens.where(torch.arange(16) >= sized(8, 14), -100)
    return place({"input_ids": tokens, "labels": labels})


def check(model, prepare=lambda model: fuse_loss(model, strict=True, workspace_bytes=8000)):
    batch = inputs()
    loss, gradients = expected(model, **batch)
    model.to(current_device())
    with Largest() as largest:
        actual = prepare(model)(**batch).loss
        actual.backward()
    assert largest.elements < batch["labels"].numel() * CLASSES / 2
    assert_near(actual, loss, TOLERANCE)
    assert_gradients(model, gradients, TOLERANCE)


@also_on_triton(name=["llama", "gpt2", "gemma2"])
@pytest.mark.parametrize("name", CAUSAL)
def test_architectures(name):
    check(tiny(name))


def test_masked_language_model():
    check(tiny("bert", "MaskedLM"))


@also_on_triton()
def test_gradient_checkpointing():
    model = tiny("llama")
    model.gradient_checkpointing_enable()
    check(model)


def test_ignored_tokens_skip_the_head():
    model, batch, counts = fuse_loss(tiny("llama")), inputs(), []
    for labels in (batch["input_ids"], batch["labels"]):
        with Traffic() as traffic:
            model(batch["input_ids"], labels=labels).loss.backward()
        counts.append(traffic.multiplications)
    assert counts[0] - counts[1] == 3 * 8 * (15 - 8) * 16 * CLASSES


def test_the_models_other_arguments_keep_their_meaning():
    model, batch = tiny("llama"), inputs()
    tokens, labels = batch.values()
    twin = fuse_loss(copy.deepcopy(model), strict=True)
    for options in (
        {"num_items_in_batch": torch.tensor(7)},
        {"shift_labels": tokens.flip(1)},
        {"ignore_index": int(tokens[0, 9]), "labels": tokens},
        {"logits_to_keep": 5, "labels": labels[:, -5:]},
        {"return_dict": False},
    ):
        assert_near(twin(**batch | options)[0], model(**batch | options)[0].double(), 1e-6)
    assert type(twin(tokens, None, None, None, None, labels).logits) is not torch.Tensor


def test_generation_and_evaluation_are_unchanged():
    model, batch = tiny("gemma2").eval(), inputs()
    twin = fuse_loss(copy.deepcopy(model), strict=True)
    options = {"inputs": batch["input_ids"], "max_new_tokens": 3}
    assert torch.equal(twin.generate(**options), model.generate(**options))
    assert type(twin(batch["input_ids"]).logits) is torch.Tensor
    with torch.no_grad():
        ours, stock = twin(**batch), model(**batch)
    assert type(ours.logits) is torch.Tensor
    assert torch.equal(ours.logits, stock.logits)
    assert_near(ours.loss, stock.loss.double(), 1e-6)
    assert torch.equal(twin(**batch).logits.argmax(-1), stock.logits.argmax(-1))


def test_saving_copying_and_undoing(tmp_path):
    model, batch = tiny("qwen3"), inputs()
    model.save_pretrained(tmp_path / "stock")
    fuse_loss(model, strict=True, workspace_bytes=8000).save_pretrained(tmp_path / "fused")
    for path in (tmp_path / "stock").iterdir():
        assert path.read_bytes() == (tmp_path / "fused" / path.name).read_bytes()
    twin = pickle.loads(pickle.dumps(model))
    _, gradients = expected(sl.unfuse_head(model), **batch)
    assert type(model(**batch).logits) is torch.Tensor
    outputs = twin(**batch)
    outputs.loss.backward()
    assert type(outputs.logits) is not torch.Tensor
    assert_gradients(twin, gradients, TOLERANCE)


@pytest.mark.parametrize("fuse_first", [True, False])
def test_accelerates_autocast_wrapper(fuse_first):
    accelerate = pytest.importorskip("accelerate")
    accelerate.state.AcceleratorState._reset_state(True)
    accelerator, batch = accelerate.Accelerator(cpu=True, mixed_precision="bf16"), inputs()
    steps = [lambda model: fuse_loss(model, strict=True), accelerator.prepare]
    model = tiny("llama")
    loss, _ = expected(model, **batch)
    for step in steps if fuse_first else steps[::-1]:
        model = step(model)
    assert "labels" in inspect.signature(model.forward).parameters
    twin = copy.deepcopy(model)
    outputs = twin(**batch)
    outputs.loss.backward()
    assert type(outputs.logits) is not torch.Tensor
    assert model.lm_head.weight.grad is None
    assert twin.lm_head.weight.grad is not None
    assert type(sl.unfuse_head(twin)(**batch).logits) is torch.Tensor

    outputs = fuse_loss(accelerator.unwrap_model(model, keep_fp32_wrapper=False))(**batch)
    assert type(outputs.logits) is not torch.Tensor
    assert_near(outputs.loss, loss, TOLERANCE)
    accelerate.state.AcceleratorState._reset_state(True)


def compare_with_unfused(model, batch):
    loss, gradients = expected(sl.unfuse_head(copy.deepcopy(model)), **batch)
    outputs = model(**batch)
    outputs.loss.backward()
    assert type(outputs.logits) is not torch.Tensor
    assert_near(outputs.loss, loss, TOLERANCE)
    assert_gradients(model, gradients, TOLERANCE)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_resizing(name):
    model, batch = fuse_loss(tiny(name), strict=True), inputs()
    model.resize_token_embeddings(CLASSES + 5, mean_resizing=False)
    batch["labels"][:, -1] = CLASSES + 4
    compare_with_unfused(model, batch)


ADAPTERS = {
    "attention": {"target_modules": ["q_proj"]},
    "head": {"target_modules": ["q_proj", "lm_head"]},
    "saved head": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
}


@pytest.mark.parametrize("fuse_first", [False, True])
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_peft(adapter, fuse_first):
    peft = pytest.importorskip("peft")
    model = fuse_loss(tiny("llama"), strict=True) if fuse_first else tiny("llama")
    options = {"task_type": "CAUSAL_LM", "r": 2, "init_lora_weights": False}
    model = peft.get_peft_model(model, peft.LoraConfig(**options, **ADAPTERS[adapter]))
    model, batch = model if fuse_first else fuse_loss(model, strict=True), inputs()
    compare_with_unfused(model, batch)
    assert_near(copy.deepcopy(model).merge_and_unload()(**batch).loss, model(**batch).loss, 1e-5)


def test_lora_dropout_draws_the_same_mask():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["lm_head"], lora_dropout=0.5, init_lora_weights=False)
    model, batch = peft.get_peft_model(tiny("llama"), config), inputs()
    twin = fuse_loss(copy.deepcopy(model), strict=True)
    for candidate in (model, twin):
        torch.manual_seed(1)
        candidate(**batch).loss.backward()
    assert_gradients(twin, {name: p.grad for name, p in model.named_parameters()})


def test_loss_fn_gets_the_models_output():
    model, (tokens, labels) = tiny("cohere"), inputs().values()
    logits = model(tokens).logits.double()
    stats = fuse_loss(model, strict=True)(
        tokens, loss_fn=lambda outputs: sl.token_stats(outputs.logits, labels)
    )
    assert_near(stats.logprob, -F.cross_entropy(logits.mT, labels, reduction="none"))


@pytest.mark.parametrize("keyword", ["normalizer", "num_items_in_batch"])
@pytest.mark.parametrize("name", ["llama", "mamba", "bart"])
def test_a_steps_mean_in_a_loop_of_ones_own(ranks, name, keyword):
    def run():
        model, (tokens, labels) = tiny(name), inputs().values()
        labels = labels.where(tokens % 3 > 0, -100).index_fill(0, torch.tensor(0), -100)
        loss, gradients = expected(model, tokens, labels=labels)
        wrapped = DistributedDataParallel(
            fuse_loss(model, strict=True), find_unused_parameters=True
        )
        parts = [x.chunk(4)[dist.get_rank()].split(1) for x in (tokens, labels)]
        scored = parts[1] if name == "bart" else [sl.shift_labels(y) for y in parts[1]]
        for deferred, trains in [(False, True), (True, True), (False, False)]:
            mean = (
                sl.DeferredMean(model=wrapped) if deferred else sl.GlobalMean(scored, model=wrapped)
            )
            model.zero_grad()
            for x, y in zip(*parts, strict=True):
                with torch.set_grad_enabled(trains):
                    part = wrapped(x, labels=y, **{keyword: mean}).loss
                if trains:
                    part.backward()
            if deferred:
                mean.scale_gradients()
            assert_near(mean.value(), loss, TOLERANCE)
            if trains:
                assert_gradients(model, gradients, TOLERANCE)

    ranks.run(run)


def test_a_steps_mean_weighs_an_auxiliary_loss_with_its_tokens():
    model, (tokens, labels) = tiny("mixtral"), inputs(2).values()
    labels[0, :12] = -100
    reference, parts = (
        copy.deepcopy(model).double(),
        [*zip(tokens[:, None], labels[:, None], strict=True)],
    )
    mean = sl.GlobalMean([sl.shift_labels(y) for _, y in parts])
    for (x, y), share in zip(parts, (4 / 12, 8 / 12), strict=True):
        (reference(x, labels=y).loss * share).backward()
        fuse_loss(model)(x, labels=y, normalizer=mean, return_dict=False)[0].backward()
    assert_gradients(model, {k: p.grad for k, p in reference.named_parameters()}, TOLERANCE)


def test_a_normalizer_that_cannot_be_used_raises():
    model, (tokens, labels) = fuse_loss(tiny("llama")), inputs().values()
    with pytest.raises(ValueError, match="pass labels= too"):
        model(tokens, normalizer=3)
    with pytest.raises(ValueError, match="pass one"):
        model(tokens, labels=labels, normalizer=3, num_items_in_batch=3)
    with pytest.raises(ValueError, match="give the normalizer to the loss"):
        model(tokens, normalizer=3, loss_fn=print)
    mean = sl.GlobalMean([tokens])  # which are not shifted
    model(tokens, labels=tokens, normalizer=mean)
    with pytest.raises(ValueError, match="counted"):
        mean.value()


def test_a_further_head_beside_the_models_own():
    model, batch = tiny("llama"), inputs()
    model.tagger = torch.nn.Linear(16, 5)
    fuse_loss(sl.fuse_head(fuse_loss(model), "tagger", strict=True), strict=True)
    assert type(model(**batch, normalizer=3).logits) is not torch.Tensor


def test_models_that_cannot_fuse_say_so():
    classifier = tiny("bert", "TokenClassification")
    with pytest.warns(UserWarning, match="BertForTokenClassification: get_output_embeddings"):
        fuse_loss(classifier)
    with pytest.raises(ValueError, match="cannot fuse"):
        fuse_loss(classifier, strict=True)
    assert "forward" not in vars(classifier)
    with pytest.raises(TypeError, match="holds no transformers model"):
        fuse_loss(torch.nn.Linear(1, 1))

    model, batch = tiny("llama"), inputs()
    model.lm_head.register_forward_hook(lambda _, args, logits: logits.relu())
    _, gradients = expected(model, **batch)
    with pytest.warns(UserWarning, match="relu needs the values"):
        fuse_loss(model)(**batch).loss.backward()
    assert_gradients(model, gradients, TOLERANCE)
    with pytest.raises(ValueError, match="relu needs the values"):
        fuse_loss(model, strict=True)(**batch)


@also_on_triton()
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_data_parallel(ranks, wrapper):
    def run():
        model, batch = tiny("gemma2", tie_word_embeddings=False).to(current_device()), inputs()
        _, gradients = expected(model, **batch)
        if wrapper == "ddp":
            wrapped = DistributedDataParallel(model, find_unused_parameters=True)
        else:
            for part in (*model.model.layers, [model.model.norm, model.lm_head], model):
                wrapped = fully_shard(part, mesh=mesh(4))
        mine = {key: value.chunk(4)[dist.get_rank()] for key, value in batch.items()}
        fuse_loss(wrapped, strict=True)(**mine).loss.backward()
        assert_gradients(model, gradients, TOLERANCE)

    ranks.run(run)


@pytest.mark.skipif(transformers.__version__ < "5.17", reason="shards only on a GPU")
def test_a_tensor_parallel_head_gathers_no_logits(ranks, tmp_path):
    pytest.importorskip("accelerate")
    sizes = {"hidden_size": 16, "num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 4}
    sizes["vocab_size"] = CLASSES + -CLASSES % 4  # transformers 5.20 refuses uneven shards
    model, batch = tiny("llama", **sizes), inputs()
    model.save_pretrained(tmp_path)
    loss, gradients = expected(model, **batch)
    logits = model(**batch).logits.detach().double()

    def run():
        config = transformers.distributed.DistributedConfig(tp_size=4)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path, distributed_config=config
        )
        assert isinstance(model.lm_head.weight, DTensor)
        with Traffic() as traffic:
            actual = fuse_loss(model, strict=True)(**batch).loss
            actual.backward()
        assert max(sent.elements for sent in traffic.sent) <= 8 * 16 * 16  # hidden states
        assert_near(actual, loss, TOLERANCE)
        assert_gradients(model, gradients, TOLERANCE)
        with torch.no_grad():
            outputs = model(**batch)
        assert_near(outputs.loss, loss, TOLERANCE)
        assert_near(outputs.logits, logits, TOLERANCE)

    ranks.run(run)
