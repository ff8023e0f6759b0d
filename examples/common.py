"""What the examples share: ranks, text, a model with a sharded head, and gradient errors."""

import contextlib
import os
import pydoc_data.topics

import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor, Replicate


@contextlib.contextmanager
def ranks(expected, use_gpus=False):
    """Gives this rank's device. With fewer GPUs than ranks they share, which NCCL refuses."""
    if int(os.environ.get("WORLD_SIZE", 1)) != expected:
        raise SystemExit(f"Run this with torchrun --nproc-per-node {expected}.")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    cards, device = torch.cuda.device_count() if use_gpus else 0, torch.device("cpu")
    if cards and torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % cards)
        torch.cuda.set_device(device)
        torch.cuda.init()  # or a DeviceMesh would choose a card itself
    dist.init_process_group("nccl" if device.type == "cuda" and cards >= expected else "gloo")
    torch.manual_seed(0)
    yield device
    dist.destroy_process_group()


def say(line=""):
    if dist.get_rank() == 0:
        print(line, flush=True)


def paragraphs():
    """English prose from the Python language reference, which ships with Python."""
    found = []
    for _, topic in sorted(pydoc_data.topics.topics.items()):
        for block in topic.split("\n\n"):
            text = " ".join(block.split())
            if block[:1].isupper() and text.endswith(".") and len(text) > 60:
                found.append(text)
    return list(dict.fromkeys(found))


def language_model(name):
    """The tokenizer, the trunk, and the output weight, untied so that it can be sharded."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.eval()  # without dropout, gradients can be compared
    return tokenizer, model.transformer, model.lm_head.weight.detach().clone()


def encode(tokenizer, texts, length):
    """Token ids, and labels that ignore the padding."""
    options = {"padding": "max_length", "truncation": True, "max_length": length}
    batch = tokenizer(texts, return_tensors="pt", **options)
    return batch.input_ids, batch.input_ids.masked_fill(batch.attention_mask == 0, -100)


def whole(tensor):
    """`full_tensor`, without its all-gather, which crashes on gloo with GPU tensors."""
    if not isinstance(tensor, DTensor):
        return tensor
    mesh = tensor.device_mesh
    summed = [Replicate() if each.is_partial() else each for each in tensor.placements]
    local = tensor.detach().redistribute(mesh, summed).to_local()
    for axis in reversed(range(mesh.ndim)):
        if summed[axis].is_shard():
            local = gather(local, mesh.get_group(axis), summed[axis].dim)
    return local


def gather(shard, group=None, dim=0):
    """Shards of any sizes, made whole by way of the host."""
    shards = [None] * dist.get_world_size(group)
    dist.all_gather_object(shards, shard.cpu(), group)
    return torch.cat(shards, dim).to(shard.device)


def relative_error(gradients, exact):
    """The norm of the difference over the norm of `exact`, across all parameters."""
    pairs = list(zip(gradients, exact, strict=True))
    error = sum((ours - theirs).square().sum() for ours, theirs in pairs)
    return (error / sum(theirs.square().sum() for _, theirs in pairs)).sqrt().item()


def require(error, limit=1e-4, of="gradient"):
    if not error < limit:
        raise SystemExit(f"shardloss's {of} error is {error:.1e}; it must be under {limit}.")
