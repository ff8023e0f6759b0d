"""Losses on two class shards."""

import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import loss_parallel

import shardloss as sl
from benchmarks import peers
from benchmarks.cpu import fused, stored
from benchmarks.cpu.measure import step


def class_shards(report):
    report.on_ranks(_on_each_rank)


def _on_each_rank(report):
    mesh = init_device_mesh("cpu", (1, 1, 2), mesh_dim_names=("dp", "cp", "tp"))  # as torchtitan's
    _stored(report, mesh)
    _fused(report, mesh["tp"])


def _stored(report, mesh):
    tokens, classes = stored.shape(report)
    whole, target = stored.inputs(tokens, classes)
    logits = distribute_tensor(whole, mesh["tp"], [Shard(1)])
    del whole
    placed_target = distribute_tensor(target, mesh["tp"], [Replicate()])
    local = logits.to_local().detach().requires_grad_()
    stock = step(lambda: F.cross_entropy(logits, placed_target), logits)
    cases = {
        "stock DTensor": stock,
        "loss_parallel": loss_parallel()(stock),
        "torchtitan": peers.torchtitan_cross_entropy(local, target, classes, mesh),
        "shardloss": step(lambda: sl.cross_entropy(logits, target), logits),
    }
    size = stored.describe(logits)
    times = report.table(f"cross_entropy on two class shards, {size}", cases, plot=True)
    ratio = times["loss_parallel"] / times["shardloss"]
    report.target("speed-up over loss_parallel", ratio, least=4)

    teacher, extras = logits.detach() * 0.5, (torch.full((tokens,), -12.0), torch.randn(tokens))
    losses = {
        "nll_loss": lambda: sl.nll_loss(logits, target),
        "token_stats": lambda: stored.stats_sum(logits, target),
        "token_loss": lambda: stored.policy_loss(logits, target, *extras),
        "distillation_loss": lambda: sl.distillation_loss(logits, teacher),
    }
    cases = {f"shardloss, {name}": step(loss, logits) for name, loss in losses.items()}
    report.table(f"the other losses on two class shards, {size}", cases)


def _fused(report, mesh):
    hidden, weight, target = fused.inputs(*fused.shape(report))
    hidden = distribute_tensor(hidden, mesh, [Replicate()])
    weight = distribute_tensor(weight, mesh, [Shard(0)])

    def parallel():
        with loss_parallel():
            loss = F.cross_entropy(F.linear(hidden, weight), target)
            for_hidden, for_weight = torch.autograd.grad(loss, (hidden, weight))
        return for_hidden.full_tensor(), for_weight  # it comes as a pending sum

    cases = {
        "loss_parallel": parallel,
        "shardloss": step(lambda: sl.linear_cross_entropy(hidden, weight, target), hidden, weight),
    }
    size = fused.describe(*fused.shape(report))
    report.table(f"linear_cross_entropy on two class shards, {size}", cases, rounds=3)
