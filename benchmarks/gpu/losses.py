"""A case's loss by shardloss and by PyTorch. Each function takes the case and its inputs."""

import torch
import torch.nn.functional as F

import shardloss as sl
from benchmarks.gpu.cases import SUPPORT
from benchmarks.gpu.shard import vocab_of

# The mean of the log-probabilities, as a trainer gets them: all but the first log the entropy too.
LOGPROBS = ("support", "support_logging_entropy", "logprob")


def ours(case, inputs, backend="triton", **layer_options):
    """`layer_options` are keywords of `LinearLogits`."""

    def logits_of(side):
        return sl.LinearLogits(*side, **layer_options) if case.fused else side[0]

    logits, options = logits_of(inputs.student), {"softcap": case.softcap, "vocab": vocab_of(case)}
    with sl.use_backend(backend):
        if case.loss == "cross_entropy":
            return sl.cross_entropy(logits, *inputs.per_token, **options)
        if case.loss == "forward_kl":
            return sl.distillation_loss(logits, logits_of(inputs.teacher), **options)
        if case.loss == "top_k":
            return sl.top_k(logits, SUPPORT, **options).logprobs.mean()
        if case.loss == "many_logprobs":
            return sl.token_stats(logits, *inputs.per_token, **options).logprob.mean()
        if case.loss in LOGPROBS:
            target, support = (*inputs.per_token, None)[:2]
            options |= {"support": support, "entropy": case.loss != "support"}
            return sl.token_stats(logits, target, **options).logprob.mean()
        target, advantage = inputs.per_token
        if case.loss == "token_loss":
            return sl.token_loss(logits, target, _our_policy, advantage, entropy=True, **options)
        stats = sl.token_stats(logits, target, entropy=True, **options)
        return _our_policy(stats, advantage).mean()


def ours_in_place(case, inputs):
    """Cross entropy of stored bf16 logits, which their gradient then replaces."""
    options = {"softcap": case.softcap, "vocab": vocab_of(case), "inplace_backward": True}
    with sl.use_backend("triton"):
        return sl.cross_entropy(_stored(inputs.student), *inputs.per_token, **options)


def eager(case, inputs):
    logits = _stored(inputs.student).float()
    if case.softcap:
        logits = case.softcap * torch.tanh(logits / case.softcap)
    if case.loss == "cross_entropy":
        return F.cross_entropy(logits, *inputs.per_token)
    if case.loss in LOGPROBS:
        target, *support = inputs.per_token
        if support:
            kept = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, *support, True)
            logits = logits.masked_fill(~kept, -torch.inf)
        return -F.cross_entropy(logits, target)
    logp = logits.log_softmax(-1)
    if case.loss == "top_k":
        return logp.topk(SUPPORT).values.mean()
    if case.loss == "many_logprobs":
        return logp.gather(-1, *inputs.per_token).mean()
    if case.loss == "forward_kl":
        logq = _stored(inputs.teacher).float().log_softmax(-1)
        return F.kl_div(logp, logq, reduction="batchmean", log_target=True)
    target, advantage = inputs.per_token
    logprob = logp.gather(-1, target[:, None])[:, 0]
    return _policy(logprob, -(logp.exp() * logp).sum(-1), advantage).mean()


def _stored(side):
    return F.linear(*side) if len(side) == 2 else side[0]


def _policy(logprob, entropy, advantage):
    ratio = (logprob + 10).exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage) - 0.01 * entropy


def _our_policy(stats, advantage):
    return _policy(stats.logprob, stats.entropy, advantage)
