"""Fine-tunes distilgpt2 on a 2 x 2 mesh: the batch over one axis, the vocabulary over the other.

Every step takes the loss three ways from the same hidden states, and compares each one's
parameter gradients with one process on the whole batch. The fused one updates the model.
It runs on the GPUs if there are any, and otherwise on the CPU.
"""

import argparse
import time

import common
import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import say
from memory import with_peak_gpu_memory, with_peak_memory
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import shardloss as sl

ROWS, LENGTH = 8, 128
TUNED_KERNELS = {"cuda": "triton", "cpu": "numba"}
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


def clock(device):
    """The time once this rank's GPU has caught up."""
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def stored(loss_function, hidden, head, target, weight):
    """The loss from logits. Returns it, its gradients, and the seconds spent in the loss alone."""
    logits = F.linear(hidden, head)
    dist.barrier()
    started = clock(hidden.device)
    loss = loss_function(logits, target, weight)
    (gradient,) = torch.autograd.grad(loss, logits)
    seconds = clock(hidden.device) - started
    return loss, torch.autograd.grad(logits, [hidden, head], gradient), seconds


def fused(hidden, head, target, weight):
    """The same from hidden states. Its seconds include the output layer's matmuls."""
    dist.barrier()
    started = clock(hidden.device)
    logits = sl.LinearLogits(hidden, head, workspace_bytes=16 * 2**20)
    loss = sl.cross_entropy(logits, target, weight)
    return loss, torch.autograd.grad(loss, [hidden, head]), clock(hidden.device) - started


METHODS = {
    "stock PyTorch": lambda *args: stored(F.cross_entropy, *args),
    "shardloss": lambda *args: stored(sl.cross_entropy, *args),
    "shardloss, fused": fused,
}


def main(steps, device):
    on_gpu, methods = device.type == "cuda", dict(METHODS)
    mesh = init_device_mesh(device.type, (2, 2), mesh_dim_names=("data", "vocab"))

    def place(tensor, placements):  # every rank has all of it, so nothing is sent
        return distribute_tensor(tensor, mesh, placements, src_data_rank=None)

    tokenizer, trunk, head = common.language_model("distilbert/distilgpt2")
    ids, labels = (x.to(device) for x in common.encode(tokenizer, common.paragraphs(), LENGTH))
    trunk, weight = trunk.to(device), class_weights(labels, len(head))
    placed_weight = place(weight, [Replicate()] * 2)
    head = place(head.to(device), BY_CLASS).requires_grad_()
    optimizer = torch.optim.SGD([*trunk.parameters(), head], lr=2e-3, foreach=False)
    # Compile the kernels before the clock runs.
    sl.cross_entropy(weight.new_zeros(1, 2).requires_grad_(), ids.new_zeros(1)).backward()

    hardware = torch.cuda.get_device_name() if on_gpu else "the CPU"
    say(
        f"4 {dist.get_backend()} ranks on {hardware}, with the {TUNED_KERNELS[device.type]} kernels"
    )
    if on_gpu and dist.get_backend() == "gloo":
        del methods["stock PyTorch"]
        say("Stock PyTorch is left out: it gathers the logits, which crashes on gloo with a GPU.")
    say(f"{ROWS} x {LENGTH} tokens a step, {len(head)} classes, torch {torch.__version__}")
    say(
        f"{'step':<5}{'':<18}{'loss':>10}{'gradient error':>16}{'loss time':>12}{'peak memory':>13}"
    )
    for step in range(steps):
        rows = slice(step * ROWS, (step + 1) * ROWS)
        target, whole_head = sl.shift_labels(labels[rows]), common.whole(head)
        if dist.get_rank() == 0:
            exact_loss, exact = one_process(trunk, whole_head, ids[rows], target, weight)
            say(f"{step:<5}{'one process':<18}{exact_loss:>10.6f}")

        local = trunk(ids[rows].chunk(2)[mesh["data"].get_local_rank()]).last_hidden_state
        hidden = DTensor.from_local(local.flatten(0, 1), mesh, BY_BATCH)
        target = place(target.flatten(), BY_BATCH)
        for name, method in methods.items():
            probe = with_peak_gpu_memory if on_gpu else with_peak_memory
            result, peak = probe(method, hidden, head, target, placed_weight)
            loss, (for_hidden, for_head), seconds = result
            for_trunk = torch.autograd.grad(
                hidden, [*trunk.parameters()], for_hidden, retain_graph=True
            )
            for gradient in for_trunk:
                dist.all_reduce(gradient, group=mesh["data"].get_group())
            loss, gradients = common.whole(loss).item(), [*for_trunk, common.whole(for_head)]
            if dist.get_rank() == 0:
                error = common.relative_error(gradients, exact)
                figures = f"{loss:>10.6f}{error:>16.1e}{seconds * 1e3:>9.0f} ms{peak:>9.0f} MiB"
                say(f"{'':<5}{name:<18}{figures}")
                if name != "stock PyTorch":
                    common.require(error)
                    common.require(abs(loss / exact_loss - 1), of="loss")

        for parameter, gradient in zip(
            [*trunk.parameters(), head], [*for_trunk, for_head], strict=True
        ):
            parameter.grad = gradient
        optimizer.step()
    say(f"shardloss matched one process at all {steps} steps.")
    say("Loss time is forward plus backward; the fused one includes the output layer's matmuls.")
    say("Step 0's times may include compiling kernels.")
    say("Peak memory is rank 0's growth from hidden states to their gradient and the head's.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3)
    steps = parser.parse_args().steps
    # A backend asked for by name never falls back to another: it runs, or the loss raises.
    with common.ranks(4, use_gpus=True) as device, sl.use_backend(TUNED_KERNELS[device.type]):
        main(steps, device)
