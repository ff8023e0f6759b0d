"""A half-precision layer as a GPU runs it: every schedule, every backend and each matmul."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F

import shardloss as sl
from shardloss.linear.plan import GRAD_IN_FORWARD, RECOMPUTE, SAVE_LOGITS
from tests.support import reference
from tests.support.devices import current_device, half_operands, only_on_triton
from tests.support.harness import check, evaluate, expected
from tests.support.heads import entropy_of
from tests.support.placing import ClassShards, place
from tests.support.problems import OPTIONS, check_loss
from tests.support.ranks import mesh
from tests.support.schedules import STRATEGIES, scheduled, schedules

NAME = "linear_cross_entropy"
# A learned option's gradient is float32, so it would be judged as if nothing were rounded.
MOST = {*OPTIONS, "bias"} - {"probabilities", "learned", "padding"}


each_route = pytest.mark.parametrize(
    ("device", "route"),
    [("torch", "library"), ("numba", "library"), ("triton", "library"), ("triton", "own")],
    indirect=True,
)


@pytest.fixture
def route(request, device):
    """Gives a block for the calls, which use a library's matmul or Triton's own."""
    own = request.param == "own"

    @contextlib.contextmanager
    def block():
        backend = sl.use_backend("triton_matmul") if own else contextlib.nullcontext()
        with half_operands(), backend, schedules() as made:
            yield made
        assert {schedule.own_matmul for schedule in made} == {own}

    return block


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    ("options", "dtype"), [((), torch.bfloat16), (MOST, torch.float16)], ids=["plain", "options"]
)
@each_route
def test_each_schedule(device, route, strategy, options, dtype):
    with route() as made:
        check_loss(NAME, scheduled(strategy, (2, 3, 301), options, dtype=dtype, skip=False, seed=3))
    for schedule in made:
        assert (schedule.strategy, schedule.count > 1) == (strategy, strategy == GRAD_IN_FORWARD)
        assert schedule.block < schedule.columns


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_probability_targets(device, strategy):
    options = MOST | {"probabilities"}
    with half_operands(), schedules() as made:
        check_loss(NAME, scheduled(strategy, (4, 301), options, skip=True, seed=3))
    assert made[0].strategy == strategy


@pytest.mark.parametrize("stored", ["student", "teacher", "probabilities"])
def test_a_layer_that_drops_its_padding_beside_strided_rows_that_keep_theirs(device, stored):
    def ours(input, linear_weight, rows):
        layer = sl.LinearLogits(input, linear_weight, skip_ignored=False)
        rows, vocab = rows.T.contiguous().T, sl.Vocab(5)
        if stored == "probabilities":
            return sl.cross_entropy(layer, rows, vocab=vocab)
        pair = (rows, layer) if stored == "student" else (layer, rows)
        return sl.distillation_loss(*pair, vocab=vocab)

    def exact(input, linear_weight, rows):
        layer, rows = F.linear(input, linear_weight[:5]), rows[:, :5]
        if stored == "probabilities":
            return F.cross_entropy(layer, rows)
        pair = (rows, layer) if stored == "student" else (layer, rows)
        return F.kl_div(pair[0].log_softmax(1), pair[1].softmax(1), reduction="batchmean")

    shapes = {"input": (3, 4), "linear_weight": (45, 4), "rows": (3, 45)}
    call = {name: torch.rand(shape).half() for name, shape in shapes.items()}
    for name in ["rows"] if stored == "student" else ["input", "linear_weight"]:
        call[name].requires_grad_()
    with half_operands():
        check(ours, exact, call)


@pytest.mark.parametrize("strategy", STRATEGIES)
@each_route
def test_nan_in_ignored_tokens_and_in_padding_that_is_multiplied(device, route, strategy):
    call = scheduled(strategy, (5, 392), ("bias", "padding"), skip=strategy == SAVE_LOGITS)
    call["target"][3] = -100
    poisoned = place(call)
    with torch.no_grad():
        poisoned["input"][3] = math.nan
        poisoned["linear_weight"][261:] = poisoned["linear_bias"][261:] = math.nan
    with route() as made:
        check_loss(NAME, call, given=poisoned)
    assert (made[0].strategy, made[0].columns) == (strategy, 264)


@pytest.mark.parametrize("summed", [False, True])
@each_route
def test_statistics_of_many_targets_with_masked_tiles(device, route, summed):
    call = scheduled(SAVE_LOGITS if summed else RECOMPUTE, (3, 400), ("bias",))
    call = {key: call[key] for key in ("input", "linear_weight", "linear_bias", "workspace_bytes")}
    call["target"] = torch.randint(256, 400, (3, 34))
    call["target"][:, -1] = call["target"][:, 0]
    with torch.no_grad():
        call["linear_bias"][:256] = -math.inf
        call["linear_weight"][399] = call["linear_weight"][300] = 2 * call["input"][0]  # a tie
        call["linear_bias"][399] = call["linear_bias"][300]

    def maths(stats):
        return stats.logprob.mean(-1) + stats.entropy + 0.1 * stats.logsumexp

    def ours(input, linear_weight, linear_bias, workspace_bytes, target):
        layer = sl.LinearLogits(input, linear_weight, linear_bias, workspace_bytes=workspace_bytes)
        if summed:
            return sl.token_loss(layer, target, maths, entropy=True, temperature=2.0)
        stats = sl.token_stats(layer, target, entropy=True, argmax=True, temperature=2.0)
        return maths(stats), stats.argmax

    def exact(input, linear_weight, linear_bias, workspace_bytes, target):
        z = F.linear(input, linear_weight, linear_bias)[:, 256:] / 2
        logp = z.log_softmax(-1)
        stats = sl.TokenStats(logp.gather(1, target - 256), z.logsumexp(-1), entropy_of(logp), None)
        return maths(stats).mean() if summed else (maths(stats), z.argmax(-1) + 256)

    with route() as made:
        check(ours, exact, call)
    assert made[0].strategy == (SAVE_LOGITS if summed else RECOMPUTE)


@pytest.mark.parametrize("strategy", STRATEGIES)
@each_route
def test_confident_tokens_at_a_large_offset_keep_relative_precision(device, route, strategy):
    call = scheduled(strategy, (4, 301), ("bias",), features=8)
    call["target"] = torch.tensor([5, 130, 299, 300])
    with torch.no_grad():
        call["input"].copy_(torch.eye(4, 8) * 4 + 0.1 * call["input"])
        call["linear_weight"][call["target"]] = torch.eye(4, 8).bfloat16() * 8
        call["linear_weight"][:, :4].mul_(torch.where(call["linear_weight"][:, :4] == 8, 1, 0.1))
        call["linear_bias"].fill_(-96)

    def exact(input, linear_weight, linear_bias, target, reduction, **_):
        losses = reference.tiny_losses(F.linear(input, linear_weight, linear_bias), target)
        return reference.reduced(losses, torch.ones(4), reduction)

    answer, _, gradients = expected(exact, call)
    with route():
        loss, _, found = evaluate(sl.linear_cross_entropy, place(call))
    assert answer.max() < 1e-9
    reference.assert_near(loss, answer, 1e-4)  # a float32 logit near 96 is only so precise
    for key, gradient in gradients.items():
        # Packed, a logit 32 below its tile's peak is off by up to 2**-7.
        reference.assert_near(found[key], gradient, 2**-7)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("softcap", [30.0, 4.0])
@each_route
def test_each_class_keeps_the_slope_of_the_softcap(device, route, strategy, softcap):
    """Smoothing sends every class a gradient, however unlikely. Each is judged by its own size."""
    call = scheduled(strategy, (2, 301), ("label_smoothing",), features=2) | {"softcap": softcap}
    with torch.no_grad():
        call["input"].copy_(torch.eye(2))
        call["linear_weight"][:, 0] = torch.linspace(-7, 7, 301)[torch.randperm(301)] * softcap
        call["linear_weight"][:, 1] = torch.linspace(-7, 0.5, 301)[torch.randperm(301)] * softcap
    call["target"] = call["linear_weight"].argmin(0)
    exact = expected(reference.linear_cross_entropy, call)
    with route():
        found = evaluate(sl.linear_cross_entropy, place(call)).gradients["linear_weight"]
    z = (call["linear_weight"].detach().double() / softcap).tanh()
    terms = (z * softcap).softmax(0) + 0.1 / 301  # which cancel in the gradient
    terms[call["target"], [0, 1]] += 0.9
    error = (found.cpu() - exact.gradients["linear_weight"]).abs()
    # Two roundings to bf16, one of the logit, and float32's in the slope.
    assert (error <= terms * exact.upstream[0] * (2**-6 * (1 - z * z) + 2**-21)).all()


@pytest.mark.parametrize("sign", [1, -1])
@each_route
def test_a_saturated_logit_beside_an_ordinary_one(device, route, sign):
    weight = (torch.tensor([[20.0], [-200.0]]) * sign).bfloat16().requires_grad_()
    call = {"input": torch.ones(1, 1).bfloat16(), "linear_weight": weight, "softcap": 30.0}
    call["target"] = weight.argmin(0)
    exact = expected(reference.linear_cross_entropy, call).gradients["linear_weight"]
    with route():
        found = evaluate(sl.linear_cross_entropy, place(call)).gradients["linear_weight"]
    # The slope is 6.5e-6, and float32 knows a tanh near 1 only to 1e-7.
    torch.testing.assert_close(found.cpu().double(), exact, rtol=2**-7, atol=2**-22)


@pytest.mark.parametrize("strategy", [SAVE_LOGITS, RECOMPUTE])
@each_route
def test_a_second_backward_gives_the_same_bits(device, route, strategy):
    call = place(scheduled(strategy, (3, 301), ("bias",)))
    operands = [call[key] for key in ("input", "linear_weight", "linear_bias")]
    with route():
        loss = sl.linear_cross_entropy(**call).sum()
        kept = [torch.autograd.grad(loss, operands, retain_graph=True) for _ in range(2)]
        last = torch.autograd.grad(loss, operands)  # may overwrite the logits, in one block
    assert all(map(torch.equal, *kept))
    for mine, other in zip(last, kept[0], strict=True):
        reference.assert_near(mine, other.cpu().double())


@only_on_triton
@pytest.mark.parametrize("features", [5, 136])
def test_its_own_matmul_over_several_tiles_with_strided_operands(device, features):
    call = scheduled(SAVE_LOGITS, (130, 131), features=features)
    call["input"] = (call["input"].detach() / features**0.5).requires_grad_()
    strided = place(call, arrange={"linear_weight": lambda x: x.T.contiguous().T})
    with sl.use_backend("triton_matmul"), torch.no_grad():
        loss = sl.linear_cross_entropy(**strided | {"reduction": "none"})
    exact = expected(reference.linear_cross_entropy, call | {"reduction": "none"}).result
    reference.assert_near(loss, exact)


@only_on_triton
@pytest.mark.parametrize("backend", ["triton", "triton_matmul"])
def test_uneven_and_empty_class_shards(device, ranks, backend):
    def ours(input, linear_weight, target, vocab):
        return sl.token_stats(sl.LinearLogits(input, linear_weight), target, vocab=vocab).logprob

    def exact(input, linear_weight, target):
        logp = F.linear(input, linear_weight).log_softmax(-1)
        return logp.gather(1, target.clamp(min=0)) * (target >= 0)

    def run():
        group = mesh(4).get_group()
        layout = ClassShards(group, [(300, 221), (0, 300), (0, 0), (521, 2)][group.rank()])
        for strategy in STRATEGIES:
            call = scheduled(strategy, (2, 523), ("bias", "label_smoothing"), shards=4)
            with sl.use_backend(backend), schedules() as made:
                loss = check_loss(NAME, call, layout)
            assert (made[0].strategy, loss.device.type) == (strategy, current_device())
        call = {key: call[key] for key in ("input", "linear_weight")}
        call["target"] = torch.tensor([[522, 0, -100, 300, 299, 0], [428, 427, 5, 521, 428, 130]])
        with sl.use_backend(backend):
            check(ours, exact, call, layout)

    ranks.run(run)
