"""What people do to a Trainer's loss, against one float64 process on the whole batch."""

import copy
import multiprocessing
from unittest import mock

import pytest
import torch

import shardloss as sl
from tests.support.models import assert_gradients

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")

from shardloss.integrations.transformers import Trainer  # noqa: E402
from tests.support.pretrained import CLASSES, tiny  # noqa: E402
from tests.support.trainer import (  # noqa: E402
    LENGTH,
    ROWS,
    Stream,
    arguments,
    evaluate,
    examples,
    next_token,
    per_token,
    rows,
    train,
)


def subclass(loss, **attributes):
    """`loss` gets the trainer, the batch, the count, and a call of the base's `compute_loss`."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        def base(**changes):
            return Trainer.compute_loss(self, model, {**inputs, **changes}, False, count)

        count, batch = num_items_in_batch, Batch(model, inputs)
        found = loss(self, batch, count, base)
        return (found, {}) if return_outputs else found

    return type("Mine", (Trainer,), {"compute_loss": compute_loss, **attributes})


class Batch:
    def __init__(self, model, inputs):
        self.model, self.x, self.y = model, inputs["input_ids"], inputs.get("labels")

    def loss(self, **options):
        return next_token(self.model(self.x).logits, self.y, **options)

    def mask(self):
        return self.y[:, 1:] != -100

    def fewer(self):
        return self.y.where(self.x % 3 > 0, -100)

    def made(self):
        return self.x.where(self.x % 3 > 0, -100)

    def penalty(self):
        return next(self.model.parameters()).square().sum() / 50

    def by_row(self):
        return (self.loss(reduction="none").sum(1) / self.mask().sum(1).clamp(min=1)).mean()


def over_the_count(self, total, count):
    return total / count * self.accelerator.num_processes


def steps(self):
    return self.args.gradient_accumulation_steps if self.model.training else 1


def logged(batch, count):
    assert int(count) >= batch.mask().sum()
    return batch.loss()


def plain(batch):
    return batch.loss()


def penalised(batch):
    return batch.loss() + batch.penalty()


# A subclass's loss, and that of the whole batch.
EXACT = {
    "a mean": (lambda _, b, n, base: b.loss(), plain),
    "a masked sum": (lambda _, b, n, base: b.loss(reduction="none").sum() / b.mask().sum(), plain),
    "a sum over a number": (
        lambda _, b, n, base: b.loss(reduction="sum") / max(1, int(b.mask().sum())),
        plain,
    ),
    "a mean of ours": (
        lambda _, b, n, base: sl.cross_entropy(b.model(b.x).logits[:, :-1].mT, b.y[:, 1:]),
        plain,
    ),
    "a mean over rows": (lambda _, b, n, base: b.by_row(), Batch.by_row),
    "a mean that logs the count": (lambda _, b, n, base: logged(b, n), plain),
    "a mean over the steps": (lambda self, b, n, base: b.loss() / steps(self), plain),
    "the base's over the steps": (lambda self, b, n, base: base() * (1 / steps(self)), plain),
    "fewer labels": (
        lambda _, b, n, base: base(labels=b.fewer()),
        lambda b: next_token(b.model(b.x).logits, b.fewer()),
    ),
    "labels of its own": (
        lambda _, b, n, base: base(labels=b.made()),
        lambda b: next_token(b.model(b.x).logits, b.made()),
    ),
    "a further term": (lambda _, b, n, base: base() + b.penalty(), penalised),
    "a weight like the steps": (lambda _, b, n, base: base() * (1 / 3), lambda b: b.loss() / 3),
    "a float mask": (
        lambda _, b, n, base: b.loss(reduction="none").sum() / b.mask().float().sum().clamp(min=1),
        plain,
    ),
    # The stock Trainer's conventions.
    "the count": (lambda self, b, n, base: over_the_count(self, b.loss(reduction="sum"), n), plain),
    "the count as a number": (
        lambda self, b, n, base: over_the_count(self, b.loss(reduction="sum"), n.item()),
        plain,
    ),
    "the count for each token": (
        lambda self, b, n, base: over_the_count(self, b.loss(reduction="none"), n).sum(),
        plain,
    ),
    "the count without the ranks": (
        lambda _, b, n, base: b.model(b.x, labels=b.y, num_items_in_batch=n).loss,
        plain,
    ),
    "a further term over the steps": (
        lambda self, b, n, base: base() + b.penalty() / steps(self),
        penalised,
    ),
    "a further term over the count": (
        lambda self, b, n, base: base() / 4 + over_the_count(self, b.loss(reduction="sum"), n),
        lambda b: 1.25 * b.loss(),
    ),
}


def check(cls, whole, data=None, model=None, **options):
    model, (tokens, labels) = model or tiny("llama"), data or rows(None)
    reference = copy.deepcopy(model).double()
    (loss := whole(Batch(reference, {"input_ids": tokens, "labels": labels}))).backward()
    reported, stepped, predicted = train(model, tokens, labels, cls=cls, **options)
    assert_gradients(stepped, {k: p.grad for k, p in reference.named_parameters()}, 2e-5)
    assert reported == pytest.approx(loss.item(), rel=1e-5)
    if predicted and labels is not None:
        assert predicted.metrics["test_loss"] == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize("name", EXACT)
def test_a_subclass_is_exact(ranks, name):
    def run(**settings):
        loss, whole = EXACT[name]
        # DDP allows one forward for each backward, unless no parameter can be unused.
        settings |= {"ddp_find_unused_parameters": False, "prediction_loss_only": True}
        check(subclass(loss), whole, settings=settings)

    run()
    ranks.run(run)


def test_a_batch_with_no_labels_at_all(ranks):
    loss, whole = EXACT["labels of its own"]
    ranks.run(lambda: check(subclass(loss), whole, (rows(None)[0], None), predicts=False))


def test_a_count_of_each_ranks_own(ranks):
    def run():
        cls = subclass(lambda _, b, n, base: b.loss(reduction="sum") / n)
        check(cls, plain, settings={"average_tokens_across_devices": False})

    ranks.run(run)


def test_a_subclass_that_says_it_is_scaled(ranks):
    def run():
        cls = subclass(
            lambda _, b, n, base: b.loss(reduction="sum") * 4 / 77, loss_is_scaled_for_ga=True
        )
        check(cls, lambda b: b.loss(reduction="sum") / 77, predicts=False)

    ranks.run(run)


def test_the_options_reach_a_subclass(ranks):
    def run():
        weight, cls = torch.rand(CLASSES), subclass(EXACT["a mean"][0])
        options = {"class_weight": weight, "label_smoothing_factor": 0.1}
        check(cls, lambda b: b.loss(weight=weight.double(), label_smoothing=0.1), **options)

    ranks.run(run)


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("uses_count", [False, True])
def test_a_compute_loss_func(ranks, uses_count, fuse):
    def function(outputs, labels, num_items_in_batch):
        if uses_count:
            return next_token(outputs.logits, labels, reduction="sum") / num_items_in_batch
        return next_token(outputs.logits, labels)

    def run():
        options = {"compute_loss_func": function, "fuse": fuse}
        check(Trainer, plain, settings={"prediction_loss_only": fuse}, **options)

    ranks.run(run)


def test_a_training_step_of_ones_own(ranks):
    class Stepping(Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            for _ in range(2):
                loss = (
                    self.compute_loss(model.train(), inputs) / self.args.gradient_accumulation_steps
                )
                self.accelerator.backward(loss / 2)
            return loss.detach()

    class Bypassing(Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            self.compute_loss(model, inputs).backward()

    def run():
        check(Stepping, plain)
        with pytest.raises(RuntimeError, match=r"has not called self\.accelerator\.backward"):
            check(Bypassing, plain)

    ranks.run(run)


@pytest.mark.parametrize("wraps", [False, True])
def test_a_training_step_that_is_assigned(wraps):
    calls = []

    def make(*args, **options):
        trainer = Trainer(*args, **options)
        inner = trainer.training_step if wraps else super(Trainer, trainer).training_step
        trainer.training_step = lambda *args: calls.append(1) or inner(*args)
        return trainer

    check(make, plain)
    assert calls


def other_labels(b):
    return next_token(b.model(b.x).logits, b.made())


RAISES = {
    "cannot tell what the loss is a mean over": lambda _, b, n, base: b.loss(reduction="sum"),
    "cannot tell what the loss is a mean": lambda _, b, n, base: b.loss().sqrt(),
    "cannot tell what the loss is": lambda _, b, n, base: (x := base()) * (1 - (-x).exp()) ** 2,
    "may be a copy of the accumulation steps": lambda _, b, n, base: base() + b.penalty() / 3,
    "may be a count or a constant": lambda _, b, n, base: b.loss(reduction="sum") / 77,
    "not in proportion": lambda _, b, n, base: base() + other_labels(b),
    "others are not": lambda self, b, n, base: (
        over_the_count(self, b.loss(reduction="sum"), n) + b.penalty()
    ),
    "has read num_items_in_batch": lambda _, b, n, base: b.loss() * (b.mask().sum() / float(n) + 1),
    "has read gradient_accumulation_steps": lambda self, b, n, base: (
        b.loss(reduction="none").sum() / (b.mask().sum() * steps(self) + 0.5)
    ),
    "already scaled for the step": lambda self, b, n, base: (
        base(labels=b.fewer()) + b.penalty() / steps(self)
    ),
}


@pytest.mark.parametrize("message", RAISES)
def test_what_cannot_be_made_exact_raises_on_every_rank(ranks, message):
    def run():
        settings = {"ddp_find_unused_parameters": False}
        with pytest.raises(ValueError, match=message):
            check(subclass(RAISES[message]), plain, predicts=False, settings=settings)

    ranks.run(run)


def test_steps_with_clipping_and_a_short_last_window_follow_one_process(ranks):
    def run():
        model, (tokens, labels) = tiny("llama"), [x[:19] for x in rows(None)]
        reference, (loss, whole) = copy.deepcopy(model).double(), EXACT["fewer labels"]
        optimizer = torch.optim.SGD(reference.parameters(), 0.5)
        for x, y in [*zip(tokens.split(16), labels.split(16), strict=True)] * 2:
            whole(Batch(reference, {"input_ids": x, "labels": y})).backward()
            torch.nn.utils.clip_grad_norm_(reference.parameters(), 2)
            optimizer.step(), optimizer.zero_grad()
        settings = {"optim": "sgd", "learning_rate": 0.5, "lr_scheduler_type": "constant"}
        settings |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
        with arguments(max_steps=4, max_grad_norm=2, **settings) as args:
            subclass(loss)(model, args, train_dataset=examples(tokens, labels)).train()
        for ours, exact in zip(model.parameters(), reference.parameters(), strict=True):
            torch.testing.assert_close(ours.double(), exact, rtol=0, atol=1e-5)

    ranks.run(run)


# Rows that accelerate repeats


def packed(examples):
    """Llama keeps them apart by their positions."""
    row = {key: torch.cat([x[key] for x in examples])[None] for key in examples[0]}
    positions = torch.arange(LENGTH).repeat(1, len(examples))
    labels = row["labels"].where(positions > 0, -100)
    return {"input_ids": row["input_ids"], "labels": labels, "position_ids": positions}


def with_a_metric(self, batch, count, base):
    assert len(self.accelerator.gather(batch.x[:, 0])) % 4 == 0
    return base(labels=batch.made())


LOADERS = {
    "plain": {},
    "split": {
        "settings": {
            "accelerator_config": {"split_batches": True},
            "per_device_train_batch_size": 8,
            "per_device_eval_batch_size": 8,
        }
    },
    "packed": {"data_collator": packed, "settings": {"prediction_loss_only": True}},
    "dispatched": {
        "as_data_set": Stream,
        "settings": {"per_device_train_batch_size": 6, "per_device_eval_batch_size": 6},
    },
    "undispatched": {
        "as_data_set": Stream,
        "settings": {"accelerator_config": {"dispatch_batches": False}},
    },
}


@pytest.mark.parametrize("loader", LOADERS)
def test_each_example_counts_once(ranks, loader):
    if "dispatched" in loader and transformers.__version__ < "5":
        pytest.skip("this Trainer takes no step on a stream that is shorter than one")

    def run():
        for size in (3, 19):
            data = [x[-size:] for x in rows(None)]
            if loader != "dispatched" or size > 4:  # it cannot fill a batch from fewer
                check(Trainer, plain, data, tiny("llama", use_cache=False), **LOADERS[loader])

    ranks.run(run)


@pytest.mark.parametrize("name", ["labels of its own", "the count"])
def test_each_example_counts_once_for_a_subclass(ranks, name):
    loss, whole = EXACT[name]
    cls = subclass(with_a_metric if name == "labels of its own" else loss)
    ranks.run(lambda: check(cls, whole, [x[-11:] for x in rows(None)]))


def test_a_rank_with_only_repeats_keeps_their_labels(ranks):
    def by_row(batch):
        return (batch.loss(reduction="none").sum(1) / batch.mask().sum(1)).mean()

    tokens = rows(None)[0][:5]
    ranks.run(check, subclass(lambda _, b, n, base: by_row(b)), by_row, (tokens, tokens))


def test_repeats_that_a_streams_workers_hide_raise(ranks):
    def run():
        settings = {"accelerator_config": {"dispatch_batches": False}, "dataloader_num_workers": 1}
        with (
            mock.patch.dict(multiprocessing.current_process()._config, daemon=False),
            # A forked worker need not import transformers again.
            mock.patch(
                "torch.multiprocessing.Process", multiprocessing.get_context("fork").Process
            ),
            pytest.raises(ValueError, match="dataloader_drop_last=True"),
        ):
            evaluate(tiny("llama"), *rows(None), 5, settings=settings, as_data_set=Stream)

    ranks.run(run)


# Evaluation


@pytest.mark.parametrize("generates", [False, True])
@pytest.mark.parametrize("ours_first", [False, True])
def test_seq2seq(ranks, ours_first, generates):
    def run():
        model = tiny("bart", "Seq2SeqLM", encoder_layers=1, encoder_attention_heads=2)
        tokens, labels = (x[:13] for x in rows(None))
        logits = copy.deepcopy(model).double()(tokens, labels=labels).logits
        bases = (Trainer, transformers.Seq2SeqTrainer)[:: 1 if ours_first else -1]
        settings = {"cls": transformers.Seq2SeqTrainingArguments, "label_smoothing_factor": 0.1}
        settings |= {"predict_with_generate": generates, "generation_max_length": 3}
        cls, metrics = type("Mine", bases, {}), (lambda _: {}) if generates else None
        found = evaluate(model, tokens, labels, 2, cls, metrics, settings)
        assert found == pytest.approx(
            per_token(logits, labels, label_smoothing=0.1).item(), rel=1e-5
        )

    ranks.run(run)


def test_a_prediction_step_of_ones_own(ranks):
    class Stepping(Trainer):
        def prediction_step(self, model, inputs, *_, **__):
            with torch.inference_mode():
                return model(**inputs).loss.detach(), None, None

    def run():
        model, data = tiny("llama"), [x[:13] for x in rows(None)]
        loss = next_token(model(data[0]).logits.double(), data[1]).item()
        assert evaluate(model, *data, 2, Stepping) == pytest.approx(loss, rel=1e-5)
        Stepping.prediction_step = lambda *_, **__: (torch.tensor(0.0), None, None)
        assert evaluate(model, *data, 2, Stepping) == 0

    ranks.run(run)


# Models with several cross entropies


def test_question_answering(ranks):
    def run():
        model, (tokens, _) = tiny("bert", "QuestionAnswering"), rows(None)
        starts, ends = torch.randint(LENGTH, (2, ROWS))
        starts[tokens[:, 0] % 3 == 0] = ends[tokens[:, 0] % 3 == 0] = 99
        labels, reference = (
            {"start_positions": starts, "end_positions": ends},
            copy.deepcopy(model).double(),
        )
        (loss := reference(tokens, **copy.deepcopy(labels)).loss).backward()
        reported, stepped, predicted = train(model, tokens, labels)
        assert_gradients(stepped, {k: p.grad for k, p in reference.named_parameters()}, 2e-5)
        assert [reported, predicted.metrics["test_loss"]] == pytest.approx(
            [loss.item()] * 2, rel=1e-5
        )

    ranks.run(run)


@pytest.mark.parametrize("predicts", [False, True])
def test_two_objectives_with_counts_of_their_own_raise(ranks, predicts):
    def run():
        tokens, labels = rows(None)
        labels = {"labels": labels, "next_sentence_label": tokens[:, 0] % 2}
        with pytest.raises(ValueError, match="not in proportion"):
            train(tiny("bert", "PreTraining"), tokens, labels, predicts=predicts)

    ranks.run(run)
