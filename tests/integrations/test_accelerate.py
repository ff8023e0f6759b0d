import contextlib
import copy
import itertools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import shardloss as sl
from tests.support.launching import an_accelerator
from tests.support.reference import assert_near
from tests.support.steps import manual_block
from tests.support.training import CLASSES, Run, assert_trained, check_run, make

accelerate = pytest.importorskip("accelerate")

from shardloss.integrations.accelerate import with_global_mean  # noqa: E402

MEANS = pytest.mark.parametrize("mean", ["global", "deferred"])


@MEANS
@pytest.mark.parametrize("fp16", [False, True])
@pytest.mark.parametrize("window", [1, 4])
def test_one_process(mean, window, fp16):
    check_run(Run("accelerate", mean, None, 1, window, 6, clip=True, fp16=fp16))


@MEANS
@pytest.mark.parametrize(("wrapper", "fp16"), [("ddp", False), ("ddp", True), ("fsdp", False)])
def test_several_ranks(ranks, mean, wrapper, fp16):
    run = Run("accelerate", mean, wrapper, 4, 4, 6, ("distillation",), clip=True, fp16=fp16)
    ranks.run(check_run, run)


@MEANS
def test_one_process_needs_no_model(mean):
    check_run(Run("accelerate", mean, None, 1, 4, 6, slip="no model"))


@MEANS
@pytest.mark.parametrize(
    ("slip", "message"),
    [
        ("mean a batch", "in the middle of an optimizer step"),
        ("divides", "remove that division"),
        ("multiplies", "remove the factor"),
        ("no model", "pass the wrapped model as model="),
    ],
)
def test_slips(ranks, mean, slip, message):
    def run():
        with pytest.raises((ValueError, RuntimeError), match=message):
            check_run(Run("accelerate", mean, "ddp", 4, 3, 3, slip=slip))

    ranks.run(run)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("through_accelerate", [False, True])
def test_either_backward_serves_a_prepared_model(through_accelerate, compiled):
    model, tokens, labels = make(Run("accelerate", "global", ranks=2, batches=4))
    exact = copy.deepcopy(model).double()
    F.cross_entropy(exact(tokens).flatten(0, 2), labels.flatten()).backward()
    torch.compiler.reset()
    loss_of = sl.cross_entropy
    loss_of = torch.compile(loss_of, backend="aot_eager", fullgraph=True) if compiled else loss_of
    with an_accelerator(gradient_accumulation_steps=4) as accelerator:
        model = accelerator.prepare(model)
        mean = sl.GlobalMean(list(labels), model=model)
        for x, y in zip(tokens, labels, strict=True):
            loss = loss_of(model(x), y, class_dim=-1, normalizer=mean)
            accelerator.backward(loss) if through_accelerate else loss.backward()
    for ours, theirs in zip(model.parameters(), exact.parameters(), strict=True):
        assert_near(ours.grad, theirs.grad)


def test_an_early_clip_raises_though_it_leaves_fp16_gradients_as_they_are():
    run = Run("accelerate", "deferred", None, 1, clip=True, fp16=True, slip="clips first")
    with pytest.raises(ValueError, match="were clipped"):
        check_run(run)


def epochs(rows, rows_a_step, shift=False):
    """A model, its data, and its weights after two exact epochs."""
    model, tokens, labels = make(Run("accelerate", "global", ranks=1, batches=rows))
    tokens, labels, exact = tokens[:, 0], labels[:, 0], copy.deepcopy(model).double()
    labels[:, -1] = 1
    steps = list(zip(tokens.split(rows_a_step), labels.split(rows_a_step), strict=True)) * 2
    for x, y in steps:
        F.cross_entropy(exact(x).mT, sl.shift_labels(y) if shift else y).backward()
        torch.optim.SGD(exact.parameters(), lr=1).step()
        exact.zero_grad()
    data = [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]
    before = copy.deepcopy(model).double()
    return model, data, lambda: assert_trained(before, exact, dict(model.named_parameters())), steps


@contextlib.contextmanager
def prepared(model, data, steps, wrapper="ddp", **options):
    """The names of accelerate's usual loop, whose optimizer must take as many `steps`."""
    optimizer, taken = torch.optim.SGD(model.parameters(), lr=1), []
    optimizer.register_step_post_hook(lambda *_: taken.append(1))
    config = accelerate.DataLoaderConfiguration(**options)
    with an_accelerator(wrapper, gradient_accumulation_steps=4, dataloader_config=config) as ours:
        found = ours.prepare(model, optimizer, DataLoader(data, batch_size=2))
        yield dict(zip(("model", "optimizer", "loader"), found, strict=True), accelerator=ours)
    assert len(taken) == len(steps)


def check_the_manuals_loop(rows, **options):
    model, data, check, steps = epochs(
        rows, 8 * (dist.get_world_size() if dist.is_initialized() else 1)
    )
    with prepared(model, data, steps, **options) as names:
        for _ in range(2):
            exec(manual_block("accelerate"), {"sl": sl} | names)
    check()


@pytest.mark.parametrize("rows", [16, 9, 13, 1])
def test_the_manuals_loop_on_one_process(rows):
    check_the_manuals_loop(rows)


@pytest.mark.parametrize("rows", [64, 48, 35, 3], ids=["full", "short", "repeats", "tiny"])
@pytest.mark.parametrize("options", [{}, {"wrapper": "fsdp"}], ids=["ddp", "fsdp"])
def test_the_manuals_loop(ranks, rows, options):
    ranks.run(check_the_manuals_loop, rows, **options)


@pytest.mark.parametrize("rows", [48, 35, 38])
def test_a_loader_that_one_rank_dispatches(ranks, rows):
    ranks.run(check_the_manuals_loop, rows, dispatch_batches=True)


@pytest.mark.parametrize("rows", [64, 48], ids=["full", "short"])
def test_batches_that_the_loop_reads_ahead_itself(ranks, rows):
    def train(accelerator, model, optimizer, loader):
        batches = iter(loader)
        while window := list(itertools.islice(batches, 4)):
            mean = sl.GlobalMean([batch["labels"] for batch in window], model=model)
            for batch in window:
                with accelerator.accumulate(model):
                    logits = model(batch["input_ids"]).mT
                    accelerator.backward(sl.cross_entropy(logits, batch["labels"], normalizer=mean))
                    optimizer.step()
                    optimizer.zero_grad()

    def run():
        model, data, check, steps = epochs(rows, 32)
        with prepared(model, data, steps) as names:
            train(**names)
            train(**names)
        check()

    ranks.run(run)


@pytest.mark.parametrize("masks", [False, True])
def test_shifted_labels_and_masks(ranks, masks):
    def train(accelerator, model, optimizer, loader):
        options = {"targets": None, "token_weight": "mask"} if masks else {"shift": True}
        for batch, mean in with_global_mean(loader, model, **options):
            with accelerator.accumulate(model):
                z, y = model(batch["input_ids"]).mT, sl.shift_labels(batch["labels"])
                if masks:
                    losses = F.cross_entropy(z, y, reduction="none")
                    loss = sl.reduce_tokens(losses, token_weight=batch["mask"], normalizer=mean)
                else:
                    loss = sl.cross_entropy(z, y, normalizer=mean)
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()

    def run():
        model, data, check, steps = epochs(35, 32, shift=True)
        data = [row | {"mask": sl.shift_labels(row["labels"]) != -100} for row in data]
        with prepared(model, data, steps) as names:
            train(**names)
            train(**names)
        check()

    ranks.run(run)


def train_on(batches, accelerator, model, optimizer, between=lambda: None):
    for batch, mean in with_global_mean(batches, model):
        with accelerator.accumulate(model):
            z = model(batch["input_ids"]).mT
            accelerator.backward(sl.cross_entropy(z, batch["labels"], normalizer=mean))
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            between()


def loop_with(loss_of, accelerator, model, optimizer, loader):
    for batch, mean in with_global_mean(loader, model):
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model(batch["input_ids"]).mT, batch["labels"], mean))
            optimizer.step()
            optimizer.zero_grad()


def test_a_step_whose_losses_leave_the_mean_out_raises(ranks):
    def run():
        model, data, _, steps = epochs(64, 32)
        with (
            prepared(model, data, steps[:1]) as names,
            pytest.raises(RuntimeError, match="no loss got that step's mean"),
        ):
            loop_with(lambda z, y, mean: F.cross_entropy(z, y), **names)

    ranks.run(run)


def test_a_compiled_loss_uses_the_mean_and_skipped_batches_need_not():
    def loss_of(z, y, mean):
        return sl.cross_entropy(z, y, normalizer=mean)

    torch.compiler.reset()
    compiled = torch.compile(loss_of, backend="aot_eager", fullgraph=True)
    model, data, check, steps = epochs(8, 8)
    with prepared(model, data, steps) as names:
        assert len(list(with_global_mean(names["loader"], names["model"]))) == 4
        for _ in range(2):
            loop_with(compiled, **names)
    check()


def test_a_run_that_resumes_in_mid_epoch(ranks):
    def run():
        model, data, check, steps = epochs(35, 32)
        with prepared(model, data, steps) as names:
            loader, skip = names.pop("loader"), names["accelerator"].skip_first_batches
            with pytest.raises(ZeroDivisionError):
                train_on(loader, **names, between=lambda: 1 / 0)
            train_on(skip(loader, 4), **names)
            train_on(loader, **names)
        check()

    ranks.run(run)


def test_an_evaluation_between_steps_gathers_every_row_and_moves_no_step(ranks):
    def run():
        def evaluate():
            rows = 0
            for batch, mean in with_global_mean(held_out, names["model"]):
                with torch.no_grad():
                    z = names["model"](batch["input_ids"]).mT
                    sl.cross_entropy(z, batch["labels"], normalizer=mean)
                rows += len(names["accelerator"].gather_for_metrics(batch["labels"]))
            assert rows == 21
            kept.append(mean := sl.GlobalMean([batch["labels"]] * 2, model=names["model"]))
            sl.cross_entropy(z, batch["labels"], normalizer=mean)

        (model, data, check, steps), kept = epochs(80, 32), []
        with prepared(model, data, steps) as names:
            loader = names.pop("loader")
            held_out = names["accelerator"].prepare(DataLoader(data[:21], batch_size=2))
            for _ in range(2):
                train_on(loader, **names, between=evaluate)
        check()

    ranks.run(run)


def test_labels_that_are_the_inputs_too(ranks):
    def run():
        def collate(rows):
            return (tokens := torch.stack(rows)), tokens

        with an_accelerator() as accelerator:
            loader = DataLoader(torch.ones(3, 2).long(), batch_size=2, collate_fn=collate)
            model, loader = accelerator.prepare(nn.Linear(1, 1), loader)
            (((x, y), _),) = with_global_mean(loader, model, 1)
            assert (x == 1).all()
            assert accelerator.reduce((y == 1).sum()) == 6

    ranks.run(run)


def test_distillation_may_be_weighed_by_as_much_as_there_are_micro_batches():
    exact = (logits := torch.randn(4, 3, requires_grad=True)).detach().double().requires_grad_()
    teacher = torch.randn(4, 3)
    F.kl_div(exact.log_softmax(1), teacher.double().softmax(1), reduction="sum").backward()
    with an_accelerator(gradient_accumulation_steps=4) as accelerator:
        mean = sl.GlobalMean(None, token_weight=torch.ones(4))
        accelerator.backward(sl.distillation_loss(logits, teacher, normalizer=mean) * 4)
    assert_near(logits.grad, exact.grad)


def test_bad_arguments():
    model, loader = nn.Linear(1, CLASSES), DataLoader([(torch.ones(1), 0)])
    with an_accelerator() as accelerator:
        with pytest.raises(ValueError, match=r"as accelerator.prepare\(\) returned them"):
            next(with_global_mean(loader, model))
        model, loader = accelerator.prepare(model, loader)
        with pytest.raises(ValueError, match="has no 'labels'; pass the key or index"):
            next(with_global_mean(loader, model))
        assert isinstance(next(with_global_mean(loader, model, 1))[1], sl.GlobalMean)
        with pytest.raises(ValueError, match="cannot be the inputs too"):
            next(with_global_mean(loader, model, "input_ids"))
        accelerator.gradient_state.plugin_kwargs["sync_with_dataloader"] = False
        with pytest.raises(ValueError, match="leave sync_with_dataloader=True"):
            next(with_global_mean(loader, model, 1))
