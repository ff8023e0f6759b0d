"""`fuse_loss`."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel

from shardloss.fusion.forward import Plan, add_plan
from shardloss.fusion.report import report_unfused
from shardloss.integrations.transformers.normalizing import with_normalizer
from shardloss.integrations.transformers.takeover import Watch
from shardloss.linear.logits import LayerOptions
from shardloss.means.step_mean import StepMean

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

    The model also takes a step's mean as ``normalizer=`` or ``num_items_in_batch=``. Its whole loss
    then counts as much as the labels that it has scored.

    Args:
        model: A transformers model, or a PEFT, DDP or other wrapper around one.
        strict: Raise, rather than warn, if the model has no output layer, or on a forward with
            gradients that could not be fused.
        workspace_bytes, skip_ignored: As in `shardloss.LinearLogits`, except that ignored tokens
            skip the head on every device.
    """
    modules = model.modules() if isinstance(model, nn.Module) else ()
    inner: Any = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if inner is None:
        raise TypeError(
            f"model is a {type(model).__name__}, which holds no transformers model; "
            "use shardloss.fuse_head(model, name_of_its_head)"
        )
    options = LayerOptions(workspace_bytes=workspace_bytes, skip_ignored=skip_ignored)
    plan = LabelsPlan("", strict, options)
    if inner.get_output_embeddings() is None:
        report_unfused(type(inner).__name__, "get_output_embeddings() gives none", strict)
    else:
        add_plan(inner, plan)
    return model


class LabelsPlan(Plan):
    """Users' pickles name this class."""

    returns_logits = True
    watching: RemovableHandle | None = None

    def find_head(self, model: Any) -> nn.Module:
        return model.get_output_embeddings()  # type: ignore[no-any-return]

    def expects_loss(self, arguments: dict[str, object]) -> bool:
        # With that keyword the loss is TRL's, which `Watch` reports.
        return arguments.get("labels") is not None and not arguments.get("fused_lm_head")

    def run(self, forward: Callable[[], object], kwargs: dict[str, object]) -> object:
        normalizer = kwargs.pop("normalizer", None)
        if normalizer is not None and kwargs.get("num_items_in_batch") is not None:
            raise ValueError(
                "normalizer and num_items_in_batch would both divide the loss; pass one"
            )
        if isinstance(kwargs.get("num_items_in_batch"), StepMean):
            normalizer = kwargs.pop("num_items_in_batch")
        if normalizer is None:
            return forward()
        if "loss_fn" in kwargs:
            raise ValueError("with loss_fn=, give the normalizer to the loss that it computes")
        return with_normalizer(forward, normalizer)

    def attach(self, model: Any) -> None:
        self.watching = model.base_model.register_forward_pre_hook(Watch(model, self.strict))

    def detach(self) -> None:
        if self.watching is not None:
            self.watching.remove()
