"""`fuse_head` and `unfuse_head`."""

from typing import TypeVar

from torch import nn

from shardloss.fusion.forward import Plan, add_plan, set_plan
from shardloss.linear.logits import LayerOptions
from shardloss.means.wrappers import unwrapped

_Model = TypeVar("_Model", bound=nn.Module)


def fuse_head(
    model: _Model,
    head: str = "lm_head",
    *,
    strict: bool = False,
    workspace_bytes: int | None = None,
    skip_ignored: bool | None = None,
) -> _Model:
    """Fuses the output module of `model` with the losses that its forward computes, in place.

    The head runs with all its hooks, but returns logits that are not yet computed.
    `F.cross_entropy`, `cross_entropy`, `token_stats`, `token_loss` and `distillation_loss` treat
    them as `LinearLogits`, also after casts, reshapes, scales and a softcap. Anything else computes
    them, as if nothing were fused.

    A model that returns its logits now takes ``loss_fn=``, and returns what that makes of its
    output. The loss must run there, inside DDP's and FSDP's forward.

    Args:
        model: The module whose forward calls the head, wrapped or not.
        head: The name of the output module in `model`. It is looked up on each forward. Call
            this once for each of a model's heads.
        strict: Raise, rather than warn, when a forward with gradients could not be fused.
        workspace_bytes, skip_ignored: As in `LinearLogits`.

    >>> model = torch.nn.Sequential(torch.nn.Embedding(4, 8), torch.nn.Linear(8, 4))
    >>> model, tokens = shardloss.fuse_head(model, "1"), torch.tensor([0, 1, 2])
    >>> loss = model(tokens, loss_fn=lambda logits: shardloss.cross_entropy(logits, tokens))
    >>> loss.backward()
    """
    if not isinstance(model, nn.Module) or not isinstance(head, str):
        raise TypeError(
            "fuse_head takes a module and the name of its head, "
            f"got {type(model).__name__} and {type(head).__name__}"
        )
    inner = unwrapped(model)
    if not head or head not in dict(inner.named_modules(remove_duplicate=False)):
        names = [name for name, module in inner.named_modules() if isinstance(module, nn.Linear)]
        hint = f"; its last linear layer is {names[-1]!r}" if names else ""
        raise ValueError(f"head is {head!r}, but {type(inner).__name__} has no such module{hint}")
    options = LayerOptions(workspace_bytes=workspace_bytes, skip_ignored=skip_ignored)
    add_plan(inner, Plan(head, strict, options))
    return model


def unfuse_head(model: _Model) -> _Model:
    """Undoes any `fuse_head` or `fuse_loss` in `model` and its submodules."""
    for module in model.modules():
        set_plan(module, None)
    return model
