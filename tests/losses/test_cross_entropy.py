"""Behaviour in one process that does not depend on the backend."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import shardloss as sl
from tests.support.placing import place
from tests.support.problems import NLL_OPTIONS, OPTIONS, check_loss, problem


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("shape", [(5,), (4, 5), (4, 5, 3), (2, 5, 3, 2)], ids=str)
@pytest.mark.parametrize("probabilities", [False, True])
def test_torchs_arguments_mean_the_same(shape, reduction, probabilities):
    options = ("weight", "label_smoothing", "probabilities" if probabilities else "ignored")
    call = problem(shape, options, class_dim=min(1, len(shape) - 1), reduction=reduction, seed=3)
    del call["class_dim"]
    if not probabilities:
        call |= {"target": call["target"].clamp(min=0), "ignore_index": 0}
    ours, theirs = place(call), place(call)
    losses = sl.cross_entropy(**ours), F.cross_entropy(**theirs)
    torch.testing.assert_close(*losses, equal_nan=True)
    for loss in losses:
        loss.sum().backward()
    torch.testing.assert_close(ours["input"].grad, theirs["input"].grad)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("shape", [(5,), (4, 5), (2, 5, 3, 2)], ids=str)
def test_nll_loss(dtype, reduction, shape):
    for options in ((), NLL_OPTIONS):
        call = problem(
            shape, options, class_dim=min(1, len(shape) - 1), dtype=dtype, reduction=reduction
        )
        check_loss("nll_loss", call)


@pytest.mark.parametrize("loss", [sl.cross_entropy, sl.nll_loss])
def test_a_mean_over_nothing_is_nan_with_zero_gradient(loss):
    logits = torch.randn(3, 4, requires_grad=True)
    result = loss(logits, torch.full((3,), -100))
    result.backward()
    assert result.isnan()
    assert not logits.grad.any()


def test_other_targets_that_torch_takes():
    logits = torch.randn(2, 300)
    small = torch.tensor([156, 3], dtype=torch.uint8)  # 156 is -100 as a byte
    torch.testing.assert_close(
        sl.cross_entropy(logits, small), F.cross_entropy(logits, small.long())
    )
    one = torch.tensor([2])
    torch.testing.assert_close(sl.cross_entropy(logits[0], one), F.cross_entropy(logits[0], one))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(dtype):
    layer, hidden, target = torch.nn.Linear(8, 20), torch.randn(6, 8), torch.randint(20, (6,))
    results = []
    for function in (sl.cross_entropy, F.cross_entropy):
        with torch.autocast("cpu", dtype=dtype):
            loss = function(layer(hidden), target)
        results.append((loss, torch.autograd.grad(loss, layer.weight)))
    torch.testing.assert_close(*results)


def test_inputs_stay_intact():
    call = problem((6, 9), set(OPTIONS) - {"inplace_backward"})
    used = place(call)
    sl.cross_entropy(**used).backward()
    for name in ("input", "target", "weight", "token_weight", "temperature"):
        assert torch.equal(used[name], call[name])


def test_in_place_backward_reuses_the_logits_and_guards_them():
    logits, target = torch.randn(4, 6, requires_grad=True), torch.arange(4)
    loss = sl.cross_entropy(logits, target, inplace_backward=True)
    loss.backward(retain_graph=True)
    assert logits.grad.data_ptr() == logits.data_ptr()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        sl.cross_entropy(logits.tanh(), target, inplace_backward=True).backward()


def test_in_place_backward_stands_down_where_autograd_could_not_guard_it():
    logits, target = torch.randn(4, 6, requires_grad=True), torch.arange(4)
    loss = checkpoint(
        lambda x: sl.cross_entropy(x.tanh(), target, inplace_backward=True),
        logits,
        use_reentrant=False,
    )
    stock = F.cross_entropy(logits.tanh(), target)
    torch.testing.assert_close(
        torch.autograd.grad(loss, logits), torch.autograd.grad(stock, logits)
    )


@pytest.mark.parametrize("name", ["cross_entropy", "nll_loss"])
def test_a_second_backward_works_and_double_backward_raises(name):
    logits = torch.randn(4, 6, requires_grad=True)
    loss = getattr(sl, name)(logits, torch.arange(4))
    (first,) = torch.autograd.grad(loss, logits, retain_graph=True)
    (second,) = torch.autograd.grad(2 * loss, logits, retain_graph=True)
    assert torch.equal(second, 2 * first)
    with pytest.raises(RuntimeError, match="does not support double backward"):
        torch.autograd.grad(loss, logits, create_graph=True)


def test_inference_mode():
    with torch.inference_mode():
        logits, target = torch.randn(4, 6), torch.arange(4)
        loss = sl.cross_entropy(logits, target, inplace_backward=True)
        torch.testing.assert_close(loss, F.cross_entropy(logits, target))


@pytest.mark.parametrize(
    ("module", "function", "options"),
    [
        (sl.CrossEntropyLoss, sl.cross_entropy, set(OPTIONS) - {"probabilities", "learned"}),
        (sl.NLLLoss, sl.nll_loss, set(NLL_OPTIONS) - {"learned"}),
    ],
)
def test_modules(module, function, options):
    call = problem((2, 5, 9), options)
    expected = function(**call)
    inputs = call.pop("input"), call.pop("target")
    assert torch.equal(copy.deepcopy(module(**call))(*inputs), expected)
    each_step = {
        name: call.pop(name)
        for name in ("token_weight", "normalizer", "temperature")
        if name in call
    }
    assert torch.equal(module(**call)(*inputs, **each_step), expected)
    assert list(module(**call).state_dict()) == ["weight"]
