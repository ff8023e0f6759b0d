"""TRL's fused output layer and its trainers, stock against patched."""

import functools
import inspect
import math
import os

import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
import trl
from trl.trainer import utils

from shardloss import _private
from shardloss.integrations import trl as adapter
from shardloss.integrations.transformers import Trainer, fuse_loss
from tests.frameworks.common import (
    error_of,
    gradients,
    in_float64,
    patched,
    snapshot,
    step_error,
)
from tests.frameworks.trl_inputs import (
    CLASSES,
    COHERE,
    FEATURES,
    GEMMA,
    PHI,
    dataset,
    language_model,
    tokenizer,
)
from tests.support.ranks import Pool
from tests.support.steps import manual_block

TOKENS = 11
OUTPUTS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
STOCK = getattr(utils, _private.trl.KERNEL)


@pytest.fixture(autouse=True)
def _unpatched():
    yield
    adapter.unpatch()


# The function


def problem(support=False, score=False, bias=True, dtype=torch.float32):
    hidden, weight = torch.randn(TOKENS, FEATURES), torch.randn(CLASSES, FEATURES) / 2
    bias = torch.randn(CLASSES).to(dtype).requires_grad_() if bias else None
    kept = F.linear(hidden, weight, None if bias is None else bias.float()).topk(6).indices
    targets = kept[torch.arange(TOKENS), torch.arange(TOKENS) % 3]
    kept[::2, 4:] = -1
    layer = [hidden.to(dtype).requires_grad_(), weight.to(dtype).requires_grad_(), bias]
    return layer, targets, kept if support else None, kept[:, [0, 3, 3, 5]] if score else None


def call(layer, targets, support, score, temperature=0.7, cap=None, scale=1.0, outputs=OUTPUTS):
    kernel = getattr(utils, _private.trl.KERNEL)
    return kernel.apply(*layer, targets, temperature, 128, cap, scale, outputs, support, score)


def reference(layer, targets, support, score, temperature=0.7, cap=None, scale=1.0):
    z = F.linear(*layer) * scale
    z = (z if cap is None else cap * (z / cap).tanh()) / temperature
    logp = kept = z.log_softmax(-1)
    if support is not None:
        inside = (support[..., None] == torch.arange(CLASSES)).any(1)
        kept = z.masked_fill(~inside, -math.inf).log_softmax(-1)
    return (
        kept.gather(1, targets[:, None])[:, 0],
        -(logp.exp() * logp).sum(-1),
        (2 * logp).logsumexp(-1).detach(),
        z.mean(-1).detach(),
        z.argmax(-1) == targets,
        None if score is None else kept.gather(1, score.clamp(min=0)).masked_fill(score < 0, 0),
    )


def with_gradients(outputs, layer):
    leaves = [x for x in layer if x is not None and x.requires_grad]
    return [*outputs, *gradients([x for x in outputs if x is not None and x.requires_grad], leaves)]


def assert_same(found, exact, limit):
    for ours, theirs in zip(found, exact, strict=True):
        if theirs is None:
            assert ours is None
            continue
        assert ours.requires_grad == theirs.requires_grad
        if theirs.dtype == torch.bool:
            assert torch.equal(ours, theirs)
        elif not theirs.any():  # which has no relative error
            torch.testing.assert_close(ours, theirs.to(ours.dtype), rtol=0, atol=limit)
        else:
            assert error_of(ours, theirs) < (2**-8 if ours.dtype == torch.bfloat16 else limit)


@pytest.mark.parametrize("support", [False, True])
@pytest.mark.parametrize("score", [False, True])
@pytest.mark.parametrize(
    ("bias", "frozen", "options"),
    [
        (False, False, {"temperature": 1.0}),
        (True, False, {"cap": 5.0, "scale": 0.6}),
        (True, True, {"scale": 1.5}),
        (True, False, {"cap": 5.0, "scale": -0.6}),
        (True, False, {"scale": 0.0}),
    ],
)
def test_outputs_and_gradients(support, score, bias, frozen, options):
    layer, *ids = problem(support, score, bias)
    exact = in_float64(*layer)
    for x in (*layer[1:], *exact[1:]) if frozen else ():
        x.requires_grad_(False)
    stock = with_gradients(call(layer, *ids, **options), layer)
    with patched(adapter):
        ours = with_gradients(call(layer, *ids, **options), layer)
    assert_same(ours, with_gradients(reference(exact, *ids, **options), exact), 5e-6)
    assert_same(ours, stock, 2e-5)
    assert [getattr(x, "dtype", 0) for x in ours] == [getattr(x, "dtype", 0) for x in stock]


@pytest.mark.parametrize("name", OUTPUTS)
def test_only_what_is_asked_for(name):
    layer, *ids = problem()
    stock = with_gradients(call(layer, *ids, outputs=(name,)), layer)
    with patched(adapter):
        assert_same(with_gradients(call(layer, *ids, outputs=(name,)), layer), stock, 2e-5)


@pytest.mark.parametrize("support", [False, True])
@pytest.mark.parametrize(
    ("hidden", "head", "autocast"),
    [
        (torch.bfloat16, torch.bfloat16, False),
        (torch.float32, torch.bfloat16, False),  # as with cast_lm_head_to_fp32
        (torch.bfloat16, torch.float32, False),
        (torch.float32, torch.float32, True),
        (torch.float32, torch.bfloat16, True),
    ],
)
def test_precision(support, hidden, head, autocast):
    """Operands are rounded as TRL rounds them, and the logits are not."""
    layer, *ids = problem(support, score=True, dtype=head)
    layer[0] = torch.randn(TOKENS, FEATURES, dtype=hidden, requires_grad=True)
    with patched(adapter), torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        outputs = call(layer, *ids, scale=0.6)
    assert {x.dtype for x in outputs} == {torch.float32, torch.bool}
    exact = in_float64(*(x.to(torch.bfloat16 if autocast else hidden) for x in layer))
    ours, expected = with_gradients(outputs, layer), reference(exact, *ids, scale=0.6)
    assert_same(ours[:6], expected, 5e-6)
    # A gradient passes through the dtype that its operand was rounded to.
    limit = 5e-6 if hidden == torch.float32 and not autocast else 2**-8
    assert_same(ours[6:], with_gradients(expected, exact)[6:], limit)


def test_a_tie_goes_to_the_lowest_class():
    arguments = [torch.ones(2, 4), torch.ones(5, 4), None], torch.tensor([0, 1]), None, None
    stock = call(*arguments)[4]
    with patched(adapter):
        assert call(*arguments)[4].tolist() == stock.tolist() == [True, False]


# The model's forward


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("valid", [0, 4])
@pytest.mark.parametrize("support", [False, True])
def test_ignored_labels(monkeypatch, compact, valid, support):
    """On a GPU, TRL passes on only the valid tokens, and there may be none."""
    monkeypatch.setattr(utils, "_use_triton", lambda device: compact)
    model = language_model()
    utils.add_fused_lm_head(model, temperature=0.7, outputs=OUTPUTS)
    ids = torch.randint(2, CLASSES - 2, (2, 7))
    kept = torch.stack([ids - 1, ids, ids + 1], -1)
    inputs = {"score_ids": kept[..., 1:], "support_ids": kept if support else None}
    labels = ids.masked_fill(torch.arange(7) < 7 - valid, -100)

    def run():
        output = model(ids, labels=labels, fused_lm_head=True, **inputs)
        fields = [output[name] for name in ("loss", *OUTPUTS, "score_log_probs")]
        return with_gradients(fields, list(model.parameters()))

    stock = run()
    with patched(adapter):
        assert_same(run(), stock, 2e-5 if valid else 0)


# The trainers


def reward(completion_ids, **_):
    return [sum(ids) % 7 / 7 for ids in completion_ids]


def train(folder, name, model, lora, options, prepare=str, cls=None):
    """The parameters before and after two steps, and what was logged."""
    language_model(**model).save_pretrained(folder)
    samples = name in ("GRPO", "RLOO")
    sampling = {"num_generations": 2, "max_completion_length": 6, "temperature": 0.8, "beta": 0.1}
    config = getattr(trl, f"{name}Config")(
        str(folder),
        max_steps=2,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        # Adam or clipping would hide a wrong scale.
        optim="sgd",
        max_grad_norm=0,
        learning_rate=0.5,
        use_cpu=True,
        bf16=False,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **(sampling if samples else {}),
        **options,
    )
    transformers.set_seed(0)
    adapters = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    trainer = (cls or getattr(trl, f"{name}Trainer"))(
        prepare(folder),
        args=config,
        train_dataset=dataset(name),
        processing_class=tokenizer(),
        peft_config=adapters if lora else None,
        **({"reward_funcs": reward} if samples else {}),
    )
    start = snapshot(trainer.model)
    trainer.train()
    logs = [
        {key: value for key, value in log.items() if "time" not in key}
        for log in trainer.state.log_history[:2]
    ]
    return start, snapshot(trainer.model), logs


@pytest.mark.parametrize(
    ("name", "model", "lora", "options"),
    [
        *(
            (name, {}, lora, {})
            for name in ("SFT", "DPO", "KTO", "GRPO", "RLOO")
            for lora in (0, 1)
        ),
        ("SFT", GEMMA, False, {}),
        ("SFT", PHI, False, {}),
        ("DPO", COHERE, False, {"use_weighting": True}),
        ("GRPO", GEMMA, False, {"num_iterations": 2, "entropy_coef": 0.1}),
        ("GRPO", {}, False, {"cast_lm_head_to_fp32": True}),
    ],
    ids=str,
)
def test_two_steps(tmp_path, name, model, lora, options):
    start, stock, stock_logs = train(tmp_path, name, model, lora, options)
    with patched(adapter) as spy:
        _, ours, logs = train(tmp_path, name, model, lora, options)
    layers = [each.args[0] for each in spy.call_args_list if each.args[0].hidden.requires_grad]
    assert len(layers) >= 4
    assert {layer.weight.requires_grad for layer in layers} == {not lora}
    assert step_error(start, ours, stock) < 1e-4
    for found, expected in zip(logs, stock_logs, strict=True):
        assert "entropy" in found
        assert found == pytest.approx(expected, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("lora", [False, True])
def test_a_fused_model_says_that_trl_took_its_loss(tmp_path, lora):
    def run(strict):
        def fused(folder):
            return fuse_loss(
                transformers.AutoModelForCausalLM.from_pretrained(folder), strict=strict
            )

        train(tmp_path, "SFT", {}, lora, {}, fused)

    with pytest.raises(ValueError, match=r"TRL computes its loss.*trl\.patch\(\)"):
        run(strict=True)
    with pytest.warns(UserWarning, match="TRL computes its loss") as seen:
        run(strict=False)
    assert sum("shardloss" in str(each.message) for each in seen) == 1
    with patched(adapter):
        run(strict=True)


def test_fusing_after_trl_says_so_too():
    model, ids = language_model(), torch.arange(2, 8)[None]
    utils.add_fused_lm_head(model)
    fuse_loss(model, strict=True)
    with pytest.raises(ValueError, match="TRL computes its loss"):
        model(ids, labels=ids, fused_lm_head=True)
    with patched(adapter):
        model(ids, labels=ids, fused_lm_head=True).loss.backward()


@pytest.mark.parametrize("name", ["SFT", "GRPO"])
def test_a_trainer_with_both_bases_names_the_adapter(tmp_path, name):
    both = type("Both", (getattr(trl, f"{name}Trainer"), Trainer), {})
    start, stock, _ = train(tmp_path, name, {}, False, {})
    with pytest.warns(UserWarning, match=r"trl\.patch\(\)"):
        _, ours, _ = train(tmp_path, name, {}, False, {}, cls=both)
    assert step_error(start, ours, stock) < 1e-4


@pytest.fixture(scope="module")
def own_ranks():
    pool = Pool()  # DeepSpeed changes torch in the processes that it runs in
    yield pool
    pool.close()


@pytest.mark.parametrize(("model", "support"), [(PHI, False), (PHI, True), (COHERE, False)])
def test_two_steps_under_zero_3(own_ranks, model, support):
    """ZeRO-3 empties the head between forward and backward. Cohere's is tied to its embedding."""

    def steps():
        import deepspeed
        from transformers.integrations import HfDeepSpeedConfig

        module = language_model(**model)
        start = snapshot(module)
        utils.add_fused_lm_head(module, outputs=OUTPUTS)
        config = {
            "train_micro_batch_size_per_gpu": 2,
            "gradient_clipping": 0.0,
            "zero_allow_untested_optimizer": True,
            "zero_optimization": {
                "stage": 3,
                "stage3_param_persistence_threshold": 0,
                "reduce_bucket_size": 10**5,
            },
        }
        _while_this_lives = HfDeepSpeedConfig(config)  # TRL gathers the head
        optimizer = torch.optim.SGD(module.parameters(), lr=0.5)
        engine, *_ = deepspeed.initialize(model=module, optimizer=optimizer, config=config)
        torch.manual_seed(dist.get_rank())
        sizes = []
        for _ in range(2):
            ids = torch.randint(2, CLASSES - 2, (2, 7))
            kept = torch.stack([ids - 1, ids, ids + 1], -1) if support else None
            output = engine(ids, labels=ids, fused_lm_head=True, support_ids=kept, score_ids=kept)
            sizes.append(module.lm_head.weight.numel())
            scores = output.score_log_probs.mean() if support else 0
            engine.backward(output.loss - 0.3 * output.entropy.mean() + scores)
            engine.step()
        assert 0 in sizes
        with deepspeed.zero.GatheredParameters(list(module.parameters())):
            end = snapshot(module)
        engine.destroy()
        return start, end

    def run():
        os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK=str(dist.get_rank()))
        start, stock = steps()
        with patched(adapter):
            _, ours = steps()
        assert step_error(start, ours, stock) < 1e-4

    own_ranks.run(run)


# The hook


def test_patching_twice_and_unpatching():
    exec(manual_block("trl"), {})
    ours = getattr(utils, _private.trl.KERNEL)
    adapter.patch()
    assert getattr(utils, _private.trl.KERNEL) is ours is not STOCK
    adapter.unpatch()
    adapter.unpatch()
    assert getattr(utils, _private.trl.KERNEL) is STOCK


def test_a_patch_that_was_overwritten_raises():
    adapter.patch()
    setattr(utils, _private.trl.KERNEL, STOCK)
    with pytest.raises(RuntimeError, match="something else has replaced"):
        adapter.patch()


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (utils, _private.trl.KERNEL, None),
        (STOCK, "forward", lambda ctx, hidden, weight, targets: None),
        (STOCK, "backward", lambda ctx, grad_logprobs, grad_entropy: None),
        (utils, "add_fused_lm_head", lambda model: None),
    ],
)
def test_a_changed_hook_raises_and_nothing_is_replaced(monkeypatch, owner, name, value):
    if value is None:
        monkeypatch.delattr(owner, name)
    else:
        monkeypatch.setattr(owner, name, value)
    with pytest.raises(RuntimeError, match=r"hook has changed.*supports trl 1\.\d+"):
        adapter.patch()
    assert getattr(utils, _private.trl.KERNEL, STOCK) is STOCK


def test_a_hook_with_the_same_parameters_and_another_meaning_raises(monkeypatch):
    forward = STOCK.forward

    @functools.wraps(forward)
    def multiplying(ctx, hidden, weight, bias, targets, temperature, *rest):
        return forward(ctx, hidden, weight, bias, targets, 1 / temperature, *rest)

    monkeypatch.setattr(STOCK, "forward", multiplying)
    with pytest.raises(RuntimeError, match="does not do what shardloss would"):
        adapter.patch()


def test_a_new_parameter_raises_only_once_it_has_a_value(monkeypatch):
    known = inspect.signature(STOCK.forward).parameters.values()
    newer = inspect.Parameter("sharpness", inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None)

    class Newer(STOCK):
        forward = staticmethod(lambda *args: STOCK.forward(*args[:-1]))
        backward = staticmethod(lambda *args: (*STOCK.backward(*args), None))

    Newer.forward.__signature__ = inspect.Signature([*known, newer])
    monkeypatch.setattr(utils, _private.trl.KERNEL, Newer)
    layer, targets, *_ = problem()
    with patched(adapter):
        call(layer, targets, None, None)
        with pytest.raises(RuntimeError, match="was given sharpness"):
            getattr(utils, _private.trl.KERNEL).apply(*layer, targets, 1.0, 128, sharpness=2)


def test_an_unknown_output_raises():
    adapter.patch()
    layer, *ids = problem()
    with pytest.raises(RuntimeError, match=r"variance.*supports trl 1\.\d+"):
        call(layer, *ids, outputs=("log_probs", "variance"))
