import copy
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard

import shardloss as sl
from tests.support.models import assert_gradients, expected
from tests.support.ranks import mesh
from tests.support.traffic import Largest

CLASSES, TOKENS = 200, 256
pytestmark = pytest.mark.filterwarnings("error:shardloss cannot fuse")


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(CLASSES, 8)
        self.next, self.after = nn.Linear(8, CLASSES), nn.Linear(8, CLASSES)

    def forward(self, tokens, heads=("next", "after"), change=lambda x: x):
        hidden = self.embed(tokens)
        logits = [getattr(self, name)(hidden) for name in heads]
        logits[-1] = change(logits[-1])
        return sum(F.cross_entropy(z, (tokens + i) % CLASSES) for i, z in enumerate(logits, 1))


def fused(model):
    for name in ("next", "after", "next"):
        sl.fuse_head(model, name, strict=True, workspace_bytes=8000)
    return model


@pytest.mark.parametrize("heads", [("next", "after"), ("next",), ("after",)], ids="+".join)
def test_each_head_that_runs_is_fused(heads):
    model, tokens = TwoHeads(), torch.randint(CLASSES, (TOKENS,))
    _, gradients = expected(model, tokens, heads)
    for twin in (fused(model), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        with Largest() as largest:
            twin(tokens, heads).backward()
        assert largest.elements < TOKENS * CLASSES / 2
        assert_gradients(twin, gradients)
    assert "forward" not in vars(sl.unfuse_head(model))


@pytest.mark.parametrize("heads", [("next", "after"), ("after", "next")], ids="+".join)
def test_one_head_that_is_not_fused_is_reported(heads):
    with pytest.raises(ValueError, match="relu needs the values"):
        fused(TwoHeads())(torch.arange(5), heads, torch.relu)


def test_under_fsdp(ranks):
    def run():
        model, tokens = TwoHeads(), torch.randint(CLASSES, (TOKENS,))
        _, gradients = expected(model, tokens)
        for part in (model.after, model):
            fully_shard(part, mesh=mesh(4))
        fused(model)(tokens.chunk(4)[dist.get_rank()]).backward()
        assert_gradients(model, gradients)

    ranks.run(run)
