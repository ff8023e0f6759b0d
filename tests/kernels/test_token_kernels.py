"""Triton's per-token kernels, against the same functions in plain torch and float64."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves, tree_map_only

from shardloss.kernels import backends, torch_tokens
from shardloss.kernels.statistics import SUM_FOR, RowStats, Softmax, SoftmaxState, StatGrads, Stats
from shardloss.kernels.token_contract import HEADER_SIZE, SHARD_FAULTS, Consistency, Header
from tests.support.devices import INTERPRETED, only_on_triton
from tests.support.reference import assert_near, double

pytestmark = only_on_triton
TOKENS = [0, 5, 2100]  # the last takes several programs


def agreed(device, function, *arguments):
    """The kernel's results, which must be those of the torch backend."""
    placed = tree_map_only(torch.Tensor, lambda x: x.to(device), arguments)
    found = getattr(backends.load("triton"), function)(*placed)
    wide = tree_map_only(torch.dtype, lambda _: torch.float64, arguments)
    exact = getattr(torch_tokens, function)(*tree_map_only(torch.Tensor, double, wide))
    for mine, theirs in zip(tree_leaves(found), tree_leaves(exact), strict=True):
        if theirs is None:
            assert mine is None
        elif mine.dtype == torch.float32:
            assert_near(mine, theirs)
        else:
            assert torch.equal(mine.cpu(), theirs)
    return found


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("bad", [None, -5, 2**40])
def test_validate_targets(device, tokens, masked, bad):
    indices = torch.randint(9, (2, tokens)).T  # strided
    allowed = torch.rand(tokens, 1).expand(-1, 2) < 0.7 if masked else None
    if bad and tokens:
        indices[-2:] = torch.tensor([[3, bad], [99, 1]])
    results = agreed(
        device, "validate_targets", indices, allowed, None if masked else 3, 9, 6, torch.float32
    )
    if not masked:
        assert results[-1].tolist() == ([1, 6, bad, 9] if bad and tokens else [0] * 4)


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("picks", [0, 3])
def test_write_message(device, tokens, picks):
    targets = torch.randint(-1, 2**33, (tokens, picks))
    values = [torch.randn(tokens), torch.randn(tokens, picks), torch.randint(2**40, (tokens,))]
    record = torch.tensor([1.0, 5, 77, 9], dtype=torch.float64) if picks else None
    numbers = Consistency(*[slot / 4 for slot in range(len(Consistency._fields))])
    for compared in (numbers._replace(targets=targets), None):
        agreed(device, "write_message", values, picks * 500, Header(record, 30, 20, 45, compared))


@pytest.mark.parametrize("tokens", TOKENS)
def test_tensors_in_a_header(device, tokens):
    tensors = [torch.zeros(tokens, dtype=torch.int64), torch.randn(2, tokens).T, 0.1]
    tensors += [torch.tensor(7), torch.rand(tokens).bfloat16(), torch.tensor(0.3)]
    on_device = tree_map_only(torch.Tensor, lambda x: x.to(device), tensors[:-1]) + tensors[-1:]
    found, exact = (
        kernels.write_message([x[0]], 0, Header(None, 0, 1, 1, Consistency(*x)))
        for kernels, x in ((backends.load("triton"), on_device), (torch_tokens, tensors))
    )
    torch.testing.assert_close(found.cpu(), exact, rtol=2**-24, atol=0)
    assert found[7] == exact[7]


@settings(max_examples=40)
@given(
    widths=st.lists(st.integers(0, 3), min_size=2, max_size=5),
    changes=st.lists(
        st.tuples(st.integers(0, 4), st.sampled_from([0, 4, 5, 6, 7, 8, HEADER_SIZE - 1])),
        max_size=2,
    ),
    known=st.sampled_from([None, 0, 0, 1]),
    seed=st.integers(0, 99),
)
def test_read_headers(device, widths, changes, known, seed):
    torch.manual_seed(seed)
    width = torch.tensor(widths, dtype=torch.float64)
    messages = torch.zeros(len(widths), HEADER_SIZE + 3, dtype=torch.float64)
    messages[:, 4], messages[:, 5], messages[:, 6] = width.cumsum(0) - width, width, width.sum()
    for shard, slot in changes:
        messages[shard % len(widths), slot : slot + (4 if slot == 0 else 1)] += 1 + shard % 2
    known = None if known is None else torch.tensor([1.0, 9, 8, 7], dtype=torch.float64) * known
    agreed(device, "read_headers", messages[torch.randperm(len(widths))], known)


@pytest.mark.parametrize(
    ("slot", "kind"),
    [(6, "size"), (4, "tiling"), (5, "coverage"), *enumerate(Consistency._fields, 7)],
)
def test_each_fault_of_many_shards(device, slot, kind):
    messages = torch.zeros(35, HEADER_SIZE, dtype=torch.float64)
    messages[:, 4], messages[:, 5], messages[:, 6] = torch.arange(35), 1, 35
    messages[-1, slot] += 1
    record = agreed(device, "read_headers", messages, None)
    assert record[:2].tolist() == [1, SHARD_FAULTS.index(kind)]


@pytest.mark.parametrize(
    ("slot", "first", "second", "differ"),
    [
        (7, 2.0**51, 2.0**51 + 1, True),
        (8, 0.1, 0.1 + 2**-26, False),
        (8, 0.1, 0.1 + 2**-22, True),
        (8, math.nan, math.nan, False),
        (8, 0.1, math.nan, True),
    ],
)
def test_only_options_may_be_rounded_differently(device, slot, first, second, differ):
    messages = torch.zeros(2, HEADER_SIZE, dtype=torch.float64)
    messages[0, slot], messages[1, slot] = first, second
    assert agreed(device, "read_headers", messages, None)[0] == differ


def sums(shards, tokens, picks, everything=True):
    """As views of a gathered message. Some shards are empty, and some tie."""
    fields = torch.rand(shards, 7 + math.prod(picks), tokens, dtype=torch.float32).double()
    peak, rest, moment, soft_sum, soft_mass, squares, argmax = fields.unbind(1)[:7]
    peak.copy_(torch.randint(3, peak.shape) * 4 + 1000)
    argmax.copy_(torch.randint(2**30, peak.shape))
    rest[:, ::2] *= 2.0**-30
    if shards > 1:
        peak[0, :3], rest[0, :3], moment[0, :3] = -math.inf, 0, 0
    picked = fields[:, 7:].reshape(shards, tokens, *picks).copy_(torch.zeros(()))
    picked[-1] = 1008
    others = (-moment, -soft_sum, soft_mass, squares, argmax) if everything else ()
    return RowStats(peak, rest, picked, *others)


@pytest.mark.parametrize("tokens", [0, 5, 130])
@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize(("picks", "everything"), [((), False), ((0,), True), ((3,), True)])
def test_normalize(device, tokens, shards, picks, everything):
    found, scale = sums(shards, tokens, picks, everything), torch.rand(tokens) + 0.5
    if shards == 1:
        found = RowStats(*[x if x is None else x[0].float() for x in found[:-1]], None)
    needs = ["logsumexp", "squared_logsumexp", "mean_logit" if picks == (3,) else "soft_logprob"]
    needs += [name for name, field in SUM_FOR.items() if getattr(found, field) is not None]
    asked = (scale, tuple(needs), torch.float32) if everything else (None, (), torch.float32)
    results = agreed(device, "normalize", found, shards > 1, *asked)
    if shards == 1:  # a confident token's, which a norm over all tokens would not show
        exact = found.rest.double().log1p()
        torch.testing.assert_close(results.state.log_sum.cpu().double(), exact, rtol=3e-7, atol=0)


@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
@pytest.mark.parametrize("shards", [1, 3])
def test_a_divergence_from_its_parts(device, beta, shards):
    sides = [sums(shards, 130, (0,), False) for _ in range(2)]
    norms = agreed(device, "pair_norms", *sides, True, torch.rand(130) + 0.5, torch.float32)
    terms = torch.rand(shards, 130, 2)
    terms[0, 7, 1], terms[0, 9, 0] = math.inf, math.inf
    agreed(device, "compare", norms.cpu(), terms.squeeze(0), shards > 1, beta)


@pytest.mark.parametrize("missing", range(5))
def test_softmax_factors(device, missing):
    fields = list(torch.randn(7, 1100))
    fields[4][:9] = fields[5][:9] = fields[6][:9] = math.nan
    for arrived in fields[1:4]:
        arrived[:9] = 0
    fields[0] = torch.ones(()).expand(1100)
    grads = StatGrads(None, *[None if i == missing else x for i, x in enumerate(fields[:4])])
    logsumexp, entropy, soft_mass = fields[4:]
    state = SoftmaxState(peak=torch.zeros(1100), soft_mass=soft_mass)
    agreed(device, "softmax_factors", Softmax(Stats(None, logsumexp, None, entropy), state), grads)


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("weights", ["none", "some", "zero"])
@pytest.mark.parametrize("mean", [False, True])
def test_weighted_sum(device, tokens, weights, mean):
    shares = torch.rand(tokens, 2)[:, 0] * (weights != "zero")
    weights = None if weights == "none" else shares
    agreed(device, "weighted_sum", torch.rand(tokens), weights, -0.9, shares if mean else None)


@pytest.mark.parametrize("bad", [None, 77])
def test_more_tokens_than_one_program_takes(device, monkeypatch, bad):
    tokens = backends.load("triton").tokens
    monkeypatch.setattr(tokens, "_MOST_FOR_ONE_PROGRAM", 2000)
    if INTERPRETED:  # a compiled kernel would keep the constant
        monkeypatch.setattr(tokens, "_PARTS", type(tokens._PARTS)(4))
    indices, shares = torch.randint(9, (5200,)), torch.rand(5200)
    if bad:
        indices[[3500, 4500]] = torch.tensor([bad, 99])  # the later one is in an earlier part
    record = agreed(device, "validate_targets", indices, None, 3, 9, 6, torch.float32)[-1]
    assert record.tolist() == ([1, 6, bad, 9] if bad else [0] * 4)
    agreed(device, "weighted_sum", torch.rand(5200), shares, -0.9, shares if bad else None)


def test_a_row_that_is_empty_on_every_shard(device):
    peaks = torch.full((3, 2), -math.inf, dtype=torch.float64, device=device)
    empty = RowStats(peaks, torch.zeros_like(peaks), torch.zeros_like(peaks))
    found = backends.load("triton").normalize(empty, True, None, ("logsumexp",), torch.float32)
    assert found.stats.logsumexp.tolist() == [-math.inf] * 2
