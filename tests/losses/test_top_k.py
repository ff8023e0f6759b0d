import math

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.tensor import Shard

import shardloss as sl
from tests.support import reference
from tests.support.heads import LAYOUTS, check_head, described, head
from tests.support.placing import ClassShards, distribute, place
from tests.support.ranks import mesh
from tests.support.reference import assert_near, whole
from tests.support.traffic import Largest

STORED_AND_FUSED = pytest.mark.parametrize("fused", [False, True], ids=["stored", "fused"])


def ours(logits, **options):
    return tuple(sl.top_k(logits, **options))


def exact(logits, k, vocab=None, **transform):
    logits = logits.detach()[..., : vocab and vocab.size]
    order = logits.argsort(dim=-1, descending=True, stable=True)[..., :k]
    return order, reference.transformed(logits, **transform).log_softmax(-1).gather(-1, order)


def with_ties(shape, fused, dtype=torch.float32):
    """Small integers, which every dtype and every order of summing keep exact."""
    return {
        name: x.detach().round().requires_grad_() for name, x in head(shape, fused, dtype).items()
    }


@pytest.mark.parametrize(("classes", "k"), [(19, 19), (300, 1), (2501, 70)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@STORED_AND_FUSED
def test_every_backend(device, fused, dtype, classes, k):
    transform = {"softcap": 30.0, "temperature": torch.rand(3) + 0.5} if k > 1 else {}
    check_head(ours, exact, with_ties((3, classes), fused, dtype) | {"k": k} | transform)


@settings(max_examples=100)
@given(
    tokens=st.sampled_from([(), (0,), (5,), (2, 3)]),
    classes=st.integers(1, 700),
    share=st.floats(0, 1),
    kind=st.sampled_from(["ties", "ascending", "equal", "masked", "strided", "padded", "fused"]),
    backend=st.sampled_from(["torch", "numba"]),
    seed=st.integers(0, 999),
)
def test_any_rows(tokens, classes, share, kind, backend, seed):
    torch.manual_seed(seed)
    logits, k = (3 * torch.randn(*tokens, classes)).round(), max(1, int(classes * share**3))
    others = {"ascending": logits.sort().values, "equal": logits * 0 + 1}
    others["masked"] = logits.index_fill(-1, torch.randperm(classes)[3:], -math.inf)
    call = {"input": others.get(kind, logits), "k": k}
    if kind == "padded":
        call |= {"input": nn.functional.pad(logits, (0, 5), value=99), "vocab": sl.Vocab(classes)}
    call |= with_ties((*tokens, classes), True) if kind == "fused" else {}
    given = {"input": logits.repeat_interleave(2, -1)[..., ::2]} if kind == "strided" else None
    with sl.use_backend(backend):
        check_head(ours, exact, call, given=given)


@pytest.mark.parametrize(
    ("shape", "k"), [((3, 5, 37), 12), ((1, 2, 3), 3)], ids=["uneven", "empty"]
)
@STORED_AND_FUSED
def test_on_shards(ranks, fused, shape, k):
    def run():
        for layout in LAYOUTS:
            call = with_ties(shape, fused) | {"k": k, "softcap": 20.0, "temperature": 0.7}
            check_head(ours, exact, call, layout)

    ranks.run(run)


def test_ties_between_shards_that_are_out_of_order(ranks):
    def run():
        logits, rank = torch.tensor([[-math.inf, 1, 1, -math.inf, 1, -math.inf]]), dist.get_rank()
        start, width = [(4, 2), (1, 3), (1, 0), (0, 1)][rank]
        top = sl.top_k(logits[:, start : start + width], 5, vocab=sl.Vocab(6, mesh(4), start))
        assert top.indices.tolist() == [[1, 2, 4, 0, 3]]
        assert top.logprobs.exp()[0].tolist() == pytest.approx([1 / 3] * 3 + [0] * 2)

    ranks.run(run)


@pytest.mark.parametrize("softcap", [None, 100.0])
def test_a_confident_class_keeps_its_precision(device, softcap):
    logits = torch.tensor([[0.0, 20.0, -1.0]])
    found = sl.top_k(logits.to(device), 2, softcap=softcap).logprobs.cpu().double()
    torch.testing.assert_close(
        found, exact(logits.double(), 2, softcap=softcap)[1], rtol=1e-5, atol=0
    )


def test_a_row_with_nan_gets_nan_at_distinct_classes(device):
    logits = torch.randn(2, 300, device=device)
    logits[0, [1, 200]] = math.nan
    ids, logprobs = sl.top_k(logits, 4)
    assert logprobs.isnan().sum(1).tolist() == [4, 0]
    assert len(set(ids[0].tolist()) & set(range(300))) == 4


def test_its_result_is_a_teacher(ranks):
    def run():
        student, teacher = torch.randn(2, 3, 5, 37).unbind()
        order, logq = exact(teacher.double(), 4)
        logp, logq = student.double().log_softmax(-1).gather(-1, order), logq.log_softmax(-1)
        answer = (logq.exp() * (logq - logp)).sum(-1).mean()
        pair = [distribute(x, mesh(2, 2), [Shard(0), Shard(2)]) for x in (student, teacher)]
        assert_near(sl.distillation_loss(pair[0], sl.top_k(pair[1], 4)), answer)
        call = place({"input": student, "teacher": teacher}, ClassShards(mesh(4)))
        top = sl.top_k(call["teacher"], 4, vocab=call["vocab"])
        assert_near(sl.distillation_loss(call["input"], top, vocab=call["vocab"]), answer)

    ranks.run(run)


def test_fused_takes_one_matmul_in_its_workspace():
    call = head((64, 3000), True)
    with Largest() as seen:
        top = sl.top_k(described(call, workspace_bytes=2**16), 8)
    assert 0 < seen.multiplications <= 64 * 3000 * 5
    assert seen.elements * 4 <= 2**16
    assert not top.logprobs.requires_grad


def test_a_fused_head():
    model, hidden = nn.Sequential(nn.Linear(5, 19)), torch.randn(4, 5)
    answer, found = exact(model(hidden).double(), 3), []

    def loss_fn(logits):
        found.extend(sl.top_k(logits, 3))
        return sl.token_stats(logits, found[0][:, 0], support=found[0]).logprob.sum()

    sl.fuse_head(model, "0", strict=True)(hidden, loss_fn=loss_fn).backward()
    assert torch.equal(found[0], answer[0])
    assert_near(whole(found[1]), answer[1])
    assert model[0].weight.grad.any(1).nonzero()[:, 0].tolist() == answer[0].unique().tolist()


@STORED_AND_FUSED
def test_compiled(fused):
    torch.compiler.reset()
    graph = torch.compile(sl.top_k, backend="aot_eager", fullgraph=True)
    check_head(lambda x, k: tuple(graph(x, k)), exact, with_ties((6, 19), fused) | {"k": 4})


@STORED_AND_FUSED
def test_bad_input(ranks, fused):
    def run():
        call = place(head((2, 10), fused), ClassShards(mesh(4)))
        logits = described(call)
        for k, message in ((11, "k is 11, but there are only 10"), (0, "at least 1"), (2.0, "int")):
            with pytest.raises((ValueError, TypeError), match=message):
                sl.top_k(logits, k, **call)

    ranks.run(run)
