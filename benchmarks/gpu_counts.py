"""Counts what forward plus backward asks of a GPU, without one: launches, matmuls and memory.

The calls run at full size on meta tensors, in bf16, and their class shards on a fake process group.
"""

import argparse
import collections
import contextlib
import math
import pathlib
import sys
import weakref
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

sys.path.insert(0, str(pathlib.Path(__file__).resolve().parents[1] / "src"))
import shardloss as sl
from shardloss.linear.buffer import GradBuffer
from shardloss.linear.logits import FrameworkLinearLogits

FEATURES, CLASSES, GIB = 4096, 128256, 2**30
_MATMULS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_"}
# These allocate, relabel or wait. Like views, they start no kernel.
_NO_KERNEL = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize_"),
    *("detach", "alias", "_unsafe_view", "lift_fresh", "wait_tensor", "_wrap_tensor_autograd"),
}


class Work(NamedTuple):
    launches: list  # by name; a collective is one
    flops: int  # of the matmuls
    moved_bytes: int  # by all else: the size of each tensor that a launch is given or makes
    peak_bytes: int  # beyond the inputs, and with the gradients
    held_bytes: int  # between forward and backward


class Call(NamedTuple):
    loss: str  # a key of LOSSES
    tokens: int = 8192
    shards: int = 1
    frozen_head: bool = False
    workspace_bytes: int | None = None
    bias: bool = False
    backend: str = "triton"
    float32_head: bool = False
    grad_buffer: bool = False  # a float32 one, like Megatron's `main_grad`

    @property
    def matmul_flops(self):
        return 2 * self.tokens * FEATURES * (CLASSES // self.shards)


class _Operands:
    def __init__(self, call):
        def matrix(rows, columns):
            return torch.empty(rows, columns, dtype=torch.bfloat16, device="meta")

        width = CLASSES // call.shards
        self.logits = matrix(call.tokens, width).requires_grad_()
        self.teacher = matrix(call.tokens, width)
        hidden = matrix(call.tokens, FEATURES).requires_grad_()
        weight = matrix(width, FEATURES).to(torch.float32 if call.float32_head else torch.bfloat16)
        weight.requires_grad_(not call.frozen_head)
        bias = matrix(1, width)[0].requires_grad_() if call.bias else None
        self.layer = sl.LinearLogits(hidden, weight, bias, workspace_bytes=call.workspace_bytes)
        if call.grad_buffer:
            weight.main_grad = torch.empty_like(weight, dtype=torch.float32)
            buffer = GradBuffer(weight, "main_grad")
            self.layer = FrameworkLinearLogits(hidden, weight, buffer=buffer)
        self.teacher_layer = sl.LinearLogits(matrix(*hidden.shape), matrix(*weight.shape))
        self.target = torch.empty(call.tokens, dtype=torch.int64, device="meta")
        self.support = self.target.new_empty(call.tokens, 64)
        self.advantage = torch.empty(call.tokens, device="meta")


def _policy(stats, advantage):
    return -stats.logprob * advantage


def _probed_policy(stats, advantage):
    """Its trace does not prove that it treats each token alone."""
    return -torch.stack([stats.logprob * advantage, stats.logsumexp], -1).amin(-1)


def _add_to_main_grad(weight):
    weight.main_grad.add_(weight.grad)


def _unfused(x, **how):
    hidden, weight = x.layer.hidden, x.layer.weight
    logits = hidden.to(weight.dtype) @ weight.T
    if hasattr(weight, "main_grad"):  # as Megatron's DDP does
        weight.register_post_accumulate_grad_hook(_add_to_main_grad)
    return sl.cross_entropy(logits, x.target, inplace_backward=True, **how)


LOSSES = {
    "stored cross_entropy": lambda x, **how: sl.cross_entropy(x.logits, x.target, **how),
    "stored KL": lambda x, **how: sl.distillation_loss(x.logits, x.teacher, **how),
    "unfused in place": _unfused,
    "fused cross_entropy": lambda x, **how: sl.cross_entropy(x.layer, x.target, **how),
    "fused token_loss": lambda x, **how: sl.token_loss(
        x.layer, x.target, _policy, x.advantage, **how
    ),
    "fused token_loss, probed": lambda x, **how: sl.token_loss(
        x.layer, x.target, _probed_policy, x.advantage, **how
    ),
    "fused token_stats": lambda x, **how: sl.token_stats(x.layer, x.target, **how).logprob.sum(),
    "fused reduction=none": lambda x, **how: sl.cross_entropy(
        x.layer, x.target, reduction="none", **how
    ).sum(),
    "fused support of 64": lambda x, **how: sl.token_stats(
        x.layer, x.target, support=x.support, **how
    ).logprob.sum(),
    "fused 64 targets": lambda x, **how: sl.token_stats(x.layer, x.support, **how).logprob.sum(),
    "fused KL": lambda x, **how: sl.distillation_loss(x.layer, x.teacher_layer, **how),
}

CALLS = [
    *(Call(loss, shards=shards) for loss in LOSSES if "probed" not in loss for shards in (1, 8)),
    *(
        Call(loss, shards=shards, grad_buffer=True)
        for shards in (1, 8)
        for loss in ("unfused in place", "fused token_stats")
    ),
    *(Call(loss, float32_head=True) for loss in ("unfused in place", "fused cross_entropy")),
    *(Call(f"fused {x}", 16384) for x in ("token_stats", "token_loss", "token_loss, probed")),
    *(
        Call(loss, tokens)
        for tokens in (2048, 4096, 16384, 65536)
        for loss in ("unfused in place", "fused cross_entropy")
    ),
    Call("fused cross_entropy", workspace_bytes=256 * 2**20),
    Call("fused cross_entropy", 2048, frozen_head=True),
    Call("fused cross_entropy", frozen_head=True),
    Call("fused token_stats", frozen_head=True),
    Call("fused cross_entropy", bias=True),
    Call("fused cross_entropy", backend="triton_matmul"),
]


def count_call(call):
    """The `Work` of the second such call, since the first may trace or fill caches."""
    with class_shards(call.shards) as vocab, sl.use_backend(call.backend):
        loss, first, second = LOSSES[call.loss], _Operands(call), _Operands(call)
        count(lambda: loss(first, vocab=vocab))
        return count(lambda: loss(second, vocab=vocab))


def count(forward):
    """The `Work` of ``forward().backward()`` on meta tensors."""
    tally = _Tally()

    def launch(kernel, **given):
        name = kernel.fn.__name__
        tally.launches.append(f"triton {name}")
        if name == "matmul_stats":
            tally.flops += 2 * given["count"] * given["width"] * given["features"]
        else:
            tally.moved += _triton_bytes(name, given)

    with (
        # shardloss then chooses for meta tensors as it does for an H100's.
        mock.patch("shardloss.kernels.backends._for_device", _always_triton),
        mock.patch("shardloss.kernels.matmul.operand_dtype", lambda device, precision: precision),
        mock.patch.object(JITFunction, "run", launch),
        mock.patch.object(InterpretedFunction, "run", launch),
        tally,
    ):
        loss = forward()
        held = sum(tally.live.values())
        loss.backward()
    return Work(tally.launches, tally.flops, tally.moved, tally.peak, held)


def _triton_bytes(name, given):
    """Some kernels are given whole rows, and touch a part of each."""
    if name in ("merge_stats", "target_grad"):
        given = given | {"logits": None}
    if name != "tile_stats":
        return sum(tensor.nbytes for tensor in _on_device(given))
    share = given["logits"].shape[1] / given["width"]
    return given["logits"].nbytes + share * sum(
        x.nbytes for x in _on_device([given["packed"], given["states"]])
    )


def _always_triton(name, logits):
    """Unlike a Mock, this does not keep `logits` alive."""
    return "triton"


class _Tally(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launches, self.flops, self.moved, self.peak = [], 0, 0, 0
        self.live = {}  # the bytes of each storage made here and not yet freed, by its id

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if op.namespace == "shardloss":  # for meta tensors, torch would run only its shape function
            with self:
                return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        if name in _MATMULS:
            left, right = _on_device(args)[-2:]
            self.flops += 2 * math.prod(left.shape) * right.shape[-1]
        # torch has no meta kernel for a matmul with both out= and out_dtype=.
        result = kwargs["out"] if name in _MATMULS and "out" in kwargs else op(*args, **kwargs)
        inputs, outputs = _on_device((args, kwargs)), _on_device(result)
        inputs, outputs = ([x for x in xs if not x.is_sparse] for xs in (inputs, outputs))
        # An op that returns nothing, like an assert, works on its inputs.
        if not op.is_view and name not in _NO_KERNEL and any(x.numel() for x in outputs or inputs):
            self.launches.append(name)
            if name not in _MATMULS:
                self.moved += sum(tensor.nbytes for tensor in (*inputs, *outputs))
        self._note_memory(inputs, outputs)
        return result

    def _note_memory(self, inputs, outputs):
        given = {id(tensor.untyped_storage()) for tensor in inputs}
        for storage in (tensor.untyped_storage() for tensor in outputs):
            key = id(storage)
            if key not in self.live:
                if key in given:
                    continue
                weakref.finalize(storage, self.live.pop, key)
            self.live[key] = storage.nbytes()
        self.peak = max(self.peak, sum(self.live.values()))


def _on_device(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.is_meta]


@contextlib.contextmanager
def class_shards(shards):
    """The `Vocab` of the first of this many."""
    if shards == 1:
        yield None
        return
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=shards)
    try:
        yield sl.Vocab(CLASSES, dist.group.WORLD)
    finally:
        dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="count the losses whose names hold this")
    parser.add_argument("--launches", action="store_true", help="also name each call's launches")
    arguments = parser.parse_args()
    print("| Loss | Tokens | Shards | Launches | Matmuls | Bytes a logit | Peak GiB | Held GiB |")
    print("|---|---|---|---|---|---|---|---|")
    for call in (call for call in CALLS if arguments.only in call.loss):
        work, name = count_call(call), call.loss
        name += ", frozen head" if call.frozen_head else ""
        name += f", {call.workspace_bytes >> 20} MiB workspace" if call.workspace_bytes else ""
        name += ", float32 buffer" if call.grad_buffer else ""
        name += ", float32 head" if call.float32_head else ""
        name += ", with a bias" if call.bias else ""
        name += ", Triton's matmul" if call.backend == "triton_matmul" else ""
        cells = [name, call.tokens, call.shards, len(work.launches)]
        cells += [f"{work.flops / call.matmul_flops:.3g}"]
        cells += [f"{work.moved_bytes / (call.tokens * CLASSES / call.shards):.1f}"]
        cells += [f"{size / GIB:.2f}" for size in (work.peak_bytes, work.held_bytes)]
        print(f"| {' | '.join(map(str, cells))} |")
        if arguments.launches:
            named = collections.Counter(work.launches).most_common()
            print("   ", ", ".join(f"{times} {launch}" for launch, times in named))


if __name__ == "__main__":
    main()
