"""The fused forward of a transformers model, for verl's FSDP engines.

verl's own takes the place of the model's and reads `lm_head.weight`. That loses a bias, a softcap,
a scale, an adapter and FSDP's hooks. Ours is the model's own forward, with its head fused.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from shardloss.fusion.fuse import fuse_head
from shardloss.integrations.hooks import Framework
from shardloss.losses.token_stats import token_stats

VERL = Framework("verl", "0.9.1")
# The arguments of verl's forward that are a model's own.
_PASSED_ON = {
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids", "cache_position"),
    *("past_key_values", "use_cache", "output_attentions", "output_hidden_states", "return_dict"),
}


def fuse(model: Any, check: Callable[[], None]) -> None:
    """From now on `model` calls `check`, and returns each token's log-probability and entropy."""
    head = model.get_output_embeddings()
    name = next((name for name, module in model.named_modules() if module is head), None)
    if name is None:
        raise ValueError(
            f"{type(model).__name__} has no output embeddings to fuse; "
            "set use_fused_kernels=False for this model"
        )
    if getattr(model.forward, "func", None) is not _scoring_forward:
        own = fuse_head(model, name).forward
        # verl looks in the signature for the arguments that the model can take.
        model.forward = functools.update_wrapper(
            functools.partial(_scoring_forward, own, check), own, updated=()
        )


def _scoring_forward(
    forward: Callable[..., object],
    check: Callable[[], None],
    /,
    input_ids: Tensor | None = None,
    *args: object,
    labels: Tensor | None = None,
    shift_labels: Tensor | None = None,
    temperature: float = 1.0,
    logits_to_keep: object = 0,  # verl scores every token
    **kwargs: object,
) -> object:
    from verl.models.transformers import dense_common

    check()
    theirs = inspect.signature(dense_common.forward_with_torch_backend).parameters
    for name in (kwargs.keys() & theirs.keys()) - _PASSED_ON:  # a model would swallow these
        if isinstance(kwargs[name], Tensor) or kwargs[name] != theirs[name].default:
            raise VERL.changed(f"the fused forward was given {name}, which is new")
    if shift_labels is None:
        if (tokens := input_ids if labels is None else labels) is None:
            raise ValueError("the fused forward needs input_ids, labels or shift_labels")
        shift_labels = tokens.roll(-1, -1)

    def score(output: Any) -> object:
        if output.logits is None:
            raise RuntimeError("verl has already replaced this model's forward; patch() earlier")
        targets = shift_labels.long()
        stats = token_stats(output.logits, targets, entropy=True, temperature=temperature)
        kept = {
            x: getattr(output, x, None) for x in ("past_key_values", "hidden_states", "attentions")
        }
        return dense_common.CausalLMOutputForPPO(
            log_probs=stats.logprob, entropy=stats.entropy, **kept
        )

    return forward(input_ids, *args, loss_fn=score, **kwargs | {"return_dict": True})
