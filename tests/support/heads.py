"""Random logits with their classes last, stored or fused, for the losses that take either."""

import torch
import torch.nn.functional as F
from torch.distributed.tensor import Replicate, Shard

import shardloss as sl
from tests.support.harness import check, signed
from tests.support.placing import STUDENT, ClassShards, OnMesh
from tests.support.ranks import mesh

# For logits [batch, seq, classes], on a 2 x 2 mesh.
MESH_LAYOUTS = {
    "batch x classes": [Shard(0), Shard(2)],
    "classes twice": [Shard(2), Shard(2)],
    "batch x seq": [Shard(0), Shard(1)],
}
LAYOUTS = ["plain shards", *MESH_LAYOUTS]


def head(shape, fused, dtype=torch.float32, features=5, names=STUDENT):
    """The arguments of a call that make up logits of this shape."""
    sizes = [(*shape[:-1], features), (shape[-1], features), shape[-1:]] if fused else [shape]
    return {
        name: (torch.randn(size) * (1 if fused else 3)).to(dtype).requires_grad_()
        for name, size in zip(names, sizes, strict=False)
    }


def described(call, names=STUDENT, workspace_bytes=700, **options):
    """Takes those arguments out of `call`, and gives what a loss of ours gets for them."""
    first, weight, bias = (call.pop(name, None) for name in names)
    options["workspace_bytes"] = workspace_bytes
    return first if weight is None else sl.LinearLogits(first, weight, bias, **options)


def computed(call, names=STUDENT):
    """Takes those arguments out of `call`, and gives the logits."""
    first, weight, bias = (call.pop(name, None) for name in names)
    return first if weight is None else F.linear(first, weight, bias)


def check_head(ours, exact, call, layout=None, **options):
    """`check`, for functions that take the logits first. `layout` is one of `LAYOUTS`."""
    if placed := MESH_LAYOUTS.get(layout):
        tokens = [Replicate() if p == Shard(2) else p for p in placed]
        classes = [Shard(0) if p == Shard(2) else Replicate() for p in placed]
        first = tokens if "linear_weight" in call else placed
        layout = OnMesh(mesh(2, 2), first, dict.fromkeys(STUDENT[1:], classes))
    elif layout is not None:
        layout = ClassShards(mesh(4))
    functions = (lambda **x: ours(described(x), **x)), (lambda **x: exact(computed(x), **x))
    # Entropy and KL gradients are differences of log-probabilities, each a few units large.
    return check(*functions, call, layout, floor=1.0, draw=signed, **options)


def weighted(probs, logs):
    """``probs * logs``, with ``0 * inf = 0`` in the value and the gradient."""
    return probs * logs.where(probs != 0, 0)


def entropy_of(logp):
    return -weighted(logp.exp(), logp).sum(-1)
