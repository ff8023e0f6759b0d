import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, Shard

import shardloss as sl
from tests.support.placing import distribute
from tests.support.ranks import mesh

LOGITS, TARGET = torch.zeros(3, 8), torch.tensor([0, 1, 2])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"input": [[0.0]]}, TypeError, "input must be a Tensor, got list"),
        ({"input": LOGITS.long()}, TypeError, "input must be float64.*got torch.int64"),
        ({"input": torch.tensor(1.0)}, ValueError, "input is a scalar"),
        ({"input": torch.zeros(3, 0)}, ValueError, "input has 0 classes"),
        (
            {"input": torch.zeros(3, 5, 8), "target": torch.zeros(3, 5).long()},
            ValueError,
            "class_dim=2",
        ),
        ({"target": [0, 1, 2]}, TypeError, "target must be a Tensor"),
        ({"target": TARGET.float()}, TypeError, "int64 class indices, got torch.float32"),
        ({"target": TARGET.bool()}, TypeError, "int64 class indices, got torch.bool"),
        ({"target": TARGET[:2]}, ValueError, r"target has shape \(2,\); it must be \(3,\)"),
        ({"target": TARGET.to("meta")}, ValueError, "target is on meta"),
        ({"target": torch.zeros(3, 7)}, ValueError, r"target has shape \(3, 7\)"),
        ({"target": LOGITS, "ignore_index": 0}, ValueError, "ignore_index is 0"),
        ({"target": torch.tensor([0, 8, 1])}, ValueError, "target 8 is out of range for 8"),
        ({"target": torch.tensor([0, -1, 1])}, ValueError, "target -1 is out of range"),
        ({"vocab": sl.Vocab(2)}, ValueError, "target 2 is out of range for 2"),
        ({"vocab": sl.Vocab(9)}, ValueError, "vocab has size 9, but input has only 8"),
        ({"vocab": 8}, TypeError, "vocab must be a shardloss.Vocab"),
        ({"weight": torch.ones(7)}, ValueError, r"weight has shape \(7,\); it must be \(8,\)"),
        ({"weight": torch.ones(8, requires_grad=True)}, ValueError, "weight requires grad"),
        ({"token_weight": torch.ones(3, 1)}, ValueError, r"token_weight has shape \(3, 1\)"),
        ({"ignore_index": 1.5}, TypeError, "ignore_index must be an int, got 1.5"),
        ({"reduction": "avg"}, ValueError, "reduction must be one of .*'avg'"),
        ({"class_dim": 2}, ValueError, "class_dim must be from -2 to 1"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing must be .*at most 1, got 1.5"),
        ({"label_smoothing": -0.1}, ValueError, "label_smoothing must be at least 0"),
        ({"softcap": 0}, ValueError, "softcap must be positive"),
        ({"softcap": math.inf}, ValueError, "softcap must be positive and finite"),
        ({"temperature": 0}, ValueError, "temperature must be positive"),
        ({"temperature": math.nan}, ValueError, "temperature must be positive"),
        ({"temperature": "1"}, TypeError, "temperature must be a number"),
        ({"temperature": torch.tensor([1, -0.5, 1])}, ValueError, "temperature .*got -0.5"),
        ({"z_loss": -1}, ValueError, "z_loss must be at least 0"),
        ({"normalizer": 0}, ValueError, "normalizer must be positive"),
        ({"normalizer": torch.ones(2)}, ValueError, "normalizer must have one element"),
        ({"normalizer": 2, "reduction": "sum"}, ValueError, "reduction is 'sum'"),
    ],
)
def test_in_one_process(change, error, message):
    with pytest.raises(error, match=message):
        sl.cross_entropy(**{"input": LOGITS, "target": TARGET} | change)


def test_nll_loss():
    with pytest.raises(TypeError, match="int64 class indices"):
        sl.nll_loss(LOGITS, LOGITS)
    with pytest.raises(ValueError, match="target 8 is out of range"):
        sl.nll_loss(LOGITS, TARGET + 6)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((0,), ValueError, "size must be at least 1"),
        ((8.0,), TypeError, "size must be an int"),
        ((8, "tp"), TypeError, "group must be a ProcessGroup"),
        ((8, None, 4), ValueError, "pass group="),
        ((8, None, -1), ValueError, "start must be at least 0"),
    ],
)
def test_vocab(arguments, error, message):
    with pytest.raises(error, match=message):
        sl.Vocab(*arguments)


def test_an_unknown_backend():
    with pytest.raises(ValueError, match="'cuda'"), sl.use_backend("cuda"):
        pass


def _on_rank(rank, odd, usual):
    return odd if dist.get_rank() == rank else usual


ONE_RANK_FAULTS = {
    "target 8 is out of range": lambda: {"target": _on_rank(1, TARGET + 6, TARGET)},
    "target -1 is out of range": lambda: {"target": _on_rank(3, TARGET - 1, TARGET)},
    "target differs between the ranks": lambda: {"target": _on_rank(2, TARGET.flip(0), TARGET)},
    "shape": lambda: {"target": _on_rank(2, torch.arange(5), TARGET)},
    "wrong shape|must be": lambda: {"target": _on_rank(2, TARGET[:2], TARGET)},
    "dtype|int64": lambda: {"target": _on_rank(2, TARGET.short(), TARGET)},
    "wrong shape|weight has shape": lambda: {"weight": torch.ones(_on_rank(0, 7, 8))},
    "one starts at class 4, but those before it end at 5": lambda: {
        "input": torch.zeros(3, _on_rank(1, 3, 2))
    },
    "one starts at class 3, but those before it end at 2": lambda: {
        "vocab": sl.Vocab(8, mesh(4), _on_rank(1, 3, None))
    },
    "they hold 7 of its 8 classes": lambda: {"input": torch.zeros(3, _on_rank(3, 1, 2))},
    "disagree on the vocab size: 7 and 8": lambda: {"vocab": sl.Vocab(_on_rank(1, 7, 8), mesh(4))},
}


@pytest.mark.parametrize("name", ["cross_entropy", "nll_loss"])
@pytest.mark.parametrize("message", ONE_RANK_FAULTS)
def test_a_fault_on_one_class_shard_raises_on_all(ranks, name, message):
    fault = ONE_RANK_FAULTS[message]

    def run():
        call = {"input": torch.zeros(3, 2), "target": TARGET, "vocab": sl.Vocab(8, mesh(4))}
        with pytest.raises(
            TypeError if "int64" in message and dist.get_rank() == 2 else ValueError, match=message
        ):
            getattr(sl, name)(**call | fault())
        return sl.cross_entropy(**call).item()  # the ranks are still in step

    assert ranks.run(run) == pytest.approx([math.log(8)] * 4)


@pytest.mark.parametrize("placements", [[Shard(0), Shard(1)], [Shard(0), Shard(0)]], ids=str)
def test_a_bad_target_in_one_batch_shard_raises_on_all(ranks, placements):
    def run():
        logits = distribute(torch.zeros(4, 8), mesh(2, 2), placements)
        with pytest.raises(ValueError, match="target 9 is out of range"):
            sl.cross_entropy(logits, torch.tensor([0, 1, 2, 9]))
        with pytest.raises(ValueError, match="target"):
            sl.cross_entropy(logits, torch.tensor([8, 1, 2, 9]))

    ranks.run(run)


def test_dtensor_misuse(ranks):
    def run():
        logits = distribute(LOGITS, mesh(2, 2), [Shard(0), Shard(1)])
        elsewhere = distribute(TARGET, mesh(4), [Replicate()])
        with pytest.raises(ValueError, match="target is on the mesh"):
            sl.cross_entropy(logits, elsewhere)
        with pytest.raises(TypeError, match="target is a DTensor but input is a plain tensor"):
            sl.cross_entropy(LOGITS, elsewhere)
        with pytest.raises(ValueError, match=r"pass Vocab\(size\) alone"):
            sl.cross_entropy(logits, TARGET, vocab=sl.Vocab(8, mesh(4)))
        with pytest.raises(ValueError, match="1-D DeviceMesh"):
            sl.Vocab(8, mesh(2, 2))
        guessed = DTensor.from_local(torch.zeros(3, _on_rank(3, 1, 2)), mesh(4), [Shard(1)])
        with pytest.raises(ValueError, match=r"give shape= to DTensor\.from_local"):
            sl.cross_entropy(guessed, TARGET)

    ranks.run(run)
