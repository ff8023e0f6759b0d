"""`ForwardStep`."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from shardloss import _frames
from shardloss.integrations.megatron import counts
from shardloss.integrations.megatron.counts import Batch
from shardloss.integrations.megatron.fuse import FusedForward, fuse_loss, is_language_model
from shardloss.integrations.megatron.routers import routers_of
from shardloss.integrations.megatron.trial import MEGATRON
from shardloss.means import graph, megatron
from shardloss.means.data_parallel import read_data_ranks
from shardloss.means.step_mean import default_device, size_of
from shardloss.sharding import collectives

if TYPE_CHECKING:
    from megatron.core.models.gpt import GPTModel
    from megatron.core.transformer import TransformerConfig

LossFunc = Callable[[Tensor], tuple[Tensor, dict[str, Tensor]]]
_FIGURES = ("loss", "accuracy", "entropy")


class ForwardStep:
    """A `forward_step_func` for Megatron's schedules, with its own `loss_func`.

    The main loss, each multi-token loss and each router's z-loss are then means over the whole
    step, with or without `calculate_per_token_loss`. To count them, it reads all of a step's
    micro-batches before the first. It calls `fuse_loss` on a model that is not yet fused.

    Args:
        get_batch: Takes the data iterator and the model, as a forward step does, and returns one
            micro-batch as a dict of the model's arguments, on the model's device. The last
            stage needs `labels`, and may have a `loss_mask`.
        log_stats: Whether to report the next token's accuracy and entropy, as further depths do.
    """

    def __init__(
        self, get_batch: Callable[[Iterator[object], nn.Module], Batch], *, log_stats: bool = False
    ) -> None:
        self._get_batch, self._logs_stats = get_batch, log_stats
        self._stages: dict[nn.Module, _Stage] = {}  # a rank has several virtual ones

    def __call__(self, data: Iterator[object], model: nn.Module) -> tuple[Tensor, LossFunc]:
        running = _frames.megatron_micro_batch()
        if running is None or running.index is None:
            raise RuntimeError(
                "a ForwardStep needs to know its micro-batch; pass it as forward_step_func to a "
                "schedule from Megatron's get_forward_backward_func()"
            )
        if running.index == 0:
            if (stage := self._stages.get(model)) is None:
                stage = _Stage(model, self._logs_stats)
                # A rank's first part comes first, so any others are those of another model.
                self._stages = (self._stages if stage.model.vp_stage else {}) | {model: stage}
            batches = [self._get_batch(data, model) for _ in range(running.in_step)]
            stage.begin(batches, running.loss_divisor)
        return self._stages[model].forward(running.index)

    def losses(self) -> dict[str, Tensor]:
        """The latest step's exact losses, by name. Call it on every rank, after the schedule."""
        if not self._stages:
            raise RuntimeError("this ForwardStep has not run; call losses() after the schedule")
        stage = next(iter(self._stages.values()))
        sums = torch.stack([each.sums for each in self._stages.values()]).sum(0)
        axes = (*stage.ranks.axes, *collectives.axes_of_group(stage.model.pg_collection.pp))
        pairs = stage.report(collectives.all_reduce(sums, axes))
        return {name: (total * _inverse(count)).float() for name, (total, count) in pairs.items()}


class _Stage:
    """One part of the model, and its current step."""

    def __init__(self, wrapped: nn.Module, logs_stats: bool) -> None:
        self.wrapped, self.model, self._logs_stats = wrapped, _unwrapped(wrapped), logs_stats
        _check_config(self.model)
        self.ranks = read_data_ranks(wrapped, None, None, None, local=False)
        if not isinstance(self.model.forward, FusedForward):
            fuse_loss(self.model)
        self.device, fused = default_device(wrapped, None), self.model.forward
        fused.routers = self.routers = fused.routers or routers_of(self.model, self.device)
        self._is_checked = False

    def begin(self, batches: list[Batch], loss_divisor: float) -> None:
        model, config = self.model, self.model.config
        if torch.is_grad_enabled() and size_of(self.ranks.axes) < model.pg_collection.dp_cp.size():
            raise ValueError(
                "the model has no wrapper that reduces its gradients over all data ranks; wrap it "
                "in Megatron's DistributedDataParallel, or in one of its two FSDPs"
            )
        has_z_loss = any(each.router.config.moe_z_loss_coeff for each in self.routers)
        self._waiting = dict(
            enumerate(counts.prepare(model, x, self.device, has_z_loss) for x in batches)
        )
        own = torch.stack([each.counts for each in self._waiting.values()])
        # Of one shape, though data ranks may differ in their numbers of micro-batches.
        message = torch.stack([own.sum(0), own[0], torch.full_like(own[0], loss_divisor)])
        totals, self._first_counts, loss_divisors = collectives.all_reduce(message, self.ranks.axes)
        self.sums = own.new_zeros(own.shape[-1], 1 + len(_FIGURES))  # as in `Targets.sums`
        divisor = self.ranks.divisor
        self._factors = _depth_weights(config, totals[counts.SCORED]) * (divisor * loss_divisor)
        if self.routers and torch.is_grad_enabled():
            scale = divisor * _routers_loss_scale(config, self.device)
            # The context ranks' balance losses add up to their micro-batch's.
            balance = 1 / loss_divisors[0, :1]
            for each in self.routers:
                tokens = torch.stack([totals[counts.TOKENS :, i] for i in each.depths]).sum(0)
                shares = [_inverse(tokens) * len(each.depths), balance / len(each.depths)]
                each.weights.copy_(torch.cat(shares) * scale)

    def forward(self, index: int) -> tuple[Tensor, LossFunc]:
        batch = self._waiting.pop(index)
        checks = index == 0 and not self._is_checked and torch.is_grad_enabled()
        for router in self.routers:
            router.routed = [] if checks else None
        targets = [x._replace(logs=self._logs_stats or i > 0) for i, x in enumerate(batch.targets)]
        output = self.wrapped(**batch.arguments, step_targets=targets)
        if checks:
            self._check(output)
        return output, self._loss_func

    def _loss_func(self, sums: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """It gives no token count, so Megatron divides only by what the factors allow for."""
        self.sums += sums.detach()
        return (sums[:, 1] * self._factors.to(sums.dtype)).sum(), self.report(sums.detach())

    def report(self, sums: Tensor) -> dict[str, Tensor]:
        """Each figure's sum and count. Megatron's trainer has its own use for "mtp_1 loss"."""
        return {
            f"mtp_{depth} lm {name}" if depth else f"lm {name}": torch.stack([total, count])
            for depth, (count, *totals) in enumerate(sums)
            for name, total in zip(_FIGURES, totals, strict=True)
            if name == "loss" or depth or self._logs_stats
        }

    def _check(self, output: Tensor) -> None:
        """Once: that the model has done what was counted, and has attached no loss unweighed."""
        config, errors = self.model.config, self._first_counts.new_zeros(len(self.routers))
        tensor_axes = collectives.axes_of_group(self.model.pg_collection.tp)
        axes = (*self.ranks.axes, *(tensor_axes if config.sequence_parallel else ()))
        for i, each in enumerate(self.routers):
            for (seen, masked), depth in zip(each.routed or (), each.depths, strict=False):
                expected = self._first_counts[counts.UNPADDED if masked else counts.TOKENS, depth]
                errors[i] += seen - expected / size_of(axes)
            each.routed = None
        if self.routers and collectives.all_reduce(errors, axes).abs().max() > 0.5:
            raise ValueError(
                "a router has scored other tokens than padding_mask leaves, so its z-loss would "
                "be wrong; with multi-token prediction, that mask needs megatron-core 0.20 or later"
            )
        weighed = {megatron.Z_LOSS, megatron.BALANCE} & set(megatron.attached_losses(self.model))
        if weighed and not all(each.has_run for each in self.routers):
            raise ValueError(
                "a router did not run, so its losses cannot be weighed; if a CUDA graph replays "
                "it, capture that after the first step, with cuda_graph_warmup_steps of 1 or more"
            )
        for name in _attached_in(output):
            if config.calculate_per_token_loss or name.startswith(("MoE", "MTP")):
                raise MEGATRON.changed(
                    f"the model attaches a loss through {name}, which is not weighed"
                )
        self._is_checked = True


def _unwrapped(wrapped: nn.Module) -> "GPTModel":
    model: object = wrapped
    while not is_language_model(model):
        if (model := getattr(model, "module", None)) is None:
            raise TypeError(
                f"model is a {type(wrapped).__name__}, which wraps no GPTModel or HybridModel"
            )
    return model


def _check_config(model: "GPTModel") -> None:
    config = model.config
    for name in ("hybrid_context_parallel", "dynamic_context_parallel"):
        if getattr(config, name, False):
            raise ValueError(f"ForwardStep cannot count a step ahead under {name}; turn it off")
    if config.calculate_per_token_loss and megatron.INDEXER in megatron.attached_losses(model):
        raise ValueError(
            f"the model has {megatron.INDEXER}, which would stay a sum; turn off "
            "calculate_per_token_loss, since ForwardStep is exact without it"
        )


def _depth_weights(config: "TransformerConfig", scored: Tensor) -> Tensor:
    """What a token's loss at each depth counts for."""
    weights = _inverse(scored)
    if config.mtp_num_layers:
        if getattr(config, "mtp_normalize_loss_by_main_tokens", False):
            weights[1:] = weights[0]
        scale = config.mtp_loss_scaling_factor * getattr(config, "mtp_ce_loss_weight", 1)
        weights[1:] *= scale / config.mtp_num_layers
    return weights


def _routers_loss_scale(config: "TransformerConfig", device: torch.device) -> Tensor:
    """The schedule scales only the loss that it is given."""
    one = torch.ones(1, device=device)
    if (own := getattr(config, "moe_grad_scale_func", None)) is not None:
        return torch.as_tensor(own(), device=device)
    return one if config.grad_scale_func is None else config.grad_scale_func(one)


def _inverse(count: Tensor) -> Tensor:
    return torch.where(count == 0, 0, 1 / count)


def _attached_in(output: Tensor) -> set[str]:
    """The names of Megatron's autograd functions that add a loss's gradient to `output`'s."""
    nodes = graph.all_nodes(output.grad_fn)
    scalers = [x for x in nodes if x.name().endswith("AutoScalerBackward")]
    return {x.name().removesuffix("Backward") for x in scalers if x.next_functions[-1][0]}
