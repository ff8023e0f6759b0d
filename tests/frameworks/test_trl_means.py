"""TRL's whole steps and evaluations under `patch()`, against one float64 process."""

import copy
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import trl
from trl.experimental.gkd import GKDConfig, GKDTrainer
from trl.models.activation_offloading import OffloadActivations
from trl.trainer import distillation_trainer

from shardloss.fusion.recipe import Recipe
from shardloss.integrations import trl as adapter
from tests.frameworks.common import error_of, gradients, in_float64
from tests.frameworks.trl_inputs import CLASSES, COHERE, GEMMA, dataset, language_model, tokenizer
from tests.support.models import assert_gradients
from tests.support.trainer import Gradients, arguments, next_token

STEP = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "bf16": False}


def under_the_patch(ranks, function):
    def run():
        adapter.patch()
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "shardloss cannot fuse")
                function()
        finally:
            adapter.unpatch()

    run()
    ranks.run(run)


def examples():
    """So many that a step takes all, and accelerate repeats some."""
    return 13 if dist.is_initialized() else 3


def check_step(trainer, loss_of, evaluates=True):
    """`loss_of` gets a float64 student and all the examples as one batch."""
    reference = copy.deepcopy(trainer.model).double()
    vars(reference).pop("forward", None)
    trainer.add_callback(seen := Gradients())
    reported = trainer.train().training_loss
    (loss := loss_of(reference, trainer.data_collator(list(trainer.train_dataset)))).backward()
    assert_gradients(seen.model, {k: p.grad for k, p in reference.named_parameters()}, 5e-5)
    assert reported == pytest.approx(loss.item(), rel=2e-5)
    for size in (1, 2, 8) if evaluates else ():
        trainer.args.per_device_eval_batch_size = size
        found = trainer.evaluate(trainer.eval_dataset)["eval_loss"]
        assert found == pytest.approx(loss.item(), rel=2e-5)


def data(name):
    rows = dataset(name, examples())
    return {"train_dataset": rows, "eval_dataset": rows, "processing_class": tokenizer()}


def logits_of(model, batch):
    return model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits


def mean(outputs, labels, num_items_in_batch):
    return next_token(outputs.logits, labels)


def over_the_count(outputs, labels, num_items_in_batch):
    count = (labels[:, 1:] != -100).sum() if num_items_in_batch is None else num_items_in_batch
    return next_token(outputs.logits, labels, reduction="sum") / count


def test_a_subclass_of_sft_under_activation_offloading(ranks):
    class Penalised(trl.SFTTrainer):
        def compute_loss(self, model, inputs, **options):
            return super().compute_loss(model, inputs, **options) + penalty(model)

    def penalty(model):
        return next(model.parameters()).square().sum() * 0.01

    def run():
        with arguments(trl.SFTConfig, **STEP) as args:
            trainer = Penalised(language_model(), args, **data("SFT"))
            with mock.patch(
                "torch.accelerator.current_accelerator", return_value=torch.device("cpu")
            ):
                trainer.maybe_activation_offload_context = OffloadActivations(False, False, 2**30)
            check_step(trainer, lambda m, x: next_token(logits_of(m, x), x["labels"]) + penalty(m))

    under_the_patch(ranks, run)


@pytest.mark.parametrize("function", [None, mean, over_the_count])
def test_sft(ranks, function):
    def run():
        with arguments(trl.SFTConfig, **STEP) as args:
            trainer = trl.SFTTrainer(
                language_model(), args, compute_loss_func=function, **data("SFT")
            )
            check_step(trainer, lambda model, x: next_token(logits_of(model, x), x["labels"]))

    under_the_patch(ranks, run)


@pytest.mark.parametrize(
    "weights", [{"sigmoid": 1.0}, {"sigmoid": 1.0, "sft": 0.5}, {"sft": 1.0}], ids=str
)
def test_dpo(ranks, weights):
    def loss_of(model, batch):
        labels = batch["input_ids"].where(batch["completion_mask"] > 0, -100)
        ours, theirs = (
            -next_token(logits_of(x, batch), labels, reduction="none")
            for x in (model, language_model(seed=1).double())
        )
        chosen, rejected = (ours - theirs).sum(1).chunk(2)
        terms = {"sigmoid": -F.logsigmoid(0.1 * (chosen - rejected)).mean()}
        terms["sft"] = -ours.chunk(2)[0].sum() / (labels.chunk(2)[0][:, 1:] != -100).sum()
        return sum(terms[name] * weight for name, weight in weights.items())

    def run():
        options = {"loss_type": list(weights), "loss_weights": list(weights.values())}
        with arguments(trl.DPOConfig, **STEP, **options) as args:
            check_step(
                trl.DPOTrainer(language_model(), language_model(seed=1), args, **data("DPO")),
                loss_of,
            )

    under_the_patch(ranks, run)


def jsd(student, teacher, beta):
    p, q = student.log_softmax(-1), teacher[..., : student.shape[-1]].log_softmax(-1).detach()

    def kl(a, b):
        return (a.exp() * (a - b)).sum(-1)

    if beta in (0, 1):
        return kl(p, q) if beta else kl(q, p)
    mix = (beta * q.exp() + (1 - beta) * p.exp()).log()
    return beta * kl(q, mix) + (1 - beta) * kl(p, mix)


def collate(rows):
    """A prompt of two tokens, and completions of unequal lengths."""
    batch = tokenizer()([x["prompt"] for x in rows], padding=True, return_tensors="pt")
    tokens, mask = batch["input_ids"], batch["attention_mask"]
    labels = tokens.where((mask > 0) & (torch.arange(mask.shape[1]) > 1), -100)
    prompts = {"prompts": tokens[:, :2], "prompt_attention_mask": mask[:, :2]}
    return {"input_ids": tokens, "attention_mask": mask, "labels": labels, **prompts}


@pytest.mark.parametrize(
    ("beta", "kind", "padding"), [(0.3, {}, 0), (0, GEMMA, 20), (1, COHERE, 0)]
)
def test_gkd(ranks, beta, kind, padding):
    def run():
        teacher = language_model(seed=1, classes=CLASSES + padding, **kind)
        exact = copy.deepcopy(teacher).double()

        def loss_of(model, batch):
            losses = jsd(logits_of(model, batch), logits_of(exact, batch), beta)
            return losses[:, :-1][batch["labels"][:, 1:] != -100].mean()

        with arguments(GKDConfig, **STEP, lmbda=0, beta=beta) as args:
            trainer = GKDTrainer(language_model(**kind), teacher, args, collate, **data("GKD"))
            assert type(trainer.model.config.vocab_size) is int
            with mock.patch.object(Recipe, "compute", side_effect=AssertionError("unfused")):
                check_step(trainer, loss_of)

    under_the_patch(ranks, run)


def test_gkd_on_its_own_samples(ranks):
    def run():
        teacher, seen = language_model(seed=1), []
        exact = copy.deepcopy(teacher).double()

        class Recording(GKDTrainer):
            def compute_loss(self, model, inputs, **options):
                seen.append(inputs)
                return super().compute_loss(model, inputs, **options)

        with arguments(GKDConfig, **STEP, lmbda=1, beta=0.5, max_new_tokens=4) as args:
            rows = {"train_dataset": dataset("GKD"), "processing_class": tokenizer()}
            trainer = Recording(language_model(), teacher, args, collate, **rows)

            def loss_of(model, _):
                pairs = [
                    (jsd(logits_of(model, x), logits_of(exact, x), 0.5), x) for x in gathered(seen)
                ]
                return torch.cat([a[:, :-1][x["labels"][:, 1:] != -100] for a, x in pairs]).mean()

            check_step(trainer, loss_of, evaluates=False)

    under_the_patch(ranks, run)


def gathered(batches):
    if not dist.is_initialized():
        return batches
    dist.all_gather_object(lists := [None] * dist.get_world_size(), batches)
    return [batch for each in lists for batch in each]


@pytest.mark.parametrize(("beta", "kind", "padding"), [(0.3, {}, 0), (1.0, COHERE, 20)])
def test_distillation(ranks, beta, kind, padding):
    def run():
        teacher, seen = language_model(seed=1, classes=CLASSES + padding, **kind), []
        exact = copy.deepcopy(teacher).double()

        class Recording(trl.DistillationTrainer):
            def _compute_loss(self, model, inputs, count):
                seen.append(inputs)
                return super()._compute_loss(model, inputs, count)

        def loss_of(model, _=None):
            losses = []
            for x in gathered(seen):
                batch = {"input_ids": torch.cat([x["prompt_ids"], x["completion_ids"]], 1)}
                batch["attention_mask"] = torch.cat([x["prompt_mask"], x["completion_mask"]], 1)
                each = jsd(logits_of(model, batch) / 0.8, logits_of(exact, batch) / 0.8, beta)
                losses.append(each[:, x["prompt_ids"].shape[1] - 1 : -1][x["completion_mask"] > 0])
            seen.clear()
            return torch.cat(losses).mean()

        options = {"beta": beta, "temperature": 0.8, "max_completion_length": 8}
        # Completions end early, and so have unequal lengths.
        options["generation_kwargs"] = {"sequence_bias": [[[1], 4.0]]}
        with arguments(
            trl.DistillationConfig, **STEP, **options, per_device_eval_batch_size=2
        ) as args:
            rows = {"train_dataset": dataset("GKD"), "processing_class": tokenizer()}
            trainer = Recording(language_model(**kind), teacher, args, **rows)
            with mock.patch.object(
                adapter, "distillation_loss", wraps=adapter.distillation_loss
            ) as spy:
                check_step(trainer, loss_of, evaluates=False)
            found = trainer.evaluate(dataset("GKD"))["eval_loss"]
        assert spy.called
        assert found == pytest.approx(loss_of(language_model(**kind).double()).item(), rel=2e-5)

    under_the_patch(ranks, run)


def test_a_teacher_with_another_vocabulary_still_raises(ranks):
    def run():
        for classes in (CLASSES - 4, CLASSES + 2000):
            with (
                arguments(GKDConfig, **STEP) as args,
                pytest.raises(ValueError, match="vocab_size"),
            ):
                GKDTrainer(
                    language_model(), language_model(classes=classes), args, collate, **data("GKD")
                )

    under_the_patch(ranks, run)


@pytest.mark.parametrize("beta", [0.0, 0.4, 1.0])
@pytest.mark.parametrize(
    ("scales", "caps"),
    [((1.0, 1.0), (None, None)), ((0.5, -2.0), (3.0, 4.0)), ((-1.5, 0.7), (2.0, None))],
)
def test_the_divergence(beta, scales, caps):
    student = [torch.randn(shape, requires_grad=True) for shape in ((5, 6), (30, 6), (30,))]
    teacher = [torch.randn(shape) for shape in ((5, 4), (32, 4), (32,))]
    adapter.patch()
    try:
        options = (scales[0], caps[0], scales[1], caps[1])
        found, entropy = distillation_trainer.ChunkedDivergenceFunction.apply(
            *student, *teacher, beta, 0.7, *options
        )
    finally:
        adapter.unpatch()
    exact, logits = in_float64(*student), []
    for layer, scale, cap in zip((exact, in_float64(*teacher)), scales, caps, strict=True):
        z = F.linear(*layer) * scale
        logits.append((z if cap is None else cap * (z / cap).tanh()) / 0.7)
    losses = jsd(*logits, beta)
    ours = [found, entropy, *gradients([found], student)]
    entropies = torch.special.entr(logits[0].softmax(-1)).sum(-1)
    theirs = [losses, entropies, *gradients([losses], exact)]
    assert max(map(error_of, ours, theirs)) < 1e-5


def test_unpatching_leaves_the_trainers_as_they_were():
    classes = (trl.SFTTrainer, trl.DPOTrainer, trl.DistillationTrainer, GKDTrainer)
    before = [dict(vars(cls)) for cls in classes]
    adapter.patch()
    adapter.unpatch()
    assert [dict(vars(cls)) for cls in classes] == before
