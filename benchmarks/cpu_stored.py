"""Losses on stored logits."""

import tempfile

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F
from measure import median_seconds, peak_mib, step
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import loss_parallel

import shardloss as sl

TOKENS, CLASSES = 2048, 50257


def inputs(dtype=torch.float32, tokens=TOKENS):
    logits = torch.empty(tokens, CLASSES, dtype=dtype).normal_(std=3)
    return logits.requires_grad_(), torch.randint(CLASSES, (tokens,))


def stock(logits, target):
    return F.cross_entropy(logits.float(), target)


def cross_entropy(report):
    for dtype in (torch.float32, torch.bfloat16):
        _cross_entropy(report, dtype)


def _cross_entropy(report, dtype):
    logits, target = inputs(dtype)
    scratch, compiled = (
        logits.detach().clone().requires_grad_(),
        torch.compile(stock, dynamic=False),
    )
    # As raw words, so that the floor pays for no conversion.
    words, spare = (x.detach().view(-1).view(torch.int32) for x in (logits, scratch))
    cases = {
        "eager": step(lambda: stock(logits, target), logits),
        "torch.compile": step(lambda: compiled(logits, target), logits),
        "shardloss": step(lambda: sl.cross_entropy(logits, target), logits),
        "one read and one copy": lambda: (words.view(torch.float32).sum(), spare.copy_(words)),
        # The copy above has just restored its logits.
        "shardloss, in place": step(
            lambda: sl.cross_entropy(scratch, target, inplace_backward=True), scratch
        ),
    }
    times = report.times(f"cross_entropy, {TOKENS} x {CLASSES}, {dtype}", median_seconds(cases))
    peer = min(times["eager"], times["torch.compile"])
    report.target("speed-up over the faster peer", peer / times["shardloss"], least=3)
    floor = times["one read and one copy"]
    report.target("in place, over the floor", times["shardloss, in place"] / floor, most=1.6)


def _class_shard(rank, store, results):
    torch.set_num_threads(max(1, torch.get_num_threads() // 2))
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    torch.manual_seed(0)
    whole, target = inputs()
    logits = distribute_tensor(whole, init_device_mesh("cpu", (2,)), [Shard(1)])

    def parallel():
        with loss_parallel():
            return torch.autograd.grad(F.cross_entropy(logits, target), logits)

    ours = step(lambda: sl.cross_entropy(logits, target), logits)
    times = median_seconds({"loss_parallel": parallel, "shardloss": ours}, lambda _: dist.barrier())
    results.put(times)
    dist.destroy_process_group()


def class_shards(report):
    results = mp.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(_class_shard, (f"file://{folder}/store", results), nprocs=2)
    first, second = results.get(), results.get()
    slower = {name: max(first[name], second[name]) for name in first}
    times = report.times(
        f"cross_entropy on two class shards, {TOKENS} x {CLASSES}, float32", slower
    )
    report.target("speed-up", times["loss_parallel"] / times["shardloss"], least=4)


def memory_and_scaling(report):
    (small, few), (large, many) = inputs(), inputs(tokens=10 * TOKENS)
    cases = {
        f"{TOKENS} tokens": step(lambda: sl.cross_entropy(small, few), small),
        f"{10 * TOKENS} tokens": step(lambda: sl.cross_entropy(large, many), large),
    }
    once, tenfold = report.times("cross_entropy, float32", median_seconds(cases)).values()
    report.target("time at ten times the rows", tenfold / once, most=11.5)
    extra = peak_mib(cases[f"{TOKENS} tokens"]) - small.nbytes / 2**20
    report.target("memory beyond the gradient", extra, most=4, unit="MiB")
    in_place = step(lambda: sl.cross_entropy(small, few, inplace_backward=True), small)
    report.target("memory in place", peak_mib(in_place), most=4, unit="MiB")


def post_training(report):
    (logits, target), teacher = inputs(), inputs()[0].detach()

    def eager_stats():
        logp = logits.log_softmax(-1)
        return logp.gather(1, target[:, None]).sum() - (logp.exp() * logp).sum()

    def stats():
        found = sl.token_stats(logits, target, entropy=True)
        return found.logprob.sum() + found.entropy.sum()

    def eager_kl():
        return F.kl_div(
            logits.log_softmax(-1), teacher.log_softmax(-1), log_target=True, reduction="batchmean"
        )

    cases = {
        "cross_entropy": step(lambda: sl.cross_entropy(logits, target), logits),
        "log-probability and entropy, eager": step(eager_stats, logits),
        "log-probability and entropy": step(stats, logits),
        "forward KL, eager": step(eager_kl, logits),
        "forward KL": step(lambda: sl.distillation_loss(logits, teacher), logits),
    }
    title = f"post-training, {TOKENS} x {CLASSES}, float32"
    ours, slow_stats, fast_stats, slow_kl, fast_kl = report.times(
        title, median_seconds(cases)
    ).values()
    report.target("log-probability and entropy: speed-up", slow_stats / fast_stats, least=4)
    report.target("log-probability and entropy, over cross_entropy", fast_stats / ours, most=1.4)
    report.target("forward KL: speed-up", slow_kl / fast_kl, least=3)
