"""The one suite that every backend passes. The `device` fixture picks the backend."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import shardloss as sl
from tests.support.problems import OPTIONS, check_whole, compare, problem
from tests.support.reference import assert_near

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("options", [(), *((name,) for name in OPTIONS), OPTIONS], ids="+".join)
def test_each_option(device, dtype, options):
    check_whole("cross_entropy", problem((5, 131), options, dtype=dtype, reduction="sum"), device)


@given(
    shape=st.lists(st.sampled_from([1, 2, 3, 5, 17]), min_size=1, max_size=3),
    class_dim=st.integers(0, 2),
    options=st.sets(st.sampled_from(OPTIONS)),
    dtype=st.sampled_from(DTYPES),
    reduction=st.sampled_from(["mean", "sum", "none"]),
    seed=st.integers(0, 999),
)
def test_any_combination(device, shape, class_dim, options, dtype, reduction, seed):
    class_dim %= len(shape)
    call = problem(shape, options, class_dim=class_dim, dtype=dtype, reduction=reduction, seed=seed)
    check_whole("cross_entropy", call, device)


@pytest.mark.parametrize("classes", [1, 15, 16, 17, 2047, 2048, 2049, 50257])
def test_row_lengths(device, classes):
    check_whole("cross_entropy", problem((3, classes), ("weight", "label_smoothing")), device)
    check_whole("cross_entropy", problem((3, classes)), device)


VIEWS = {
    "shifted": ((3, 5, 40), lambda x: x[:, :-1]),
    "narrowed": ((6, 45), lambda x: x[:, 3:40]),
    "stepped": ((6, 80), lambda x: x[::2, ::2]),
    "transposed": ((40, 6), lambda x: x.T),
    "expanded": ((1, 40), lambda x: x.expand(4, 40)),
    "long shifted rows": ((2, 4, 400_000), lambda x: x[:, :-1]),
    "many short runs": ((9, 3, 70_000), lambda x: x[:, :-1]),
    "large transposed": ((300_000, 5), lambda x: x.T),
}


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("view", VIEWS)
def test_strides(device, view, in_place):
    shape, cut = VIEWS[view]
    base = torch.randn(shape, device=device)
    before = base.clone()
    call = problem(cut(base).shape, ("ignored", "token_temperature"), reduction="none")
    call["input"] = cut(before).requires_grad_()
    sharded = {
        key: value.to(device) if torch.is_tensor(value) else value for key, value in call.items()
    }
    sharded |= {"input": cut(base).requires_grad_(), "inplace_backward": in_place}
    compare("cross_entropy", call, sharded)
    changed = base != before
    if in_place and view != "expanded":
        assert cut(changed).all()
        cut(changed).zero_()
    assert not changed.any()


def test_confident_tokens_keep_relative_precision(device):
    logits = torch.zeros(3, 100, device=device)
    logits[:, 7] = torch.tensor([20.0, 30.0, 60.0])
    logits.requires_grad_()
    loss = sl.cross_entropy(logits, torch.full((3,), 7, device=device), reduction="none")
    loss.sum().backward()
    rest = 99 * (-logits.detach().cpu()[:, 7].double()).exp()
    torch.testing.assert_close(loss.cpu().double(), rest.log1p(), rtol=1e-5, atol=0)
    torch.testing.assert_close(logits.grad.cpu()[:, 7].double(), -rest, rtol=1e-5, atol=0)


@pytest.mark.parametrize("offset", [-1e4, 1e4])
def test_large_offsets(device, offset):
    call = problem((4, 300), ("label_smoothing", "temperature"))
    call["input"] = (call["input"].detach() + offset).requires_grad_()
    check_whole("cross_entropy", call, device)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("options", [(), ("softcap",), ("z_loss", "temperature")], ids="+".join)
def test_minus_infinity_has_no_probability(device, dtype, options):
    call = problem((4, 70), options, dtype=dtype)
    call["target"] = torch.tensor([40, 41, 42, 69])
    with torch.no_grad():
        call["input"][:, :40] = -math.inf
    check_whole("cross_entropy", call, device)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("column", [0, 5, 36])
@pytest.mark.parametrize("others", [0.0, -math.inf])
def test_nan_in_a_scored_row_reaches_loss_and_gradient(device, dtype, column, others):
    logits = torch.zeros(2, 37, dtype=dtype, device=device)
    logits[1] = others
    logits[1, column] = math.nan
    logits.requires_grad_()
    loss = sl.cross_entropy(logits, torch.tensor([1, 1], device=device), reduction="none")
    loss.sum().backward()
    assert loss.isnan().tolist() == [False, True]
    assert logits.grad[0].isfinite().all()
    assert logits.grad[1].isnan().all()


@pytest.mark.parametrize("probabilities", [False, True])
def test_ignored_rows_and_padding_may_hold_nan(device, probabilities):
    options = {*OPTIONS} - {"learned"} - (set() if probabilities else {"probabilities"})
    call = problem((9, 60), options)
    call["token_weight"][2] = 0
    poisoned = {
        key: value.detach().clone().to(device) if torch.is_tensor(value) else value
        for key, value in call.items()
    }
    for key in ("input", "target") if probabilities else ("input",):
        poisoned[key][2] = poisoned[key][:, 40:] = math.nan
    poisoned["temperature"][2] = 0
    poisoned["input"].requires_grad_()
    compare("cross_entropy", call, poisoned)
    assert not poisoned["input"].grad[2].any()
    assert not poisoned["input"].grad[:, 40:].any()


def test_half_logits_give_the_loss_of_their_float32_cast(device):
    logits = (5 * torch.randn(32, 64000)).bfloat16().to(device)
    target = torch.randint(64000, (32,), device=device)
    exact = F.cross_entropy(logits.double(), target, reduction="none").cpu()
    for cast in (logits, logits.float()):
        assert_near(sl.cross_entropy(cast, target, reduction="none"), exact, 2e-7)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_gradient_is_the_rounded_float32_gradient(device, dtype):
    half = torch.randn(4, 999, device=device).to(dtype).requires_grad_()
    full = half.detach().float().requires_grad_()
    for logits in (half, full):
        sl.cross_entropy(logits, torch.arange(4, device=device), reduction="sum").backward()
    assert torch.equal(half.grad, full.grad.to(dtype))


def test_fp16_loss_scale_arrives_before_rounding(device):
    logits = torch.zeros(8, 32768, dtype=torch.float16, device=device, requires_grad=True)
    target = torch.zeros(8, dtype=torch.long, device=device)
    (sl.cross_entropy(logits, target, normalizer=16384) * 2**16).backward()
    assert (logits.grad[:, 1:] == 2**-13).all()


def test_padding_gets_no_probability(device):
    logits = torch.full((1, 1024), -20.0, device=device)
    logits[:, 1000:] = 0
    loss = sl.cross_entropy(logits, torch.tensor([3], device=device), vocab=sl.Vocab(1000))
    assert loss.item() == pytest.approx(6.9078, abs=5e-5)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_no_tokens(device, reduction):
    check_whole("cross_entropy", problem((0, 9), ("weight",), reduction=reduction), device)


@pytest.mark.slow
def test_offsets_past_two_to_the_31(device):
    logits = torch.zeros(43000, 50257, dtype=torch.bfloat16, device=device, requires_grad=True)
    target = torch.full((43000,), 50256, device=device)
    loss = sl.cross_entropy(logits, target)
    (loss * 43000).backward()
    assert loss.item() == pytest.approx(10.8249, abs=5e-5)
    expected = torch.full((3, 50257), 1 / 50257, dtype=torch.float64)
    expected[:, -1] -= 1
    assert torch.equal(logits.grad[-3:].cpu(), expected.bfloat16())
