"""`fuse_loss`."""

from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedModel

from shardloss.integrations.deferred.fuse import FusedForward, report_unfused

_Model = TypeVar("_Model", bound=nn.Module)


def fuse_loss(
    model: _Model,
    *,
    strict: bool = False,
    workspace_bytes: int | None = None,
    skip_ignored: bool | None = True,
) -> _Model:
    """Fuses a language model's output layer with its loss, in place. See `shardloss.fuse_head`.

    It acts on calls that pass `labels` or ``loss_fn=``. The model's own code still computes the
    loss, so softcaps, scales, shifts and auxiliary losses stay as they are.
    `shardloss.unfuse_head` undoes it.

    Args:
        model: A transformers model, or a PEFT, DDP or other wrapper around one.
        strict: Raise, rather than warn, if the model has no output layer, or on a forward with
            gradients that could not be fused.
        workspace_bytes, skip_ignored: As in `shardloss.LinearLogits`, except that ignored tokens
            skip the head on every device.
    """
    inner = pretrained_model(model)
    if inner is None:
        raise TypeError(
            f"model is a {type(model).__name__}, which holds no transformers model; "
            "use shardloss.fuse_head(model, name_of_its_head)"
        )
    forward = _ForwardWithLabels(inner, "", strict, workspace_bytes, skip_ignored)
    if inner.get_output_embeddings() is None:
        report_unfused(type(inner).__name__, "get_output_embeddings() gives none", strict)
    else:
        forward.install()
    return model


def pretrained_model(model: nn.Module) -> Any:
    """The outermost transformers model in `model`, or None."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return next((module for module in modules if isinstance(module, PreTrainedModel)), None)


class _ForwardWithLabels(FusedForward):
    def install(self) -> None:
        super().install()
        names = list(self.__signature__.parameters)
        self._labels_at = names.index("labels") if "labels" in names else len(names)

    def find_head(self) -> nn.Module:
        return self._model.get_output_embeddings()  # type: ignore[operator, no-any-return]

    def expects_loss(self, args: Any, kwargs: Any) -> bool:
        by_position = len(args) > self._labels_at and args[self._labels_at] is not None
        return by_position or kwargs.get("labels") is not None
