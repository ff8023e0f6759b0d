"""Step means and the fused loss in Megatron-Core, against its own model in one float64 process."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import distributed, parallel_state
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig

import shardloss as sl
from shardloss.integrations.megatron import fuse_loss
from tests.frameworks import megatron_on_cpu
from tests.support.ranks import Pool
from tests.support.reference import assert_near
from tests.support.steps import follow_manual, manual_block
from tests.support.traffic import Traffic

PADDED, CLASSES, FEATURES, LENGTH = 64, 29, 8, 6  # the second shard is all padding
COUNTS = torch.tensor([6, 0, 1, 6, 0, 0, 2, 5])  # scored in each row
MASK = torch.ones(1, 1, LENGTH, LENGTH).triu(1).bool()
POSITIONS = torch.arange(LENGTH)[None]


@pytest.fixture(scope="module")
def ranks():
    pool = Pool()  # Megatron keeps its groups in globals
    yield pool
    pool.close()


def gpt(tensor=1, stages=1, tied=False, **options):
    settings = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "add_bias_linear": False}
    settings |= {"use_cpu_initialization": True, "pipeline_dtype": torch.float32}
    settings |= {"tensor_model_parallel_size": tensor, "pipeline_model_parallel_size": stages}
    config = TransformerConfig(
        num_layers=2, hidden_size=FEATURES, num_attention_heads=2, **settings
    )
    for name, value in options.items():
        setattr(config, name, value)
    spec, extras = gpt_layer_specs.get_gpt_layer_local_spec(), {}
    if config.mtp_num_layers:
        extras["mtp_block_spec"] = gpt_layer_specs.get_gpt_mtp_block_spec(config, spec, False)
    extras["pre_process"] = parallel_state.is_pipeline_first_stage()
    extras["post_process"] = parallel_state.is_pipeline_last_stage()
    return GPTModel(
        config, spec, PADDED, LENGTH, share_embeddings_and_output_weights=tied, **extras
    )


class Step:
    """The batch, the weights, and the loss and gradients of one float64 process."""

    def __init__(self, classes=PADDED, **options):
        self.tokens, labels = torch.randint(CLASSES, (2, 8, LENGTH))
        self.labels = labels.masked_fill(COUNTS[:, None] <= POSITIONS, -100)
        with megatron_on_cpu.parallel(1):
            model = gpt(
                **options | {"sequence_parallel": False, "gradient_accumulation_fusion": False}
            )
            self.weights = {k: torch.randn_like(x) * 0.5 for k, x in model.named_parameters()}
            self.load(model).double()
            model.compute_language_model_loss = lambda labels, z: F.cross_entropy(
                z[..., :classes].permute(1, 2, 0), labels, reduction="none"
            )
            mask = self.labels != -100
            total = model(self.tokens, POSITIONS, MASK, labels=self.labels, loss_mask=mask).sum()
            megatron_on_cpu.reset_mtp_scale()
            total.backward()
        self.loss = total.detach() / mask.sum()
        self.gradients = {k: x.grad / mask.sum() for k, x in model.named_parameters()}

    def part(self, whole, name, like):
        if (stage := parallel_state.get_pipeline_model_parallel_rank()) > 0:
            name = name.replace("layers.0", f"layers.{stage}")
        dims = [i for i, size in enumerate(like.shape) if size != whole[name].shape[i]]
        rank = parallel_state.get_tensor_model_parallel_rank()
        return whole[name].chunk(2, *dims)[rank] if dims else whole[name]

    def load(self, model):
        for name, parameter in model.named_parameters():
            parameter.data.copy_(self.part(self.weights, name, parameter))
        return model

    def wrapped(self, model, **options):
        model.config.finalize_model_grads_func = distributed.finalize_model_grads
        settings = distributed.DistributedDataParallelConfig(**options)
        return distributed.DistributedDataParallel(model.config, settings, self.load(model))

    def batches(self):
        rank = parallel_state.get_data_parallel_rank()
        mine = [x.chunk(2)[rank].split(1) for x in (self.tokens, self.labels)]
        return list(zip(*mine, strict=True))

    def check(self, model):
        largest = max(x.norm() for x in self.gradients.values())
        for name, parameter in model.module.named_parameters():
            exact = self.part(self.gradients, name, parameter)
            assert_near(parameter.main_grad, exact, 2e-5, floor=largest / 100)


def run_schedule(model, batches, forward_step):
    return get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=iter(batches),
        model=[model],
        num_microbatches=len(batches),
        seq_length=LENGTH,
        micro_batch_size=1,
        forward_only=False,
    )


def tensor_vocab():
    return sl.Vocab(PADDED, parallel_state.get_tensor_model_parallel_group())


@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize(("tensor", "stages"), [(2, 1), (1, 2)], ids=["tp x dp", "pp x dp"])
def test_the_manuals_lines(ranks, tensor, stages, per_token):
    def run():
        step = Step()
        with megatron_on_cpu.parallel(tensor, stages):
            model = step.wrapped(gpt(tensor, stages, calculate_per_token_loss=per_token))
            batches, names = step.batches(), {"model": model, "vocab": tensor_vocab()}
            names = follow_manual("Megatron", batches, **names)

            def forward_step(data, model):
                x, y = next(data)
                return model(x, POSITIONS, MASK), functools.partial(names["loss_func"], y=y)

            run_schedule(model, batches, forward_step)
            assert_near(names["mean"].value(), step.loss)
            step.check(model)

    ranks.run(run)


@pytest.mark.parametrize(("tensor", "stages"), [(2, 1), (1, 2)], ids=["tp x dp", "pp x dp"])
def test_a_deferred_mean_in_a_schedule(ranks, tensor, stages):
    def run():
        step = Step()
        with megatron_on_cpu.parallel(tensor, stages):
            model = step.wrapped(gpt(tensor, stages))
            mean = sl.DeferredMean(model=[model])
            options = {"class_dim": -1, "vocab": tensor_vocab(), "normalizer": mean}

            def forward_step(data, model):
                x, y = next(data)
                return model(x, POSITIONS, MASK), lambda z: (sl.cross_entropy(z, y, **options), {})

            run_schedule(model, step.batches(), forward_step)
            mean.scale_gradients()
            assert_near(mean.value(), step.loss)
            step.check(model)

    ranks.run(run)


@pytest.mark.parametrize("deferred", [False, True])
def test_a_loop_of_ones_own(ranks, deferred):
    def run():
        step = Step()
        with megatron_on_cpu.parallel(2):
            model, batches = step.wrapped(gpt(2), overlap_grad_reduce=True), step.batches()
            for _ in range(2):  # from the second step on, backward starts the reduction
                model.zero_grad_buffer()
                mean = sl.DeferredMean(model=model) if deferred else None
                mean = mean or sl.GlobalMean([y for _, y in batches], model=model)
                options = {"class_dim": -1, "vocab": tensor_vocab(), "normalizer": mean}
                for x, y in batches:
                    with contextlib.nullcontext() if x is batches[-1][0] else model.no_sync():
                        sl.cross_entropy(model(x, POSITIONS, MASK), y, **options).backward()
                if deferred and _:
                    with pytest.raises(RuntimeError, match=r"call finish_grad_sync\(\) first"):
                        mean.scale_gradients()
                model.finish_grad_sync()
                if deferred:
                    mean.scale_gradients()
                assert_near(mean.value(), step.loss)
                step.check(model)

    ranks.run(run)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tied": True, "sequence_parallel": True},
        {"tied": True, "gradient_accumulation_fusion": True},
        {"gradient_accumulation_fusion": True, "sequence_parallel": True},
        {"classes": CLASSES},
        {"mtp_num_layers": 2, "tied": True, "sequence_parallel": True, "classes": CLASSES},
        {"stages": 2},
    ],
    ids=str,
)
def test_fuse_loss(ranks, options):
    def run():
        stages, classes = options.pop("stages", 1), options.pop("classes", None)
        options["calculate_per_token_loss"] = True
        step = Step(classes or PADDED, **options)
        with megatron_on_cpu.parallel(2 // stages, stages):
            model = step.wrapped(gpt(2 // stages, stages, **options))
            keys, names = list(model.state_dict()), {"model": model}
            exec(manual_block("megatron"), names)
            if classes:
                fuse_loss(model, vocab_size=classes)
            batches = [(x, POSITIONS, MASK, y, y != -100) for x, y in step.batches()]
            with mock.patch.object(sl.integrations.megatron, "cross_entropy") as spy:
                spy.side_effect = sl.cross_entropy
                logged = run_schedule(model, batches, names["forward_step"])
            losses = 4 * (1 + options.get("mtp_num_layers", 0)) * model.module.post_process
            assert spy.call_count == losses
            total = sum((each["loss"] for each in logged), torch.zeros(()))
            dist.all_reduce(total)
            assert_near(total * stages / 2 / COUNTS.sum(), step.loss)
            step.check(model)
            assert list(model.state_dict()) == keys

    ranks.run(run)


@pytest.mark.parametrize("frozen", [False, True])
def test_it_equals_the_stock_model_and_steps_aside_without_labels(ranks, frozen):
    def run():
        step = Step()
        with megatron_on_cpu.parallel(2):
            models, results = [step.load(gpt(2)), fuse_loss(step.load(gpt(2)))], []
            inputs, labels = (step.tokens, POSITIONS, MASK), step.labels.clamp(min=0)
            for model in models:
                model.output_layer.requires_grad_(not frozen)
                with Traffic() as traffic:
                    losses = model(*inputs, labels=labels)
                leaves = [x for x in model.parameters() if x.requires_grad]
                gradients = torch.autograd.grad((losses * COUNTS[:, None]).sum(), leaves)
                results.append((losses, gradients, model(*inputs)))
                assert ("all_gather" in traffic.kinds) == (model is models[1])
            torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
            with pytest.warns(UserWarning, match="gathers its logits"):
                model(*inputs, labels=labels, runtime_gather_output=True)

    ranks.run(run)


def test_what_it_cannot_do_exactly_is_refused(ranks):
    def run():
        step = Step()
        with megatron_on_cpu.parallel(2):
            with pytest.raises(ValueError, match="defer_embedding_wgrad_compute"):
                fuse_loss(gpt(2, defer_embedding_wgrad_compute=True))
            with pytest.raises(ValueError, match="vocab_size is 65, but the model has 64"):
                fuse_loss(gpt(2), vocab_size=65)
            with pytest.raises(TypeError, match="holds no Megatron GPTModel"):
                fuse_loss(torch.nn.Linear(1, 1))
            model = fuse_loss(gpt(2))
            layer = model.output_layer
            call = functools.partial(model, step.tokens, POSITIONS, MASK, labels=step.labels)
            with layer.register_forward_hook(lambda *_: None):  # noqa: SIM117
                with pytest.raises(ValueError, match="its output layer has a hook"):
                    call()
            with mock.patch.object(layer, "forward", layer.forward):  # noqa: SIM117
                with pytest.raises(ValueError, match="forward of its ColumnParallelLinear is not"):
                    call()
            layer.gradient_accumulation_fusion, layer.weight.main_grad = True, layer.weight * 0
            with pytest.raises(ValueError, match="no DistributedDataParallel of Megatron's"):
                call()
            with mock.patch.object(GPTModel, "compute_language_model_loss", lambda self, z: z):  # noqa: SIM117
                with pytest.raises(RuntimeError, match=r"supports megatron\.core 0\.16"):
                    fuse_loss(model)

    ranks.run(run)
