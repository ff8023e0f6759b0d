"""What Megatron-Core's schedules and models do to a loss. Nothing of it is imported to find out."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from shardloss import _frames, _private
from shardloss.sharding import collectives
from shardloss.sharding.faults import Faults

if TYPE_CHECKING:
    from megatron.core.distributed import FullyShardedDataParallel
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.moe.router import TopKRouter

USE_FORWARD_STEP = "use shardloss.integrations.megatron.ForwardStep, which makes each term exact"
MULTI_TOKEN, Z_LOSS, BALANCE = "multi-token losses", "a router z-loss", "a balance loss"
INDEXER = "a sparse attention indexer's loss"
_UNEVEN = (
    f"the model has {Z_LOSS}, which Megatron averages as if every micro-batch and data rank had "
    f"equally many tokens, but they differ; {USE_FORWARD_STEP}"
)

_backward_of_a_mean: int | None = None  # the id of the latest


def loss_divisor() -> float:
    micro_batch = _frames.megatron_micro_batch()
    return 1 if micro_batch is None else micro_batch.loss_divisor


def process_groups(wrapper: nn.Module) -> "ProcessGroupCollection":
    """Those of the model inside, or else the process's own."""
    own = (getattr(module, "pg_collection", None) for module in wrapper.modules())
    collection = sys.modules["megatron.core.process_groups_config"].ProcessGroupCollection
    return next(filter(None, own), None) or collection.use_mpu_process_groups(["dp_cp", "pp"])


def attached_losses(model: nn.Module) -> list[str]:
    """Those that it adds in backward, at a scale that does not follow the main loss's."""
    return sorted({name for config in _configs(model) for name in _attached_under(config)})


def _configs(model: nn.Module) -> list["TransformerConfig"]:
    """A hybrid model's layers may have their own."""
    kind = getattr(sys.modules.get("megatron.core.transformer"), "TransformerConfig", None)
    found = [vars(module).get("config") for module in (model.modules() if kind else ())]
    return list({id(x): x for x in found if kind and isinstance(x, kind)}.values())


def _attached_under(config: "TransformerConfig") -> list[str]:
    kinds, weights = config.moe_router_load_balancing_type, config.moe_aux_loss_coeff
    pairs = zip(kinds, weights, strict=True) if isinstance(kinds, list) else [(kinds, weights)]
    balanced = any(kind.endswith("aux_loss") and weight for kind, weight in pairs)
    present = {
        MULTI_TOKEN: config.mtp_num_layers,
        Z_LOSS: config.num_moe_experts and config.moe_z_loss_coeff,
        BALANCE: config.num_moe_experts and balanced,
        INDEXER: config.dsa_indexer_loss_coeff,
    }
    return [name for name, is_there in present.items() if is_there]


def check_attached_losses(modules: Sequence[nn.Module], scales_gradients: bool) -> None:
    """Raises if a step's mean would leave one of them at a wrong scale."""
    trained = _trained(modules)
    for config in (config for module in trained for config in _configs(module)):
        # By default the others are the mean of the micro-batches' own, as Megatron defines them.
        strict = scales_gradients or config.calculate_per_token_loss
        if wrong := [x for x in _attached_under(config) if strict or x == MULTI_TOKEN]:
            raise ValueError(
                f"the model has {' and '.join(wrong)}, which Megatron scales apart from the loss "
                f"that this mean is for; {USE_FORWARD_STEP}"
            )
    kind = getattr(sys.modules.get("megatron.core.transformer.moe.router"), "TopKRouter", None)
    routers = [x for module in trained if kind for x in module.modules() if isinstance(x, kind)]
    for router in routers:
        if router.config.moe_z_loss_coeff:  # no hook, since Megatron's CUDA graphs refuse those
            vars(router)["apply_z_loss"] = _EvenZLoss(router)


def check_even_sizes(
    modules: Sequence[nn.Module],
    sizes: list[int],
    axes: collectives.Axes,
    device: torch.device,
    faults: Faults,
) -> None:
    """For a router's z-loss. It reads the device, as every MoE layer does to route its tokens."""
    if any(Z_LOSS in attached_losses(module) for module in _trained(modules)):
        own = torch.tensor([max(sizes) - min(sizes), sum(sizes), -sum(sizes)], device=device)
        spread, most, least = collectives.all_reduce(own, axes, "max").abs().tolist()
        if spread or most != least:
            faults.raise_later(ValueError(_UNEVEN), device)


def _trained(modules: Sequence[nn.Module]) -> list[nn.Module]:
    return [module for module in modules if module.training and torch.is_grad_enabled()]


class _EvenZLoss:
    """A router's own `apply_z_loss`, which raises for what the step's targets did not show."""

    def __init__(self, router: "TopKRouter") -> None:
        self._router, self._tokens = router, 0  # of the step's first micro-batch

    def __call__(self, logits: Tensor, padding_mask: Tensor | None = None) -> object:
        router, running = self._router, _frames.megatron_micro_batch()
        if router.training and padding_mask is not None and torch.is_grad_enabled():
            raise ValueError(
                f"the model has {Z_LOSS} and a padding_mask, which a GlobalMean does not count; "
                f"{USE_FORWARD_STEP}"
            )
        if router.training and running is not None and running.index is not None:
            self._tokens = self._tokens if running.index else len(logits)
            if len(logits) != self._tokens:
                raise ValueError(_UNEVEN)
        return type(router).apply_z_loss(router, logits)


def check_experts_under_fsdp(wrapper: "FullyShardedDataParallel") -> None:
    """Before 0.21, Megatron-FSDP drops the experts' own factor if its collective averages."""
    config, settings = wrapper.config, wrapper.ddp_config
    split = config.expert_model_parallel_size > 1 and not config.calculate_per_token_loss
    if split and settings.average_in_collective:
        buffers = sys.modules[
            "megatron.core.distributed.fsdp.src.megatron_fsdp.param_and_grad_buffer"
        ]
        buffers.gradient_reduce_preprocessing(trial := torch.ones((), device="cpu"), 0.5, settings)
        if trial == 1:
            raise ValueError(
                "under average_in_collective, this Megatron-FSDP leaves the experts' gradients "
                "too large; turn that off"
            )


def follow(loss: Tensor) -> bool:
    """Whether a schedule is running this loss of a step's mean. If so, checks what it is given."""
    waiting = [x for x in [_frames.megatron_micro_batch()] if x is not None]

    def check(gradient: Tensor) -> None:
        global _backward_of_a_mean
        _backward_of_a_mean = _private.autograd.backward_id()
        # Popped, since the micro-batch holds the graph that holds this hook.
        if waiting and waiting.pop().has_a_token_count():
            raise RuntimeError(
                "loss_func returned a token count beside the loss of a step's mean, so Megatron "
                "would divide by it again; return two values, (loss, logs)"
            )

    if waiting:
        loss.register_hook(check)
    return bool(waiting)


def is_backward_of_a_mean() -> bool:
    """Whether the running backward pass has come through a loss that `follow` has seen."""
    return _backward_of_a_mean == _private.autograd.backward_id()
