import math

import pytest
import torch
import torch.distributed as dist

import shardloss as sl
from shardloss.kernels.token_contract import HEADER_SIZE
from tests.support import reference
from tests.support.devices import also_on_triton
from tests.support.heads import LAYOUTS, check_head, computed, described, head, weighted
from tests.support.placing import TEACHER
from tests.support.ranks import mesh
from tests.support.reference import assert_near
from tests.support.traffic import Traffic

DIVERGENCES = ["forward_kl", "reverse_kl", "jsd"]


def choice(divergence):
    return {"divergence": divergence} | ({"beta": 0.3} if divergence == "jsd" else {})


def exact_divergence(student, teacher, divergence, beta=0.3):
    logp, logq = student.log_softmax(-1), teacher.detach().log_softmax(-1)
    p, q = logp.exp(), logq.exp()
    if divergence != "jsd":
        return (
            weighted(q, logq - logp) if divergence == "forward_kl" else weighted(p, logp - logq)
        ).sum(-1)
    logm = (beta * q + (1 - beta) * p).clamp(min=1e-300).log()
    return (beta * weighted(q, logq - logm) + (1 - beta) * weighted(p, logp - logm)).sum(-1)


@pytest.mark.parametrize("divergence", DIVERGENCES)
@pytest.mark.parametrize(
    ("fused", "reduction", "plain", "dtype"),
    [
        ((False, False), "mean", True, torch.bfloat16),
        ((False, False), "none", False, torch.float32),
        ((False, True), "sum", False, torch.float32),
        ((True, False), "none", False, torch.float32),
        ((True, True), "mean", False, torch.float32),
    ],
)
def test_every_backend(device, divergence, fused, reduction, plain, dtype):
    call = head((2, 3, 37), fused[0], dtype) | head((2, 3, 37), fused[1], dtype, 8, TEACHER)
    if not plain:
        call["token_weight"] = torch.rand(2, 3) * (torch.rand(2, 3) < 0.7)
        call["token_weight"][0, 0] = 1
        call |= {"temperature": torch.rand(2, 3) + 1, "softcap": 4.0, "teacher_softcap": 6.0}

    def ours(student, **call):
        options = {**choice(divergence), "reduction": reduction}
        return sl.distillation_loss(student, described(call, TEACHER), **call, **options)

    def exact(student, softcap=None, teacher_softcap=None, temperature=1.0, **call):
        student = reference.transformed(student, softcap, temperature)
        teacher = reference.transformed(computed(call, TEACHER), teacher_softcap, temperature)
        losses = exact_divergence(student, teacher, divergence)
        weights = call.get("token_weight", torch.ones_like(losses))
        return reference.reduced(losses * weights, weights, reduction)

    check_head(ours, exact, call)


@also_on_triton(divergence=["jsd"])
@pytest.mark.parametrize("divergence", DIVERGENCES)
def test_class_shards(ranks, divergence):
    def ours(student, teacher, vocab):
        return sl.distillation_loss(student, teacher, **choice(divergence), vocab=vocab)

    def exact(student, teacher):
        return exact_divergence(student, teacher, divergence).mean()

    call = head((3, 37), False) | head((3, 37), False, names=TEACHER)
    ranks.run(lambda: check_head(ours, exact, call, "plain shards").item())


def test_the_gradient_is_not_scaled_by_the_rank_count(ranks):
    def run():
        group = mesh(2).get_group()
        student = torch.zeros(1, 2, requires_grad=True)
        teacher = torch.tensor([[0.5, 0.25, 0.125, 0.125]]).log().chunk(2, 1)[group.rank()]
        loss = sl.distillation_loss(student, teacher, vocab=sl.Vocab(4, group))
        loss.backward()
        return [loss.item(), *student.grad[0].tolist()]

    first, second = ranks.run(run)[:2]
    assert first + second == pytest.approx([0.1733, -1 / 4, 0, 0.1733, 1 / 8, 1 / 8], abs=5e-5)


@pytest.mark.parametrize("divergence", DIVERGENCES)
def test_minus_infinity_padding_and_ignored_nan(device, divergence):
    student, teacher = torch.randn(2, 3, 24)
    student[:, :3] = teacher[:, :3] = -math.inf
    (student if divergence == "reverse_kl" else teacher)[:, 5] = -math.inf
    exact = student[:2, :20].double().requires_grad_()
    answer = exact_divergence(exact, teacher[:2, :20].double(), divergence).mean()
    answer.backward()
    student[2] = teacher[2] = student[:, 20:] = teacher[:, 20:] = math.nan
    student = student.to(device).requires_grad_()
    options = {"token_weight": torch.tensor([1, 1, 0], device=device), "vocab": sl.Vocab(20)}
    loss = sl.distillation_loss(student, teacher.to(device), **choice(divergence), **options)
    loss.backward()
    assert_near(loss, answer)
    assert_near(student.grad, torch.nn.functional.pad(exact.grad, (0, 4, 0, 1)))


@pytest.mark.parametrize("divergence", DIVERGENCES)
@pytest.mark.parametrize("side", [0, 1])
def test_a_scored_nan_reaches_the_loss(device, divergence, side):
    pair = torch.randn(2, 1, 20).to(device)
    pair[side, 0, 7] = math.nan
    assert sl.distillation_loss(*pair, divergence=divergence).isnan()


@pytest.mark.parametrize("fused", [False, True])
def test_a_teacher_from_inference_mode(fused):
    call = head((3, 7), False)
    with torch.inference_mode():
        hidden, weight = torch.randn(3, 2), torch.randn(7, 2)
        logits = hidden @ weight.T
    teacher = sl.LinearLogits(hidden, weight) if fused else logits
    check_head(
        lambda student: sl.distillation_loss(student, teacher),
        lambda student: exact_divergence(student, logits.double(), "forward_kl").mean(),
        call,
    )


@pytest.mark.parametrize("divergence", DIVERGENCES)
@pytest.mark.parametrize(
    "dtypes", [(torch.float64, torch.bfloat16), (torch.float32, torch.float64)], ids=str
)
def test_the_teacher_is_read_in_the_students_precision(divergence, dtypes):
    student = torch.randn(3, 7, dtype=dtypes[0], requires_grad=True)
    teacher = torch.randn(3, 7, dtype=dtypes[1]) + (1e5 if dtypes[1] == torch.float64 else 0)
    check_head(
        lambda student: sl.distillation_loss(student, teacher, **choice(divergence)),
        lambda x: exact_divergence(x, teacher.to(dtypes[0]).double(), divergence).mean(),
        {"input": student},
    )


def test_four_matmuls():
    student, teacher = (described(head((3, 5, 11), True, features=n)) for n in (5, 8))
    with Traffic() as traffic:
        sl.distillation_loss(student, teacher).backward()
    assert 0 < traffic.multiplications <= 3 * 5 * 11 * (3 * 5 + 8)


def check_top_k(fused, renormalize, layout=None):
    call = head((2, 4, 1024), fused)
    logprobs, indices = (3 * torch.randn(2, 4, 1024)).log_softmax(-1).topk(4)
    logprobs[0, 0, 3], weights = -math.inf, torch.rand(2, 4)
    weights[1, 1] = 0
    dense = torch.full((2, 4, 1024), -math.inf).scatter(-1, indices, logprobs).double()
    indices[0, 0, 3] = indices[1, 1] = -1  # never read

    def ours(student, indices, logprobs, **options):
        choice = {"renormalize_teacher": renormalize[0], "renormalize_student": renormalize[1]}
        teacher = sl.TopK(indices, logprobs, **choice)
        with Traffic() as traffic:
            result = sl.distillation_loss(student, teacher, temperature=2, **options)
        most = (HEADER_SIZE + 8 * 7) * (2 if layout == "classes twice" else 1)
        assert all(sent.elements <= most for sent in traffic.sent)
        return result

    def exact(student, token_weight, **_):
        z = student / 2
        z = z.masked_fill(dense == -math.inf, -math.inf) if renormalize[1] else z
        if renormalize[0]:
            losses = exact_divergence(z, dense / 2, "forward_kl")
        else:
            losses = weighted(dense.exp(), dense - z.log_softmax(-1)).sum(-1)
        return (losses * token_weight).sum() / token_weight.sum()

    call |= {"indices": indices, "logprobs": logprobs, "token_weight": weights}
    check_head(ours, exact, call, layout)


@pytest.mark.parametrize("renormalize", [(True, False), (False, False), (True, True)])
def test_top_k(device, renormalize):
    check_top_k(False, renormalize)


@also_on_triton(layout=["plain shards"], fused=[True])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_top_k_sharded(ranks, fused, layout):
    ranks.run(lambda: [check_top_k(fused, (True, student), layout) for student in (False, True)])


def _top_k(*indices):
    return sl.TopK(torch.tensor([indices]), torch.zeros(1, len(indices)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"teacher": torch.zeros(1, 5)}, r"teacher has shape \(1, 5\)"),
        ({"teacher": sl.LinearLogits(torch.zeros(1, 2), torch.zeros(5, 2))}, r"shape \(1, 5\)"),
        ({"teacher": _top_k(0, 4)}, "TopK index 4 is out of range for 4"),
        ({"teacher": _top_k(2, 1, 2)}, "TopK index 2 is repeated"),
        ({"teacher": _top_k(0), "divergence": "jsd"}, "serves only divergence='forward_kl'"),
        ({"divergence": "kl"}, "divergence must be one of"),
        ({"divergence": "jsd", "beta": 1}, "JSD is always zero"),
        ({"temperature": -1}, "temperature must be positive"),
        ({"temperature": torch.ones((), requires_grad=True)}, "temperature requires grad"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        sl.distillation_loss(
            **{"student": torch.zeros(1, 4), "teacher": torch.zeros(1, 4)} | options
        )


@pytest.mark.parametrize("fused", [(False, False), (False, True), (True, True)])
def test_a_mismatched_teacher_shard_raises_on_every_rank(ranks, fused):
    def logits(width, fused):
        if fused:
            return sl.LinearLogits(torch.zeros(9, 2), torch.zeros(width, 2), workspace_bytes=200)
        return torch.zeros(9, width)

    def run():
        teacher = logits(3 if dist.get_rank() == 1 else 2, fused[1])
        with pytest.raises(ValueError, match="shape"):
            sl.distillation_loss(logits(2, fused[0]), teacher, vocab=sl.Vocab(8, mesh(4)))

    ranks.run(run)


def test_a_misshapen_temperature_beside_a_cached_teacher_raises_on_every_rank(ranks):
    def run():
        hidden = torch.ones(2, 3, 4, requires_grad=True)
        layer = sl.LinearLogits(hidden, torch.ones(2, 4), workspace_bytes=100)
        teacher = sl.TopK(torch.ones(2, 3, 1, dtype=torch.long), torch.zeros(2, 3, 1))
        odd = dist.get_rank() == 1
        temperature = torch.ones((2, 3, 1) if odd else (2, 3))
        options = {"temperature": temperature, "vocab": sl.Vocab(8, dist.group.WORLD)}
        with pytest.raises(ValueError, match="temperature has shape" if odd else "another rank"):
            sl.distillation_loss(layer, teacher, **options)

    ranks.run(run)


@pytest.mark.parametrize(
    ("teacher", "usual"),
    [("stored", "forward_kl"), ("stored", "jsd"), ("fused", "jsd"), ("cached", "forward_kl")],
)
def test_a_bad_option_on_one_rank_raises_on_all(ranks, teacher, usual):
    def layer():
        hidden = torch.ones(9, 4, requires_grad=True)
        return sl.LinearLogits(hidden, torch.ones(2, 4), workspace_bytes=200)

    def run():
        odd = dist.get_rank() == 1
        student, other = {
            "stored": (torch.zeros(9, 2), torch.zeros(9, 2)),
            "fused": (layer(), layer()),
            "cached": (layer(), sl.TopK(torch.ones(9, 1, dtype=torch.long), torch.zeros(9, 1))),
        }[teacher]
        mistakes = {
            "divergence must be": {"divergence": "kl"},
            "beta": {"beta": 2},
            "always zero": {"divergence": "jsd", "beta": 1},
            "temperature": {"temperature": -1},
        }
        if teacher == "cached":
            mistakes["serves only"] = {"divergence": "reverse_kl"}
        options = {"divergence": usual, "vocab": sl.Vocab(8, dist.group.WORLD)}
        for message, mistake in mistakes.items():
            with pytest.raises(ValueError, match=message if odd else "rank"):
                sl.distillation_loss(student, other, **options | (mistake if odd else {}))
        assert sl.distillation_loss(student, other, **options).isfinite()

    ranks.run(run)
