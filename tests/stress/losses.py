"""Each loss of a case twice: by shardloss, and by plain torch. Both give results by name."""

import math
import warnings

import torch

import shardloss as sl
from tests.patching.calls import function_of
from tests.stress.arguments import DIVERGENCES
from tests.support import reference
from tests.support.heads import computed, described
from tests.support.placing import STUDENT, TEACHER

# Stands for -inf in the reference, where torch would make 0 * -inf a NaN.
FAR_BELOW = -1e100


def ours(case, call):
    call = dict(call)
    if case.loss.startswith("F."):
        with sl.patch():
            return _functional(case, call)
    if case.has("global_mean") and case.reduction == "mean" and "normalizer" not in call:
        counted = {
            key: call[key] for key in ("weight", "token_weight", "ignore_index") if key in call
        }
        class_dim = case.class_dim if case.has("probabilities") else None
        call["normalizer"] = sl.GlobalMean(call["target"], **counted, class_dim=class_dim)
    head = {
        "hidden_grad": "partial" if case.has("partial") else "reduce",
        "workspace_bytes": [1, 600, 5000][case.seed % 3] if case.has("chunks") else None,
        "skip_ignored": False if case.has("keep_ignored") else None,
    }
    if head["workspace_bytes"] and math.prod(case.tokens) > 16:  # every chunk costs a collective
        head["workspace_bytes"] = math.prod(case.tokens) * (case.classes + 16)
    if case.loss == "linear_cross_entropy":
        return {"loss": sl.linear_cross_entropy(**call, **head)}
    logits = described(call, STUDENT, **head)
    if case.loss in ("cross_entropy", "nll_loss"):
        if case.class_dim != min(1, len(case.tokens)):
            call["class_dim"] = case.class_dim - case.seed % 2 * logits.dim()
        if case.has("inplace_backward"):
            call["inplace_backward"] = True
        return {"loss": getattr(sl, case.loss)(logits, **call)}
    if case.loss in DIVERGENCES:
        teacher = described(call, TEACHER, **head)
        return {"loss": sl.distillation_loss(logits, teacher, divergence=case.loss, **call)}
    if case.loss == "top_k":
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
        stats = sl.token_stats(logits, target, **call)._asdict()
        return {key: value for key, value in stats.items() if value is not None}
    extras = call.pop("advantage"), call.pop("bonus"), case
    return {"loss": sl.token_loss(logits, target, _policy, *extras, **call)}


def exact(case, call):
    """`call` is whole, and holds neither NaN nor -inf."""
    call = dict(call)
    if case.form:
        return _functional(case, call)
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
    elif case.loss == "top_k":
        losses = _top_k(case, logp, call["top_indices"], call["top_logprobs"], temperature)
    else:
        logprob = None
        if "target" in call:
            target = call["target"] if case.has("picks") else call["target"][..., None]
            used = target != call.get("ignore_index", -100)
            logprob = logp.gather(-1, target.where(used, 0)).where(used, 0)
            logprob = logprob if case.has("picks") else logprob.squeeze(-1)
            weights = weights * used.any(-1)
        entropy = -(logp.exp() * logp).sum(-1) if case.has("entropy") else None
        argmax = z.argmax(-1) if case.has("argmax") else None
        stats = sl.TokenStats(logprob, peak + z.logsumexp(-1), entropy, argmax)
        if case.loss == "token_stats":
            return {key: value for key, value in stats._asdict().items() if value is not None}
        losses = _policy(stats, call["advantage"], call["bonus"], case)
    if "token_weight" in call:
        weights = weights * call["token_weight"]
    weights = weights.where(weights != 0, 0)  # an ignored token's weight gets no gradient
    if case.reduction == "mean" and "normalizer" not in call and weights.sum() == 0:
        return {"loss": losses.sum() * 0 + math.nan}
    loss = reference.reduced(losses * weights, weights, case.reduction, call.get("normalizer"))
    return {"loss": loss}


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
