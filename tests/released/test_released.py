"""What a release stored still opens, and what it took is still taken. `write.py` made the files."""

import copy
import json
import pathlib
import pickle
import pkgutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

import shardloss as sl
from tests.released.write import TARGET, TOKENS, parameters
from tests.support.reference import assert_near

RELEASES = [pathlib.Path(__file__).with_name(name) for name in ("ef56150", "78ab49b")]
SIGNATURES = {x.name: json.loads((x / "signatures.json").read_text()) for x in RELEASES}


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def load(request):
    return lambda name: torch.load(request.param / f"{name}.pt", weights_only=False)


@pytest.mark.parametrize(("release", "name"), [(x, y) for x in SIGNATURES for y in SIGNATURES[x]])
def test_a_signature_has_only_gained_optional_arguments(release, name):
    for package in ("transformers", "torchtitan"):
        if package in name:
            pytest.importorskip(package)
    found = pkgutil.resolve_name(f"shardloss.{name}")
    if found.__module__.startswith("transformers."):  # an override that passed its arguments on
        return
    released, now = SIGNATURES[release][name], parameters(found)
    assert [each for each in now if each in released] == released
    positional = [each for each in released if each[1] != "KEYWORD_ONLY"]
    assert [each for each in now if each[1] != "KEYWORD_ONLY"][: len(positional)] == positional
    assert all(each[2] is not None for each in now if each not in released)


@pytest.mark.parametrize("name", ["CrossEntropyLoss", "NLLLoss", "GlobalMean", "DeferredMean"])
def test_a_loss_module_gives_what_it_gave(load, name):
    module, logits, (expected_loss, expected_gradient) = load(name)
    loss = module(logits.requires_grad_(), TARGET)
    assert_near(loss, expected_loss.double())
    assert_near(*torch.autograd.grad(loss, logits), expected_gradient.double())


@pytest.mark.parametrize("name", ["GlobalMean", "DeferredMean"])
def test_a_stored_mean_finishes_its_step_and_can_be_stored_again(load, name):
    module, logits, (loss, _) = load(name)
    module(logits.requires_grad_(), TARGET).backward()
    mean = pickle.loads(pickle.dumps(module)).normalizer
    if name == "DeferredMean":
        mean.scale_gradients([logits])
    assert_near(mean.value(), loss.double() / (3 if name == "DeferredMean" else 1))


def test_arguments_and_results(load):
    vocab, layer, top, stats = load("arguments")
    assert vocab == sl.Vocab(5)
    assert (type(layer), type(top), type(stats)) == (sl.LinearLogits, sl.TopK, sl.TokenStats)
    assert (layer.workspace_bytes, top.renormalize_student) == (99, True)
    torch.testing.assert_close(sl.token_stats(layer, TARGET, entropy=True, vocab=vocab), stats)


def test_statistics_that_were_stored_as_attributes():
    layer, stats = torch.load(RELEASES[1] / "statistics.pt", weights_only=False)
    expected = sl.token_stats(layer, TARGET, log_sum_squares=True, mean_logit=True)
    assert isinstance(stats, sl.TokenStats)
    copies = pickle.loads(pickle.dumps(stats)), tree_map_only(torch.Tensor, torch.clone, stats)
    for found in (stats, stats._replace(), *copies):
        torch.testing.assert_close(found._asdict(), expected._asdict())
        torch.testing.assert_close(found.mean_logit, expected.mean_logit)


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


def test_a_model_after_fuse_head(load):
    model = load("fuse_head")
    check_fused(model, lambda: model(TOKENS, loss_fn=lambda x: F.cross_entropy(x, TARGET)))


def test_a_model_after_fuse_loss(load):
    pytest.importorskip("transformers")
    model = load("fuse_loss")
    check_fused(model, lambda: model(TOKENS, labels=TARGET))


def test_a_pickle_opens_before_shardloss_is_imported():
    program = "import sys, torch; torch.load(sys.argv[1], weights_only=False)"
    subprocess.run([sys.executable, "-c", program, RELEASES[0] / "fuse_head.pt"], check=True)
