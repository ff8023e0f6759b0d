"""What a release stored still opens, and what it took is still taken. `write.py` made the files."""

import copy
import json
import pathlib
import pkgutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import shardloss as sl
from tests.released.write import TARGET, TOKENS, parameters
from tests.support.reference import assert_near

RELEASE = pathlib.Path(__file__).with_name("ef56150")
SIGNATURES = json.loads((RELEASE / "signatures.json").read_text())


def load(name):
    return torch.load(RELEASE / f"{name}.pt", weights_only=False)


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_signature_has_only_gained_optional_arguments(name):
    for package in ("transformers", "torchtitan"):
        if package in name:
            pytest.importorskip(package)
    released, now = SIGNATURES[name], parameters(pkgutil.resolve_name(f"shardloss.{name}"))
    assert [each for each in now if each in released] == released
    positional = [each for each in released if each[1] != "KEYWORD_ONLY"]
    assert [each for each in now if each[1] != "KEYWORD_ONLY"][: len(positional)] == positional
    assert all(each[2] is not None for each in now if each not in released)


@pytest.mark.parametrize("name", ["CrossEntropyLoss", "NLLLoss", "GlobalMean", "DeferredMean"])
def test_a_loss_module_gives_what_it_gave(name):
    module, logits, (expected_loss, expected_gradient) = load(name)
    loss = module(logits.requires_grad_(), TARGET)
    assert_near(loss, expected_loss.double())
    assert_near(*torch.autograd.grad(loss, logits), expected_gradient.double())


def test_arguments_and_results():
    vocab, layer, top, stats = load("arguments")
    assert vocab == sl.Vocab(5)
    assert (type(layer), type(top), type(stats)) == (sl.LinearLogits, sl.TopK, sl.TokenStats)
    assert (layer.workspace_bytes, top.renormalize_student) == (99, True)
    torch.testing.assert_close(sl.token_stats(layer, TARGET, entropy=True, vocab=vocab), stats)


def check_fused(model, run):
    """`run` gives the loss. The model is strict, so a head that was not fused would raise."""
    reference = sl.unfuse_head(copy.deepcopy(model)).double()
    expected, loss = F.cross_entropy(reference(TOKENS), TARGET), run()
    (expected + loss).backward()
    assert_near(loss, expected)
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert_near(ours.grad, theirs.grad)
    assert list(model.state_dict()) == list(reference.state_dict())
    with pytest.raises(ValueError, match="cannot fuse"):
        model(TOKENS, loss_fn=lambda logits: logits.logsumexp(-1).sum())


def test_a_model_after_fuse_head():
    model = load("fuse_head")
    check_fused(model, lambda: model(TOKENS, loss_fn=lambda x: F.cross_entropy(x, TARGET)))


def test_a_model_after_fuse_loss():
    pytest.importorskip("transformers")
    model = load("fuse_loss")
    check_fused(model, lambda: model(TOKENS, labels=TARGET))


def test_a_pickle_opens_before_shardloss_is_imported():
    program = "import sys, torch; torch.load(sys.argv[1], weights_only=False)"
    subprocess.run([sys.executable, "-c", program, RELEASE / "fuse_head.pt"], check=True)
