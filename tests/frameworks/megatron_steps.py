"""A step of a small Megatron model under any layout, and the same in one float64 process."""

import contextlib
import dataclasses

import pytest
import torch
import torch.distributed as dist
from megatron import core
from megatron.core import distributed, parallel_state
from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer import TransformerLayer
from megatron.core.transformer.identity_op import IdentityFuncOp, IdentityOp
from megatron.core.transformer.module import Float16Module

from examples import megatron_gpt
from tests.frameworks import megatron_on_cpu
from tests.support.reference import assert_near

VERSION = tuple(map(int, core.__version__.split(".")[:2]))
PADDED, CLASSES, LENGTH = 64, 29, 8  # the second shard is all padding
# Each row scores from its start to its end, and is padding after that.
STARTS, ENDS = torch.tensor([[0, 3, 2, 0, 4, 1, 1, 3], [8, 3, 3, 6, 4, 8, 3, 8]])[:, :, None]
MOE = {"num_moe_experts": 4, "moe_z_loss_coeff": 0.1}
MTP = {"mtp_num_layers": 2, "mtp_loss_scaling_factor": 0.5}
PER_TOKEN, SP = {"calculate_per_token_loss": True}, {"sequence_parallel": True}
BALANCE = {"moe_aux_loss_coeff": 0.5}
_LAYOUT = {
    "cp": "context_parallel_size",
    "ep": "expert_model_parallel_size",
    "etp": "expert_tensor_parallel_size",
    "vpp": "virtual_pipeline_model_parallel_size",
}
# One process does without these.
_OF_THE_RANKS = (
    "sequence_parallel",
    "calculate_per_token_loss",
    "gradient_accumulation_fusion",
    "pipeline_model_parallel_layout",
    "bf16",
    "fp16",
    "params_dtype",
    "pipeline_dtype",
)
_TOLERANCES = {torch.float32: 2e-5, torch.float16: 1e-2, torch.bfloat16: 8e-2}  # of whole models


def since(version):
    return pytest.mark.skipif(version > VERSION, reason=f"needs megatron-core {version}")


def gpt(**options):
    return megatron_gpt.gpt(PADDED, LENGTH, attention=megatron_on_cpu.Attention, **options)


def hybrid(tied=False, **options):
    """An attention layer and a MoE layer on each stage, and in each multi-token layer."""
    from megatron.core.models.hybrid import hybrid_layer_specs
    from megatron.core.models.hybrid.hybrid_model import HybridModel

    config, stock = (
        megatron_gpt.config_of(**options, num_layers=4),
        hybrid_layer_specs.hybrid_stack_spec,
    )
    layer = gpt_layer_specs.get_gpt_layer_local_spec(config.num_moe_experts)
    layer.submodules.self_attention.submodules.core_attention = megatron_on_cpu.Attention

    def without(norm, part, bias_dropout_add):
        names = {norm: IdentityOp, part: IdentityOp, bias_dropout_add: IdentityFuncOp}
        return dataclasses.replace(layer, submodules=dataclasses.replace(layer.submodules, **names))

    layers = {
        "final_norm": layer.submodules.input_layernorm,
        "attention_layer": without("pre_mlp_layernorm", "mlp", "mlp_bda"),
        "moe_layer": without("input_layernorm", "self_attention", "self_attn_bda"),
    }
    if config.mtp_num_layers:
        block = gpt_layer_specs.get_gpt_mtp_block_spec(config, layer, False)
        block = block and dataclasses.replace(block, layer_specs=block.layer_specs[:1])
        layers["mtp_block_spec"] = dataclasses.replace(
            stock.submodules.mtp_block_spec, submodules=block
        )
    pipe = "|" * (config.pipeline_model_parallel_size > 1)
    return HybridModel(
        config,
        dataclasses.replace(stock, submodules=dataclasses.replace(stock.submodules, **layers)),
        PADDED,
        LENGTH,
        hybrid_layer_pattern=f"*E{pipe}*E" + "/*E" * (config.mtp_num_layers or 0),
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=tied,
        pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
    )


class Step:
    """`options` are the model's. `inputs` names the masks that the batch has besides.

    A balance loss is taken over `balanced_rows` at a time.
    """

    def __init__(self, classes=PADDED, inputs=(), build=gpt, balanced_rows=1, **options):
        self.build, self.options, positions = build, options, torch.arange(LENGTH)
        self.dtype = options.get("params_dtype", torch.float32)
        self.tolerance = _TOLERANCES[self.dtype]
        tokens, labels = torch.randint(CLASSES, (2, len(ENDS), LENGTH))
        masks = {"padding_mask": positions >= ENDS.clamp(min=2), "mtp_input_mask": tokens % 5 > 0}
        self.batch = {
            "input_ids": tokens,
            "position_ids": positions.expand_as(tokens),
            "attention_mask": None,
            "labels": labels,
            "loss_mask": ((positions >= STARTS) & (positions < ENDS)).float(),
        } | {name: masks[name] for name in inputs}
        alone = {k: x for k, x in options.items() if k not in _OF_THE_RANKS}
        with megatron_on_cpu.parallel(1):
            model = build(**alone | {"moe_aux_loss_coeff": 0.0})
            self.weights = {
                k: x.to(self.dtype) for k, x in megatron_gpt.random_weights(model).items()
            }
            self.losses, self.gradients = megatron_gpt.whole_step(
                self.load(model), self.batch, classes
            )
            if options.get("moe_aux_loss_coeff"):
                self._add_balance_loss(
                    self.load(build(**alone | {"moe_z_loss_coeff": None})), balanced_rows
                )

    def _add_balance_loss(self, model, rows):
        """The mean of each micro-batch's own."""
        for router in (x for x in model.modules() if hasattr(x, "tp_dp_cp_group")):
            router.tp_dp_cp_group = router.tp_cp_group  # the other ranks compute copies
        for row in range(0, len(ENDS), rows):
            batch = {k: x if x is None else x[row : row + rows] for k, x in self.batch.items()}
            batch["loss_mask"] = torch.ones(rows, LENGTH)  # or Megatron 0.16 would divide by zero
            for name, x in megatron_gpt.whole_step(model, batch, main_weight=0)[1].items():
                self.gradients[name] += x * rows / len(ENDS)

    def load(self, model):
        return megatron_gpt.load(model, self.weights)

    @contextlib.contextmanager
    def on_ranks(self, wrapper="ddp", tp=1, pp=1, settings=(), **layout):
        """Gives this rank's wrapped parts."""
        layout = {_LAYOUT.get(name, name): size for name, size in layout.items()}
        with megatron_on_cpu.parallel(tp, pp, **layout):
            virtual = layout.get(_LAYOUT["vpp"])
            # Batched messages between just two stages would be mixed up.
            options = {_LAYOUT["vpp"]: virtual, "batch_p2p_comm": False}
            each = [options | {"vp_stage": i} for i in range(virtual or 0)] or [{}]
            self.models = [self.load(self.build(**self.options, **x)) for x in each]
            self.wrapper = wrapper
            self.parts = [_wrapped(x, wrapper, dict(settings)) for x in self.models]
            yield self.parts

    def batches(self):
        """This rank's micro-batches, of a row each."""
        data, context = (
            parallel_state.get_data_parallel_group(),
            parallel_state.get_context_parallel_group(),
        )
        columns = megatron_on_cpu.context_positions(LENGTH, context)[context.rank()]
        return [
            {k: x if x is None else x[row : row + 1, columns] for k, x in self.batch.items()}
            for row in range(data.rank(), len(ENDS), data.size())
        ]

    def packed_batches(self):
        """Two rows in each, end to end."""
        ends, rows = torch.arange(3, dtype=torch.int32) * LENGTH, self.batches()
        packed = PackedSeqParams("thd", ends, ends, max_seqlen_q=LENGTH, max_seqlen_kv=LENGTH)
        return [
            {k: x if x is None else torch.cat([x, second[k]], 1) for k, x in first.items()}
            | {"packed_seq_params": packed}
            for first, second in zip(rows[::2], rows[1::2], strict=True)
        ]

    def run(self, forward_step, batches=None, forward_only=False):
        batches = self.batches() if batches is None else batches
        for part in self.parts:
            part.zero_grad()
            getattr(part, "zero_grad_buffer", tuple)()
        data = [iter(batches) for _ in self.parts]
        return get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=data if data[1:] else data[0],
            model=self.parts,
            num_microbatches=len(batches),
            seq_length=LENGTH,
            micro_batch_size=1,
            forward_only=forward_only,
        )

    def check(self, scale=1):
        for part in self.parts:
            if self.wrapper == "ddp" and part.ddp_config.use_distributed_optimizer:
                _gather_gradient_shards(part)
        largest = max(x.norm() for x in self.gradients.values())
        for model in self.models:
            for name, parameter in model.named_parameters():
                if self.options.get("tied") and model.mtp_process and name == "output_layer.weight":
                    continue  # which gives way to the multi-token layers' embedding
                exact = megatron_gpt.part_of(
                    self.gradients, model, name, model.unwrapped_shapes[name]
                )
                found = self._gradient(name, parameter).view_as(exact)
                assert_near(found / scale, exact, self.tolerance, floor=largest / 100)

    def _gradient(self, name, parameter):
        if self.wrapper == "ddp":
            return parameter.main_grad
        if self.wrapper is None:
            return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        group = parallel_state.get_data_parallel_group(with_context_parallel=True)
        if "local_experts" in name and self.wrapper != "torch fsdp":
            group = parallel_state.get_expert_data_parallel_group()
        own = torch.zeros(0) if parameter.grad is None else parameter.grad.to_local().flatten()
        shards = [None] * group.size()
        dist.all_gather_object(shards, own.clone(), group)
        return torch.cat(shards)


def _gather_gradient_shards(wrapped):
    """Only a rank's own shard of each bucket has been reduced."""
    for buffer in (*wrapped.buffers, *wrapped.expert_parallel_buffers):
        group = buffer.data_parallel_group
        for bucket in buffer.buckets:
            shards = list(bucket.grad_data.chunk(group.size()))
            dist.all_gather(shards, shards[group.rank()].clone(), group)


class _Head(ColumnParallelLinear):
    pass


def _wrapped(model, wrapper, settings):
    config, model.unwrapped_shapes = model.config, {k: x.shape for k, x in model.named_parameters()}
    config.finalize_model_grads_func = wrapper and distributed.finalize_model_grads
    if config.bf16 or config.fp16:
        model = Float16Module(config, model)
    if wrapper == "ddp":
        settings = distributed.DistributedDataParallelConfig(**settings)
        return distributed.DistributedDataParallel(config, settings, model)
    if wrapper == "torch fsdp":
        settings = distributed.TorchFullyShardedDataParallelConfig(**settings)
        model.output_layer.__class__ = _Head  # a unit of its own, as under Transformer Engine
        units = {TransformerLayer, type(model.embedding), _Head}
        wrapped = distributed.TorchFullyShardedDataParallel(config, settings, model, units)
        wrapped.finish_grad_sync = lambda **options: None  # Megatron's lacks the option it is given
        return wrapped
    if wrapper == "megatron fsdp":
        settings |= {
            "use_megatron_fsdp": True,
            "gradient_reduce_div_fusion": False,  # which needs NCCL
            "data_parallel_sharding_strategy": "optim_grads_params",
        }
        groups, cpu = ProcessGroupCollection.use_mpu_process_groups(), torch.device("cpu")
        settings = distributed.DistributedDataParallelConfig(**settings)
        return FullyShardedDataParallel(config, settings, model, device=cpu, pg_collection=groups)
    return model
