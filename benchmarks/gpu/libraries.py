"""The rivals in the GPU benchmark, and how each is called. A library is imported on first use."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from benchmarks import peers
from benchmarks.gpu import losses


class Peer(NamedTuple):
    name: str
    modules: list  # that it needs, as named in `wheels`
    serves: Callable  # takes a case
    loss: Callable  # takes a case and its inputs


def _of_matrix(case):
    """Whether it is a cross entropy of rows. Only PyTorch takes images."""
    return case.loss == "cross_entropy" and not case.side


def _liger(case, inputs):
    import liger_kernel.transformers as liger

    summing = {"accum_dtype": torch.float32}  # the weight's gradient, as the others do
    if case.loss == "forward_kl":
        loss = liger.LigerFusedLinearJSD(jsd_beta=0.0, **summing)
        return loss(*inputs.student, *inputs.teacher, None)
    if not case.fused:
        return liger.LigerCrossEntropyLoss(softcap=case.softcap)(*inputs.student, *inputs.per_token)
    hidden, weight = inputs.student
    loss = liger.LigerFusedLinearCrossEntropyLoss(softcap=case.softcap, **summing)
    return loss(weight, hidden, *inputs.per_token)


def _liger_scaled(case, inputs):
    """On Hopper, this is Liger's CuTe kernel."""
    from liger_kernel.ops import LigerFusedLinearScaledCrossEntropyFunction as Loss

    return Loss.apply(*inputs.student, *inputs.per_token, accum_dtype=torch.float32).mean()


def _cut_cross_entropy(case, inputs):
    from cut_cross_entropy import linear_cross_entropy

    # By default it drops small probabilities from the gradient.
    options = {"softcap": case.softcap, "filter_eps": None}
    return linear_cross_entropy(*inputs.student, *inputs.per_token, **options)


def _quack(case, inputs):
    from quack import cross_entropy

    if not case.fused:
        return cross_entropy(*inputs.student, *inputs.per_token)
    hidden, weight = inputs.student
    layer = _quack_layer(case)
    return torch.func.functional_call(layer, {"weight": weight}, (hidden, *inputs.per_token))


@functools.cache
def _quack_layer(case):
    """Its module picks a method from the sizes. Its autotuner would take minutes a shape."""
    from quack.linear_cross_entropy import LinearCrossEntropy

    options = {"chunk_size": 4096, "inplace_backward": True, "tuned": False, "device": "meta"}
    return LinearCrossEntropy(case.features, case.classes, **options)


def _trl(case, inputs):
    return peers.trl_logprob()(*inputs.student, *inputs.per_token).mean()


def _torch_compile(case, inputs):
    return _compiled_eager(case)(case, inputs)


@functools.cache
def _compiled_eager(case):
    torch.compiler.reset()  # it allows a function only eight shapes
    return torch.compile(losses.eager, dynamic=False, fullgraph=True)


# Time that one leaves goes to the rest, so those that compile longest come last.
PEERS = [
    Peer("eager", [], lambda case: True, losses.eager),
    Peer(
        "Liger-Kernel",
        ["liger_kernel"],
        lambda case: _of_matrix(case) or (case.loss == "forward_kl" and case.fused),
        _liger,
    ),
    Peer("TRL", ["trl"], lambda case: case.loss in losses.LOGPROBS[1:], _trl),
    Peer(
        "cut-cross-entropy, exact",
        ["cut_cross_entropy"],
        lambda case: case.loss == "cross_entropy" and case.fused,
        _cut_cross_entropy,
    ),
    Peer(
        "quack",
        ["quack", "cutlass"],
        lambda case: _of_matrix(case) and not case.softcap,
        _quack,
    ),
    Peer(
        "Liger-Kernel, scaled",
        ["liger_kernel", "cutlass"],
        lambda case: case.loss == "cross_entropy" and case.fused and not case.softcap,
        _liger_scaled,
    ),
    Peer("torch.compile", [], lambda case: True, _torch_compile),
]
