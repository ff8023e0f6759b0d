"""`LinearLogits` in one process."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import shardloss as sl
from tests.support import reference
from tests.support.devices import also_on_triton, half_operands
from tests.support.harness import check, evaluate, expected
from tests.support.placing import place
from tests.support.problems import OPTIONS, check_loss, linear_problem
from tests.support.reference import assert_near
from tests.support.traffic import Traffic

NAME = "linear_cross_entropy"
OPERANDS = ("input", "linear_weight")


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("probabilities", [False, True])
def test_every_option_on_every_backend(device, reduction, probabilities):
    options = {*OPTIONS, "bias"} - (set() if probabilities else {"probabilities"})
    check_loss(NAME, linear_problem((2, 3, 37), options, reduction=reduction))


@pytest.fixture(params=["upcast", "narrow"])
def operands(request):
    """The second takes the GPU's route on the CPU: half operands and a float32 product."""
    with half_operands() if request.param == "narrow" else contextlib.nullcontext():
        yield


@pytest.mark.usefixtures("operands")
def test_an_infinite_loss_with_no_upstream_gradient_spoils_no_fp16_gradient():
    layer = [torch.randn(rows, 16).half().requires_grad_() for rows in (6, 50)]
    teacher = torch.randn(6, 50)
    teacher[5, 3] = -math.inf
    options = {"divergence": "reverse_kl", "reduction": "none"}
    losses = sl.distillation_loss(sl.LinearLogits(*layer), teacher, **options)
    assert losses[5] == math.inf
    exact = [x.detach().double().requires_grad_() for x in layer]
    logp = F.linear(*exact)[:5].log_softmax(-1)
    answer = (logp.exp() * (logp - teacher[:5].double().log_softmax(-1))).sum()
    gradients = torch.autograd.grad(losses[:5].sum(), layer), torch.autograd.grad(answer, exact)
    for ours, theirs in zip(*gradients, strict=True):
        assert_near(ours, theirs)


@pytest.mark.usefixtures("operands")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_half_precision_is_no_worse_than_eager(dtype, reduction):
    options = ("bias", "ignored", "weight", "label_smoothing", "token_weight")
    call = linear_problem((64, 500), options, features=32, dtype=dtype, reduction=reduction)
    call["workspace_bytes"] = 30_000
    answer, _, gradients = expected(reference.linear_cross_entropy, call)

    def errors(function):
        loss, _, found = evaluate(function, place(call))
        return [(loss - answer).norm()] + [(found[k] - g).norm() for k, g in gradients.items()]

    def eager(input, linear_weight, linear_bias, workspace_bytes, skip_ignored, **options):
        logits = F.linear(input, linear_weight, linear_bias).float()
        return reference.cross_entropy(logits, **options).float()

    for ours, theirs in zip(errors(sl.linear_cross_entropy), errors(eager), strict=True):
        assert ours <= theirs


def scaled_gradients(reduction, dtype):
    torch.manual_seed(0)
    tokens = 4096 if reduction == "mean" else 512  # a mean's unscaled gradient is then 2**-27
    hidden = (torch.randn(tokens, 4) * 0.1 + 0.3).half()
    weight = (torch.randn(32768, 4) * 0.1).half()
    operands = [operand.to(dtype).requires_grad_() for operand in (hidden, weight)]
    loss = sl.linear_cross_entropy(*operands, torch.randint(100, (tokens,)), reduction=reduction)
    return torch.autograd.grad(loss.mean() * 2**16, operands)


@pytest.fixture(scope="module", params=["mean", "none"])
def in_float32(request):
    return request.param, scaled_gradients(request.param, torch.float32)


@pytest.mark.usefixtures("operands")
def test_fp16_gradients_survive_until_the_loss_scale(in_float32):
    reduction, (full_hidden, full_weight) = in_float32
    half_hidden, half_weight = scaled_gradients(reduction, torch.float16)
    assert_near(half_hidden, full_hidden.double())
    assert_near(half_weight[100:], full_weight[100:].double())  # classes that are never a target


@also_on_triton(operands=["upcast"])
@pytest.mark.usefixtures("operands")
@pytest.mark.parametrize("bias", [(), ("bias",)])
def test_autocast(device, bias):
    call = linear_problem((9, 30), bias)
    rounded = call | {
        key: value.detach().bfloat16().requires_grad_()
        for key, value in call.items()
        if getattr(value, "requires_grad", False)
    }
    answer, _, gradients = expected(reference.linear_cross_entropy, rounded)
    autocast = torch.autocast(device, dtype=torch.bfloat16)
    loss, _, found = evaluate(autocast(sl.linear_cross_entropy), place(call))
    assert_near(loss, answer)
    for key, gradient in gradients.items():
        assert found[key].dtype == torch.float32
        assert_near(found[key], gradient, reference.TOLERANCE[torch.bfloat16])


def test_a_weight_too_large_to_convert_at_once():
    call = linear_problem((3, 5000), ("bias",), features=1024, dtype=torch.bfloat16)
    call["linear_weight"] = (call["linear_weight"].detach() / 32).requires_grad_()
    check_loss(NAME, call | {"workspace_bytes": None})


def test_grad_scaler_and_tied_weights():
    results = []
    for fused in (True, False):
        torch.manual_seed(0)
        embedding, scaler = torch.nn.Embedding(20, 8), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.SGD(embedding.parameters(), lr=1)
        hidden, target = embedding(torch.arange(7)).tanh(), torch.arange(7) + 3
        if fused:
            loss = sl.linear_cross_entropy(hidden, embedding.weight, target, workspace_bytes=400)
        else:
            loss = F.cross_entropy(F.linear(hidden, embedding.weight), target)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        results.append(embedding.weight)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("reduction", "frozen", "matmuls"),
    [
        ("mean", (), 3),
        ("sum", (), 3),
        ("none", (), 4),
        ("mean", ("linear_weight",), 2),
        ("mean", ("input",), 2),
        ("mean", OPERANDS, 1),
    ],
)
@pytest.mark.parametrize("skip", [False, None])
def test_matmul_count(reduction, frozen, matmuls, skip):
    call = linear_problem((12, 30), ("label_smoothing",), reduction=reduction, skip=skip)
    call["target"][::3] = -100
    call |= {key: call[key].detach() for key in frozen}
    with Traffic() as traffic:
        loss = sl.linear_cross_entropy(**call).sum()
        if loss.requires_grad:
            loss.backward()
    assert 0 < traffic.multiplications <= matmuls * (12 if skip is False else 8) * 30 * 6


def test_no_gradient_work_under_no_grad():
    with Traffic() as traffic, torch.no_grad():
        sl.linear_cross_entropy(**linear_problem((12, 30)))
    assert 0 < traffic.multiplications <= 12 * 30 * 6


def test_chunks_stay_within_the_workspace():
    call = linear_problem((1000, 3000), ("ignored",), workspace_bytes=2**20)
    with torch.profiler.profile(profile_memory=True) as profile:
        sl.linear_cross_entropy(**call).backward()
    assert 2**19 < max(event.self_cpu_memory_usage for event in profile.events()) <= 2**20


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_a_second_backward(reduction):
    call = linear_problem((9, 30), reduction=reduction)
    operands = [call[key] for key in OPERANDS]
    loss = sl.linear_cross_entropy(**call).sum()
    first = torch.autograd.grad(loss * 4, operands, retain_graph=True)
    with pytest.raises(RuntimeError, match="double backward"):
        torch.autograd.grad(loss, operands, create_graph=True)
    second = torch.autograd.grad(loss * 2, operands)
    torch.testing.assert_close(first, [2 * gradient for gradient in second], rtol=0, atol=0)


def test_each_token_gets_its_own_upstream_gradient():
    call = linear_problem((4, 30), reduction="none")
    loss = sl.linear_cross_entropy(**call)
    (plain,) = torch.autograd.grad(loss.sum(), call["input"], retain_graph=True)
    (scaled,) = torch.autograd.grad(loss, call["input"], torch.arange(4.0))
    torch.testing.assert_close(scaled, plain * torch.arange(4.0)[:, None])


@also_on_triton()
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    def checkpointed(input, **rest):
        function = lambda hidden: sl.linear_cross_entropy(hidden, **rest)  # noqa: E731
        return checkpoint(function, input, use_reentrant=reentrant)

    check_loss(NAME, linear_problem((9, 30), ("bias", "ignored")), function=checkpointed)


@also_on_triton(reduction=["mean"])
@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_nan_in_ignored_tokens_and_padding(skip, reduction):
    call = linear_problem((9, 30), ("bias", "padding"), skip=skip, reduction=reduction)
    call["target"][4] = -100
    poisoned = place(call)
    with torch.no_grad():
        poisoned["input"][4] = poisoned["linear_weight"][20:] = math.nan
    check_loss(NAME, call, given=poisoned)


@also_on_triton(skip=[False])
@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize("tokens", [0, 5])
def test_nothing_scored(skip, tokens):
    call = linear_problem((tokens, 30), ("bias",), skip=skip)
    call["target"].fill_(-100)
    check_loss(NAME, call)


def test_strided_operands():
    call = linear_problem((3, 4, 30))
    strided = place(call)
    strided["input"] = F.pad(call["input"].detach(), (0, 0, 0, 1))[:, :-1].requires_grad_()
    strided["linear_weight"] = call["linear_weight"].detach().T.contiguous().T.requires_grad_()
    check_loss(NAME, call, given=strided)


@pytest.mark.skipif(not hasattr(F, NAME), reason="torch added it in 2.13")
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("probabilities", [False, True])
@pytest.mark.parametrize(("batch", "space"), [((), ()), ((4,), ()), ((4,), (3,)), ((4,), (3, 2))])
def test_whatever_torchs_function_takes(batch, space, probabilities, reduction):
    call = {
        "input": torch.randn(*batch, 6).requires_grad_(),
        "linear_weight": torch.randn(5, *space, 6).requires_grad_(),
        "linear_bias": torch.randn(5, *space).requires_grad_(),
        "target": torch.randint(1, 5, (*batch, *space)),
        "weight": torch.rand(5),
        "label_smoothing": 0.2,
        "reduction": reduction,
    }
    if probabilities:
        call["target"] = torch.rand(*batch, 5, *space).requires_grad_()
    given = {"options": torch.nn.LinearCrossEntropyOptions()}
    check(sl.linear_cross_entropy, F.linear_cross_entropy, call, given=given)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"linear_weight": torch.zeros(30, 5)}, ValueError, r"shape \(30, 5\) and hidden \(9, 6\)"),
        ({"linear_weight": torch.zeros(30, 6).double()}, TypeError, "must share a dtype"),
        ({"linear_weight": None}, TypeError, "linear weight must be a Tensor"),
        ({"linear_bias": torch.zeros(29)}, ValueError, r"bias has shape \(29,\)"),
        ({"hidden_grad": "sum"}, ValueError, "hidden_grad must be one of"),
        ({"workspace_bytes": 0}, ValueError, "workspace_bytes must be at least 1"),
        ({"skip_ignored": "yes"}, TypeError, "skip_ignored must be a bool"),
        ({"class_dim": 0}, ValueError, "classes of LinearLogits come last"),
        ({"target": torch.full((9,), 30)}, ValueError, "target 30 is out of range"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        sl.linear_cross_entropy(**linear_problem((9, 30)) | change)
