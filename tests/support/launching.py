"""Runs accelerate and Lightning on the ranks that a test already has."""

import contextlib
import os
from unittest import mock

import torch
import torch.distributed as dist


@contextlib.contextmanager
def launched():
    """What torchrun would set if each rank had a machine of its own. So all take the first GPU."""
    import accelerate

    def reset():
        accelerate.state.AcceleratorState._reset_state(True)
        accelerate.state.GradientState._reset_state()

    launch = {}
    if dist.is_initialized():
        launch = {"WORLD_SIZE": dist.get_world_size(), "RANK": dist.get_rank(), "LOCAL_RANK": 0}
        launch |= {"LOCAL_WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": 1}
    with mock.patch.dict(os.environ, {key: str(value) for key, value in launch.items()}):
        reset()
        try:
            yield
        finally:
            reset()


@contextlib.contextmanager
def taking_the_cpu_for_a_gpu():
    """accelerate shards no model on a CPU, and FSDP2's default mesh is on the accelerator."""
    import accelerate

    accelerate.PartialState().distributed_type = accelerate.DistributedType.MULTI_GPU
    accelerate.PartialState().device = torch.device("cpu")  # FSDP1 takes no index
    with mock.patch("torch._C._get_accelerator", return_value=torch.device("cpu")):
        yield


@contextlib.contextmanager
def an_accelerator(wrapper="ddp", fp16=False, loss_scale=2.0**16, **options):
    import accelerate

    with launched(), contextlib.ExitStack() as stack:
        accelerate.PartialState(cpu=True)
        if wrapper == "fsdp":
            stack.enter_context(taking_the_cpu_for_a_gpu())
            os.environ["ACCELERATE_USE_FSDP"] = "true"
            options["fsdp_plugin"] = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2)
        accelerator = accelerate.Accelerator(**options)
        if fp16:  # which it sets up only for a GPU
            accelerator.state._mixed_precision, accelerator.native_amp = "fp16", True
            accelerator.scaler = torch.amp.GradScaler("cpu", loss_scale)
        yield accelerator


def a_trainer(wrapper="ddp", fp16=False, loss_scale=2.0**16, **options):
    from lightning import pytorch as pl
    from lightning.pytorch.plugins import MixedPrecision, environments

    class Started(environments.LightningEnvironment):
        creates_processes_externally = True
        world_size, global_rank = staticmethod(dist.get_world_size), staticmethod(dist.get_rank)
        node_rank, local_rank = global_rank, staticmethod(lambda: 0)

    scaler = torch.amp.GradScaler("cpu", loss_scale)
    plugins = [MixedPrecision("16-mixed", "cpu", scaler)] if fp16 else []
    if dist.is_initialized():
        plugins.append(Started())
        sharded = pl.strategies.ModelParallelStrategy(dist.get_world_size(), 1)
        options["strategy"] = sharded if wrapper == "fsdp" else "ddp"
        options["num_nodes"] = dist.get_world_size()
    off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    off = dict.fromkeys((*off, "use_distributed_sampler"), False)
    return pl.Trainer(accelerator="cpu", devices=1, plugins=plugins, max_epochs=1, **off | options)
