"""Small inputs on which an untested verl's hooks must do what ours do.

They are on the worker's device, since verl's kernels run nowhere else.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from shardloss.integrations.hooks import refusing_errors
from shardloss.integrations.verl.forward import VERL, fuse

TOLERANCE = 2e-3  # verl's kernels may multiply in TF32
_CLASSES, _FEATURES, _TOKENS = 128, 128, 16  # verl's kernel needs a multiple of 128 features


def arguments() -> dict[str, object]:
    """A value for each argument of the two fused functions."""
    from verl.utils.experimental.torch_functional import FusedLinearForPPO

    hidden, weight, labels = _draw(_TOKENS, _FEATURES), _draw(_CLASSES, _FEATURES) / 8, _labels()
    return {
        **dict.fromkeys(("hidden_states", "hidden"), hidden.requires_grad_()),
        **dict.fromkeys(("vocab_weights", "weight"), weight.requires_grad_()),
        **dict.fromkeys(("input_ids", "labels"), labels),
        "temperature": 0.7,
        "self": FusedLinearForPPO(),
    }


@refusing_errors(VERL, "the fused forward")
def compare_forwards(patch_forward: Callable[..., object]) -> None:
    """Raises unless a plain model gives the same with verl's fused forward as with ours."""
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=_CLASSES,
        hidden_size=_FEATURES,
        intermediate_size=8,
        num_hidden_layers=0,  # verl may have given attention a kernel that needs half precision
        num_attention_heads=1,
        initializer_range=0.1,
    )
    labels = _labels()[None]
    with torch.random.fork_rng([]), torch.device("cpu"):
        ours = transformers.LlamaForCausalLM(config).to(labels.device, torch.float32)
    theirs = copy.deepcopy(ours)
    theirs.__class__ = type("Trial", (type(ours),), {})  # verl patches the class
    patch_forward(theirs, use_fused_kernels=True, fused_kernels_backend="torch")
    fuse(ours, lambda: None)
    inputs = {"input_ids": labels, "temperature": 0.7, "return_dict": True, "use_cache": False}
    for extra in ({}, {"shift_labels": labels.flip(-1)}):
        found, expected = (_outputs(model, inputs | extra) for model in (ours, theirs))
        torch.testing.assert_close(found, expected, rtol=10 * TOLERANCE, atol=TOLERANCE)


def _outputs(model: Any, inputs: Mapping[str, object]) -> dict[str, Tensor]:
    with torch.no_grad(), torch.autocast(model.device.type, enabled=False):
        return dict(model(**inputs))


def _labels() -> Tensor:
    return _draw(_TOKENS, _CLASSES).argmax(-1)


def _draw(*shape: int) -> Tensor:
    from verl.utils.device import get_device_id

    values = torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return values.bfloat16().to(get_device_id(), torch.float32)  # which TF32 holds exactly
