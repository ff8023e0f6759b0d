"""Records what a release lets users store and call. Run it on the release's own source:

python -m tests.released.write tests/released/COMMIT
"""

import copy
import dataclasses
import importlib
import inspect
import json
import pathlib
import sys

import torch
from torch import nn

import shardloss as sl

INTEGRATIONS = ("transformers", "torchtitan", "trl", "verl", "megatron", "accelerate", "lightning")
MODULES = ["", "compat.", "testing.", *[f"integrations.{name}." for name in INTEGRATIONS]]
TOKENS, TARGET = torch.tensor([0, 1, 2, 3]), torch.tensor([4, -100, 0, 2])


def parameters(function):
    """The name, kind and default of each."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def signatures():
    found = {}
    for prefix in MODULES:
        module = importlib.import_module(f"shardloss.{prefix}".rstrip("."))
        for name in module.__all__:
            public = getattr(module, name)
            found[prefix + name] = parameters(public)
            for member, value in vars(public).items() if inspect.isclass(public) else ():
                is_method = inspect.isfunction(value) and not member.startswith("_")
                if is_method or dataclasses.is_dataclass(value):
                    found[f"{prefix}{name}.{member}"] = parameters(value)
    return found


def losses():
    weights = {"weight": torch.rand(5) + 0.5, "token_weight": torch.rand(4) + 0.5}
    shared = {**weights, "class_dim": -1, "vocab": sl.Vocab(5)}
    options = {"label_smoothing": 0.1, "softcap": 4.0, "z_loss": 0.01, "inplace_backward": True}
    return {
        "CrossEntropyLoss": sl.CrossEntropyLoss(**shared, **options, temperature=torch.tensor(0.7)),
        "NLLLoss": sl.NLLLoss(**shared, normalizer=3.0),
        "GlobalMean": sl.CrossEntropyLoss(**shared, normalizer=sl.GlobalMean(TARGET, **weights)),
        "DeferredMean": sl.NLLLoss(normalizer=sl.DeferredMean(device="cpu")),
    }


def main(folder):
    from shardloss.integrations.transformers import fuse_loss
    from tests.released.language_model import LanguageModel

    torch.manual_seed(0)
    (folder / "signatures.json").write_text(
        "{\n" + ",\n".join(f'"{k}": {json.dumps(v)}' for k, v in signatures().items()) + "\n}\n"
    )
    for name, module in losses().items():
        logits = torch.randn(4, 7)
        leaf = logits.clone().requires_grad_()
        loss = copy.deepcopy(module)(leaf, TARGET)
        results = (loss.detach(), *torch.autograd.grad(loss, leaf))
        torch.save((module, logits, results), folder / f"{name}.pt")

    layer = sl.LinearLogits(torch.randn(4, 3), torch.randn(7, 3), workspace_bytes=99)
    top = sl.TopK(TOKENS[:, None], torch.zeros(4, 1), renormalize_student=True)
    stats = sl.token_stats(layer, TARGET, entropy=True, vocab=sl.Vocab(5))
    torch.save((sl.Vocab(5), layer, top, stats), folder / "arguments.pt")

    logged = sl.token_stats(layer, TARGET, log_sum_squares=True, mean_logit=True)
    torch.save((layer, logged), folder / "statistics.pt")

    options = {"strict": True, "workspace_bytes": 99, "skip_ignored": False}
    model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7))
    torch.save(sl.fuse_head(model, "1", **options), folder / "fuse_head.pt")
    torch.save(fuse_loss(LanguageModel(), **options), folder / "fuse_loss.pt")


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]))
