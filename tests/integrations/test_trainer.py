import copy
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from tests.support.devices import also_on_triton
from tests.support.models import assert_gradients, expected
from tests.support.ranks import alone
from tests.support.reference import assert_near
from tests.support.traffic import Largest

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")

from shardloss.integrations.transformers import Trainer, fuse_loss  # noqa: E402
from tests.support.pretrained import CLASSES, tiny  # noqa: E402
from tests.support.trainer import (  # noqa: E402
    LENGTH,
    ROWS,
    evaluate,
    needs_version_5,
    next_token,
    per_token,
    rows,
    train,
)

WEIGHT = torch.tensor([0.2, 1.0, 5.0])


def classifier(task, count=3):
    return tiny("bert", task, num_labels=count)


def tags():
    return torch.randint(3, (ROWS, LENGTH))


# The model, its labels, its loss on one process, and the options of the Trainer.
TASKS = {
    "llama": lambda: (tiny("llama"), None, next_token, {}),
    "gpt2": lambda: (tiny("gpt2"), None, next_token, {}),
    "unfused": lambda: (tiny("gpt2"), None, next_token, {"fuse": False}),
    "unshifted": lambda: (tiny("bart"), None, per_token, {}),
    "unshifted, unfused": lambda: (tiny("bart"), None, per_token, {"fuse": False}),
    "unshifted, smoothed": lambda: (
        tiny("bart"),
        None,
        lambda x, y: per_token(x, y, label_smoothing=0.2),
        {"label_smoothing_factor": 0.2},
    ),
    "masked": lambda: (tiny("bert", "MaskedLM"), None, per_token, {}),
    "smoothed": lambda: (
        tiny("gemma2"),
        None,
        lambda x, y: next_token(x, y, label_smoothing=0.2),
        {"label_smoothing_factor": 0.2},
    ),
    "tokens": lambda: (classifier("TokenClassification"), tags(), per_token, {}),
    "weighted tokens": lambda: (
        classifier("TokenClassification"),
        tags(),
        lambda x, y: per_token(x, y, weight=WEIGHT.double()),
        {"class_weight": WEIGHT},
    ),
    "weighted sequences": lambda: (
        classifier("SequenceClassification"),
        torch.randint(3, (ROWS,)),
        lambda x, y: F.cross_entropy(x, y, WEIGHT.double()),
        {"class_weight": WEIGHT},
    ),
    "regression": lambda: (
        classifier("SequenceClassification", 1),
        torch.randn(ROWS),
        lambda x, y: F.mse_loss(x[:, 0], y.double()),
        {},
    ),
}


def check_task(task, fsdp=False):
    model, labels, loss_of, options = TASKS[task]()
    tokens, labels = rows(labels)
    reference = copy.deepcopy(model).double()
    logits = reference(tokens).logits
    (loss := loss_of(logits, labels)).backward()
    reported, stepped, predicted = train(model, tokens, labels, fsdp=fsdp, **options)
    assert_gradients(stepped, {k: p.grad for k, p in reference.named_parameters()}, 2e-5)
    assert reported == pytest.approx(loss.item(), rel=1e-5)
    assert predicted.metrics["test_loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert_near(torch.from_numpy(predicted.predictions), logits, 2e-5)
    assert ("forward" in vars(model)) == (logits.shape[-1] == CLASSES and "unfused" not in task)


@also_on_triton(task=["gpt2", "weighted sequences"])
@pytest.mark.parametrize("task", TASKS)
def test_ddp_with_accumulation_equals_one_process(ranks, task):
    ranks.run(check_task, task)


@also_on_triton()
@needs_version_5
@pytest.mark.parametrize("task", ["llama", "smoothed"])
def test_fsdp2_with_accumulation_equals_one_process(ranks, task):
    ranks.run(check_task, task, fsdp=True)


@needs_version_5
@pytest.mark.parametrize("task", ["llama", "smoothed"])
def test_fsdp1_with_accumulation_equals_one_process(ranks, task):
    ranks.run(check_task, task, fsdp="1")


@also_on_triton()
@pytest.mark.parametrize("fsdp", [False, pytest.param(True, marks=needs_version_5)])
def test_a_world_of_one_rank(lone_rank, fsdp):
    check_task("llama", fsdp)


class Averaged(torch.nn.Embedding):
    def forward(self, input_ids, labels):
        logits = super().forward(input_ids)
        return {"loss": per_token(logits, labels), "logits": logits}


@also_on_triton()
def test_a_model_without_loss_keywords(lone_rank):
    model, data = Averaged(CLASSES, 3), rows(tags())
    _, gradients = expected(model, *data)
    _, stepped, _ = train(model, *data)
    assert_gradients(stepped, gradients, 2e-5)


@also_on_triton()
def test_peft_under_autocast_stays_fused(lone_rank):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["lm_head"])
    model, (tokens, labels) = peft.get_peft_model(tiny("llama"), config), rows(None)
    loss = next_token(model(tokens).logits.double(), labels, label_smoothing=0.1)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "shardloss cannot fuse")
        reported, _, _ = train(model, tokens, labels, label_smoothing_factor=0.1, bf16=True)
    assert "_shardloss_forward" in vars(model.get_base_model())
    assert reported == pytest.approx(loss.item(), rel=2**-7)


def test_class_weights_for_an_encoder_decoder():
    model = tiny("bart", "Seq2SeqLM", encoder_layers=1, encoder_attention_heads=2, use_cache=False)
    tokens, labels = rows(torch.randint(3, CLASSES, (ROWS, LENGTH)))
    _, gradients = expected(model, tokens, labels=labels)
    model.config.keys_to_ignore_at_inference = ["encoder_last_hidden_state"]
    _, stepped, _ = train(model, tokens, labels, class_weight=torch.ones(CLASSES))
    assert_gradients(stepped, gradients, 2e-5)


@pytest.mark.parametrize(
    ("fuse", "smoothing"),
    [(True, 0.1), *(pytest.param(x, 0, marks=pytest.mark.slow) for x in (True, False))],
)
def test_torch_compile(fuse, smoothing):
    model, (tokens, labels) = tiny("llama"), rows(None)
    model = fuse_loss(model, strict=True) if fuse else model
    reference = copy.deepcopy(model).double()
    (loss := next_token(reference(tokens).logits, labels, label_smoothing=smoothing)).backward()
    torch.compiler.reset()
    settings = {"torch_compile": True, "torch_compile_backend": "aot_eager"}
    with alone():
        _, stepped, predicted = train(
            model, tokens, labels, smoothing, settings=settings, fuse=fuse
        )
    assert predicted.metrics["test_loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert_gradients(stepped, {k: p.grad for k, p in reference.named_parameters()}, 2e-5)


@pytest.mark.parametrize("bf16", [False, True])
def test_a_compute_loss_func_is_fused(ranks, bf16):
    def loss_func(outputs, labels, num_items_in_batch):
        assert outputs.logits.dtype == torch.float32
        assert not torch.is_autocast_enabled(labels.device.type)
        assert num_items_in_batch > (labels != -100).sum()  # that of all ranks
        assert (type(outputs.logits) is not torch.Tensor) == torch.is_grad_enabled()
        return next_token(outputs.logits, labels, reduction="sum") / 100

    def run():
        model, (tokens, labels) = tiny("llama"), rows(None)
        reference = copy.deepcopy(model).double()
        (loss := next_token(reference(tokens).logits, labels, reduction="sum") / 100).backward()
        fuse_loss(model, strict=True)
        found, stepped, _ = train(model, tokens, labels, bf16=bf16, compute_loss_func=loss_func)
        tolerance = 2**-4 if bf16 else 2e-5
        assert found == pytest.approx(loss.item(), rel=tolerance)
        assert_gradients(stepped, {k: p.grad for k, p in reference.named_parameters()}, tolerance)

    ranks.run(run)


def test_a_version_outside_the_tested_range_warns():
    with (
        mock.patch("shardloss.integrations.transformers.trainer.transformers.__version__", "4.9.1"),
        pytest.warns(UserWarning, match="4.57 to 5.27, and this is 4.9.1"),
    ):
        train(tiny("gpt2"), *rows(None))


def test_a_compiled_loss_is_read():
    model, data = Averaged(CLASSES, 3), rows(tags())
    loss, gradients = expected(model, *data)
    torch.compiler.reset()
    model.compile(backend="aot_eager")
    _, stepped, predicted = train(model, *data)
    assert predicted.metrics["test_loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert_gradients(stepped, gradients, 2e-5)


def test_a_compiled_model_is_still_counted_after_the_shift():
    model, (tokens, labels) = tiny("gpt2"), rows(None)
    _, gradients = expected(model, tokens, labels=labels)
    with torch.compiler.set_stance("force_eager"):
        _, stepped, _ = train(torch.compile(model), tokens, labels, fuse=False)
    assert_gradients(stepped, gradients, 2e-5)


class Summed(torch.nn.Embedding):
    def forward(self, input_ids, labels):
        logits = super().forward(input_ids)
        return {"loss": per_token(logits, labels, reduction="sum"), "logits": logits}


def test_a_loss_that_is_no_mean_raises_unless_it_is_a_whole_step():
    model, data = Summed(CLASSES, 3), rows(tags())
    with pytest.raises(ValueError, match="cannot tell what the loss is a mean over"):
        train(model, *data)
    _, gradients = expected(model, *data)
    assert_gradients(train(model, *data, parts=1)[1], gradients, 2e-5)


class Opaque(Averaged):
    class Copy(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x[0].clone())
        backward = staticmethod(lambda _, gradient: torch.stack([gradient, 0 * gradient]))

    def forward(self, input_ids, labels):
        outputs = super().forward(input_ids, labels)
        return outputs | {"loss": self.Copy.apply(outputs["loss"].repeat(2))}


def test_next_token_vouches_for_a_loss_that_cannot_be_read():
    model, data = Opaque(CLASSES, 3), rows(tags())
    loss, gradients = expected(model, *data)
    with pytest.raises(ValueError, match="pass next_token="):
        train(model, *data)
    reported, stepped, _ = train(model, *data, next_token=False)
    assert reported == pytest.approx(loss.item(), rel=1e-5)
    assert_gradients(stepped, gradients, 2e-5)


def test_another_subclass_keeps_its_loss():
    class Doubled(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **options):
            loss, outputs = super().compute_loss(model, inputs, True, **options)
            return (2 * loss, outputs) if return_outputs else 2 * loss

    model, (tokens, labels) = tiny("gpt2"), rows(None)
    _, gradients = expected(model, tokens, labels=labels, divisor=0.5)
    _, stepped, _ = train(model, tokens, labels, cls=type("Both", (Doubled, Trainer), {}))
    assert_gradients(stepped, gradients, 2e-5)
    with pytest.raises(TypeError, match="compute_loss would never be called"):
        type("Both", (Trainer, Doubled), {})(model)


def test_bad_settings():
    tokens, labels = rows(None)
    with pytest.raises(ValueError, match=r"class_weight.* would be ignored"):
        train(tiny("gpt2"), tokens, labels, class_weight=WEIGHT)
    with pytest.raises(ValueError, match="no effect on a compute_loss_func"):
        train(tiny("gpt2"), tokens, labels, class_weight=WEIGHT, compute_loss_func=print)
    model = classifier("SequenceClassification")
    with pytest.raises(ValueError, match=r"class_weight.* would be ignored"):
        train(model, tokens, torch.ones(ROWS, 3), class_weight=WEIGHT)


@pytest.mark.parametrize("task", ["llama", "smoothed", "weighted tokens", "regression"])
def test_eval_loss_is_the_mean_over_the_data_set(ranks, task):
    def run(batch_sizes):
        model, labels, loss_of, options = TASKS[task]()
        tokens, labels = (x[:13] for x in rows(labels))
        loss = loss_of(copy.deepcopy(model).double()(tokens).logits, labels).item()
        for size in batch_sizes:
            for metrics in (None, lambda _: {}):  # the second gets the logits
                found = evaluate(model, tokens, labels, size, metrics=metrics, **options)
                assert found == pytest.approx(loss, rel=1e-5)

    run([1, 2])
    ranks.run(run, [1, 3, 8])


def test_an_evaluation_without_logits_is_fused():
    model, tokens = tiny("llama"), torch.randint(3, CLASSES, (8, 32))
    for metrics in (None, lambda _: {}):
        with Largest() as largest:
            evaluate(fuse_loss(model, workspace_bytes=10**4), tokens, tokens, 8, metrics=metrics)
        assert (largest.elements < tokens.numel() * CLASSES / 2) == (metrics is None)


def test_a_subclass_keeps_its_logits_and_its_loss_in_evaluation():
    class Doubled(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **options):
            loss, outputs = super().compute_loss(model, inputs, True, **options)
            return 2 * loss + 0 * outputs.logits.sum(), outputs

    model, (tokens, labels) = tiny("llama"), rows(None)
    loss = next_token(model(tokens).logits.double(), labels).item()
    assert evaluate(model, tokens, labels, 5, Doubled) == pytest.approx(2 * loss, rel=1e-5)


@pytest.mark.parametrize("options", [{}, {"fuse": False}, {"label_smoothing_factor": 0.1}], ids=str)
def test_prompt_tuning(options):
    peft = pytest.importorskip("peft")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model, (tokens, labels) = peft.get_peft_model(tiny("llama"), config), rows(None)
    reference, smoothing = copy.deepcopy(model).double(), options.get("label_smoothing_factor", 0)
    per_token(reference(tokens).logits[:, 2:-1], labels, label_smoothing=smoothing).backward()
    _, stepped, _ = train(model, tokens, labels, **options)
    assert_gradients(stepped, {k: p.grad for k, p in reference.named_parameters()}, 2e-5)


@pytest.mark.parametrize("fuse", [True, False])
def test_accuracy_and_entropy_are_logged(ranks, fuse):
    def run():
        model, (tokens, labels) = tiny("gpt2"), rows(None)
        logits = copy.deepcopy(model).double()(tokens).logits[:, :-1].detach()
        labels[:, 1::2] = logits.argmax(-1)[:, ::2].where(labels[:, 1::2] >= 0, -100)
        scored, logp = labels[:, 1:] >= 0, logits.log_softmax(-1)
        right = (logits.argmax(-1) == labels[:, 1:])[scored].double().mean()
        exact = torch.stack([right, -(logp.exp() * logp).sum(-1)[scored].mean()])
        reference = copy.deepcopy(model).double()
        next_token(reference(tokens).logits, labels).backward()
        with mock.patch.object(transformers.Trainer, "log") as log:
            _, stepped, predicted = train(model, tokens, labels, log_stats=True, fuse=fuse)
        assert_gradients(stepped, {k: p.grad for k, p in reference.named_parameters()}, 2e-5)
        for logs, prefix in ((log.call_args_list[0].args[0], ""), (predicted.metrics, "test_")):
            found = [logs[prefix + name] for name in ("mean_token_accuracy", "entropy")]
            assert_near(torch.tensor(found), exact)

    ranks.run(run)
