"""The losses as they are written without shardloss. A peer that is not installed is None."""

import contextlib
import importlib.util

import torch
import torch.nn.functional as F


def cross_entropy(logits, target):
    return F.cross_entropy(logits.float(), target)


def linear_cross_entropy(hidden, weight, target):
    return cross_entropy(F.linear(hidden, weight), target)


def logprob_and_entropy(logits, target):
    logp = logits.log_softmax(-1)
    return logp.gather(1, target[:, None]).squeeze(1), -(logp.exp() * logp).sum(-1)


def stats_sum(logits, target):
    return sum(stat.sum() for stat in logprob_and_entropy(logits, target))


def policy(logprob, entropy, old_logprob, advantage):
    """Each token's clipped policy loss, with an entropy bonus."""
    ratio = (logprob - old_logprob).exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage) - 0.01 * entropy


def policy_loss(logits, target, *extras):
    return policy(*logprob_and_entropy(logits, target), *extras).mean()


def forward_kl(student, teacher):
    logs = student.log_softmax(-1), teacher.log_softmax(-1)
    return F.kl_div(*logs, log_target=True, reduction="batchmean")


def chunked_linear_cross_entropy(hidden, weight, target):
    """A function that runs torch's own chunked loss, forward and backward."""
    if not hasattr(F, "linear_cross_entropy"):
        return None
    options = torch.nn.LinearCrossEntropyOptions()
    return lambda: torch.autograd.grad(
        F.linear_cross_entropy(hidden, weight, target, options=options), (hidden, weight)
    )


def trl_logprob():
    """A function that gives log-probabilities as TRL's trainers get them, with entropy beside."""
    if importlib.util.find_spec("trl") is None:
        return None
    from trl.kernels import ChunkedLogProbFunction

    def logprob(hidden, weight, target, support=None):
        settings = (1.0, 32768, None, 1.0, ("entropy",))  # its trainers' defaults
        return ChunkedLogProbFunction.apply(hidden, weight, None, target, *settings, support, None)[
            0
        ]

    return logprob


def torchtitan_cross_entropy(logits, target, classes, mesh=None):
    """The same for torchtitan's `CrossEntropyLoss`, on a plain class shard if there is a `mesh`."""
    if importlib.util.find_spec("torchtitan") is None:
        return None
    from torchtitan.components.loss import CrossEntropyLoss

    loss = CrossEntropyLoss.Config(global_vocab_size=classes).build()
    count = torch.tensor(len(target))

    def run():
        with _torchtitan_mesh(mesh):
            return torch.autograd.grad(loss(logits, target, count)[0], logits)

    return run


def torchtitan_chunked(hidden, weight, target):
    """The same for torchtitan's `ChunkedLossWrapper`, which calls backward itself."""
    if importlib.util.find_spec("torchtitan") is None:
        return None
    from torchtitan.components.loss import ChunkedLossWrapper

    head = torch.nn.Linear(1, 1, bias=False)
    head.weight = torch.nn.Parameter(weight.detach())
    loss, count = ChunkedLossWrapper.Config().build(), torch.tensor(len(target))
    loss.set_lm_head(head)

    def run():
        gradients = *torch.autograd.grad(loss(hidden, target, count)[0], hidden), head.weight.grad
        head.weight.grad = None
        return gradients

    return run


def _torchtitan_mesh(mesh):
    from torchtitan.distributed.spmd_types import set_current_spmd_mesh

    return contextlib.nullcontext() if mesh is None else set_current_spmd_mesh(mesh)
