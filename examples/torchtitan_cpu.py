"""Trains torchtitan's debug Llama on CPU ranks with its own losses and with shardloss's.

    torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 4 examples/torchtitan_cpu.py

Two ranks are TP 2, and four are FSDP 2 x TP 2. It needs torchtitan 0.4 with all its dependencies,
and torch 2.16. It downloads nothing, and fails if a loss or gradient norm leaves the stock run's.
With --rl it trains on the RL trainer's DAPO loss, batches and float32-output head.
"""

# ruff: noqa: E402

import argparse
import dataclasses
import functools
import itertools
import logging
import pydoc_data.topics
import sys
import tempfile
import types
import warnings

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import FSDPModule
from torchtitan.tools import utils

# torchtitan has no CPU mode. Its other modules copy these two names when they are imported.
utils.device_type = "cpu"
utils.device_module = types.SimpleNamespace(
    set_device=lambda device: None,
    current_device=lambda: 0,
    device_count=lambda: 1,
    get_device_name=lambda device: "CPU",
    get_device_properties=lambda device: types.SimpleNamespace(total_memory=1),
    memory_stats=lambda device: {},
    reset_peak_memory_stats=lambda: None,
    empty_cache=lambda: None,
)

from torchtitan.components import loss as stock
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import TokenizedTrainingMicrobatch
from torchtitan.components.optim import (
    AdamW,
    LRSchedulersContainer,
    Optim,
    OptimizersContainer,
)
from torchtitan.components.tokenizer import BaseTokenizer
from torchtitan.components.validator import Validator
from torchtitan.config import DebugConfig, TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.config.transform import LMHeadFP32OutputConverter
from torchtitan.distributed import ParallelismContext
from torchtitan.distributed import utils as distributed_utils
from torchtitan.models.common import InnerAttention, Linear
from torchtitan.models.llama3.flavors import build_model_config
from torchtitan.observability.metrics import MetricsProcessor
from torchtitan.rl.trainer.batcher import TrainingMicrobatch
from torchtitan.rl.trainer.losses import DAPOLoss
from torchtitan.trainer import Trainer

from shardloss.integrations.torchtitan import CrossEntropyLoss, FusedCrossEntropyLoss

distributed_utils.set_pg_timeouts = lambda **kwargs: None  # its barrier needs an accelerator

TOKENS = 128  # in a micro-batch, which is one sequence
TOLERANCE = {"float32": 1e-5, "bfloat16": 2**-7}  # the second is one unit in the last place


def losses(vocab_size):
    theirs = stock.CrossEntropyLoss.Config(global_vocab_size=vocab_size)
    ours = CrossEntropyLoss.Config(global_vocab_size=vocab_size)
    return {
        "torchtitan CrossEntropyLoss": theirs,
        "torchtitan ChunkedLossWrapper": stock.ChunkedLossWrapper.Config(loss_fn=theirs),
        "shardloss CrossEntropyLoss": ours,
        "shardloss FusedCrossEntropyLoss": FusedCrossEntropyLoss.Config(loss_fn=ours),
    }


def policy_losses(vocab_size):
    dapo = DAPOLoss.Config(ratio_clip_high=0.28, global_vocab_size=vocab_size)
    return {
        "torchtitan DAPOLoss": dapo,
        "torchtitan ChunkedLossWrapper": stock.ChunkedLossWrapper.Config(loss_fn=dapo),
        "shardloss FusedCrossEntropyLoss": FusedCrossEntropyLoss.Config(loss_fn=dapo),
    }


class CausalAttention(InnerAttention):
    """torchtitan's own attention kernels have no CPU backward."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(InnerAttention.Config):
        pass

    def __init__(self, config):
        super().__init__()

    def forward(self, q_THK, k_THK, v_THV, *, attention_metadata, **options):
        operands = (x.transpose(0, 1) for x in (q_THK, k_THK, v_THV))
        return F.scaled_dot_product_attention(*operands, is_causal=True, **options).transpose(0, 1)


class Bytes(BaseTokenizer):
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        pass

    def __init__(self, config, **kwargs):
        super().__init__()

    def encode(self, text):
        # Spread out, so that every vocabulary shard holds targets.
        return [byte * 149 % 2048 for byte in text.encode()]

    def decode(self, tokens):
        return bytes(token * pow(149, -1, 2048) % 2048 for token in tokens).decode()

    def get_vocab_size(self):
        return 2048


class Reference(BaseDataLoader):
    """The Python language reference, with an unscored prompt of varying length in each sequence."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        repeat: bool = True
        rl: bool = False

    def __init__(self, config, *, dp_world_size, dp_rank, tokenizer, **kwargs):
        self.rl = config.rl
        self.tokens = torch.tensor(tokenizer.encode(pydoc_data.topics.topics["specialnames"]))
        self.turns = itertools.count(dp_rank, dp_world_size)

    def __iter__(self):
        for turn in self.turns:
            start = turn * TOKENS % (len(self.tokens) - TOKENS)
            labels = self.tokens[start + 1 : start + 1 + TOKENS].clone()
            labels[: turn * 37 % TOKENS] = stock.IGNORE_INDEX
            kind = TokenizedTrainingMicrobatch
            if self.rl:  # made-up rollouts, from a generator that is nearly uniform
                noise = torch.randn(2, TOKENS, generator=torch.Generator().manual_seed(turn))
                kind = functools.partial(
                    TrainingMicrobatch,
                    generator_logprobs=noise[0] / 4 - 8,
                    temperature=torch.full((TOKENS,), 0.8),
                    loss_mask=labels != stock.IGNORE_INDEX,
                    advantages=noise[1] + 1,
                )
            yield kind(
                input=self.tokens[start : start + TOKENS].clone(),
                labels=labels,
                positions=torch.arange(TOKENS),
                padding_mask=torch.zeros(TOKENS, dtype=torch.bool),
                loss_token_counts=(labels != stock.IGNORE_INDEX).sum(),
                routing_token_counts=torch.tensor([TOKENS]),
            )

    def state_dict(self):
        return {}

    def load_state_dict(self, state_dict):
        pass


def model_config(args, parallelism):
    model = build_model_config(
        "debugmodel", seq_len=TOKENS, attn_backend="flex", parallelism=parallelism
    )
    model.layers = model.layers[:2]
    model.enable_weight_tying = args.tied
    if args.rl:
        LMHeadFP32OutputConverter.Config().build().convert(model)
    model.local_compile_regions = []
    for layer in model.layers:
        sharding = layer.attention.inner_attention.sharding_config
        layer.attention.inner_attention = CausalAttention.Config(sharding_config=sharding)
    for _, linear, _, _ in model.traverse(Linear.Config):
        linear.inplace_wgrad_accum = args.dtype == "float32"  # else it needs a GPU's matmul
    return model


def train(args, loss, folder):
    """The loss and the gradient norm of each step, and the validation losses."""
    parallelism = ParallelismConfig(
        tensor_parallel_degree=args.tp, enable_sequence_parallel=not args.no_sequence_parallel
    )
    validator = Validator.Config(freq=args.steps, steps=1, dataloader=Reference.Config())
    trainer = Trainer.Config(
        loss=loss,
        model=model_config(args, parallelism),
        parallelism=parallelism,
        training=TrainingConfig(
            steps=args.steps,
            max_context_length=TOKENS,
            num_tokens_per_microbatch_per_dp_rank=TOKENS,
            num_tokens_per_train_step=2 * TOKENS * dist.get_world_size() // args.tp,
            mixed_precision_param=args.dtype,
            disable_cuda_graphs=True,
        ),
        optim=Optim.Config(
            optimizer=OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=8e-4)]),
            lr_scheduler=LRSchedulersContainer.Config(warmup_steps=2),
        ),
        tokenizer=Bytes.Config(),
        dataloader=Reference.Config(rl=args.rl),
        validator=None if args.rl else validator,
        metrics=MetricsProcessor.Config(log_freq=1, enable_wandb=False, enable_tensorboard=False),
        debug=DebugConfig(seed=0, spmd_typechecking=args.typecheck),
        activation_remat=None,
        hf_assets_path=folder,
        dump_folder=folder,
    ).build()
    for module in trainer.engine.model_parts[0].modules():
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # gloo cannot scale as it sums

    # Later runs reuse these meshes: DTensor's caches mix up equal ones, and FSDP then refuses them.
    context = trainer.engine.parallelism_context
    ParallelismContext.from_config = lambda *args, **kwargs: context

    seen = {"loss": [], "gradient norm": [], "validation loss": []}

    def record(step, loss, max_loss, norm, extra_metrics):
        seen["loss"].append(loss)
        seen["gradient norm"].append(norm)

    def record_validation(loss, step):
        seen["validation loss"].append(loss)

    trainer.metrics_processor.log = record
    trainer.metrics_processor.log_validation = record_validation
    trainer.train()
    trainer.close()
    return {name: torch.tensor(x, dtype=torch.float64) for name, x in seen.items() if x}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--tp", type=int, default=2, help="the other ranks go to FSDP")
    parser.add_argument("--dtype", choices=TOLERANCE, default="float32", help="of the compute")
    parser.add_argument("--tied", action="store_true", help="tie the head to the embedding")
    parser.add_argument("--rl", action="store_true", help="train a policy on made-up rollouts")
    parser.add_argument("--no-sequence-parallel", action="store_true")
    parser.add_argument("--typecheck", action="store_true", help="turn on spmd_types checking")
    args = parser.parse_args()

    for name in ("torchtitan", "torch.distributed"):  # both remark on the CPU in every run
        logging.getLogger(name).setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", module=name)
    warnings.filterwarnings("ignore", category=FutureWarning)
    dist.init_process_group("gloo")
    say = print if dist.get_rank() == 0 else lambda line: None
    expected, failed = None, False
    for name, loss in (policy_losses if args.rl else losses)(2048).items():
        with tempfile.TemporaryDirectory() as folder:
            seen = train(args, loss, folder)
        expected = expected or seen
        say(name)
        for what, values in seen.items():
            worst = (values / expected[what] - 1).abs().max().item()
            failed |= not worst <= TOLERANCE[args.dtype]
            say(f"  {what:16}{values[0]:10.6f} ->{values[-1]:10.6f}   off by at most {worst:.1e}")
    dist.destroy_process_group()
    if failed:
        sys.exit(f"A figure is off by more than {TOLERANCE[args.dtype]:.1e} of its size.")


if __name__ == "__main__":
    main()
