"""The one suite that every backend passes. The `device` fixture picks the backend."""

import gc
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import shardloss as sl
from shardloss.kernels import dispatch
from shardloss.kernels.contract import NARROW, Coefficients, Logits, SoftTargets, Teacher
from shardloss.kernels.statistics import SUM_FOR
from tests.support.devices import current_backend, sized
from tests.support.placing import place
from tests.support.problems import OPTIONS, check_loss, problem
from tests.support.reference import assert_near, double

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
EACH_OPTION = [(), *((name,) for name in OPTIONS), OPTIONS]
# Triton has other kernels for rows with this many more columns.
narrow_and_wide = pytest.mark.parametrize("more", [0, NARROW], ids=["narrow", "wide"])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("options", EACH_OPTION, ids="+".join)
def test_each_option(device, dtype, options):
    classes = 131 + NARROW * (dtype != torch.float16)
    check_loss("cross_entropy", problem((3, classes), options, dtype=dtype, reduction="sum"))


@pytest.mark.parametrize("options", EACH_OPTION, ids="+".join)
def test_each_option_on_images(device, options):
    check_loss("cross_entropy", problem((2, 21, 3, 5), options, class_dim=1, reduction="none"))


@pytest.mark.slow_interpreted
@pytest.mark.parametrize("dtype", DTYPES, ids=str)  # so that processes can share the compiling
@settings(max_examples=16)
@given(
    shape=st.lists(st.sampled_from([1, 2, 3, 5, 17]), min_size=1, max_size=3),
    class_dim=st.integers(0, 2),
    options=st.sets(st.sampled_from(OPTIONS)),
    reduction=st.sampled_from(["mean", "sum", "none"]),
    seed=st.integers(0, 999),
)
def test_any_combination(device, shape, class_dim, options, dtype, reduction, seed):
    class_dim %= len(shape)
    shape = [n if i == class_dim else sized(n, min(n, 2)) for i, n in enumerate(shape)]
    call = problem(shape, options, class_dim=class_dim, dtype=dtype, reduction=reduction, seed=seed)
    check_loss("cross_entropy", call)


@pytest.mark.parametrize("classes", [1, 2, 15, 16, 17, NARROW, NARROW + 1, 2047, 2048, 2049, 50257])
def test_row_lengths(device, classes):
    check_loss("cross_entropy", problem((3, classes), ("weight", "label_smoothing")))
    check_loss("cross_entropy", problem((3, classes)))


VIEWS = {
    "shifted": ((3, 5, 40), lambda x: x[:, :-1]),
    "narrowed": ((6, 45), lambda x: x[:, 3:40]),
    "stepped": ((6, 80), lambda x: x[::2, ::2]),
    "transposed": ((40, 6), lambda x: x.T),
    "expanded": ((1, 40), lambda x: x.expand(4, 40)),
}
LARGE_VIEWS = {
    "long shifted rows": ((2, 4, 400_000), lambda x: x[:, :-1]),
    "many short runs": ((9, 3, 70_000), lambda x: x[:, :-1]),
    "large transposed": ((300_000, 5), lambda x: x.T),
}


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(
    "view",
    [*VIEWS, *(pytest.param(name, marks=pytest.mark.slow_interpreted) for name in LARGE_VIEWS)],
)
def test_strides(device, view, in_place):
    shape, cut = (VIEWS | LARGE_VIEWS)[view]
    shape = [sized(size, min(size, 17_000)) for size in shape]
    base = torch.randn(shape).to(device)
    before = base.clone()
    call = problem(cut(base).shape, ("ignored", "token_temperature"), reduction="none")
    call["input"] = cut(before).requires_grad_()
    sharded = {"input": cut(base).requires_grad_(), "inplace_backward": in_place}
    check_loss("cross_entropy", call, given=sharded)
    changed = base != before
    if in_place and view != "expanded":
        assert cut(changed).all()
        cut(changed).zero_()
    assert not changed.any()


@narrow_and_wide
def test_confident_tokens_keep_relative_precision(device, more):
    logits = torch.zeros(3, 100 + more, device=device)
    logits[:, 7] = torch.tensor([20.0, 30.0, 60.0])
    logits.requires_grad_()
    loss = sl.cross_entropy(logits, torch.full((3,), 7, device=device), reduction="none")
    loss.sum().backward()
    rest = (99 + more) * (-logits.detach().cpu()[:, 7].double()).exp()
    torch.testing.assert_close(loss.cpu().double(), rest.log1p(), rtol=1e-5, atol=0)
    torch.testing.assert_close(logits.grad.cpu()[:, 7].double(), -rest, rtol=1e-5, atol=0)


@pytest.mark.parametrize("offset", [-1e4, 1e4])
def test_large_offsets(device, offset):
    call = problem((4, 300), ("label_smoothing", "temperature"))
    call["input"] = (call["input"].detach() + offset).requires_grad_()
    check_loss("cross_entropy", call)


@pytest.mark.parametrize("peak", [-3e5, -77.5, 1e4, 7e5, 8e5, 1e30])
@pytest.mark.parametrize("temperature", [1.0, 1e4])
def test_bfloat16_at_large_offsets(device, peak, temperature):
    # A few steps of bfloat16 below the peak, so that classes tie with it or come close.
    logits = (peak - abs(peak) * 2**-7 * torch.randint(4, (4, 300))).bfloat16()
    logits[:, 5::7] = -math.inf
    call = {"input": logits.requires_grad_(), "target": logits.argmax(-1), "class_dim": -1}
    check_loss("cross_entropy", call | {"temperature": temperature, "reduction": "none"})


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("options", [(), ("softcap",), ("z_loss", "temperature")], ids="+".join)
def test_minus_infinity_has_no_probability(device, dtype, options):
    call = problem((4, 70 + NARROW * (dtype == torch.bfloat16)), options, dtype=dtype)
    call["target"] = torch.tensor([40, 41, 42, 69])
    with torch.no_grad():
        call["input"][:, :40] = -math.inf
    check_loss("cross_entropy", call)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("column", [0, 5, 36])
@pytest.mark.parametrize("others", [0.0, -math.inf])
def test_nan_in_a_scored_row_reaches_loss_and_gradient(device, dtype, column, others):
    logits = torch.zeros(2, 37 + NARROW * (dtype == torch.bfloat16), dtype=dtype, device=device)
    logits[1] = others
    logits[1, column] = math.nan
    logits.requires_grad_()
    loss = sl.cross_entropy(logits, torch.tensor([1, 1], device=device), reduction="none")
    loss.sum().backward()
    assert loss.isnan().tolist() == [False, True]
    assert logits.grad[0].isfinite().all()
    assert logits.grad[1].isnan().all()


@pytest.mark.parametrize("probabilities", [False, True])
@narrow_and_wide
def test_ignored_rows_and_padding_may_hold_nan(device, probabilities, more):
    options = {*OPTIONS} - {"learned"} - (set() if probabilities else {"probabilities"})
    call = problem((9, 60 + more), options)
    size = call["vocab"].size
    call["token_weight"][2] = 0
    poisoned = place(call | {"input": call["input"].detach()})
    for key in ("input", "target") if probabilities else ("input",):
        poisoned[key][2] = poisoned[key][:, size:] = math.nan
    poisoned["temperature"][2] = 0
    poisoned["input"].requires_grad_()
    check_loss("cross_entropy", call, given=poisoned)
    assert not poisoned["input"].grad[2].any()
    assert not poisoned["input"].grad[:, size:].any()


@pytest.mark.slow_interpreted
def test_half_logits_give_the_loss_of_their_float32_cast(device):
    logits = (5 * torch.randn(sized(32, 4), 64000)).bfloat16().to(device)
    target = torch.randint(64000, logits.shape[:1]).to(device)
    exact = F.cross_entropy(logits.double(), target, reduction="none").cpu()
    for cast in (logits, logits.float()):
        assert_near(sl.cross_entropy(cast, target, reduction="none"), exact, 2e-7)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_gradient_is_the_rounded_float32_gradient(device, dtype):
    half = torch.randn(4, 999).to(device, dtype).requires_grad_()
    full = half.detach().float().requires_grad_()
    for logits in (half, full):
        sl.cross_entropy(logits, torch.arange(4, device=device), reduction="sum").backward()
    assert torch.equal(half.grad, full.grad.to(dtype))


def test_fp16_loss_scale_arrives_before_rounding(device):
    logits = torch.zeros(8, 32768, dtype=torch.float16, device=device, requires_grad=True)
    target = torch.zeros(8, dtype=torch.long, device=device)
    (sl.cross_entropy(logits, target, normalizer=16384) * 2**16).backward()
    assert (logits.grad[:, 1:] == 2**-13).all()


def test_a_float64_student_tempers_a_half_teacher(device):
    student, teacher = torch.randn(2, 2100, dtype=torch.float64), torch.randn(2, 2100).bfloat16()
    loss = sl.distillation_loss(student.to(device), teacher.to(device), temperature=0.7)
    logs = [(logits.double() / 0.7).log_softmax(1) for logits in (student, teacher)]
    assert_near(loss, F.kl_div(*logs, reduction="batchmean", log_target=True), 2e-6)


def test_padding_gets_no_probability(device):
    logits = torch.full((1, 1024), -20.0, device=device)
    logits[:, 1000:] = 0
    loss = sl.cross_entropy(logits, torch.tensor([3], device=device), vocab=sl.Vocab(1000))
    assert loss.item() == pytest.approx(6.9078, abs=5e-5)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_no_tokens(device, reduction):
    check_loss("cross_entropy", problem((0, 9), ("weight",), reduction=reduction))


@pytest.mark.slow
def test_offsets_past_two_to_the_31(device):
    rows = sized(43000, 4)
    logits = torch.zeros(rows, 50257, dtype=torch.bfloat16, device=device, requires_grad=True)
    target = torch.full((rows,), 50256, device=device)
    loss = sl.cross_entropy(logits, target)
    (loss * rows).backward()
    assert loss.item() == pytest.approx(10.8249, abs=5e-5)
    expected = torch.full((3, 50257), 1 / 50257, dtype=torch.float64)
    expected[:, -1] -= 1
    assert torch.equal(logits.grad[-3:].cpu(), expected.bfloat16())


# The kernels themselves, on one shard, against the torch backend in float64.


def run(kernel, arguments, convert):
    def converted(value):
        if isinstance(value, Logits | SoftTargets | Coefficients):
            return type(value)(*map(converted, value))
        return convert(value) if torch.is_tensor(value) else value

    arguments = [converted(value) for value in arguments]
    result = kernel(*arguments, current_backend())
    return arguments[0] if result is None else result


def both(device, kernel, *arguments):
    """The kernel's result, or the `out` that it writes, and the exact one."""
    return run(kernel, arguments, lambda tensor: tensor.to(device, copy=True)), run(
        kernel, arguments, double
    )


def shard(columns, dtype=torch.float32, transformed=True, rows=3):
    """Classes from 10 on. The last three columns are padding, and some logits are -inf."""
    values = (3 * torch.randn(rows, columns)).to(dtype)
    values[:, 2::7] = -math.inf
    values[:, -3:] = math.nan
    transform = (6.0, torch.rand(rows) + 0.5) if transformed else ()
    return Logits(values, 10, columns + 7, *transform)


def norms(logits):
    exact = run(dispatch.row_stats, (logits, SoftTargets(), no_targets(logits), None, ()), double)
    return torch.stack([exact.peak, exact.rest.log1p()], 1).float()


def no_targets(logits):
    return torch.zeros(len(logits.values), 0, dtype=torch.long)


def repeating_targets(logits, count):
    """Some are of other shards and some are none. The last of a row repeats its first."""
    targets = torch.randint(-1, logits.size + 9, (len(logits.values), count))
    targets[:, :1] = targets[:, -1:] = logits.size - 1
    return targets


def soft_targets(logits):
    probs = torch.rand(logits.values.shape).masked_fill(logits.values == -math.inf, 0)
    return SoftTargets(torch.rand(logits.size) + 0.5, probs.to(logits.values.dtype), 0.9, 0.0)


# Columns, dtype, whether there is a transform, and targets a row.
SHARDS = [
    (40, torch.float32, False, 70),
    (40, torch.float16, True, 0),
    (2500, torch.float32, True, 3),
    (35001, torch.bfloat16, False, 150),
    (1100, torch.float32, False, 0),
]


@pytest.mark.parametrize(("columns", "dtype", "transformed", "picks"), SHARDS, ids=str)
def test_row_stats(device, columns, dtype, transformed, picks):
    logits = shard(columns, dtype, transformed)
    logits.values[0, [columns // 2, columns - 4, columns - 5]] = 20  # a tie
    targets, scored = repeating_targets(logits, picks), torch.tensor([True, False, True])
    logits.values[1] = math.nan
    arguments = (logits, soft_targets(logits), targets, scored, tuple(SUM_FOR))
    stats, exact = both(device, dispatch.row_stats, *arguments)
    for field, exact_field in zip(stats[:-1], exact[:-1], strict=True):
        assert_near(field, exact_field)
    assert stats.argmax.tolist() == exact.argmax.tolist()
    assert stats.argmax[0] == 10 + columns // 2


def test_row_stats_at_the_ends_of_float32(device):
    lowest, highest = torch.finfo(torch.float32).min, torch.finfo(torch.float32).max
    values = torch.full((4, 1100), -math.inf)
    values[1, 5:] = lowest  # as attention masks are made
    values[2], values[2, 1030] = lowest, 1.0
    values[3, :2] = torch.tensor([0, highest])
    logits = Logits(values, 10, 2000)
    arguments = (logits, SoftTargets(), no_targets(logits), None, tuple(SUM_FOR))
    stats, exact = both(device, dispatch.row_stats, *arguments)
    for name in ("peak", "rest", "moment", "squares"):
        assert getattr(stats, name).tolist() == getattr(exact, name).tolist()
    assert stats.argmax.tolist() == [10, 15, 1040, 11]


@pytest.mark.parametrize("columns", [0, 5, NARROW + 1])
def test_a_shard_with_no_classes(device, columns):
    logits = Logits(torch.full((2, columns), math.nan), 10, 10)
    targets, soft = torch.tensor([[3], [9]]), SoftTargets(torch.ones(10), None, 0.9, 0.01)
    stats, _ = both(device, dispatch.row_stats, logits, soft, targets, None, tuple(SUM_FOR))
    assert stats.peak.tolist() == [-math.inf] * 2
    assert not any(field.any() for field in stats[1:-1])
    ones = torch.ones(2)
    arguments = (logits, soft, targets, Coefficients(ones, ones, ones[:, None], ones, ones, ones))
    assert not both(device, dispatch.logit_grad, logits.values, *arguments)[0].any()
    pair = (logits, Teacher(logits.values, None, 0.5))
    assert not both(device, dispatch.divergence_terms, *pair, torch.ones(2, 4), None)[0].any()
    arguments = (*pair, torch.ones(2, 6))
    assert not both(device, dispatch.divergence_grad, logits.values, *arguments)[0].any()


@pytest.mark.parametrize(("columns", "dtype", "transformed", "picks"), SHARDS, ids=str)
def test_logit_grad(device, columns, dtype, transformed, picks):
    logits = shard(columns, dtype, transformed)
    targets, sparse = repeating_targets(logits, picks), torch.randn(3, picks)
    factors = torch.randn(3, 3) * torch.tensor([1, 1, 1 / columns])
    rows = Coefficients(*norms(logits).T, sparse, *factors.T)
    logits.values[1], sparse[1], factors[1] = math.nan, 0, 0
    out = torch.full_like(logits.values, math.nan)
    arguments = (logits, soft_targets(logits), targets, rows)
    gradient, exact = both(device, dispatch.logit_grad, out, *arguments)
    assert_near(gradient, exact)
    assert not gradient[1].any()


def test_many_targets_that_crowd_round_the_end_of_a_segment(device):
    logits = shard(16384 + 60, rows=2)
    targets = torch.randint(16384 - 30, 16384 + 70, (2, 200))
    rows = Coefficients(*norms(logits).T, torch.randn(2, 200))
    arguments = (logits.values, logits, SoftTargets(), targets, rows)
    assert_near(*both(device, dispatch.logit_grad, *arguments))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("stride", [2300, 2301, 2304])
def test_gradient_into_another_dtype_and_stride(device, dtype, stride):
    logits = shard(2300, rows=2)
    rows = Coefficients(*norms(logits).T, torch.ones(2, 1))
    arguments = (logits, SoftTargets(), repeating_targets(logits, 1), rows)
    full, _ = both(device, dispatch.logit_grad, torch.empty(2, 2300), *arguments)
    buffer = torch.full((2, stride), 7, dtype=dtype, device=device)
    run(dispatch.logit_grad, (buffer[:, :2300], *arguments), lambda tensor: tensor.to(device))
    assert torch.equal(buffer[:, :2300], full.to(dtype))
    assert (buffer[:, 2300:] == 7).all()


@pytest.mark.parametrize(
    ("beta", "columns", "dtype", "transformed"),
    [
        *((beta, *case[:3]) for beta in (0.0, 0.3, 1.0) for case in (SHARDS[0], SHARDS[2])),
        (0.0, *SHARDS[3][:3]),
    ],
    ids=str,
)
def test_divergence_kernels(device, beta, columns, dtype, transformed):
    student = shard(columns, dtype, transformed)
    softcap = 9.0 if transformed else None
    teacher = student._replace(values=shard(columns, torch.bfloat16).values, softcap=softcap)
    numbers = torch.cat([norms(student), norms(teacher), torch.rand(3, 2) + 0.1], 1)
    student.values[1], numbers[1, 4] = math.nan, 0
    pair = (student, Teacher(teacher.values, softcap, beta))
    scored = torch.tensor([True, False, True])
    assert_near(*both(device, dispatch.divergence_terms, *pair, numbers[:, :4], scored))
    out = torch.full_like(student.values, math.nan)
    assert_near(*both(device, dispatch.divergence_grad, out, *pair, numbers))


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_a_call_leaves_no_reference_cycle(backend):
    def step():
        with sl.use_backend(backend):
            sl.cross_entropy(torch.randn(3, 5, requires_grad=True), torch.arange(3)).backward()

    step()
    gc.collect()
    gc.disable()
    try:
        step()
        assert gc.collect() == 0
    finally:
        gc.enable()


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_asking_for_entropy_changes_no_log_probability(device, dtype):
    """A policy's ratio to its own earlier log-probabilities must be exactly 1."""
    logits = (5 * torch.randn(16, 2500)).to(device, dtype)
    target = logits.argmax(-1)  # a large log-probability would round a difference away
    with_it, without = (sl.token_stats(logits, target, entropy=x).logprob for x in (True, False))
    assert torch.equal(with_it, without)
