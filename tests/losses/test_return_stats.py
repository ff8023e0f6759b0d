"""`return_stats`: the same loss, the right statistics, and no further matmul or collective."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import shardloss as sl
from tests.support import reference
from tests.support.devices import also_on_triton
from tests.support.heads import LAYOUTS, check_head, entropy_of, head
from tests.support.problems import problem
from tests.support.ranks import mesh
from tests.support.reference import assert_near
from tests.support.steps import manual_function
from tests.support.traffic import Largest, Traffic

SHAPE = (3, 5, 11)
OPTIONS = ("weight", "token_weight", "label_smoothing", "softcap", "temperature", "z_loss")


def exact_stats(logits, target, token_weight=None, softcap=None, temperature=1.0, **_):
    z = reference.transformed(logits, softcap, temperature).detach()
    logp, has_probs = z.log_softmax(-1), target.is_floating_point()
    scored = torch.ones(z.shape[:-1], dtype=torch.bool) if has_probs else target != -100
    scored = scored if token_weight is None else scored & (token_weight != 0)
    logprob = None if has_probs else logp.gather(-1, target.clamp(min=0)[..., None])[..., 0]
    found = logprob, z.logsumexp(-1), entropy_of(logp), z.argmax(-1)
    return sl.TokenStats(*(x if x is None else x.where(scored, 0) for x in found))


def exact(logits, **call):
    return reference.cross_entropy(logits, **call), exact_stats(logits, **call)


def check(options, fused, layout=None, reduction="mean", function=sl.cross_entropy):
    call = problem(SHAPE, ("ignored", *options), reduction=reduction)
    call = head(SHAPE, fused) | {name: x for name, x in call.items() if name != "input"}
    floors = dict.fromkeys(("temperature", "token_weight"), 3.0)
    _, stats = check_head(
        functools.partial(function, return_stats=True), exact, call, layout, floors=floors
    )
    assert not any(x.requires_grad for x in stats if x is not None)


@given(
    st.sets(st.sampled_from([*OPTIONS, "probabilities", "learned", "inplace_backward"])),
    st.booleans(),
    st.sampled_from(["mean", "sum", "none"]),
)
def test_one_process(options, fused, reduction):
    check(options, fused, reduction=reduction)


@also_on_triton()
@pytest.mark.parametrize("fused", [False, True])
def test_every_option_at_once(fused):
    check((*OPTIONS, "learned"), fused)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_sharded(ranks, layout):
    ranks.run(lambda: [check(OPTIONS, fused, layout) for fused in (False, True)])


@pytest.mark.parametrize("fused", [False, True])
def test_token_loss_gives_its_function_only_what_was_asked_for(fused):
    def negative(stats):
        assert (stats.entropy, stats.argmax) == (None, None)
        return -stats.logprob

    def function(logits, target, class_dim, **options):
        return sl.token_loss(logits, target, negative, **options)

    check(("token_weight", "temperature", "learned"), fused, function=function)


def test_a_support_reads_all_logits_only_on_request():
    logits, target, support = torch.randn(3, 7), torch.arange(3), torch.tensor([[4, 5]] * 3)
    for asked in ({}, {"entropy": True}):
        options = {"support": support, **asked}
        _, stats = sl.token_loss(logits, target, lambda x: x.logprob, **options, return_stats=True)
        torch.testing.assert_close(stats, sl.token_stats(logits, target, **options))


def test_classes_in_dimension_one():
    logits, target = torch.randn(2, 5, 3), torch.randint(5, (2, 3))
    _, stats = sl.cross_entropy(logits, target, return_stats=True)
    assert torch.equal(stats.argmax, logits.argmax(1))


def test_it_costs_no_matmul_and_no_collective(ranks):
    def run():
        leaves = [torch.randn(size, requires_grad=True) for size in ((9, 4), (5, 4))]
        options, seen = {"vocab": sl.Vocab(20, mesh(4)), "workspace_bytes": 300}, []
        for on in (False, True):
            with Traffic() as traffic:
                result = sl.linear_cross_entropy(
                    *leaves, torch.arange(9), **options, return_stats=on
                )
                (result[0] if on else result).backward()
            seen.append((traffic.kinds, traffic.multiplications))
        assert seen[0] == seen[1]

    ranks.run(run)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.lm_head = nn.Linear(4, 300)

    def forward(self, hidden, target):
        return sl.cross_entropy(self.lm_head(hidden) * 2, target, return_stats=True)


def test_through_a_fused_head():
    model, hidden, target = Model(), torch.randn(40, 4), torch.randint(300, (40,))
    answer = exact(model.lm_head(hidden).double() * 2, target=target)
    with Largest() as largest:
        found = sl.fuse_head(model, strict=True, workspace_bytes=9000)(hidden, target)
        found[0].backward()
    torch.testing.assert_close(found, answer, check_dtype=False, rtol=1e-5, atol=1e-5)
    assert largest.elements < 40 * 300


@pytest.mark.parametrize("fused", [False, True])
def test_compiled(fused):
    function = torch.compile(sl.cross_entropy, fullgraph=True, backend="aot_eager")
    check(("z_loss",), fused, function=function)


def test_the_manuals_figures_are_those_of_the_whole_step(ranks):
    def run():
        add, finish = (manual_function("global-mean", x) for x in ("token_sums", "step_figures"))
        logits, target, domain = torch.randn(30, 5), torch.randint(5, (30,)), torch.arange(30) % 3
        target[torch.rand(30) < 0.3] = -100
        sums, parts = 0, torch.arange(30).tensor_split([0, 0, 1, 9, 12, 14, 25])
        for rows in parts[2 * dist.get_rank() :][:2]:
            _, stats = sl.cross_entropy(logits[rows], target[rows], return_stats=True)
            sums = sums + add(stats, target[rows], domain[rows], 3)
        accuracy, z_loss, losses = (x.float() for x in finish(sums))  # as the statistics are
        z, scored = logits.double(), target != -100
        assert_near(accuracy, (z.argmax(-1) == target)[scored].double().mean())
        assert_near(z_loss, z.logsumexp(-1)[scored].square().mean())
        each = [F.cross_entropy(z[domain == i], target[domain == i]) for i in range(3)]
        assert_near(losses, torch.stack(each))

    ranks.run(run)
