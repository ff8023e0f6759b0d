"""On 64 and 512 ranks, each sends the bytes that "What is sent" in docs/sharding.md states.

This process plays one rank of a fake process group.
"""

import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardloss as sl
from shardloss.sharding.faults import Faults
from tests.support.traffic import Traffic

# So the last of 512 class shards is empty, and the last of 64 short.
TOKENS, CLASSES, FEATURES, K = 23, 50257, 16, 5
DATA_RANKS = 8


@pytest.fixture(scope="module", params=[(64, 0), (64, 63), (512, 0), (512, 511)], ids=str)
def meshes(request):
    ranks, rank = request.param
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    # DTensor's caches would mix up meshes that differ only in the rank that holds them.
    names = (f"outer of {rank}", f"inner of {rank}")
    shapes = [(ranks,), (DATA_RANKS, ranks // DATA_RANKS)]
    yield [init_device_mesh("cpu", shape, mesh_dim_names=names[: len(shape)]) for shape in shapes]
    dist.destroy_process_group()


@pytest.fixture(autouse=True)
def _deaf(monkeypatch):
    """Fake ranks answer nonsense, which would be reported as their bad input."""
    for method in ("receive", "hear"):
        monkeypatch.setattr(Faults, method, lambda self, record: None)


def gather(n, tokens=TOKENS):
    return ("all_gather", 8 * (29 + n * tokens))


def first_gather(name, n):
    """It has room for a learned temperature's sum, where there could be one."""
    has_room = name != "nll_loss" and len(LOSSES[name][1]) == 1
    return gather(n + has_room)


def total(values):
    return ("all_reduce", 8 * values)


def sent(function):
    """What forward sends, and what backward does."""
    with Traffic() as forward:
        result = function()
    result = result.to_local() if isinstance(result, DTensor) else result
    with Traffic() as backward:
        result.sum().backward()
    return [list(zip(part.kinds, part.bytes, strict=True)) for part in (forward, backward)]


def width(mesh, axis=0):
    step = math.ceil(CLASSES / mesh.size(axis))
    return max(0, min(step, CLASSES - step * mesh.get_local_rank(axis)))


def real(*shape):
    return torch.rand(shape, requires_grad=True)


def placed(local, mesh, placements, shape):
    stride = torch.empty(shape, device="meta").stride()
    tensor = DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=stride)
    return tensor.detach().requires_grad_()


def targets(like, *picks):
    tokens = len(like.hidden if isinstance(like, sl.LinearLogits) else like)
    return torch.arange(tokens * math.prod(picks)).view(tokens, *picks)


def policy(stats):
    return stats.logprob + stats.entropy


# By name: the call, given logits and stored ones like them; and n for each of its all-gathers.
LOSSES = {
    "nll_loss": (lambda x, like, **o: sl.nll_loss(x, targets(x), **o), [1]),
    "indices": (lambda x, like, **o: sl.cross_entropy(x, targets(x), **o), [3]),
    "ignored, capped, z_loss": (
        lambda x, like, **o: sl.cross_entropy(
            x, targets(x) % 2, ignore_index=0, softcap=3.0, temperature=2.0, z_loss=0.1, **o
        ),
        [3],
    ),
    "smoothing": (
        lambda x, like, **o: sl.cross_entropy(x, targets(x), label_smoothing=0.1, **o),
        [5],
    ),
    "probabilities": (lambda x, like, **o: sl.cross_entropy(x, like, **o), [4]),
    "token_stats": (
        lambda x, like, reduction, **o: (
            sl.token_stats(x, targets(x, K), entropy=True, argmax=True, **o).logprob
        ),
        [2 + K + 2],
    ),
    "token_loss": (
        lambda x, like, **o: sl.token_loss(x, targets(x), policy, entropy=True, **o),
        [4],
    ),
    "top_k": (
        lambda x, like, **o: sl.distillation_loss(
            x, sl.TopK(targets(x, K), -targets(x, K).float()), **o
        ),
        [2 + K],
    ),
    **{
        name: (
            lambda x, like, name=name, **o: sl.distillation_loss(x, like, divergence=name, **o),
            [4, 2],
        )
        for name in ("forward_kl", "reverse_kl", "jsd")
    },
}


@pytest.mark.parametrize("name", LOSSES)
def test_plain_class_shards(meshes, name):
    (loss, sizes), mesh = LOSSES[name], meshes[0]
    logits, vocab = real(TOKENS, width(mesh)), sl.Vocab(CLASSES, mesh)
    found = sent(lambda: loss(logits, logits.detach(), reduction="mean", vocab=vocab))
    assert found == [[first_gather(name, n) for n in sizes], []]


@pytest.mark.parametrize("name", LOSSES)
def test_dtensors_sharded_by_token_and_class(meshes, name):
    (loss, sizes), mesh = LOSSES[name], meshes[1]
    shape = (DATA_RANKS * TOKENS, CLASSES)
    logits = placed(real(TOKENS, width(mesh, 1)), mesh, [Shard(0), Shard(1)], shape)
    found = sent(lambda: loss(logits, logits.detach(), reduction="mean"))
    mean = [] if name == "token_stats" else [total(6)]
    assert found == [[first_gather(name, n) for n in sizes] + mean, []]


@pytest.mark.parametrize("name", [name for name in LOSSES if name != "nll_loss"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_linear_logits(meshes, name, reduction):
    (loss, sizes), mesh = LOSSES[name], meshes[0]
    # A stored teacher takes twice its element size in the workspace.
    per_class = 4 + 8 * (len(sizes) == 2)
    workspace = 10 * (per_class * math.ceil(CLASSES / mesh.size()) + 8 * FEATURES)
    chunks = math.ceil(TOKENS / 10)
    operands = real(TOKENS, FEATURES), real(width(mesh), FEATURES), real(width(mesh))
    logits = sl.LinearLogits(*operands, workspace_bytes=workspace)
    like, vocab = torch.rand(TOKENS, width(mesh)), sl.Vocab(CLASSES, mesh)
    found = sent(lambda: loss(logits, like, reduction=reduction, vocab=vocab))
    gathers = [gather(n, math.ceil(TOKENS / chunks)) for n in sizes]
    # Where tokens may be skipped, the hidden gradient is summed whole, and otherwise by chunk.
    may_skip = name in ("indices", "ignored, capped, z_loss", "smoothing", "token_loss")
    rows = [0, 0, TOKENS] if may_skip else [7, 8, 8]
    if reduction == "mean" and name != "token_stats":
        expected = [[x for count in rows for x in gathers + hidden_sum(count)], []]
    elif mesh.size() == 64 and len(sizes) == 1 and name != "probabilities":  # a tile fits
        # A frozen shard would finish its gradient for these in forward, a chunk at a time.
        by_chunk = name in ("indices", "token_loss")
        expected = [gathers * (chunks if by_chunk else 1), hidden_sum(TOKENS)]
    else:
        expected = [gathers * chunks, [x for count in rows for x in hidden_sum(count)]]
    expected[0][0] = first_gather(name, sizes[0])  # with room for all tokens
    assert found == expected


def hidden_sum(tokens):
    return [("all_reduce", 4 * tokens * FEATURES)] if tokens else []


def test_linear_logits_on_dtensors(meshes):
    mesh, columns = meshes[1], width(meshes[1], 1)
    shape = (DATA_RANKS * TOKENS, FEATURES)
    hidden = placed(real(TOKENS, FEATURES), mesh, [Shard(0), Replicate()], shape)
    weight = placed(real(columns, FEATURES), mesh, [Replicate(), Shard(0)], (CLASSES, FEATURES))
    assert sent(lambda: sl.linear_cross_entropy(hidden, weight, targets(hidden))) == [
        [gather(4), *hidden_sum(TOKENS), total(6)],
        [("all_reduce", 4 * columns * FEATURES)],
    ]


def test_a_learned_temperature_takes_the_room_that_is_left_for_it(meshes):
    logits, vocab = real(TOKENS, width(meshes[0])), sl.Vocab(CLASSES, meshes[0])
    options = {"temperature": real(TOKENS) + 1, "vocab": vocab}
    assert sent(lambda: sl.cross_entropy(logits, targets(logits), **options)) == [[gather(4)], []]


def test_classes_on_two_axes(meshes):
    mesh = meshes[1]
    logits = placed(real(TOKENS, 3), mesh, [Shard(1), Shard(1)], (TOKENS, 3 * mesh.size()))
    kind, size = gather(4)
    found = sent(lambda: sl.cross_entropy(logits, targets(logits)))
    assert found == [[(kind, size), (kind, DATA_RANKS * size)], []]


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, [total(6)]), ({"normalizer": 7.0}, [total(5)]), ({"reduction": "sum"}, [])],
)
def test_token_shards(meshes, options, expected):
    mesh = meshes[0]
    logits = placed(real(TOKENS, 7), mesh, [Shard(0)], (mesh.size() * TOKENS, 7))
    assert sent(lambda: sl.cross_entropy(logits, targets(logits) % 7, **options)) == [expected, []]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("cross_entropy", [gather(5), total(6)]),
        ("multilabel_soft_margin_loss", [gather(1), total(6)]),
        ("mse_loss", [total(6), total(6)]),
        ("binary_cross_entropy_with_logits", [total(6), total(6)]),
    ],
)
def test_patched_losses(meshes, name, expected):
    mesh = meshes[1]
    shape = (DATA_RANKS * TOKENS, CLASSES)
    input = placed(real(TOKENS, width(mesh, 1)), mesh, [Shard(0), Shard(1)], shape)
    with sl.patch():
        assert sent(lambda: getattr(F, name)(input, input.detach())) == [expected, []]


def test_global_mean(meshes):
    def step():
        logits = real(TOKENS, TOKENS)
        mean = sl.GlobalMean([targets(logits)] * 3, group=meshes[0], grad_reduction="sum")
        loss = sum(sl.cross_entropy(logits, targets(logits), normalizer=mean) for _ in range(3))
        mean.value()
        return loss

    assert sent(step) == [[total(5), total(18)], []]
