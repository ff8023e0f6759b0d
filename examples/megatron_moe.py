"""Takes a step of a small MoE GPTModel with multi-token prediction, on TP 2 x DP 2.

Its rows score unequal numbers of tokens. The step is taken with Megatron's usual loss_func and
with shardloss's, under both of Megatron's configs, and compared with one float64 process on the
whole batch. It runs on the GPUs if there are any, and otherwise on the CPU.
"""

import logging
import warnings

# Megatron names all that is not installed, and all that it deprecates.
warnings.simplefilter("ignore")
logging.getLogger("megatron").setLevel(logging.ERROR)

# ruff: noqa: E402
import common
import megatron_gpt
import megatron_stand_ins
import torch
import torch.distributed as dist
from common import say
from megatron import core
from megatron.core import distributed, parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func

from shardloss.integrations.megatron import ForwardStep, fuse_loss

CLASSES, LENGTH = 256, 16
PROMPTS = torch.tensor([0, 12, 3, 1, 11, 13, 9, 2])  # the unscored start of each row
MODEL = {"num_moe_experts": 4, "moe_z_loss_coeff": 0.01, "mtp_num_layers": 2}


def whole_batch():
    tokens, positions = torch.randint(CLASSES, (len(PROMPTS), LENGTH + 1)), torch.arange(LENGTH)
    return {
        "input_ids": tokens[:, :-1],
        "position_ids": positions.expand(len(PROMPTS), -1),
        "attention_mask": torch.ones(len(PROMPTS), 1, LENGTH, LENGTH).triu(1).bool(),
        "labels": tokens[:, 1:],
        "loss_mask": (positions >= PROMPTS[:, None]).float(),
    }


def usual_forward_step(data, model):
    batch = next(data)

    def loss_func(losses):
        return (losses * batch["loss_mask"]).sum(), batch["loss_mask"].sum().int(), {}

    return model(**batch), loss_func


def gradient_error(model, forward_step, batch, exact):
    """Runs a step of this data rank's rows, one at a time."""
    model.config.finalize_model_grads_func = distributed.finalize_model_grads
    settings = distributed.DistributedDataParallelConfig()
    wrapped = distributed.DistributedDataParallel(model.config, settings, model)
    rows = range(parallel_state.get_data_parallel_rank(), len(PROMPTS), 2)
    get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=({name: x[i : i + 1] for name, x in batch.items()} for i in rows),
        model=[wrapped],
        num_microbatches=len(rows),
        seq_length=LENGTH,
        micro_batch_size=1,
    )
    found = {name: x.main_grad for name, x in model.named_parameters()}
    parts = [megatron_gpt.part_of(exact, model, name, x.shape) for name, x in found.items()]
    errors = [None] * dist.get_world_size()
    dist.all_gather_object(errors, common.relative_error(found.values(), parts))
    return torch.tensor(errors).max().item()


def main(device):
    say(f"megatron-core {core.__version__}, on 4 {dist.get_backend()} ranks on {device.type}")
    batch = {name: x.to(device) for name, x in whole_batch().items()}
    parallel_state.initialize_model_parallel(1)
    one = megatron_gpt.gpt(CLASSES, LENGTH, **MODEL).to(device)
    weights = megatron_gpt.random_weights(one)
    means, exact = megatron_gpt.whole_step(megatron_gpt.load(one, weights), batch)
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(2)

    def sharded(per_token):
        options = {"sequence_parallel": True, "calculate_per_token_loss": per_token}
        return megatron_gpt.load(megatron_gpt.gpt(CLASSES, LENGTH, **MODEL, **options), weights).to(
            device
        )

    say(f"\n{'Gradient error':30}{'usual loss_func':>16}{'shardloss':>12}")
    for per_token in (False, True):
        usual = gradient_error(sharded(per_token), usual_forward_step, batch, exact)
        forward_step = ForwardStep(lambda data, model: next(data))
        ours = gradient_error(fuse_loss(sharded(per_token)), forward_step, batch, exact)
        name = "calculate_per_token_loss" if per_token else "default config"
        say(f"{name:30}{usual:16.1%}{ours:12.1e}")
        common.require(ours)

    say(f"\n{'Logged':30}{'one process':>16}{'shardloss':>12}")
    logged = {name: x for name, x in forward_step.losses().items() if name.endswith("loss")}
    for (name, loss), mean in zip(logged.items(), means, strict=True):
        say(f"{name:30}{mean:16.6f}{loss:12.6f}")
        common.require(abs(loss / mean - 1), 1e-5, of=name)


if __name__ == "__main__":
    with common.ranks(4, use_gpus=True) as device, megatron_stand_ins.for_device(device):
        main(device)
