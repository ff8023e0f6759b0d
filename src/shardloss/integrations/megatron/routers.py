"""Gives each router's own losses their share of the step.

Megatron scales them by rules that differ with its version and config, and that take all
micro-batches to have equally many tokens. It still computes and logs them, without a gradient.
"""

import functools
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from shardloss.integrations.megatron.trial import MEGATRON

if TYPE_CHECKING:
    from megatron.core.models.gpt import GPTModel
    from megatron.core.transformer.moe.router import TopKRouter

_Z_LOSS, _BALANCE = "apply_z_loss", "attach_and_log_load_balancing_loss"


class WeighedRouter:
    """Stands in for the two methods of a router that attach its losses."""

    def __init__(self, router: "TopKRouter", depths: list[int], device: torch.device) -> None:
        if missing := [x for x in (_Z_LOSS, _BALANCE) if not hasattr(type(router), x)]:
            raise MEGATRON.changed(f"{type(router).__name__} has no {missing[0]}")
        self.router, self.depths = router, depths  # those whose tokens it routes
        # For a token's z-loss without a padding mask and with one, and for a balance loss. It is
        # written in place, since a CUDA graph may have captured the router.
        self.weights = torch.zeros(3, device=device)
        # While this is a list, each call adds its count of tokens, and whether it had a mask.
        self.routed: list[tuple[Tensor | int, bool]] | None = None
        self.has_run = False

    def install(self) -> None:
        vars(self.router).update({_Z_LOSS: self._z_loss, _BALANCE: self._balance})

    def remove(self) -> None:
        vars(self.router).pop(_BALANCE, None)
        if vars(self.router).get(_Z_LOSS) == self._z_loss:  # a step's mean puts its own there
            del vars(self.router)[_Z_LOSS]

    def _z_loss(self, logits: Tensor, padding_mask: Tensor | None = None) -> Tensor:
        from megatron.core.transformer.moe.moe_utils import z_loss_func

        router, masked, self.has_run = self.router, padding_mask is not None, True
        if not (coefficient := router.config.moe_z_loss_coeff):
            return logits
        count = len(logits) if padding_mask is None else (~padding_mask).sum()
        if self.routed is not None:
            self.routed.append((count, masked))
        if not (router.training and torch.is_grad_enabled()):
            return logits
        type(router).apply_z_loss(router, logits.detach(), padding_mask=padding_mask)
        total = z_loss_func(logits.float(), coefficient, padding_mask=padding_mask) * count
        return _attach(logits, total, self.weights[int(masked)])

    def _balance(
        self,
        probs: Tensor,
        coefficient: float,
        loss: Tensor,
        name: str,
        *args: object,
        **kwargs: object,
    ) -> Tensor:
        stock = functools.partial(getattr(type(self.router), _BALANCE), self.router)
        stock(probs.detach(), coefficient, loss.detach(), name, *args, **kwargs)
        if name == "global_load_balancing_loss":  # the data ranks hold parts of one loss
            loss = loss * (self.router.tp_dp_cp_group.size() // self.router.tp_cp_group.size())
        return _attach(probs, loss, self.weights[2])


@torch.inference_mode(False)  # training may follow, and writes to their weights
def routers_of(model: "GPTModel", device: torch.device) -> list[WeighedRouter]:
    from megatron.core.transformer.moe.router import Router

    config, parts = model.config, [(model.decoder, [0])]
    for layer in model.mtp.layers if model.mtp_process else ():
        repeated = getattr(config, "mtp_use_repeated_layer", False)
        every = list(range(1, 1 + config.mtp_num_layers))
        parts.append((layer, every if repeated else [layer.layer_number]))
    return [
        WeighedRouter(module, depths, device)
        for part, depths in parts
        for module in part.modules()
        if isinstance(module, Router)
    ]


def _attach(activation: Tensor, loss: Tensor, weight: Tensor) -> Tensor:
    """`activation`, whose backward also runs that of `loss * weight`."""
    result: Tensor = _Attach.apply(activation, loss * weight)
    return result


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: torch.autograd.function.FunctionCtx, activation: Tensor, loss: Tensor
    ) -> Tensor:
        ctx.save_for_backward(loss)
        return activation

    @staticmethod
    def backward(
        ctx: torch.autograd.function.BackwardCFunction, gradient: Tensor
    ) -> tuple[Tensor, Tensor]:
        return gradient, torch.ones_like(ctx.saved_tensors[0])
