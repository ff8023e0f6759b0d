"""Liger-Kernel's layers beside our loss. Its kernels run in Triton's interpreter."""

import copy
import pickle

import numpy as np
import pytest
import torch
import transformers
import triton.language as tl
from liger_kernel.ops import rms_norm
from liger_kernel.transformers import apply_liger_kernel_to_llama
from transformers.models.llama import modeling_llama
from triton.runtime import interpreter

from shardloss.integrations.transformers import fuse_loss
from tests.support.models import assert_gradients
from tests.support.pretrained import tiny
from tests.support.trainer import next_token, rows, train

pytestmark = pytest.mark.filterwarnings("error:shardloss cannot fuse")


@pytest.fixture(autouse=True)
def _interpreted(monkeypatch):
    """The interpreter has no libdevice, and would leave a float argument a Python number."""

    def convert(x, stock=interpreter._implicit_cvt):
        if not isinstance(x, float):
            return stock(x)
        return tl.tensor(interpreter.TensorHandle(np.float32([x]), tl.float32), tl.float32)

    monkeypatch.setattr(interpreter, "_implicit_cvt", convert)
    monkeypatch.setattr(rms_norm, "rsqrt", lambda x: tl.rsqrt(x))


@pytest.fixture(autouse=True)
def _stock_llama():
    """Liger also replaces names in transformers' module."""
    stock = dict(vars(modeling_llama))
    yield
    vars(modeling_llama).update(stock)


def problem(smoothing=0.0):
    model, (tokens, labels) = tiny("llama"), rows(None)
    reference = copy.deepcopy(model).double()
    next_token(reference(tokens).logits, labels, label_smoothing=smoothing).backward()
    return model, tokens, labels, {k: p.grad for k, p in reference.named_parameters()}


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_use_liger_kernel_leaves_us_the_loss(smoothing):
    model, tokens, labels, gradients = problem(smoothing)
    settings = {"use_liger_kernel": True}
    _, stepped, _ = train(
        fuse_loss(model, strict=True), tokens, labels, smoothing, settings=settings
    )
    assert "liger" in model.model.layers[0].mlp.forward.__module__
    assert_gradients(stepped, gradients, 2e-5)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_asking_for_ligers_loss_is_reported(smoothing):
    model, tokens, labels, gradients = problem(smoothing)
    settings = {
        "use_liger_kernel": True,
        "liger_kernel_config": {"fused_linear_cross_entropy": True},
    }
    with pytest.raises(ValueError, match="Liger-Kernel computes its loss"):
        train(fuse_loss(copy.deepcopy(model), strict=True), tokens, labels, settings=settings)
    with pytest.warns(UserWarning, match="Liger-Kernel computes its loss"):
        _, stepped, _ = train(model, tokens, labels, smoothing, settings=settings)
    assert_gradients(stepped, gradients, 2e-5)


def test_the_stock_trainer_with_liger_reports_a_fused_model():
    model, tokens, labels, _ = problem()
    fuse_loss(model, strict=True)
    with pytest.raises(ValueError, match="Liger-Kernel computes its loss"):
        train(model, tokens, labels, cls=transformers.Trainer, settings={"use_liger_kernel": True})


def test_fusing_after_liger():
    model, tokens, labels, gradients = problem()
    apply_liger_kernel_to_llama(model=model)
    fuse_loss(model, strict=True)(tokens, labels=labels).loss.backward()
    assert_gradients(model, gradients, 2e-5)


def test_a_copy_is_watched_too():
    model, tokens, labels, _ = problem()
    twin = pickle.loads(pickle.dumps(fuse_loss(model, strict=True)))
    apply_liger_kernel_to_llama(model=twin, rope=False)
    with pytest.raises(ValueError, match="call fuse_loss after Liger"):
        twin(tokens, labels=labels)
    assert torch.isfinite(model(tokens, labels=labels).loss)
