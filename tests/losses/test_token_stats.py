import functools
import math
import pickle

import pytest
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

import shardloss as sl
from shardloss.kernels.token_contract import HEADER_SIZE
from tests.support import reference
from tests.support.devices import also_on_triton, sized
from tests.support.heads import LAYOUTS, check_head, described, entropy_of, head
from tests.support.ranks import mesh
from tests.support.traffic import Traffic


def exact_stats(logits, target, **transform):
    z = reference.transformed(logits, **transform)
    logp, picks = z.log_softmax(-1), target.view(*z.shape[:-1], -1)
    picked = logp.gather(-1, picks.clamp(min=0)).where(picks >= 0, 0).view(target.shape)
    return picked, z.logsumexp(-1), entropy_of(logp), z.argmax(-1), None, None


@pytest.mark.parametrize("picks", [None, 5])
@pytest.mark.parametrize("transform", [False, True])
@pytest.mark.parametrize(
    ("fused", "dtype"),
    [
        (False, torch.float32),
        (False, torch.bfloat16),
        (False, torch.float16),
        (True, torch.float32),
    ],
)
def test_every_backend(device, fused, dtype, picks, transform):
    call = head((2, 3, 19), fused, dtype)
    call["target"] = torch.randint(19, (2, 3, picks) if picks else (2, 3))  # K targets may repeat
    call["target"][torch.rand(call["target"].shape) < 0.3] = -100
    if transform:
        call |= {"softcap": 4.0, "temperature": torch.rand(2, 3) + 0.5}
    check_head(functools.partial(sl.token_stats, entropy=True, argmax=True), exact_stats, call)


def test_fields_not_asked_for_are_none():
    stats = sl.token_stats(torch.zeros(2, 3))
    assert (stats.logprob, stats.entropy, stats.argmax) == (None, None, None)
    torch.testing.assert_close(stats.logsumexp, torch.full((2,), math.log(3)))


def test_padding(device):
    logits = torch.full((1, 1024), -20.0, device=device)
    logits[:, 1000:] = 5
    target, vocab = torch.tensor([0], device=device), sl.Vocab(1000)
    stats = sl.token_stats(logits, target, entropy=True, argmax=True, vocab=vocab)
    found = stats.logprob.item(), stats.entropy.item(), stats.argmax.item()
    assert found == pytest.approx((-6.9078, 6.9078, 0), abs=5e-5)


def test_rows_without_upstream_gradient_may_hold_nan(device):
    logits = torch.tensor([[0.0, 1.0], [math.nan, 0.0]], device=device, requires_grad=True)
    stats = sl.token_stats(logits, torch.tensor([0, -100], device=device), entropy=True)
    (stats.logprob.sum() + stats.entropy[0]).backward()
    assert logits.grad[0].all()
    assert not logits.grad[1].any()


@pytest.mark.parametrize("classes", [5, 3001, 50257])
def test_a_tokens_bits_do_not_depend_on_the_others(device, classes):
    count = sized(19, 5)
    logits = 3 * torch.randn(count, classes).to(device)
    target = torch.arange(count, device=device) % 5
    options = {"entropy": True, "softcap": 20.0, "temperature": 0.7}
    together = sl.token_stats(logits, target, **options)
    for rows in (slice(0, 1), slice(count - 1, count), slice(count // 5, count // 2 + 1)):
        alone = sl.token_stats(logits[rows].clone(), target[rows], **options)
        assert all(torch.equal(a, b[rows]) for a, b in zip(alone[:3], together[:3], strict=True))


@pytest.mark.parametrize(("rows", "classes"), [(40, 50257), (20000, 50)])
def test_nor_does_the_default_backend(rows, classes):
    logits = 3 * torch.randn(rows, classes)
    together = sl.token_stats(logits, entropy=True).entropy
    alone = [sl.token_stats(row, entropy=True).entropy for row in logits[:40]]
    assert torch.equal(torch.stack(alone), together[:40])


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_bits_on_class_shards_with_one_collective(ranks, backend):
    def run():
        torch.manual_seed(dist.get_rank())
        shard, target, vocab = 3 * torch.randn(70, 33), torch.arange(70), sl.Vocab(132, mesh(4))
        before = shard.clone()
        with sl.use_backend(backend):
            with Traffic() as traffic:
                together = sl.token_stats(shard, target, entropy=True, argmax=True, vocab=vocab)
            for i in range(0, 70, 3):
                alone = sl.token_stats(shard[i], target[i], entropy=True, argmax=True, vocab=vocab)
                assert all(torch.equal(a, b[i]) for a, b in zip(alone[:4], together, strict=False))
        assert traffic.sent == [("all_gather", HEADER_SIZE + 6 * 70)]
        assert torch.equal(shard, before)

    ranks.run(run)


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_minus_infinity_and_ties_on_class_shards(ranks, backend):
    def run():
        group = mesh(2).get_group()
        shard = torch.tensor([[-math.inf] * 2 if group.rank() else [0.0, 0.0], [1.0, 2.0]])
        with sl.use_backend(backend):
            options = {"entropy": True, "argmax": True, "vocab": sl.Vocab(4, group)}
            stats = sl.token_stats(shard.requires_grad_(), **options)
        stats.entropy[0].backward()
        assert stats.entropy[0].item() == pytest.approx(0.6931, abs=5e-5)
        assert shard.grad.abs().max() < 1e-7
        assert stats.argmax.tolist() == [0, 1]

    ranks.run(run)


def test_bad_input():
    logits = torch.zeros(2, 3)
    with pytest.raises(ValueError, match="target 3 is out of range"):
        sl.token_stats(logits, torch.tensor([[0, 1], [2, 3]]))
    with pytest.raises(ValueError, match="temperature must be positive"):
        sl.token_stats(logits, temperature=torch.tensor([1.0, 0.0]))
    with pytest.raises(ValueError, match="entropy has no gradient for it"):
        sl.token_stats(logits, entropy=True, temperature=torch.ones(2, requires_grad=True))


def logged(logits, **options):
    stats = sl.token_stats(logits, log_sum_squares=True, mean_logit=True, **options)
    return stats.logprob, stats.log_sum_squares, stats.mean_logit


def exact_logged(logits, target, support=None, **transform):
    z = reference.transformed(logits, **transform)
    squares = (2 * z.detach().log_softmax(-1)).logsumexp(-1)
    return exact_stats(logits, target, **transform)[0], squares, z.detach().mean(-1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("fused", [False, True])
def test_logged_statistics(device, fused, dtype):
    call = head((3, 300), fused, dtype) | {"target": torch.tensor([0, -100, 299])}
    check_head(logged, exact_logged, call | {"softcap": 9.0, "temperature": torch.rand(3) + 1.5})


@pytest.mark.parametrize("shape", [(3, 5, 37), (1, 2, 3)], ids=["uneven", "empty"])
@pytest.mark.parametrize("fused", [False, True])
def test_logged_statistics_on_shards(ranks, fused, shape):
    def run():
        call = head(shape, fused) | {"target": torch.randint(shape[-1], shape[:-1])}
        everything = torch.arange(shape[-1]).expand(shape)
        for layout in LAYOUTS:
            check_head(logged, exact_logged, call, layout)
        check_head(logged, exact_logged, call | {"support": everything}, LAYOUTS[0])

    ranks.run(run)


def test_logged_statistics_at_the_ends(device):
    logits = torch.tensor([[20.0, 0.0], [1.0, -math.inf], [3.0, 3.0]], device=device)
    stats = sl.token_stats(logits, log_sum_squares=True, mean_logit=True)
    squares = [-2 * math.exp(-20), 0, math.log(0.5)]
    assert stats.log_sum_squares.tolist() == pytest.approx(squares, rel=1e-5, abs=0)
    assert stats.mean_logit.tolist() == pytest.approx([10, -math.inf, 3])


@also_on_triton()
def test_a_small_mean_logit_keeps_its_precision(device):
    logits = torch.rand(3, 5000, device=device) / 1000
    found = sl.token_stats(logits, mean_logit=True).mean_logit
    reference.assert_near(found, logits.cpu().double().mean(-1), 1e-6)


def test_logged_statistics_survive_whatever_rebuilds_the_record():
    def in_a_graph(x):
        stats = sl.token_stats(x, mean_logit=True)
        # Before 2.12, Dynamo fails on the `_replace` of any NamedTuple.
        return stats if torch.__version__ < "2.12" else stats._replace(argmax=None)

    logits = torch.randn(2, 3)
    stats = sl.token_stats(logits, mean_logit=True)
    torch.compiler.reset()
    graph = torch.compile(in_a_graph, backend="aot_eager", fullgraph=True)
    copies = pickle.loads(pickle.dumps(stats)), stats._replace(entropy=1)
    copies += (tree_map_only(torch.Tensor, torch.clone, stats),)
    for other in (*copies, graph(logits)):
        assert type(other) is sl.TokenStats
        assert other.log_sum_squares is None
        torch.testing.assert_close(other.mean_logit, logits.mean(-1))


@pytest.mark.parametrize("picks", [(), (2,)])
@pytest.mark.parametrize("fused", [False, True])
def test_skip_ignored(ranks, fused, picks):
    def ours(logits, **options):
        return sl.token_stats(logits, entropy=True, argmax=True, skip_ignored=True, **options)

    def exact(logits, target):
        scored = (target >= 0).view(3, 5, -1).any(-1)
        logprob, *others = exact_stats(logits, target)
        return [logprob, *[x if x is None else x * scored for x in others]]

    def run():
        call = head((3, 5, 37), fused) | {"target": torch.randint(37, (3, 5, *picks))}
        call["target"][:, ::2] = -100
        for layout in (None, *LAYOUTS):
            check_head(ours, exact, call, layout)

    ranks.run(run)


def test_only_its_own_argument_makes_token_stats_skip():
    call, target = head((4, 9), True), torch.tensor([1, -100, -100, -100])
    for of_layer, of_call, tokens in ((True, False, 4), (False, True, 1)):
        with Traffic() as traffic:
            logits = described(dict(call), skip_ignored=of_layer)
            stats = sl.token_stats(logits, target, skip_ignored=of_call)
            stats.logprob.sum().backward()
        assert 0 < traffic.multiplications <= 4 * tokens * 9 * 5
        assert stats.logsumexp.count_nonzero() == tokens


def test_int32_indices():
    logits, target = torch.randn(3, 5), torch.tensor([4, -100, 0])
    for loss in (sl.cross_entropy, sl.nll_loss):
        mean = sl.GlobalMean(target.int(), weight=logits[0].abs())
        found = loss(logits, target.int(), logits[0].abs(), normalizer=mean)
        torch.testing.assert_close(found, loss(logits, target, logits[0].abs()))
    assert torch.equal(*[sl.token_stats(logits, x).logprob for x in (target, target.int())])


@pytest.mark.parametrize(("fused", "dtype"), [(False, torch.float32), (True, torch.bfloat16)])
def test_repeats_that_span_many_of_a_kernels_steps(device, fused, dtype):
    target = torch.randint(4, (2, 150)) * 70
    target[1, ::2] = -100
    ours = functools.partial(sl.token_stats, entropy=True, argmax=True)
    check_head(ours, exact_stats, head((2, 300), fused, dtype) | {"target": target})


@pytest.mark.parametrize("row", [[1.0, math.inf, 0.0], [-math.inf] * 3])
def test_a_row_with_no_softmax_has_no_entropy(device, row):
    row, zeros = torch.tensor(row, device=device), torch.zeros(3, 1, device=device)
    for logits in (row[None], sl.LinearLogits(zeros[:1], zeros, row)):
        assert sl.token_stats(logits, entropy=True).entropy.isnan().all()
