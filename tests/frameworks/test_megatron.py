"""`ForwardStep` and `fuse_loss`, against Megatron's own model in one float64 process."""

import functools
import importlib.metadata
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from megatron.core.transformer.moe.router import TopKRouter

from shardloss.integrations.megatron import ForwardStep, fuse_loss
from tests.frameworks import megatron_on_cpu
from tests.frameworks.megatron_steps import (
    BALANCE,
    CLASSES,
    ENDS,
    MOE,
    MTP,
    PER_TOKEN,
    SP,
    VERSION,
    Step,
    gpt,
    hybrid,
    since,
)
from tests.support.ranks import Pool
from tests.support.reference import assert_near
from tests.support.steps import manual_block

PADDING = {"inputs": ["padding_mask"]}
EVERY_TERM = MOE | MTP | BALANCE
SHARDED = {"use_distributed_optimizer": True, "overlap_grad_reduce": True}
RECOMPUTE = {
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
}


@pytest.fixture(scope="module")
def ranks():
    pool = Pool()  # Megatron keeps its groups in globals
    yield pool
    pool.close()


def next_batch(data, model):
    return next(data)


def check_losses(step, forward_step):
    found = [x for name, x in forward_step.losses().items() if name.endswith("loss")]
    assert_near(
        torch.stack(found),
        torch.stack(step.losses),
        None if step.dtype == torch.float32 else step.tolerance / 10,
    )


def without_logits():
    """The output layer's matmul may not run."""
    stock = ColumnParallelLinear.forward

    def forward(layer, *args, **options):
        assert "weight" not in options, "the logits were made"
        return stock(layer, *args, **options)

    return mock.patch.object(ColumnParallelLinear, "forward", forward)


def half(name, dtype):
    """Every token goes to every expert, so that rounding cannot change its route."""
    dtypes = dict.fromkeys(("params_dtype", "pipeline_dtype"), dtype)
    return EVERY_TERM | dtypes | {name: True, "moe_router_topk": 4, "moe_aux_loss_coeff": 0.0}


def all_but_the_second(stages):
    return [stages[0], *stages[2:]]


def case(name, layout, options, *marks):
    return pytest.param(layout, options, id=name, marks=marks)


@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize(
    ("layout", "options"),
    [
        case("dense", {"tp": 2}, {}),
        case("tied", {"tp": 2}, {"tied": True, "gradient_accumulation_fusion": True}),
        case("every term", {"tp": 2}, SP | EVERY_TERM | {"tied": True}),
        case("padding", {"tp": 2, "ep": 2, "etp": 1}, SP | MOE | BALANCE | PADDING),
        case("context", {"cp": 2, "ep": 2}, EVERY_TERM),
        case("context and tensor", {"cp": 2, "tp": 2}, SP | MOE | BALANCE | PADDING),
        case("pipeline", {"pp": 2}, EVERY_TERM | {"tied": True}),
        case("pipeline and tensor", {"pp": 2, "tp": 2}, SP | MOE | PADDING),
        case("virtual stages", {"pp": 2, "vpp": 2}, MOE | PADDING | RECOMPUTE | {"num_layers": 4}),
        case("overlap", {"settings": {"overlap_grad_reduce": True}}, EVERY_TERM),
        case(
            "distributed optimizer",
            {"tp": 2, "ep": 2, "etp": 1, "settings": SHARDED},
            SP | EVERY_TERM | {"tied": True},
        ),
        case("bf16", {"tp": 2, "pp": 2}, SP | half("bf16", torch.bfloat16)),
        case("fp16", {"tp": 2}, SP | half("fp16", torch.float16)),
        case(
            "multi-token stage",
            {"pp": 4, "get_embedding_ranks": all_but_the_second},
            EVERY_TERM | {"tied": True, "pipeline_model_parallel_layout": "Et|t|mm|L"},
        ),
        case(
            "global balance",
            {"cp": 2},
            MOE
            | BALANCE
            | {"moe_router_load_balancing_type": "global_aux_loss", "balanced_rows": 2},
        ),
        case("torch fsdp", {"wrapper": "torch fsdp", "tp": 2}, MTP),
        case("torch fsdp, routers", {"wrapper": "torch fsdp", "cp": 2}, EVERY_TERM),
        case("megatron fsdp", {"wrapper": "megatron fsdp", "tp": 2}, SP | EVERY_TERM),
        case("megatron fsdp, experts", {"wrapper": "megatron fsdp", "ep": 2}, MOE | {"tied": True}),
        case(
            "megatron fsdp 2",
            {"wrapper": "megatron fsdp", "settings": {"megatron_fsdp_version": 2}},
            EVERY_TERM,
            since((0, 21)),
        ),
        case("muP", {"tp": 2}, MTP | {"use_mup": True, "mup_base_hidden_size": 4}, since((0, 17))),
        case("padding at depth", {"tp": 2, "cp": 2}, SP | EVERY_TERM | PADDING, since((0, 20))),
        case(
            "one multi-token layer",
            {"tp": 2},
            SP | EVERY_TERM | {"mtp_use_repeated_layer": True, "mtp_detach_heads": True},
            since((0, 19)),
        ),
        case("masked inputs", {}, MTP | {"inputs": ["mtp_input_mask"]}, since((0, 21))),
        case("hybrid", {"tp": 2}, SP | EVERY_TERM | PADDING | {"build": hybrid}, since((0, 21))),
        case(
            "hybrid pipeline",
            {"pp": 2, "tp": 2},
            SP | MOE | PADDING | {"build": hybrid},
            since((0, 21)),
        ),
    ],
)
def test_a_forward_step_is_exact(ranks, layout, options, per_token):
    def run():
        step = Step(**options, calculate_per_token_loss=per_token)
        with step.on_ranks(**layout), without_logits():
            forward_step = ForwardStep(next_batch)
            for scale in (1, 64):  # the second step has a loss scale
                for model in step.models:
                    model.config.grad_scale_func = functools.partial(torch.mul, other=scale)
                step.run(forward_step)
                check_losses(step, forward_step)
                step.check(scale)

    ranks.run(run)


@pytest.mark.parametrize("settings", [{}, SHARDED], ids=["plain", "overlap"])
def test_the_heads_gradient_goes_straight_into_main_grad(ranks, settings):
    def run():
        step = Step(**SP | half("bf16", torch.bfloat16))
        with step.on_ranks(tp=2, settings=settings | {"grad_reduce_in_fp32": True}):
            weight, seen = step.models[0].output_layer.weight, []
            weight.register_post_accumulate_grad_hook(lambda x: seen.append(x.grad.is_sparse))
            for _ in range(2):  # the first step's reduction does not overlap
                step.run(ForwardStep(next_batch))
                step.check()
        assert seen == [True] * 2 * len(ENDS[::2])  # autograd got an empty gradient each time

    ranks.run(run)


@pytest.mark.parametrize("layout", [{"tp": 2}, {"cp": 2}], ids=str)
def test_packed_sequences_end_each_depth(ranks, layout):
    def run():
        step = Step(**MOE | MTP, sequence_parallel="tp" in layout)
        with step.on_ranks(**layout):
            step.run(forward_step := ForwardStep(next_batch), step.packed_batches())
            check_losses(step, forward_step)
            step.check()

    ranks.run(run)


def test_data_ranks_with_different_numbers_of_micro_batches(ranks):
    def run():
        step = Step(**MOE | MTP)
        with step.on_ranks():
            batches = step.batches() if dist.get_rank() else step.packed_batches()
            step.run(forward_step := ForwardStep(next_batch), batches)
            check_losses(step, forward_step)
            step.check()

    ranks.run(run)


def test_evaluations_and_an_aborted_step_leave_the_next_exact(ranks):
    def run():
        step, forward_step = Step(**EVERY_TERM), ForwardStep(next_batch)
        with step.on_ranks() as (model,):
            for mode in (torch.inference_mode, torch.no_grad):
                with mode():
                    model.eval()
                    step.run(forward_step, forward_only=True)
                    check_losses(step, forward_step)
                model.train()
                with pytest.raises(TypeError, match="unknown"):
                    step.run(forward_step, [x | {"unknown": 1} for x in step.batches()])
                step.run(forward_step)
                step.check()

    ranks.run(run)


def test_a_router_that_a_cuda_graph_captured_before_the_first_step_is_refused(ranks):
    def run():
        step = Step(**BALANCE, num_moe_experts=4)
        with step.on_ranks() as (model,):
            # Like a replay, it runs none of the layer's Python.
            model.module.decoder.layers[0].forward = lambda hidden_states, **_: (
                hidden_states,
                None,
            )
            with pytest.raises(ValueError, match="cuda_graph_warmup_steps"):
                step.run(ForwardStep(next_batch))

    ranks.run(run)


def test_the_manuals_lines_log_the_steps_loss(ranks):
    def run():
        step = Step(CLASSES, **SP | MOE | MTP)
        with step.on_ranks(tp=2) as (model,):
            keys, names = list(model.state_dict()), {"model": model}
            exec(manual_block("megatron"), names)
            fuse_loss(model, vocab_size=CLASSES)
            logged = step.run(names["forward_step"], [tuple(x.values()) for x in step.batches()])
            step.check()
            assert list(model.state_dict()) == keys
            for name, exact in zip(
                ("lm loss", "mtp_1 lm loss", "mtp_2 lm loss"), step.losses, strict=True
            ):
                sums = sum(each[name] for each in logged)  # as Megatron's trainer does
                dist.all_reduce(sums, group=parallel_state.get_data_parallel_group())
                assert_near(sums[0] / sums[1], exact)

    ranks.run(run)


def test_an_evaluation_and_its_accuracy(ranks):
    def run():
        step = Step(**MTP)
        step.batch["labels"] = step.batch["labels"] % 2  # of which a head of zeros predicts one
        with step.on_ranks(tp=2) as (model,), torch.no_grad():
            model.eval().module.output_layer.weight.zero_()
            step.run(forward_step := ForwardStep(next_batch, log_stats=True), forward_only=True)
            found = forward_step.losses()
        for depth, prefix in ((0, "lm"), (2, "mtp_2 lm")):
            labels, mask = (step.batch[name][:, depth:] for name in ("labels", "loss_mask"))
            assert_near(
                found[f"{prefix} accuracy"], ((labels == 0) * mask).sum().double() / mask.sum()
            )
            for name in ("loss", "entropy"):
                assert_near(found[f"{prefix} {name}"], torch.tensor(64.0).double().log())

    ranks.run(run)


def test_stages_without_data_and_labels_that_mask(ranks):
    def get_batch(data, model):
        batch, stage = next(data), model.module
        labels = batch["labels"].where(batch["loss_mask"] > 0, -100)
        return (
            {"input_ids": batch["input_ids"]}
            if stage.pre_process
            else {"labels": labels}
            if stage.post_process
            else {}
        )

    def run():
        step = Step(**MOE, num_layers=4)
        with step.on_ranks(pp=2, vpp=2):
            step.run(forward_step := ForwardStep(get_batch))
            check_losses(step, forward_step)
            step.check()

    ranks.run(run)


def test_a_step_that_scores_nothing_gives_zeros(ranks):
    def run():
        step = Step(**MTP | PER_TOKEN)
        step.batch["loss_mask"].zero_()
        with step.on_ranks(tp=2) as (model,):
            step.run(forward_step := ForwardStep(next_batch))
            assert not any(forward_step.losses().values())
            assert not any(x.main_grad.any() for x in model.parameters())

    ranks.run(run)


def usual_forward_step(data, model):
    batch = next(data)

    def loss_func(losses):
        return (losses * batch["loss_mask"]).sum(), batch["loss_mask"].sum().int(), {}

    return model(**batch), loss_func


@pytest.mark.parametrize(
    "layout", [{"tp": 2}, {"pp": 2}, {"cp": 2}, {"wrapper": "megatron fsdp"}], ids=str
)
def test_megatrons_usual_loss_func_with_calculate_per_token_loss(ranks, layout):
    def run():
        step = Step(**PER_TOKEN, tied=True)
        with step.on_ranks(**layout) as parts, without_logits():
            fuse_loss(parts)
            step.run(usual_forward_step)
            step.check()

    ranks.run(run)


@pytest.mark.parametrize(
    ("wrapper", "options", "cause"),
    [
        ("ddp", {}, "calculate_per_token_loss is off"),
        ("ddp", PER_TOKEN | MOE, "a router z-loss"),
        ("ddp", PER_TOKEN | BALANCE | {"num_moe_experts": 4}, "a balance loss"),
        ("ddp", PER_TOKEN | MTP, "multi-token losses"),
        (None, PER_TOKEN, "finalize_model_grads_func is None"),
        ("torch fsdp", PER_TOKEN, "does not divide by the count"),
    ],
)
def test_otherwise_the_usual_loss_func_raises(ranks, wrapper, options, cause):
    def run():
        step = Step(**options)
        with step.on_ranks(wrapper) as parts:
            fuse_loss(parts)
            with pytest.raises((ValueError, RuntimeError), match=f"{cause}.*ForwardStep"):
                step.run(usual_forward_step)

    ranks.run(run)


@pytest.mark.parametrize("frozen", [False, True])
def test_it_equals_the_stock_model_and_steps_aside_without_labels(ranks, frozen):
    def run():
        step = Step(**MOE | SP)
        with step.on_ranks(tp=2) as (used,):
            step.run(ForwardStep(next_batch))  # whose routers' weights must not outlast it
            results, batch = [], step.batch
            for model in (step.load(gpt(**MOE | SP)), used.module):
                model.output_layer.requires_grad_(not frozen)
                losses = model(**batch)
                leaves = [x for x in model.parameters() if x.requires_grad]
                gradients = torch.autograd.grad((losses * batch["loss_mask"]).sum(), leaves)
                results.append((losses, gradients, model(**batch | {"labels": None})))
            torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
            # Megatron's own loss would take each rank's gathered logits for a shard.
            torch.testing.assert_close(model(**batch, runtime_gather_output=True), losses)
            model.output_layer.gather_output = True
            torch.testing.assert_close(model(**batch), losses)

    ranks.run(run)


def test_what_it_cannot_fuse_is_refused(ranks):
    def run():
        step = Step()
        with megatron_on_cpu.parallel(2):
            model = gpt()
            for name in ("defer_embedding_wgrad_compute", "overlap_moe_expert_parallel_comm"):
                with (
                    mock.patch.object(model.config, name, True),
                    pytest.raises(ValueError, match=name),
                ):
                    fuse_loss(model)
            with pytest.raises(ValueError, match="vocab_size is 65, but the model has 64"):
                fuse_loss(model, vocab_size=65)
            with pytest.raises(TypeError, match="holds no Megatron GPTModel"):
                fuse_loss(torch.nn.Linear(1, 1))
            assert "forward" not in vars(model)
            layer, call = model.output_layer, functools.partial(fuse_loss(model), **step.batch)
            with layer.register_forward_hook(lambda *_: None):  # noqa: SIM117
                with pytest.raises(ValueError, match="its output layer has a hook"):
                    call()
            with mock.patch.object(layer, "forward", layer.forward):  # noqa: SIM117
                with pytest.raises(ValueError, match="with a forward of its own"):
                    call()
            layer.gradient_accumulation_fusion, layer.weight.main_grad = True, layer.weight * 0
            with pytest.raises(ValueError, match="no DistributedDataParallel of Megatron's"):
                call()

    ranks.run(run)


def test_what_a_forward_step_cannot_make_exact_is_refused(ranks):
    def run():
        step = Step(**MOE)
        with step.on_ranks("torch fsdp", ep=2) as parts:  # noqa: SIM117
            with pytest.raises(ValueError, match="mixes up the experts"):
                fuse_loss(parts)
        with step.on_ranks(None), pytest.raises(ValueError, match="has no wrapper"):
            step.run(ForwardStep(next_batch))
        with step.on_ranks() as (model,):
            for get_batch, error, message in [
                (lambda *_: (), TypeError, "must return a dict"),
                (lambda *_: {}, ValueError, "must return labels"),
                (lambda x, _: next(x) | {"loss_mask": torch.ones(3)}, ValueError, "has shape"),
            ]:
                with pytest.raises(error, match=message):
                    step.run(ForwardStep(get_batch))
            with pytest.raises(RuntimeError, match="pass it as forward_step_func"):
                ForwardStep(next_batch)(iter(step.batches()), model)
            with pytest.raises(RuntimeError, match="has not run"):
                ForwardStep(next_batch).losses()

    ranks.run(run)


def test_experts_under_an_averaging_collective_are_exact_or_refused(ranks):
    def run():
        step = Step(**MOE)
        with step.on_ranks(
            "megatron fsdp", ep=2, settings={"average_in_collective": True}
        ) as parts:
            if VERSION < (0, 21):
                with pytest.raises(ValueError, match="experts' gradients too large"):
                    fuse_loss(parts)
            else:
                step.run(ForwardStep(next_batch))
                step.check()

    ranks.run(run)


# Releases to come


def with_a_new_parameter(stock):
    return lambda self, *args, new=None, **options: stock(self, *args, **options)


def with_a_softcap(stock):
    return lambda self, labels, logits, **_: stock(self, labels, 30 * (logits / 30).tanh())


def with_other_labels(stock):
    return lambda *args, **options: stock(*args, **options | {"labels": options["labels"].flip(1)})


def with_a_new_loss(stock):
    return lambda self, x: MoEAuxLossAutoScaler.apply(stock(self, x), self.weight.sum())


def with_another_mask(stock):
    return lambda self, x, padding_mask, **options: stock(
        self, x, padding_mask=~padding_mask, **options
    )


@pytest.mark.parametrize(
    ("owner", "name", "change", "message"),
    [
        (GPTModel, "forward", with_a_new_parameter, None),
        (ColumnParallelLinear, "forward", with_a_new_parameter, None),
        (
            GPTModel.__base__,
            "compute_language_model_loss",
            with_a_softcap,
            "not a plain cross entropy",
        ),
        (GPTModel, "_postprocess", with_other_labels, "not a plain cross entropy"),
        (TopKRouter, "gating", with_a_new_loss, "attaches a loss through MoEAuxLossAutoScaler"),
        (TopKRouter, "routing", with_another_mask, "other tokens than padding_mask"),
    ],
)
def test_a_release_works_unless_it_does_something_else(ranks, owner, name, change, message):
    def run():
        step = Step(**MOE | PADDING)
        changed = mock.patch.object(owner, name, change(getattr(owner, name)))
        with (
            step.on_ranks(),
            changed,
            mock.patch.object(importlib.metadata, "version", return_value="0.99"),
        ):
            if message:
                with pytest.raises((RuntimeError, ValueError), match=message):
                    step.run(ForwardStep(next_batch))
            else:
                step.run(ForwardStep(next_batch))
                step.check()

    ranks.run(run)
