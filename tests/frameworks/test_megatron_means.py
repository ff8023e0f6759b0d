"""Step means in Megatron's schedules and wrappers, against its own model in one float64 process."""

import contextlib
import functools

import pytest
import torch
from megatron.core import parallel_state

import shardloss as sl
from shardloss.integrations.megatron import ForwardStep, fuse_loss
from tests.frameworks.megatron_steps import BALANCE, MOE, MTP, PADDED, PER_TOKEN, Step
from tests.support.ranks import Pool
from tests.support.reference import assert_near
from tests.support.steps import follow_manual

LAYOUTS = [
    {"tp": 2},
    {"pp": 2},
    {"cp": 2},
    {"wrapper": "torch fsdp", "cp": 2},
    {"wrapper": "megatron fsdp", "tp": 2},
]


@pytest.fixture(scope="module")
def ranks():
    pool = Pool()  # Megatron keeps its groups in globals
    yield pool
    pool.close()


def pairs(step):
    """Each micro-batch's arguments without labels, and its targets."""
    return [
        (x | {"labels": None}, x["labels"].where(x["loss_mask"] > 0, -100)) for x in step.batches()
    ]


def vocab():
    return sl.Vocab(PADDED, parallel_state.get_tensor_model_parallel_group())


def new_mean(kind, step, **options):
    if kind is sl.DeferredMean:
        return kind(**options)
    return kind([y for _, y in pairs(step)], **options)


def run_with(step, mean, *count, batches=None):
    def forward_step(data, model):
        x, y = next(data)
        options = {"class_dim": -1, "vocab": vocab(), "normalizer": mean}
        return model(**x), lambda z: (sl.cross_entropy(z, y, **options), *count, {})

    step.run(forward_step, batches or pairs(step))


def finish(step, mean):
    if isinstance(mean, sl.DeferredMean):
        mean.scale_gradients()
    assert_near(mean.value(), step.losses[0])
    step.check()


@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_the_manuals_lines(ranks, layout, per_token):
    def run():
        step = Step(calculate_per_token_loss=per_token)
        with step.on_ranks(**layout) as (model,):
            names = follow_manual("Megatron", pairs(step), model=model, vocab=vocab())

            def forward_step(data, model):
                x, y = next(data)
                return model(**x), functools.partial(names["loss_func"], y=y)

            step.run(forward_step, pairs(step))
            finish(step, names["mean"])

    ranks.run(run)


@pytest.mark.parametrize("kind", [sl.GlobalMean, sl.DeferredMean])
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_a_fused_models_losses(ranks, layout, kind):
    def run():
        step = Step()
        with step.on_ranks(**layout) as parts:
            masks = {"token_weight": [x["loss_mask"] for x in step.batches()]}
            counted = {"targets": None} | masks if kind is sl.GlobalMean else {}
            mean = kind(**counted, model=fuse_loss(parts))

            def forward_step(data, model):
                batch = next(data)
                options = {"token_weight": batch["loss_mask"], "normalizer": mean}
                return model(**batch), lambda x: (sl.reduce_tokens(x, **options), {})

            step.run(forward_step)
            finish(step, mean)

    ranks.run(run)


@pytest.mark.parametrize("kind", [sl.GlobalMean, sl.DeferredMean])
def test_a_schedule_with_no_wrapper(ranks, kind):
    def run():
        step = Step(num_attention_heads=4)
        with step.on_ranks(None, tp=4) as parts:
            run_with(step, mean := new_mean(kind, step, model=parts))
            finish(step, mean)

    ranks.run(run)


def test_routers_losses_beside_a_global_mean(ranks):
    def run():
        step = Step(**MOE | BALANCE)
        with step.on_ranks(ep=2) as parts:
            run_with(step, mean := new_mean(sl.GlobalMean, step, model=parts))
            finish(step, mean)

    ranks.run(run)


def test_a_z_loss_with_padding_beside_a_global_mean_raises(ranks):
    def run():
        step = Step(**MOE, inputs=["padding_mask"])
        with step.on_ranks() as parts:
            for _ in range(2):  # each takes over the routers from the other
                with pytest.raises(ValueError, match=r"z-loss.*padding_mask.*ForwardStep"):
                    run_with(step, new_mean(sl.GlobalMean, step, model=parts))
                step.run(ForwardStep(lambda data, model: next(data)))
                step.check()

    ranks.run(run)


@pytest.mark.parametrize("differ", ["ranks", "micro_batches"])
def test_a_z_loss_of_uneven_sizes_beside_a_global_mean_raises_on_every_stage(ranks, differ):
    def run():
        with Step(**MOE).on_ranks(pp=2) as parts:
            rank = parallel_state.get_data_parallel_rank()
            lengths = [4 + rank] * 2 if differ == "ranks" else [4, 4] if rank else [3, 5]
            last = parallel_state.is_pipeline_last_stage()
            cause = r"z-loss.*equally many.*ForwardStep" if last else "another rank"
            with pytest.raises(ValueError, match=cause):
                sl.GlobalMean([torch.zeros(1, n).long() for n in lengths], model=parts)

    ranks.run(run)


def test_a_router_sees_uneven_micro_batches_that_were_counted_as_one_tensor(ranks):
    def run():
        step = Step(**MOE)
        with step.on_ranks() as parts:
            first, (x, y) = pairs(step)
            short = {name: each if each is None else each[:, :4] for name, each in x.items()}
            mean = sl.GlobalMean(torch.cat([first[1], y[:, :4]], 1), model=parts)
            with pytest.raises(ValueError, match=r"z-loss.*equally many.*ForwardStep"):
                run_with(step, mean, batches=[first, (short, y[:, :4])])

    ranks.run(run)


@pytest.mark.parametrize("kind", [sl.GlobalMean, sl.DeferredMean])
def test_a_loop_of_ones_own(ranks, kind):
    def run():
        step = Step()
        with step.on_ranks(tp=2, settings={"overlap_grad_reduce": True}) as (model,):
            for later in (False, True):  # from the second step on, backward starts the reduction
                model.zero_grad_buffer()
                mean, batches = new_mean(kind, step, model=model), pairs(step)
                options = {"class_dim": -1, "vocab": vocab(), "normalizer": mean}
                for x, y in batches:
                    with contextlib.nullcontext() if x is batches[-1][0] else model.no_sync():
                        sl.cross_entropy(model(**x), y, **options).backward()
                if kind is sl.DeferredMean and later:
                    with pytest.raises(RuntimeError, match=r"call finish_grad_sync\(\) first"):
                        mean.scale_gradients()
                model.finish_grad_sync()
                finish(step, mean)

    ranks.run(run)


@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize("kind", [sl.GlobalMean, sl.DeferredMean])
def test_a_loss_func_of_three_values_raises(ranks, kind, per_token):
    def run():
        step = Step(calculate_per_token_loss=per_token, deallocate_pipeline_outputs=True)
        with step.on_ranks(tp=2) as parts, pytest.raises(RuntimeError, match="return two values"):
            run_with(step, new_mean(kind, step, model=parts), torch.tensor(3))

    ranks.run(run)


@pytest.mark.parametrize(
    ("kind", "options", "term"),
    [
        (sl.GlobalMean, PER_TOKEN | MOE, "a router z-loss"),
        (sl.GlobalMean, PER_TOKEN | MTP, "multi-token losses"),
        (sl.GlobalMean, MTP, "multi-token losses"),
        (sl.DeferredMean, MOE | BALANCE, "a router z-loss and a balance loss"),
    ],
)
def test_a_term_that_would_keep_another_scale_raises_on_every_stage(ranks, kind, options, term):
    def run():
        step = Step(**options)
        with step.on_ranks(pp=2) as parts:
            with pytest.raises(ValueError, match=f"has {term}, which.*ForwardStep"):
                new_mean(kind, step, model=parts)
            with torch.no_grad():
                new_mean(kind, step, model=parts)  # an evaluation's

    ranks.run(run)
