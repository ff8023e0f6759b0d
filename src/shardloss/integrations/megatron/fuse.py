"""`fuse_loss`."""

import dataclasses
import functools
import importlib.util
import inspect
import sys
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor, nn

from shardloss import _frames
from shardloss._checks import as_integer
from shardloss.integrations.megatron.head import Head, why_not_a_matmul
from shardloss.integrations.megatron.routers import WeighedRouter
from shardloss.integrations.megatron.targets import Targets
from shardloss.integrations.megatron.trial import MEGATRON, check_end
from shardloss.means import megatron
from shardloss.means.wrappers import reductions_in

if TYPE_CHECKING:
    from megatron.core.models.gpt import GPTModel

_Model = TypeVar("_Model")

_MODELS = (
    ("megatron.core.models.gpt.gpt_model", "GPTModel"),
    ("megatron.core.models.hybrid.hybrid_model", "HybridModel"),
)
_REFUSED_OPTIONS = {
    "defer_embedding_wgrad_compute": "keeps the logits' gradient",
    "config_logger_dir": "writes the logits to disk",
    "mtp_kl_loss_weight": "needs the logits",
    "overlap_moe_expert_parallel_comm": "goes round the model's forward",
}


def fuse_loss(
    model: _Model, *, vocab_size: int | None = None, workspace_bytes: int | None = None
) -> _Model:
    """Makes calls with `labels` compute their per-token losses without logits, in place.

    A negative label gets a loss of zero. What cannot be fused exactly raises a `ValueError`.

    Args:
        model: A GPTModel or HybridModel, a wrapper around one, or a list of virtual stages.
        vocab_size: The true class count, to keep padding out of the softmax. By default padded
            rows are classes, as in Megatron's own loss.
        workspace_bytes: As in `shardloss.LinearLogits`.
    """
    if importlib.util.find_spec("megatron") is None:
        raise ModuleNotFoundError(
            f"megatron-core is not installed; shardloss supports {MEGATRON.versions}",
            name="megatron.core",
        )
    given = model if isinstance(model, (list, tuple)) else [model]
    roots = [root for root in given if isinstance(root, nn.Module)]
    stages: list[GPTModel] = [x for root in roots for x in root.modules() if is_language_model(x)]
    if not stages:
        raise TypeError(
            f"model is a {type(model).__name__}, which holds no Megatron GPTModel or HybridModel"
        )
    for name, value in (("vocab_size", vocab_size), ("workspace_bytes", workspace_bytes)):
        if value is not None:
            as_integer(name, value, least=1)  # now, and again where it is used
    if vocab_size is not None and vocab_size > stages[0].vocab_size:
        raise ValueError(f"vocab_size is {vocab_size}, but the model has {stages[0].vocab_size}")
    reductions_in(roots)  # which refuses a wrapper that cannot be right
    for stage in stages:
        _check_fusable(stage)
    for stage in stages:
        head = Head(stage, vocab_size or stage.vocab_size, workspace_bytes)
        vars(stage).setdefault("forward", FusedForward(head)).head = head
    return model


def is_language_model(module: object) -> bool:
    return any(isinstance(module, getattr(sys.modules.get(x), name, ())) for x, name in _MODELS)


@dataclasses.dataclass(eq=False)
class FusedForward:
    """Stands in for the model's `forward`, and changes its output layer and loss.

    `ForwardStep` passes it `step_targets`, and gets their `sums` in place of per-token losses.
    """

    head: Head
    routers: list[WeighedRouter] = dataclasses.field(default_factory=list)  # of a `ForwardStep`
    _tried: bool = False

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._stock)

    @property
    def _stock(self) -> functools.partial[Tensor]:
        return functools.partial(type(self.head.model).forward, self.head.model)

    def __call__(
        self, *args: object, step_targets: list[Targets] | None = None, **kwargs: object
    ) -> Tensor:
        model, signature = self.head.model, self.__signature__
        given = signature.bind(*args, **kwargs).arguments | kwargs
        if torch.is_grad_enabled():  # they must last until backward, which may run them again
            for router in self.routers:
                router.remove() if step_targets is None else router.install()
        labels = given.get("labels")
        if (
            not model.post_process
            or not isinstance(labels, Tensor)
            or given.get("output_processor")
        ):
            return self._stock(*args, **kwargs)
        _check_fusable(model)  # adapters and hooks may have come since
        if not self._tried:
            check_end(self.head, labels.device)
            MEGATRON.say_if_untested()
            self._tried = True

        def end(hidden_states: Tensor, **context: object) -> Tensor:
            parts = hidden_states.chunk(1 + (model.config.mtp_num_layers or 0))
            if step_targets is None:
                return _checked(model, self.head(parts[0], labels).losses)
            detached = getattr(model.config, "mtp_detach_heads", False)
            sums = [
                each.sums(self.head(part, each.labels, logs=each.logs, detached=detached and i > 0))
                for i, (part, each) in enumerate(zip(parts, step_targets, strict=True))
            ]
            return torch.stack(sums)  # one tensor, on which every wrapper can hang its hooks

        # That hook comes after the logits of the multi-token losses, and older versions lack it.
        if "output_processor" in signature.parameters and not model.config.mtp_num_layers:
            return self._stock(*args, **kwargs | {"output_processor": end})
        model.post_process = False  # like an earlier stage, it then returns its hidden states
        try:
            hidden = self._stock(*args, **kwargs)
        finally:
            model.post_process = True
        return end(hidden)


def _check_fusable(model: "GPTModel") -> None:
    if obstacle := _obstacle(model):
        raise ValueError(
            f"shardloss cannot fuse the loss of this {type(model).__name__}: {obstacle}"
        )


def _obstacle(model: "GPTModel") -> str | None:
    from megatron.core.models.common.language_module.language_module import LanguageModule

    for name, reason in _REFUSED_OPTIONS.items():
        if getattr(model.config, name, None):
            return f"{name} {reason}; turn it off"
    if getattr(model.config, "gtp_weight_remat_size", 1) > 1:
        return "gtp_weight_remat_size splits the output weight again; leave it at 1"
    if not isinstance(vars(model).get("forward"), FusedForward | None):
        return "something else has replaced its forward"
    if not model.post_process:
        return None
    name = "compute_language_model_loss"
    if name in vars(model) or getattr(type(model), name) is not getattr(LanguageModule, name):
        return f"its {name} is not Megatron's own"
    return why_not_a_matmul(model.output_layer)


def _checked(model: "GPTModel", losses: Tensor) -> Tensor:
    """Per-token losses for a `loss_func` of the caller's own."""
    if not losses.requires_grad:
        return losses
    if model.config.mtp_num_layers:
        raise ValueError(_inexact(f"the model has {megatron.MULTI_TOKEN}"))
    micro_batch = _frames.megatron_micro_batch()
    if micro_batch is not None and (cause := _why_inexact(model, micro_batch.in_step)):

        def refuse(gradient: Tensor) -> None:
            if not megatron.is_backward_of_a_mean():  # which only backward shows
                raise RuntimeError(_inexact(cause))

        losses.register_hook(refuse)
    return losses


def _why_inexact(model: "GPTModel", micro_batches: int) -> str | None:
    from torch.distributed.fsdp import FSDPModule

    config = model.config
    if not config.calculate_per_token_loss:
        is_whole = micro_batches == 1 and megatron.process_groups(model).dp_cp.size() == 1
        return None if is_whole else "calculate_per_token_loss is off, so means would be averaged"
    if attached := megatron.attached_losses(model):
        return f"the model has {' and '.join(attached)}, which Megatron would scale wrongly"
    if config.finalize_model_grads_func is None:
        return "config.finalize_model_grads_func is None, so nothing would divide by the count"
    if isinstance(model, FSDPModule):
        return "TorchFullyShardedDataParallel does not divide by the count"
    return None


def _inexact(cause: str) -> str:
    return f"this step would not be the whole batch's: {cause}; {megatron.USE_FORWARD_STEP}"
