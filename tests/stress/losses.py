"""Each loss of a case twice: by shardloss, and by plain torch. Both give results by name."""

import math
import random
import warnings

import torch

import shardloss as sl
from tests.patching.calls import function_of
from tests.stress.arguments import DIVERGENCES
from tests.support import reference
from tests.support.heads import computed, described
from tests.support.placing import STUDENT, TEACHER
from tests.support.ranks import WORLD

# Stands for -inf in the reference, where torch would make 0 * -inf a NaN.
FAR_BELOW = -1e100
_ATTRIBUTES = ("log_sum_squares", "mean_logit")


def ours(case, call):
    """The statistics that a loss returns have their own tests. Here they must change nothing."""
    if not case.has("return_stats") or case.has("module"):
        return _ours(case, dict(call))
    return {"loss": _ours(case, {**call, "return_stats": True})["loss"][0]}


def _ours(case, call):
    if case.loss.startswith("F."):
        with sl.patch():
            return _functional(case, call)
    if case.loss == "reduce_sequences":
        return {"loss": sl.reduce_sequences(call.pop("input"), **call)}
    if case.has("global_mean") and case.reduction == "mean" and "normalizer" not in call:
        counted = {
            key: call[key] for key in ("weight", "token_weight", "ignore_index") if key in call
        }
        class_dim = case.class_dim if case.has("probabilities") else None
        # The ranks outside a smaller mesh make no mean.
        counted["local"] = case.sharding is not None and math.prod(case.sharding.mesh) < WORLD
        call["normalizer"] = sl.GlobalMean(call["target"], **counted, class_dim=class_dim)
    head = {
        "hidden_grad": "partial" if case.has("partial") else "reduce",
        "workspace_bytes": _workspace_bytes(case) if case.has("chunks") else None,
        "skip_ignored": False if case.has("keep_ignored") else None,
    }
    if case.has("fuse_head") and case.sharding is None:
        del head["hidden_grad"]
        return {"loss": sl.fuse_head(_Model(call), strict=True, **head)(call.pop("input"), call)}
    if case.loss == "linear_cross_entropy":
        return {"loss": sl.linear_cross_entropy(**call, **head)}
    logits = described(call, STUDENT, **head)
    if case.loss in ("cross_entropy", "nll_loss"):
        if case.class_dim != min(1, len(case.tokens)):
            call["class_dim"] = case.class_dim - case.seed % 2 * logits.dim()
        if case.has("inplace_backward"):
            call["inplace_backward"] = True
        if case.has("module"):
            module = sl.NLLLoss if case.loss == "nll_loss" else sl.CrossEntropyLoss
            target = call.pop("target")
            return {"loss": module(**call)(logits, target)}
        return {"loss": getattr(sl, case.loss)(logits, **call)}
    if case.loss == "top_k":
        top = sl.top_k(logits, **call)
        return {"argmax": top.indices, "logprob": top.logprobs}
    if case.loss in DIVERGENCES:
        teacher = described(call, TEACHER, **head)
        return {"loss": sl.distillation_loss(logits, teacher, divergence=case.loss, **call)}
    if case.loss == "top_teacher":
        teacher = sl.TopK(
            call.pop("top_indices"),
            call.pop("top_logprobs"),
            renormalize_teacher=not case.has("raw_teacher"),
            renormalize_student=case.has("renormalize_student"),
        )
        return {"loss": sl.distillation_loss(logits, teacher, **call)}
    target = call.pop("target", None)
    call |= {"entropy": case.has("entropy"), "argmax": case.has("argmax")}
    if case.loss == "token_stats":
        call |= {name: case.has(name) for name in (*_ATTRIBUTES, "skip_ignored")}
        stats = sl.token_stats(logits, target, **call)
        stats = stats._asdict() | {name: getattr(stats, name) for name in _ATTRIBUTES}
        return {key: value for key, value in stats.items() if value is not None}
    extras = call.pop("advantage"), call.pop("bonus"), case
    return {"loss": sl.token_loss(logits, target, _policy, *extras, **call)}


def _workspace_bytes(case):
    """From a chunk for each token to all logits at once, packed or not."""
    tokens, choices = math.prod(case.tokens), random.Random(case.seed)
    if tokens <= 16 and choices.random() < 0.3:  # every chunk costs a collective
        return choices.choice([1, 600, 5000])
    return max(1, int(tokens * (case.classes + 16) * choices.choice([1, 1.5, 2.7, 4, 7])))


class _Model(torch.nn.Module):
    """Its head takes the layer out of `call`."""

    def __init__(self, call):
        super().__init__()
        self.lm_head = head = torch.nn.Linear(1, 1)
        del head.weight, head.bias
        head.weight, head.bias = (call.pop(name, None) for name in STUDENT[1:])

    def forward(self, hidden, call):
        return sl.cross_entropy(self.lm_head(hidden), **call, class_dim=-1)


def exact(case, call):
    """`call` is whole, and holds neither NaN nor -inf."""
    call = dict(call)
    if case.form:
        return _functional(case, call)
    if case.loss == "reduce_sequences":
        return {"loss": _of_sequences(**call)}
    if case.has("int32") and "target" in call and not case.has("probabilities"):
        call["target"] = call["target"].long()
    logits = computed(call, STUDENT)
    if "cross_entropy" in case.loss or "nll_loss" in case.loss:
        function = reference.nll_loss if "nll_loss" in case.loss else reference.cross_entropy
        loss = function(logits, **call, class_dim=case.class_dim)
        return {"loss": loss.nan_to_num(0) if case.has("global_mean") else loss}
    temperature = call.get("temperature", 1.0)
    z, peak = reference.centred(logits, call.get("softcap"), temperature, case.classes)
    logp, weights = z.log_softmax(-1), torch.ones_like(peak)
    if case.loss in DIVERGENCES:
        teacher = computed(call, TEACHER).detach()
        teacher, _ = reference.centred(
            teacher, call.get("teacher_softcap"), temperature, case.classes
        )
        losses = _divergence(case.loss, logp, teacher.log_softmax(-1), call["beta"])
    elif case.loss == "top_teacher":
        losses = _top_k(case, logp, call["top_indices"], call["top_logprobs"], temperature)
    elif case.loss == "top_k":
        order = logits[..., : case.classes].sort(descending=True, stable=True).indices
        order = order[..., : call["k"]]
        return {"argmax": order, "logprob": logp.gather(-1, order).detach()}
    else:
        stats, scored = _statistics(case, call, logits, z, peak)
        if case.has("skip_ignored"):
            stats = {key: x if key == "logprob" else x.where(scored, 0) for key, x in stats.items()}
        if case.loss == "token_stats":
            order = (*sl.TokenStats._fields, *_ATTRIBUTES)  # in which they get upstream gradients
            return {key: stats[key] for key in order if key in stats}
        weights, stats = weights * scored, sl.TokenStats(*map(stats.get, sl.TokenStats._fields))
        losses = _policy(stats, call["advantage"], call["bonus"], case)
    if "token_weight" in call:
        weights = weights * call["token_weight"]
    weights = weights.where(weights != 0, 0)  # an ignored token's weight gets no gradient
    if case.reduction == "mean" and "normalizer" not in call and weights.sum() == 0:
        return {"loss": losses.sum() * 0 + math.nan}
    loss = reference.reduced(losses * weights, weights, case.reduction, call.get("normalizer"))
    return {"loss": loss}


def _statistics(case, call, logits, z, peak):
    """Those that the case asks for, and which tokens have a target."""
    logp, scored = z.log_softmax(-1), torch.ones_like(peak, dtype=torch.bool)
    whole = {
        "entropy": lambda: -(logp.exp() * logp).sum(-1),
        "argmax": lambda: z.argmax(-1),
        "log_sum_squares": lambda: (2 * logp).logsumexp(-1).detach(),
        "mean_logit": lambda: (z.mean(-1) + peak).detach(),
    }
    stats = {name: find() for name, find in whole.items() if case.has(name)}
    ids = call.get("support")
    if "target" in call:
        target = call["target"] if case.has("picks") else call["target"][..., None]
        used = target != call.get("ignore_index", -100)
        scored = used.any(-1)
        ids = ids if ids is None else torch.cat([ids, target.where(used, -1)], -1)
    stats["logsumexp"] = peak + z.logsumexp(-1)
    if ids is not None:
        kept = (ids[..., None] == torch.arange(case.classes)).any(-2)
        y = reference.transformed(logits, call.get("softcap"), size=case.classes)
        z, peak = reference.centred(y.where(kept, FAR_BELOW), None, call.get("temperature", 1.0))
        stats["logsumexp"] = (peak + z.logsumexp(-1)).where(kept.any(-1), FAR_BELOW)
    if "target" in call:
        logprob = z.log_softmax(-1).gather(-1, target.where(used, 0)).where(used, 0)
        stats["logprob"] = logprob if case.has("picks") else logprob.squeeze(-1)
    return stats, scored


def _of_sequences(input, reduction, token_weight=None, sequence_ids=None, sequences=None):
    weights = torch.ones_like(input) * (1 if token_weight is None else token_weight)
    parts = [input.where(weights != 0, 0) * weights, weights]
    if sequences:
        members = sequence_ids.flatten() == torch.arange(sequences)[:, None]
        parts = [part.flatten() * members for part in parts]
    total, count = (part.sum(-1) for part in parts)
    return total if reduction == "sum" else total / (count + (count == 0))


def transformed_logits(case, call):
    """What `argmax` ranks."""
    return reference.transformed(
        computed(dict(call), STUDENT), call.get("softcap"), size=case.classes
    )


def ranks_exactly(case):
    """Whether no rounding can make or break a tie for the largest logit."""
    return not (case.fused or case.has("softcap"))


def _functional(case, call):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's, about broadcasting
        return {"loss": function_of(case.loss[2:])(**call)}


def _policy(stats, advantage, bonus, case):
    losses = bonus * stats.logsumexp
    if stats.logprob is not None:
        gain = stats.logprob + stats.logprob.exp()
        losses = losses - advantage * (gain.sum(-1) if case.has("picks") else gain)
    if stats.entropy is not None:
        losses = losses - advantage * stats.entropy
    if stats.argmax is not None and ranks_exactly(case):
        losses = losses + stats.argmax % 3
    return losses


def _divergence(name, logp, logq, beta):
    def kl(logs, other):
        return (logs.exp() * (logs - other)).sum(-1)

    if name != "jsd":
        return kl(logq, logp) if name == "forward_kl" else kl(logp, logq)
    logm = torch.logaddexp(logq + math.log(beta), logp + math.log1p(-beta))
    return beta * kl(logq, logm) + (1 - beta) * kl(logp, logm)


def _top_k(case, logp, indices, logq, temperature):
    used = indices >= 0
    logp = logp.gather(-1, indices.long().where(used, 0))
    if not case.has("raw_teacher"):
        logq = reference.transformed(logq, temperature=temperature).log_softmax(-1)
    if case.has("renormalize_student"):
        logp = logp.where(used, FAR_BELOW).log_softmax(-1)
    return (logq.exp() * (logq - logp)).where(used, 0).sum(-1)
