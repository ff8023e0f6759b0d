"""A MoE model's balance loss in the Trainer, against one float64 process on the whole batch."""

import copy
from unittest import mock

import pytest
import torch

from tests.support.models import assert_gradients
from tests.support.reference import assert_near

pytest.importorskip("transformers")
pytest.importorskip("accelerate")

from shardloss.integrations.transformers import Trainer
from tests.support.pretrained import tiny
from tests.support.trainer import LENGTH, ROWS, needs_version_5, next_token, rows, train


def problem(count=ROWS, **options):
    """With padding. Rank 0's first micro-batch has no label, but its tokens are routed."""
    model, (tokens, labels) = tiny("mixtral", **options), rows(None)
    mask = torch.arange(LENGTH) < torch.randint(2, LENGTH + 1, (ROWS, 1))
    fields = {"labels": labels.where(mask, -100), "attention_mask": mask.long()}
    return model, tokens[:count], {name: x[:count] for name, x in fields.items()}


def whole_batch(model, tokens, fields, label_smoothing_factor=0.0):
    reference = copy.deepcopy(model).double()
    outputs = reference(tokens, attention_mask=fields["attention_mask"])
    loss = next_token(outputs.logits, fields["labels"], label_smoothing=label_smoothing_factor)
    (loss := loss + 0.5 * outputs.aux_loss).backward()
    return loss, {name: x.grad for name, x in reference.named_parameters()}


def step(model, tokens, fields, **options):
    settings = {"label_names": ["labels"], "ddp_find_unused_parameters": True}
    return train(model, tokens, fields, predicts=False, settings=settings, **options)[:2]


@pytest.mark.parametrize(
    "options",
    [{}, {"parts": 1}, {"count": ROWS - 3}, pytest.param({"fsdp": True}, marks=needs_version_5)],
    ids=str,
)
def test_the_step_has_the_whole_batchs_balance_loss(ranks, options):
    def run():
        model, tokens, fields = problem(options.pop("count", ROWS))
        model.config.keys_to_ignore_at_inference = ["past_key_values", "router_logits", "aux_loss"]
        loss, gradients = whole_batch(model, tokens, fields)
        reported, stepped = step(model, tokens, fields, **options)
        assert_near(torch.tensor(reported), loss)
        assert_gradients(stepped, gradients, 2e-5)

    ranks.run(run)


def test_with_label_smoothing():
    given, options = problem(), {"label_smoothing_factor": 0.1}
    _, gradients = whole_batch(*given, **options)
    assert_gradients(step(*given, **options)[1], gradients, 2e-5)


def test_a_subclass_that_adds_the_loss_itself():
    class Mine(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            outputs = model(**inputs)
            return next_token(outputs.logits, labels) + 0.5 * outputs.aux_loss

    given = problem()
    _, gradients = whole_batch(*given)
    assert_gradients(step(*given, cls=Mine)[1], gradients, 2e-5)


def forwards(model):
    """For each one: whether it had gradients, and its output."""
    seen = []
    model.model.norm.register_forward_hook(
        lambda _, args, output: seen.append((torch.is_grad_enabled(), output.detach()))
    )
    return seen


def test_both_forwards_have_the_same_dropout():
    model, *data = problem(attention_dropout=0.5)
    seen = forwards(model)
    step(model, *data)
    ahead, trained = ([x for has_gradients, x in seen if has_gradients == on] for on in (0, 1))
    torch.testing.assert_close(ahead, trained)
    assert len(ahead) == 3


@pytest.mark.parametrize("config", [{"output_router_logits": False}, {"router_aux_loss_coef": 0.0}])
def test_no_further_forward_unless_the_loss_was_asked_for(config):
    model, *data = problem(**config)
    seen = forwards(model)
    step(model, *data)
    assert {has_gradients for has_gradients, _ in seen} == {True}


def test_each_micro_batchs_own_loss():
    model, tokens, _ = problem()
    reference, seen = copy.deepcopy(model).double(), forwards(model)
    for part in tokens.chunk(3):
        (reference(part, labels=part).loss / 3).backward()
    _, stepped = step(model, tokens, {"labels": tokens}, balance_loss="micro_batch")
    assert_gradients(stepped, {k: p.grad for k, p in reference.named_parameters()}, 2e-5)
    assert {has_gradients for has_gradients, _ in seen} == {True}


@pytest.mark.parametrize(
    ("config", "change", "message"),
    [
        ({}, lambda x: {"input_ids": x["input_ids"] * 0}, "other inputs or labels"),
        ({}, lambda x: {"labels": x["input_ids"]}, "other inputs or labels"),
        ({"output_router_logits": False}, lambda x: {"output_router_logits": True}, "too late"),
    ],
)
def test_a_load_that_could_not_be_counted_ahead_raises(config, change, message):
    class Mine(Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            return super().compute_loss(model, {**inputs, **change(inputs)}, *args, **kwargs)

    with pytest.raises(ValueError, match=f'{message}.*balance_loss="micro_batch"'):
        step(*problem(**config), cls=Mine)


def test_a_balance_loss_of_another_kind_raises():
    model, *data = problem()

    def other(gate_logits, num_experts, top_k, attention_mask):
        return gate_logits[0].square().mean()

    replaced = mock.patch(f"{type(model).__module__}.load_balancing_loss_func", other)
    with replaced, pytest.raises(ValueError, match="of another kind"):
        step(model, *data)
