"""Losses on stored logits, in one process."""

import functools

import torch
import torch.nn.functional as F

import shardloss as sl
from benchmarks import peers
from benchmarks.cpu.measure import step


def shape(report):
    return (64, 8209) if report.quick else (2048, 50257)


def inputs(tokens, classes, dtype=torch.float32):
    logits = torch.empty(tokens, classes, dtype=dtype).normal_(std=3)
    return logits.requires_grad_(), torch.randint(classes, (tokens,))


def describe(logits):
    return " x ".join(map(str, logits.shape)) + ", " + str(logits.dtype).removeprefix("torch.")


def stats_sum(logits, target):
    stats = sl.token_stats(logits, target, entropy=True)
    return stats.logprob.sum() + stats.entropy.sum()


def policy_loss(logits, target, *extras):
    def policy(stats, *extras):
        return peers.policy(stats.logprob, stats.entropy, *extras)

    return sl.token_loss(logits, target, policy, *extras, entropy=True)


def policy_extras(logits, target):
    with torch.no_grad():
        return sl.token_stats(logits, target).logprob, torch.randn(len(target))


def _three_ways(stock, ours, logits, *rest):
    compiled = torch.compile(stock, dynamic=False)
    return {
        "eager": step(lambda: stock(logits, *rest), logits),
        "torch.compile": step(lambda: compiled(logits, *rest), logits),
        "shardloss": step(lambda: ours(logits, *rest), logits),
    }


def _read_and_copy(logits, into, *also_read):
    # As raw words, so that the floor pays for no conversion.
    words, spare, *others = (
        x.detach().view(-1).view(torch.float32) for x in (logits, into, *also_read)
    )
    return lambda: ([x.sum() for x in (words, *others, *others)], spare.copy_(words))


def cross_entropy(report):
    for dtype in (torch.float32, torch.bfloat16):
        _cross_entropy(report, *inputs(*shape(report), dtype))


def _cross_entropy(report, logits, target):
    scratch, full = logits.detach().clone().requires_grad_(), logits.dtype == torch.float32
    cases = {
        "torchtitan": peers.torchtitan_cross_entropy(logits, target, logits.shape[1]),
        **_three_ways(peers.cross_entropy, sl.cross_entropy, logits, target),
        "floor: one read, one copy": _read_and_copy(logits, scratch),
        # The copy above has just restored its logits.
        "shardloss, in place": step(
            lambda: sl.cross_entropy(scratch, target, inplace_backward=True), scratch
        ),
    }
    times = report.table(f"cross_entropy, {describe(logits)}", cases, plot=full)
    peer = min(times["eager"], times["torch.compile"])
    report.target("speed-up over the faster peer", peer / times["shardloss"], least=3)
    floor = times["floor: one read, one copy"]
    report.target("in place, over the floor", times["shardloss, in place"] / floor, most=1.6)
    if full:
        extra = report.peak_mib("shardloss") - logits.nbytes / 2**20
        report.target("memory beyond the gradient", extra, most=4, unit="MiB")
        report.target("memory in place", report.peak_mib("shardloss, in place"), most=4, unit="MiB")


def nll_loss(report):
    logits, target = inputs(*shape(report))
    cases = _three_ways(F.nll_loss, sl.nll_loss, logits, target)
    cases["floor: one write"] = torch.empty_like(logits).zero_
    report.table(f"nll_loss, {describe(logits)}", cases)


def scaling(report):
    tokens, classes = shape(report)
    batches = inputs(tokens, classes), inputs(10 * tokens, classes)
    # In place no page is faulted in, so that table shows the kernels alone. It spoils the logits.
    for way, in_place in (("", False), (" in place", True)):
        loss = functools.partial(sl.cross_entropy, inplace_backward=in_place)
        cases = {
            f"shardloss, {len(target)} tokens": step(functools.partial(loss, x, target), x)
            for x, target in batches
        }
        times = report.table(f"cross_entropy{way}, {classes} classes, float32", cases)
        once, tenfold = times.values()
        report.target("time at ten times the rows", tenfold / once, most=11.5)


def post_training(report):
    (logits, target), teacher = inputs(*shape(report)), inputs(*shape(report))[0].detach()
    scratch, size = torch.empty_like(teacher), describe(logits)
    floor = {"floor: one read, one copy": _read_and_copy(logits, scratch)}

    cases = _three_ways(peers.stats_sum, stats_sum, logits, target) | floor
    cases["shardloss, cross_entropy"] = step(lambda: sl.cross_entropy(logits, target), logits)
    times = report.table(f"token_stats with entropy, {size}", cases, plot=True)
    report.target("speed-up over eager", times["eager"] / times["shardloss"], least=4)
    ratio = times["shardloss"] / times["shardloss, cross_entropy"]
    report.target("over cross_entropy", ratio, most=1.4)

    extras = policy_extras(logits, target)
    cases = _three_ways(peers.policy_loss, policy_loss, logits, target, *extras) | floor
    report.table(f"token_loss, clipped policy, {size}", cases, plot=True)

    cases = _three_ways(peers.forward_kl, sl.distillation_loss, logits, teacher)
    cases["floor: three reads, one copy"] = _read_and_copy(logits, scratch, teacher)
    times = report.table(f"distillation_loss, forward KL, {size}", cases, plot=True)
    report.target("speed-up over eager", times["eager"] / times["shardloss"], least=3)
