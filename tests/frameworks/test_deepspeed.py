"""Step means, fused heads and the Trainer under DeepSpeed, on its CPU accelerator."""

import contextlib
import copy
import os
import tempfile
from unittest import mock

import accelerate
import pytest
import torch
import torch.distributed as dist
import transformers

import shardloss as sl
from shardloss.integrations.transformers import Trainer, fuse_loss
from tests.fusion.test_fuse_head_sharded import capped, entropy, mine, problem
from tests.integrations.test_trainer import TASKS
from tests.support import training
from tests.support.launching import launched
from tests.support.models import CLASSES
from tests.support.pretrained import tiny
from tests.support.ranks import Pool
from tests.support.reference import assert_near
from tests.support.steps import data_parallel_step, follow_manual
from tests.support.traffic import Largest
from tests.support.trainer import ROWS, rows

RATE = 1000  # so large that a weight's rounding hides nothing of its gradient
ZERO = pytest.mark.parametrize("stage", [1, 2, 3])


@pytest.fixture(scope="module")
def ranks():
    pool = Pool()  # DeepSpeed changes torch in the processes that it runs in
    pool.run(lambda: os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK=str(dist.get_rank())))
    yield pool
    pool.close()


def settings(stage, accumulation=2, **others):
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 10**5}
    return others | {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": zero,
    }


def as_several_ranks():
    """Without an accelerator, accelerate would take each rank for the only one."""
    backend = ("gloo", accelerate.DistributedType.MULTI_CPU)
    return mock.patch.object(accelerate.PartialState, "_prepare_backend", return_value=backend)


def weights(model):
    import deepspeed

    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return [x.detach().clone() for x in model.parameters()]


def assert_moved(before, after, gradients, tolerance=1e-5):
    largest = max(float(x.norm()) for x in gradients.values() if x is not None)
    for start, end, gradient in zip(before, after, gradients.values(), strict=True):
        gradient = torch.zeros_like(start) if gradient is None else gradient
        assert_near((start - end) / RATE, gradient, tolerance, floor=largest / 100)


@contextlib.contextmanager
def one_step(model, gradients, stage, **options):
    """Gives an engine, whose one step of SGD must follow `gradients`."""
    import deepspeed

    before = weights(model)
    optimizer = torch.optim.SGD([x for x in model.parameters() if x.requires_grad], lr=RATE)
    engine, *_ = deepspeed.initialize(None, model, optimizer, config=settings(stage, **options))
    assert (next(model.parameters()).numel() == 0) == (stage == 3)
    yield engine
    assert engine.global_steps == 1
    assert_moved(before, weights(model), gradients)
    engine.destroy()


@pytest.mark.parametrize(
    ("stage", "reduction"), [(0, "mean"), (1, "mean"), (2, "mean"), (3, "mean"), (2, "sum")]
)
def test_the_manuals_lines(ranks, stage, reduction):
    def run():
        model, batches, loss, gradients = data_parallel_step()
        with one_step(model, gradients, stage, gradient_allreduce_op=reduction) as engine:
            assert_near(follow_manual("DeepSpeed", batches, engine=engine)["mean"].value(), loss)

    ranks.run(run)


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_a_deferred_mean(ranks, stage):
    def run():
        model, batches, loss, gradients = data_parallel_step()
        with one_step(model, gradients, stage) as engine:
            mean = sl.DeferredMean(model=engine)
            for x, y in batches:
                engine.backward(sl.cross_entropy(engine(x), y, class_dim=-1, normalizer=mean))
                if engine.is_gradient_accumulation_boundary():
                    mean.scale_gradients()
                engine.step()
        assert_near(mean.value(), loss)

    ranks.run(run)


@pytest.mark.parametrize("mean", ["global", "deferred"])
@pytest.mark.parametrize(
    ("stage", "fp16"), [(0, False), (1, False), (2, False), (3, False), (2, True)]
)
def test_accelerate(ranks, stage, fp16, mean):
    def run():
        config = settings(stage, 4) | {"gradient_clipping": training.CLIP}
        config |= {"train_micro_batch_size_per_gpu": 1, "fp16": {"enabled": fp16}}
        config["fp16"] |= {"initial_scale_power": 12}
        plugin = accelerate.DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False)

        @contextlib.contextmanager
        def an_accelerator(*_, **options):
            from deepspeed.accelerator import get_accelerator

            precision = "fp16" if fp16 else "no"
            # torch computes in fp16 on any CPU, but DeepSpeed asks for instructions for it.
            any_cpu = mock.patch.object(get_accelerator(), "is_fp16_supported", return_value=True)
            with launched(), as_several_ranks(), any_cpu:
                yield accelerate.Accelerator(
                    mixed_precision=precision, deepspeed_plugin=plugin, **options
                )

        run = training.Run("accelerate", mean, window=4, batches=6, clip=True, fp16=fp16)
        model, *data = training.make(run)
        if fp16:  # so that both start from the same weights
            model.half().float()
        with mock.patch.object(training, "an_accelerator", an_accelerator):
            parameters, losses = training.accelerated(run, model, *data)
        before, after, exact_losses = training.exact_steps(run)
        found = dict(zip(parameters, weights(model), strict=True))
        training.assert_trained(before, after, found, 2**-5 if fp16 else 2e-5)  # fp16 weights
        for loss, exact in zip(losses, exact_losses, strict=True):
            assert_near(loss, exact, 2**-8 if fp16 else 2e-5)

    ranks.run(run)


def test_a_backward_that_does_not_divide(ranks):
    def run():
        model, batches, _, gradients = data_parallel_step()
        with one_step(model, gradients, 2) as engine:
            mean = sl.GlobalMean([y for _, y in batches], model=engine)
            for x, y in batches:
                loss = sl.cross_entropy(engine(x), y, class_dim=-1, normalizer=mean)
                engine.backward(loss, scale_wrt_gas=False)
                engine.step()

    ranks.run(run)


@ZERO
def test_a_deferred_mean_refuses_gradients_that_are_out_of_reach(ranks, stage):
    def run():
        model, batches, _, gradients = data_parallel_step()
        with one_step(model, gradients, stage) as engine:
            offload = mock.patch.object(engine, "zero_offload_optimizer")
            with offload, pytest.raises(ValueError, match=r"use GlobalMean\(targets, model=engine"):
                sl.DeferredMean(model=engine)
            mean = sl.DeferredMean(group=dist.group.WORLD, grad_reduction="mean")
            with pytest.raises(ValueError, match="pass model=engine"):
                mean.scale_gradients(engine.parameters())
            follow_manual("DeepSpeed", batches, engine=engine)

    ranks.run(run)


@pytest.mark.parametrize("before", [False, True], ids=["wrapped first", "fused first"])
@pytest.mark.parametrize(
    ("loss", "options"),
    [(capped, {"bias": True}), (entropy, {"tied": True}), (entropy, {}), (capped, {"lora": True})],
)
@ZERO
def test_fuse_head(ranks, stage, loss, options, before):
    def run():
        model, data, _, gradients = problem(loss, **options)
        gradients = {key: x if x is None else x / 2 for key, x in gradients.items()}
        fuse = {"strict": True, "workspace_bytes": 2000}
        with one_step(sl.fuse_head(model, **fuse) if before else model, gradients, stage) as engine:
            engine = engine if before else sl.fuse_head(engine, **fuse)
            for half in range(2):
                tokens, labels = mine(mine(data), 2, half)
                with Largest() as largest:
                    value, _ = engine(tokens, loss_fn=lambda x, y=labels: (loss(x, y), x))
                assert largest.elements < 64 * CLASSES / 2
                engine.backward(value)
                engine.step()

    ranks.run(run)


@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3", "phi"])
@ZERO
def test_fuse_loss_over_several_steps(ranks, stage, name):
    """From its second step on, ZeRO-3 prefetches in the order that it has seen."""

    def run():
        import deepspeed

        model, ids = tiny(name), torch.randint(3, 200, (3, 8, 12))
        reference, before = copy.deepcopy(model).double(), weights(model)
        optimizers = [torch.optim.SGD(x.parameters(), lr=0.3) for x in (model, reference)]
        engine, *_ = deepspeed.initialize(None, model, optimizers[0], config=settings(stage, 1))
        fuse_loss(engine, strict=True, workspace_bytes=4000)
        for batch in ids:
            (own,) = mine([batch])
            with Largest() as largest:
                output = engine(input_ids=own, labels=own)
            assert largest.multiplications < 24 * 16 * (3 * 211 + 200)  # no fourth, for its logits
            engine.backward(output.loss)
            engine.step()
            assert (model.lm_head.weight.numel() == 0) == (stage == 3)
            reference.zero_grad()
            reference(batch, labels=batch).loss.backward()
            optimizers[1].step()
        moves = zip(before, reference.named_parameters(), strict=True)
        moves = {key: (start - end.detach()) / RATE for start, (key, end) in moves}
        assert_moved(before, weights(model), moves, 1e-4)
        engine.destroy()

    ranks.run(run)


def check_the_trainer(task, config, cls=Trainer, change=lambda tokens, labels: labels):
    model, labels, loss_of, options = TASKS[task]()
    tokens, labels = rows(labels)
    reference, before = copy.deepcopy(model), weights(model)
    reference.forward = lambda x: loss_of(
        type(model).forward(reference, x).logits, change(x, labels)
    )
    reference.double()
    (loss := reference(tokens)).backward()
    data = [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]
    with launched(), as_several_ranks(), tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            deepspeed=config,
            per_device_train_batch_size=ROWS // 4 // 3,
            gradient_accumulation_steps=3,
            max_steps=1,
            logging_steps=1,
            optim="sgd",
            learning_rate=RATE,
            lr_scheduler_type="constant",
            max_grad_norm=0,
            train_sampling_strategy="sequential",
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            **options,
        )
        trainer = cls(fuse_loss(model, strict=True), arguments, train_dataset=data)
        reported = trainer.train().training_loss
        assert (
            trainer.model_wrapped.zero_optimization_stage() == config["zero_optimization"]["stage"]
        )
        transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    assert reported == pytest.approx(loss.item(), rel=1e-5)
    gradients = {key: x.grad for key, x in reference.named_parameters()}
    assert_moved(before, weights(model), gradients, 2e-5)
    trainer.model_wrapped.destroy()


@pytest.mark.parametrize("task", ["llama", "smoothed", "gpt2"])
@ZERO
def test_the_trainer(ranks, stage, task):
    ranks.run(check_the_trainer, task, settings(stage, 3))


def fewer(tokens, labels):
    return labels.where(tokens % 3 > 0, -100)


class Masking(Trainer):
    def compute_loss(self, model, inputs, **options):
        return super().compute_loss(model, inputs | {"labels": fewer(*inputs.values())}, **options)


@ZERO
def test_a_trainer_that_scores_fewer_labels(ranks, stage):
    ranks.run(check_the_trainer, "llama", settings(stage, 3), Masking, fewer)


def test_an_offloaded_optimizer_needs_the_labels_to_be_in_the_batch(ranks):
    def run():
        config = settings(2, 3, zero_force_ds_cpu_optimizer=False)
        config["zero_optimization"]["offload_optimizer"] = {"device": "cpu"}
        check_the_trainer("llama", config)
        with pytest.raises(ValueError, match="keeps the gradients out of reach"):
            check_the_trainer("llama", config, Masking, fewer)

    ranks.run(run)


def test_the_pipeline_engine():
    def run():
        import deepspeed

        run = training.Run("plain", "global", ranks=2, window=2, batches=4)
        model, tokens, labels = training.make(run)
        deepspeed.init_distributed("gloo")
        loss_of = lambda z, y: sl.cross_entropy(z, y, class_dim=-1, normalizer=mean)  # noqa: E731
        module = deepspeed.PipelineModule(list(model), 2, None, loss_of, partition_method="uniform")
        optimizer = torch.optim.SGD(module.parameters(), lr=1)
        engine, *_ = deepspeed.initialize(None, module, optimizer, config=settings(0))
        with pytest.raises(ValueError, match="GlobalMean on its last stage"):
            sl.GlobalMean(labels, model=engine)
        rank, group = engine.grid.get_data_parallel_rank(), engine.grid.get_data_parallel_group()
        for window in run.windows():
            batches = [(tokens[i, rank][None], labels[i, rank][None]) for i in window]
            if engine.is_last_stage():
                options = {"group": group, "grad_reduction": "mean", "local": True}
                mean = sl.GlobalMean([y for _, y in batches], **options)
            engine.train_batch(iter(batches))
        stage = model[engine.stage_id].named_parameters(prefix=str(engine.stage_id))
        training.assert_trained(*training.exact_steps(run)[:2], dict(stage))

    pool = Pool()  # DeepSpeed keeps a pipeline's groups for every later engine
    pool.run(lambda: os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK=str(dist.get_rank())))
    with contextlib.closing(pool):
        pool.run(run)
