"""Steps with a term that couples a batch's examples, on any ranks, against one float64 process."""

import copy
import functools

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import shardloss as sl
from tests.support.reference import assert_near, whole
from tests.support.steps import manual_function

FEATURES, EXPERTS, LAYERS = 5, 6, 2


@functools.cache
def first_ranks(count):
    """A mesh of the pool's first ranks, or None on the others."""
    mesh = DeviceMesh("cpu", list(range(count)))
    return mesh if dist.get_rank() < count else None


def wrapped(model, wrapper, mesh):
    """The model, and the arguments that name its data ranks."""
    if wrapper == "sum":
        return model, {"group": mesh, "grad_reduction": "sum"}
    if wrapper == "ddp":
        model = DistributedDataParallel(model, process_group=mesh.get_group())
    else:
        fully_shard(model, mesh=mesh)
    return model, {"model": model}


def assert_step(model, reference, wrapper, mesh):
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        if theirs.requires_grad:
            if wrapper == "sum":
                dist.all_reduce(ours.grad, group=mesh.get_group())
            assert_near(whole(ours.grad), theirs.grad, 1e-5, floor=0.1)


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key = nn.Linear(FEATURES, 4), nn.Linear(FEATURES, 4)
        self.log_scale = nn.Parameter(torch.ones(1))

    def forward(self, left, right):
        return self.query(left), self.key(right), self.log_scale.exp()


def exact_contrastive(queries, keys, scale, symmetric):
    """The keys that match come first."""
    logits, matches = scale * queries @ keys.T, torch.arange(len(queries))
    loss = F.cross_entropy(logits, matches)
    return (loss + F.cross_entropy(logits.T, matches)) / 2 if symmetric else loss


def check_contrastive(mesh, wrapper, rows, negatives=None, frozen=False):
    """Each rank has its entry of `rows` as pairs, and of `negatives` as further keys."""
    model, rank, further = Towers(), mesh.get_local_rank(), negatives or [0] * len(rows)
    model.key.requires_grad_(not frozen)
    left, right, hard = (torch.randn(sum(x), FEATURES) for x in (rows, rows, further))
    reference = copy.deepcopy(model).double()
    outputs = reference(left.double(), torch.cat([right, hard]).double())
    (exact := exact_contrastive(*outputs, negatives is None)).backward()
    model, ranks = wrapped(model, wrapper, mesh)
    own = torch.cat([right.split(rows)[rank], hard.split(further)[rank]])
    queries, keys, scale = model(left.split(rows)[rank], own)
    loss = sl.contrastive_loss(queries, keys, scale=scale, symmetric=negatives is None, **ranks)
    loss.backward()
    assert_near(loss, exact, floor=0.1)
    assert_step(model, reference, wrapper, mesh)


class Routers(nn.Module):
    def __init__(self, checkpointed=False):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(FEATURES, EXPERTS), nn.Softmax(-1)) for _ in range(LAYERS)
        )
        self.checkpointed = checkpointed

    def forward(self, x):
        if self.checkpointed:
            return [checkpoint(layer, x, use_reentrant=False) for layer in self.layers]
        return [layer(x) for layer in self.layers]


def exact_balance(probs, weights, top=2):
    assigned = F.one_hot(probs.topk(top).indices, probs.shape[-1]).sum(-2) * weights[..., None]
    load = assigned.flatten(0, -2).sum(0) / assigned.sum()
    return ((probs @ load) * weights).sum() / weights.sum() * len(load)


def check_balance(mesh, wrapper, rows, checkpointed=False):
    """`rows` has the sizes of each rank's micro-batches."""
    model, sizes = Routers(checkpointed), [size for rank in rows for size in rank]
    inputs, mask = torch.randn(sum(sizes), 3, FEATURES), torch.rand(sum(sizes), 3) < 0.7
    mask[0, 0], reference = True, copy.deepcopy(model).double()
    exact = sum(exact_balance(x, mask.double()) for x in reference(inputs.double()))
    exact.backward()
    first = len(rows[0]) * mesh.get_local_rank()
    inputs, masks = (x.split(sizes)[first:][: len(rows[0])] for x in (inputs, mask))
    model, ranks = wrapped(model, wrapper, mesh)
    with torch.no_grad():
        chosen = [[probs.topk(2).indices for probs in model(x)] for x in inputs]
    named = {name: x for name, x in ranks.items() if name != "grad_reduction"}
    loads = manual_function("batch-losses", "layer_loads")(
        chosen, EXPERTS, token_weight=masks, **named
    )
    mean = sl.GlobalMean(None, token_weight=masks, **{"group": mesh} | ranks, local=True)
    for x, weights in zip(inputs, masks, strict=True):
        options = {"token_weight": weights, "normalizer": mean}
        pairs = zip(model(x), loads, strict=True)
        sum(sl.balance_loss(probs, load, **options) for probs, load in pairs).backward()
    assert_near(mean.value(), exact)
    assert_step(model, reference, wrapper, mesh)
