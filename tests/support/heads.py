"""Random logits with their classes last, stored or fused, under each kind of sharding."""

import torch
import torch.nn.functional as F
from torch.distributed.tensor import Replicate, Shard

import shardloss as sl
from tests.support.problems import distribute
from tests.support.ranks import mesh
from tests.support.reference import assert_near, double

# For logits [batch, seq, classes], on a 2 x 2 mesh.
MESH_LAYOUTS = {
    "batch x classes": [Shard(0), Shard(2)],
    "classes twice": [Shard(2), Shard(2)],
    "batch x seq": [Shard(0), Shard(1)],
}
LAYOUTS = ["plain shards", *MESH_LAYOUTS]


class Head:
    """`ours` is what a loss gets; `exact` is the same logits, whole, in float64."""

    def __init__(self, shape, fused, layout=None, dtype=torch.float32, device="cpu", features=5):
        self.vocab, self._cuts = None, [lambda tensor: tensor] * 3
        sizes = [(*shape[:-1], features), (shape[-1], features), shape[-1:]] if fused else [shape]
        whole = [
            (torch.randn(size) * (1 if fused else 3)).to(dtype).requires_grad_() for size in sizes
        ]
        self._exact = [double(tensor) for tensor in whole]
        self.exact = F.linear(*self._exact) if fused else self._exact[0]
        if layout == "plain shards":
            self.vocab = sl.Vocab(shape[-1], mesh(4))
            step = -(-shape[-1] // 4)
            mine = slice(step * mesh(4).get_local_rank(), step * (mesh(4).get_local_rank() + 1))
            keys = [slice(None), mine, mine] if fused else [(..., mine)]
            self._cuts = [lambda tensor, key=key: tensor[key] for key in keys]
        self._leaves = [
            cut(tensor).detach().to(device).requires_grad_()
            for cut, tensor in zip(self._cuts, whole, strict=False)
        ]
        if placed := MESH_LAYOUTS.get(layout):
            tokens = [Replicate() if p == Shard(2) else p for p in placed]
            classes = [Shard(0) if p == Shard(2) else Replicate() for p in placed]
            placements = zip(whole, [tokens, classes, classes] if fused else [placed], strict=True)
            self._leaves = [distribute(tensor, mesh(2, 2), p) for tensor, p in placements]
        self.ours = (
            sl.LinearLogits(*self._leaves, workspace_bytes=700) if fused else self._leaves[0]
        )

    def assert_gradients_match(self):
        for leaf, exact, cut in zip(self._leaves, self._exact, self._cuts, strict=False):
            # Entropy and KL gradients are differences of log-probabilities, each a few units large.
            assert_near(leaf.grad, cut(exact.grad), floor=1.0)

    def assert_no_gradient(self):
        assert all(leaf.grad is None for leaf in self._leaves)


def compare(ours, exact):
    """Check results, then backpropagate the same random gradient through both sides."""
    totals = [0, 0]
    for mine, theirs in zip(ours, exact, strict=True):
        assert_near(mine, theirs, floor=1.0)
        upstream = torch.randn(theirs.shape)
        mine = mine.full_tensor() if hasattr(mine, "full_tensor") else mine
        totals = [
            totals[0] + (mine * upstream.to(mine.device)).sum(),
            totals[1] + (theirs * upstream).sum(),
        ]
    for total in totals:
        total.backward()


def weighted(probs, logs):
    """``probs * logs``, with ``0 * inf = 0`` in the value and the gradient."""
    return probs * logs.where(probs != 0, 0)


def entropy_of(logp):
    return -weighted(logp.exp(), logp).sum(-1)
