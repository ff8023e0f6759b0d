"""Each backend's choice of a row's largest logits, where runs and segments begin and end."""

import math

import pytest
import torch
import torch.distributed as dist

import shardloss as sl
from tests.support.ranks import mesh
from tests.support.reference import assert_near, transformed


def rows_of_every_kind(classes):
    noise = 3 * torch.randn(classes)
    few = torch.full((classes,), -math.inf).index_fill(0, torch.tensor([classes // 2]), -0.5)
    zeros = torch.zeros(classes).copysign(noise)
    return torch.stack([noise, noise.round(), noise.sort().values, -1 - noise.abs(), zeros, few])


def assert_largest(top, logits, k, **transform):
    order = logits.argsort(dim=-1, descending=True, stable=True)[:, :k]
    assert top.indices.tolist() == order.tolist()
    exact = transformed(logits.double(), **transform).log_softmax(-1)
    assert_near(top.logprobs, exact.gather(-1, order), floor=1.0)


@pytest.mark.parametrize(
    ("classes", "k", "dtype"),
    [
        (1, 1, torch.float32),
        (45, 45, torch.float16),  # more than there are runs
        (1301, 8, torch.float32),
        (1301, 70, torch.bfloat16),
    ],
    ids=str,
)
def test_ties_zeros_and_minus_infinity(device, classes, k, dtype):
    logits = rows_of_every_kind(classes).to(dtype)
    assert_largest(sl.top_k(logits.to(device), k), logits, k)


@pytest.mark.parametrize("offset", [0, 5])
def test_the_largest_lie_round_the_end_of_a_segment(device, offset):
    classes = 32768 + 70
    buffer = torch.randn(classes + 128).to(device, torch.bfloat16)
    logits = buffer[-buffer.data_ptr() // 2 % 64 + offset :][None, :classes]
    logits[0, [0, 32762, 32763, 32767, 32768, 32769, 32794, 32795, classes - 1]] = 9
    transform = {"softcap": 30.0, "temperature": 0.7}
    assert_largest(sl.top_k(logits, 12, **transform), logits.cpu(), 12, **transform)


@pytest.mark.parametrize("k", [3, 40])
def test_nan_spoils_its_own_row_alone(device, k):
    logits = torch.randn(4, 300)
    logits[0], logits[1, 1::2], logits[2, :200] = math.nan, math.nan, math.nan
    ids, logprobs = sl.top_k(logits.to(device), k)
    assert logprobs[:3].isnan().all()
    assert [len(set(row) & set(range(300))) for row in ids.tolist()] == [k] * 4
    assert_largest(sl.TopK(ids[3:], logprobs[3:]), logits[3:], k)


def test_uneven_and_empty_shards_with_padding(device, ranks):
    def run():
        torch.manual_seed(0)
        logits = rows_of_every_kind(90)[[1, 5]]
        start, width = [(87, 9), (2, 85), (2, 0), (0, 2)][dist.get_rank()]
        shard = torch.nn.functional.pad(logits, (0, 6), value=math.nan)[:, start : start + width]
        top = sl.top_k(shard.to(device), 7, vocab=sl.Vocab(90, mesh(4).get_group(), start))
        assert_largest(top, logits, 7)

    ranks.run(run)
