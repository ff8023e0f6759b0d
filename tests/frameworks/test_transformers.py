"""Every language model in transformers that runs at a tiny size, fused against unfused."""

import copy
import warnings

import pytest
import torch
from transformers.models.auto import modeling_auto

from shardloss.integrations.transformers import fuse_loss
from tests.frameworks.shrinking import shrunk
from tests.support.pretrained import CLASSES

# The models of each task, and how many of them must run.
TASKS = {
    "CausalLM": (modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, 120),
    "MaskedLM": (modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, 35),
    "Seq2SeqLM": (modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, 15),
}
# One scales each class, one calls log_softmax, and one reads its head's weight.
UNFUSED = {"dory", "prophetnet", "mobilebert"}


def step(model, batch):
    loss = model(**batch).loss
    loss.backward()
    return [loss.detach(), *(p.grad for p in model.parameters())]


def error(found, exact):
    assert [x is None for x in found] == [x is None for x in exact]
    floor = max(x.norm() for x in exact[1:] if x is not None) / 100
    pairs = [(x, y) for x, y in zip(found, exact, strict=True) if y is not None]
    return torch.stack([(x - y).norm() / (y.norm() + floor) for x, y in pairs]).max().item()


def unfused(name, task, batch):
    """The model, its results in float64, and its own error; or None if it fails at this size."""
    try:
        with torch.device("meta"):
            if sum(p.numel() for p in shrunk(name, task).parameters()) > 3e6:
                return None
        model = shrunk(name, task)
        exact = step(copy.deepcopy(model).double(), batch)
        own_error = error(step(copy.deepcopy(model), batch), exact)
    except Exception:
        return None
    return (model, exact, own_error) if own_error < 1e-3 else None


@pytest.mark.parametrize("task", TASKS)
def test_architectures(task, capsys):
    (names, least), tokens = TASKS[task], torch.randint(3, CLASSES, (2, 16))
    batch = {"input_ids": tokens, "labels": tokens.where(tokens % 4 > 0, -100)}
    fused, wrong = {}, {}
    for name in names:
        if (stock := unfused(name, task, batch)) is None:
            continue
        model, exact, own_error = stock
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            found = error(step(fuse_loss(model), batch), exact)
        fused[name] = not any("shardloss cannot fuse" in str(each.message) for each in seen)
        if not found <= max(2e-5, 2 * own_error):
            wrong[name] = found
    with capsys.disabled():
        print(f"\n{task}: {len(fused)} of {len(names)} ran, {sum(fused.values())} fused")
    assert not wrong
    assert {name for name in fused if not fused[name]} == UNFUSED & {*fused}
    assert len(fused) >= least
