"""Ranks of one vocab group that disagree all raise, and those that agree never do."""

import contextlib
import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard

import shardloss as sl
from shardloss.kernels import torch_tokens
from shardloss.kernels.token_contract import Consistency, Header
from tests.support import reference
from tests.support.devices import current_backend, half_operands, on_backend, sized
from tests.support.harness import expected
from tests.support.heads import described, head
from tests.support.placing import TEACHER, ClassShards, OnMesh, place
from tests.support.problems import check_loss, linear_problem, problem
from tests.support.ranks import mesh
from tests.support.reference import assert_near
from tests.support.schedules import STRATEGIES, scheduled

t = torch.tensor
CLASSES = 5  # so that of four shards, one is short and one empty
TARGET, PER_TOKEN, WEIGHT = t([2, 0, -100, 1]), t([1.0, 2, 3, 4]), torch.arange(1.0, 6)
SETS = t([[1, 4], [3, -1], [0, 1], [2, 3]])
LOGQ, LEARNED = -SETS.abs().float(), t(0.7, requires_grad=True)


def _distil(student, target, teacher, **options):
    return sl.distillation_loss(student, teacher, **options)


def _distil_top_k(student, target, indices=SETS % 5, logq=LOGQ, renormalize=False, **options):
    teacher = sl.TopK(indices, logq, renormalize_student=renormalize)
    return sl.distillation_loss(student, teacher, **options)


def _stats(logits, target, **options):
    return sl.token_stats(logits, target, **options).logprob


def _top_k(logits, target, k=2, **options):
    return sl.top_k(logits, k, **options).logprobs


def _token_loss(logits, target, **options):
    return sl.token_loss(logits, target, lambda stats: -stats.logprob, **options)


def _differ(name, usual, odd, loss=sl.cross_entropy, message=None, **both):
    return loss, both | {name: usual}, both | {name: odd}, message or f"{name}.* differs"


# The loss, the options of most ranks and of one, and the error.
DISAGREEMENTS = [
    _differ("temperature", 1.0, 2.0),
    _differ("target", t([2, 0, 1, 1]), t([0, 1, 1, 1])),
    _differ("target", TARGET, t([2, -100, 0, 1])),  # the same, once ignored tokens are skipped
    _differ("temperature", PER_TOKEN, PER_TOKEN.flip(0)),
    _differ("weight", WEIGHT, WEIGHT.roll(1)),
    _differ("reduction", "mean", "none"),
    _differ("support", SETS, t([[2, 3], [3, -1], [0, 1], [2, 3]]), _stats, "support does"),
    _differ("beta", 0.5, 0.25, _distil, divergence="jsd"),
    _differ("target", TARGET, t([0, 2, -100, 1])),
    _differ("temperature", t(0.7), t(0.7001)),
    _differ("temperature", 1.0, 2.0, _top_k),
    _differ("label_smoothing", 0.1, 0.2),
    _differ("softcap", None, 30.0),
    _differ("z_loss", 0.0, 1e-4),
    _differ("z_loss", 1e-4, 2e-4),
    _differ("weight", None, WEIGHT),
    _differ("reduction", "mean", "sum"),
    _differ("normalizer", None, 7),
    _differ("normalizer", t(7), t(8)),
    _differ("token_weight", PER_TOKEN, PER_TOKEN.flip(0)),
    _differ("token_weight", PER_TOKEN, PER_TOKEN - 1, _distil),
    _differ("ignore_index", -100, 1, message="ignore_index", target=TARGET.clamp(min=0)),
    _differ("divergence", "forward_kl", "reverse_kl", _distil),
    _differ("teacher_softcap", 5.0, 6.0, _distil),
    _differ("indices", SETS % 5, SETS.flip(1) % 5, _distil_top_k, "target differs"),
    _differ("renormalize", False, True, _distil_top_k, "TopK is renormalised"),
    _differ("support", SETS, SETS.flip(0), _token_loss, "support does"),
    _differ("support", SETS, None, _stats, "support does"),
    _differ("skip_ignored", False, True, _stats, "skip_ignored"),
    (_stats, {"entropy": True}, {"argmax": True}, "different statistics"),
    _differ("logq", LOGQ, LOGQ.flip(1), _distil_top_k, "TopK logprobs differ"),
    _differ("temperature", t(0.7), LEARNED, message="temperature gets a gradient on only some"),
    _differ("temperature", LEARNED, 0.7, _stats, "temperature gets a gradient on only some"),
    _differ("k", 2, 3, _top_k),
]
# Options that differ in form, or only where they have no effect.
AGREEMENTS = [
    (sl.cross_entropy, {"temperature": 0.7}, {"temperature": t(0.7)}),
    (sl.cross_entropy, {"weight": WEIGHT / 3}, {"weight": (WEIGHT / 3).nextafter(WEIGHT)}),
    (_stats, {"support": SETS}, {"support": SETS.flip(1).int()}),
    (sl.cross_entropy, {"temperature": PER_TOKEN}, {"temperature": t([1, 2, torch.nan, 4])}),
    (sl.cross_entropy, {}, {"temperature": t(1), "weight": torch.ones(CLASSES).double()}),
    (sl.cross_entropy, {}, {"target": t([2, 0, -1, 1]).int(), "ignore_index": -1}),
    (sl.cross_entropy, {"normalizer": 7}, {"normalizer": t([7.0])}),
    (_distil, {"beta": 0.5}, {"beta": 0}),
    (_distil_top_k, {}, {"logq": LOGQ - 1}),
]


def _call(loss, fused, options, group):
    """The result of `loss` on this rank's class shard, or with no `group` on all classes."""
    torch.manual_seed(0)
    call = head((4, CLASSES), fused) | {"target": TARGET} | options
    if loss is _distil:
        call |= head((4, CLASSES), False, names=TEACHER)
    call = place(call, group and ClassShards(group))
    return loss(described(call, workspace_bytes=100), **call)


def _is_odd():
    return dist.get_rank() == 1


@pytest.mark.parametrize("fused", [False, True])
def test_a_disagreement_raises_on_all(ranks, device, fused):
    cases = DISAGREEMENTS[: sized(None, 8)]

    def run():
        for loss, usual, odd, message in cases:
            with pytest.raises(ValueError, match=message):
                _call(loss, fused, odd if _is_odd() else usual, mesh(4))

    if device != "cpu":
        pytest.skip("a GPU asserts on the device, and is of no use afterwards")
    if current_backend() == "numba":  # compiled here, or each rank would compile the same kernels
        for loss, usual, _, _ in cases:
            _call(loss, fused, usual, None)
    ranks.run(run)


@pytest.mark.parametrize("fused", [False, True])
def test_a_difference_with_no_effect_is_no_error(ranks, device, fused):
    def run():
        for loss, usual, odd in AGREEMENTS[: sized(None, 4)]:
            # The odd rank also has other kernels, which must write the same header.
            with on_backend("torch") if _is_odd() and device == "cpu" else contextlib.nullcontext():
                found = _call(loss, fused, odd if _is_odd() else usual, mesh(4))
            torch.testing.assert_close(found, _call(loss, fused, usual, None))

    ranks.run(run)


def test_nll_loss(ranks):
    def run():
        with pytest.raises(ValueError, match="weight differs"):
            _call(sl.nll_loss, False, {"weight": WEIGHT + _is_odd()}, mesh(4))

    ranks.run(run)


def _no_grad(call):
    with torch.set_grad_enabled(not _is_odd()):
        return sl.linear_cross_entropy(**call)


def _detached(call):
    return sl.linear_cross_entropy(
        **call | {"input": call["input"].detach()} if _is_odd() else call
    )


def _partial(call):
    return sl.linear_cross_entropy(**call, hidden_grad="partial" if _is_odd() else "reduce")


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("options", [(), ("z_loss",)])
def test_a_hidden_gradient_on_only_some_ranks(ranks, strategy, options):
    def run():
        call = place(scheduled(strategy, (9, 1100), options, shards=4), ClassShards(mesh(4)))
        for loss in (_no_grad, _detached, _partial):
            with half_operands(), pytest.raises(ValueError, match="the gradient of hidden"):
                loss(call)

    ranks.run(run)


def test_a_support_or_gathered_hidden_states_under_no_grad_on_one_rank(ranks):
    def run():
        with torch.set_grad_enabled(not _is_odd()), pytest.raises(ValueError, match="no_grad"):
            _call(_stats, True, {"support": SETS}, mesh(4))
        layout = OnMesh(mesh(4), [Shard(0)], {"linear_weight": [Shard(0)]})
        with pytest.raises(ValueError, match="no_grad"):
            _no_grad(place(linear_problem((8, 40)), layout))

    ranks.run(run)


@pytest.mark.parametrize("fused", [False, True])
def test_a_rank_may_want_no_gradient_if_none_waits_for_it(ranks, fused):
    def run():
        name, key = (
            ("linear_cross_entropy", "linear_weight") if fused else ("cross_entropy", "input")
        )
        call = (linear_problem if fused else problem)((9, 11), ("ignored",))
        call["input"].requires_grad_(not fused)
        loss, _, gradients = expected(getattr(reference, name), call, lambda *_: torch.ones(()))
        placed = place(call, ClassShards(mesh(4)))
        with torch.set_grad_enabled(not _is_odd()):
            found = getattr(sl, name)(**placed)
        assert_near(found, loss)
        if not _is_odd():
            found.backward()
            assert_near(placed[key].grad, ClassShards(mesh(4)).cut(call, gradients)[0][key])

    ranks.run(run)


def test_other_token_shards_hear_of_it(ranks):
    def run():
        layout = OnMesh(
            mesh(2, 2), [Shard(0), Replicate()], {"linear_weight": [Replicate(), Shard(0)]}
        )
        call = linear_problem((9, 11), workspace_bytes=200)
        with pytest.raises(ValueError, match="the gradient of hidden"):
            _no_grad(place(call, layout))
        check_loss("linear_cross_entropy", call, layout)  # the ranks are still in step

    ranks.run(run)


@pytest.mark.parametrize("fused", [False, True])
def test_compiled(ranks, fused):
    def run():
        torch.compiler.reset()
        name, group = "linear_cross_entropy" if fused else "cross_entropy", mesh(2).get_group()
        if dist.get_rank() >= 2:  # compiling costs each rank seconds
            return
        loss = torch.compile(getattr(sl, name), backend="aot_eager", fullgraph=True)
        call = (linear_problem if fused else problem)((9, 12), ("weight", "token_temperature"))
        for step in range(1, 4):
            call |= {"z_loss": step / 8, "normalizer": 5 + step}
            with torch.compiler.set_stance("fail_on_recompile" if step == 3 else "default"):
                check_loss(name, call, ClassShards(group), function=loss)
        for option in ("z_loss", "normalizer", "weight", "temperature", "target"):
            other = call[option].flip(0) if option == "target" else call[option] * 2
            with pytest.raises(ValueError, match=f"{option} differs"):
                loss(**place(call | ({option: other} if _is_odd() else {}), ClassShards(group)))
        if fused:
            with pytest.raises(ValueError, match="no_grad"), torch.set_grad_enabled(not _is_odd()):
                loss(**place(call, ClassShards(group)))

    ranks.run(run)


def _header(name, tensor):
    header = Header(None, 0, 0, 0, Consistency(**{name: tensor}))
    return torch_tokens.write_message([torch.zeros(0)], 0, header)


def test_no_two_small_batches_share_a_checksum():
    batches = [x for n in range(1, 6) for x in itertools.product(range(-1, 4), repeat=n)]
    batches = [*map(t, batches), *[torch.zeros(n, 0).long() for n in range(1, 6)]]
    assert len({_header("targets", batch)[7].item() for batch in batches}) == len(batches)


def test_one_weight_among_many_shows_and_rounding_does_not():
    weight, header = torch.rand(128256) + 0.5, functools.partial(_header, "weight")

    def differs(other):
        return torch_tokens.read_headers(torch.stack([header(weight), header(other)]), None)[0]

    assert not differs(weight.nextafter(2 * weight))
    assert not differs(weight.nextafter(torch.randn_like(weight) * 9))
    for place_ in torch.randint(len(weight), (20,)):
        assert differs(weight.index_fill(0, place_, 0))
