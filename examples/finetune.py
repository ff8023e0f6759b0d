"""Fine-tunes distilgpt2 on a 2 x 2 mesh: the batch over one axis, the vocabulary over the other.

Every step takes the loss three ways from the same hidden states, and compares each one's
parameter gradients with one process on the whole batch. The fused one updates the model.
"""

import argparse
import time

import common
import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import say
from memory import with_peak_memory
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import shardloss as sl

ROWS, LENGTH = 8, 128
BY_BATCH, BY_CLASS = [Shard(0), Replicate()], [Replicate(), Shard(0)]


def class_weights(labels, classes):
    """Frequent tokens weigh less."""
    counts = torch.bincount(labels[labels >= 0], minlength=classes)
    return (counts + 1.0) ** -0.5


def one_process(trunk, head, ids, target, weight):
    head = head.detach().requires_grad_()
    logits = F.linear(trunk(ids).last_hidden_state, head)
    # In float32, torch's own sum over 50257 classes would be the largest error here.
    loss = F.cross_entropy(logits.flatten(0, 1).double(), target.flatten(), weight.double())
    return loss.item(), torch.autograd.grad(loss, [*trunk.parameters(), head])


def stored(loss_function, hidden, head, target, weight):
    """The loss from logits. Returns it, its gradients, and the seconds spent in the loss alone."""
    logits = F.linear(hidden, head)
    dist.barrier()
    started = time.perf_counter()
    loss = loss_function(logits, target, weight)
    (gradient,) = torch.autograd.grad(loss, logits)
    seconds = time.perf_counter() - started
    return loss, torch.autograd.grad(logits, [hidden, head], gradient), seconds


def fused(hidden, head, target, weight):
    """The same from hidden states. Its seconds include the output layer's matmuls."""
    dist.barrier()
    started = time.perf_counter()
    logits = sl.LinearLogits(hidden, head, workspace_bytes=16 * 2**20)
    loss = sl.cross_entropy(logits, target, weight)
    return loss, torch.autograd.grad(loss, [hidden, head]), time.perf_counter() - started


METHODS = {
    "stock PyTorch": lambda *args: stored(F.cross_entropy, *args),
    "shardloss": lambda *args: stored(sl.cross_entropy, *args),
    "shardloss, fused": fused,
}


def main(steps):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "vocab"))
    tokenizer, trunk, head = common.language_model("distilbert/distilgpt2")
    ids, labels = common.encode(tokenizer, common.paragraphs(), LENGTH)
    weight = class_weights(labels, len(head))
    placed_weight = distribute_tensor(weight, mesh, [Replicate()] * 2)
    head = distribute_tensor(head, mesh, BY_CLASS).requires_grad_()
    optimizer = torch.optim.SGD([*trunk.parameters(), head], lr=2e-3, foreach=False)
    with sl.use_backend("numba"):  # compile the kernels before the clock runs
        sl.cross_entropy(torch.zeros(1, 2, requires_grad=True), torch.tensor([0])).backward()

    say(f"{ROWS} x {LENGTH} tokens a step, {len(head)} classes, torch {torch.__version__}")
    say(
        f"{'step':<5}{'':<18}{'loss':>10}{'gradient error':>16}{'loss time':>12}{'peak memory':>13}"
    )
    for step in range(steps):
        rows = slice(step * ROWS, (step + 1) * ROWS)
        target, whole_head = sl.shift_labels(labels[rows]), head.detach().full_tensor()
        if dist.get_rank() == 0:
            loss, exact = one_process(trunk, whole_head, ids[rows], target, weight)
            say(f"{step:<5}{'one process':<18}{loss:>10.6f}")

        local = trunk(ids[rows].chunk(2)[mesh["data"].get_local_rank()]).last_hidden_state
        hidden = DTensor.from_local(local.flatten(0, 1), mesh, BY_BATCH)
        target = distribute_tensor(target.flatten(), mesh, BY_BATCH)
        for name, method in METHODS.items():
            result, peak = with_peak_memory(method, hidden, head, target, placed_weight)
            loss, (for_hidden, for_head), seconds = result
            for_trunk = torch.autograd.grad(
                hidden, [*trunk.parameters()], for_hidden, retain_graph=True
            )
            for gradient in for_trunk:
                dist.all_reduce(gradient, group=mesh["data"].get_group())
            loss, gradients = loss.full_tensor().item(), [*for_trunk, for_head.full_tensor()]
            if dist.get_rank() == 0:
                error = common.relative_error(gradients, exact)
                figures = f"{loss:>10.6f}{error:>16.1e}{seconds * 1e3:>9.0f} ms{peak:>9.0f} MiB"
                say(f"{'':<5}{name:<18}{figures}")
                if name != "stock PyTorch":
                    common.require(error)

        for parameter, gradient in zip(
            [*trunk.parameters(), head], [*for_trunk, for_head], strict=True
        ):
            parameter.grad = gradient
        optimizer.step()
    say("Loss time is forward plus backward; the fused one includes the output layer's matmuls.")
    say("Peak memory is rank 0's growth from hidden states to their gradient and the head's.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3)
    steps = parser.parse_args().steps
    with common.ranks(4):
        main(steps)
