"""A step that is set up wrongly is exact all the same, or raises on every rank."""

import _thread
import copy
import gc
import queue
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import debugging_hooks, default_hooks
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import shardloss as sl
from shardloss import _frames
from tests.support import fsdp1
from tests.support.models import assert_gradients
from tests.support.placing import distribute
from tests.support.ranks import mesh
from tests.support.reference import assert_near
from tests.support.steps import data_parallel_step
from tests.support.traffic import Traffic
from tests.support.training import Run, check_run

MEANS = pytest.mark.parametrize("kind", ["global", "deferred"])
LEFT_OVER = r"spans \d of the 4 ranks.* model=.* group=.* local=True"
TARGET = torch.tensor([0, 1, -100, 2])


def step(kind, model, batches, parameters=None, /, **given):
    """Gives the step's loss."""
    mean = sl.DeferredMean(**given) if kind == "deferred" else None
    mean = mean or sl.GlobalMean([y for _, y in batches], **given)
    for x, y in batches:
        sl.cross_entropy(model(x), y, class_dim=-1, normalizer=mean).backward()
    if kind == "deferred":
        mean.scale_gradients(parameters or model.parameters())
    return mean.value()


# Every rank is accounted for


@MEANS
@pytest.mark.parametrize("given", ["nothing", "the inner model", "half of the ranks"])
def test_ranks_with_other_tokens_are_not_left_out(ranks, kind, given):
    def run():
        inner, batches, *_ = data_parallel_step()
        half = {"group": mesh(2), "grad_reduction": "mean"}
        options = {"nothing": {}, "the inner model": {"model": inner}}.get(given, half)
        with pytest.raises(ValueError, match=LEFT_OVER):
            step(kind, DistributedDataParallel(inner), batches, **options)

    ranks.run(run)


@MEANS
def test_equal_counts_do_not_pass_for_the_same_tokens(ranks, kind):
    def run():
        batches = [(torch.ones(4, 2), TARGET.roll(dist.get_rank()))]
        with pytest.raises(ValueError, match=LEFT_OVER):
            step(kind, nn.Linear(2, 3), batches)

    ranks.run(run)


@MEANS
def test_parameters_sharded_over_the_data_ranks_are_not_tensor_parallel(ranks, kind):
    def run():
        weight, x = torch.randn(8, 2), torch.randn(4, 4, 2)
        y = torch.randint(8, (4, 4)).masked_fill(torch.ones(4, 4).triu(1).bool(), -100)
        exact = weight.double().requires_grad_()
        (loss := F.cross_entropy((x.double() @ exact.T).mT, y)).backward()
        model = nn.Module()
        model.weight = nn.Parameter(distribute(weight, mesh(4), [Shard(0)]))

        def forward(x):
            whole = model.weight.redistribute(placements=[Replicate()])
            return x @ whole.to_local(grad_placements=[Partial("avg")]).T

        model.forward, batches = forward, [(x[dist.get_rank()], y[dist.get_rank()])]
        with pytest.raises(ValueError, match=LEFT_OVER):
            step(kind, model, batches, model=model)
        model.zero_grad()
        found = step(kind, model, batches, model=model, group=mesh(4), grad_reduction="mean")
        assert_near(found, loss)
        assert_near(model.weight.grad, exact.grad)

    ranks.run(run)


@MEANS
def test_class_shards_alone_need_no_argument(ranks, kind):
    def run():
        logits = torch.randn(4, 8)
        exact = logits.double().requires_grad_()
        (loss := F.cross_entropy(exact, TARGET)).backward()
        shard = logits.chunk(4, 1)[dist.get_rank()].requires_grad_()
        mean = sl.DeferredMean() if kind == "deferred" else sl.GlobalMean(TARGET)
        sl.cross_entropy(shard, TARGET, vocab=sl.Vocab(8, mesh(4)), normalizer=mean).backward()
        if kind == "deferred":
            mean.scale_gradients([shard])
        assert_near(mean.value(), loss)
        assert_near(shard.grad, exact.grad.chunk(4, 1)[dist.get_rank()])

    ranks.run(run)


@MEANS
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_local_mean_sends_nothing(ranks, kind, wrapped):
    def run():
        model, x = nn.Linear(2, 3), torch.randn(4, 2)
        exact = copy.deepcopy(model).double()
        (loss := F.cross_entropy(exact(x.double()), TARGET)).backward()
        given = {"model": DistributedDataParallel(model)} if wrapped else {}
        if dist.get_rank() == 2:
            with Traffic() as traffic:
                found = step(
                    kind, model, [(x[:1], TARGET[:1]), (x[1:], TARGET[1:])], local=True, **given
                )
            assert not traffic.sent
            assert_near(found, loss)
            assert_near(model.weight.grad, exact.weight.grad)

    ranks.run(run)


def test_a_local_mean_over_a_group_leaves_the_others_alone(ranks):
    def run():
        group, rank = mesh(2).get_group(), dist.get_rank()
        if rank < 2:
            mask = torch.ones(1 + rank)
            options = {"group": group, "grad_reduction": "sum", "local": True}
            mean = sl.GlobalMean(None, token_weight=mask, **options)
            sl.reduce_tokens(mask * 3 * rank, normalizer=mean)
            assert mean.value() == 2

    ranks.run(run)


# What the wrappers do


def summing_hook(group, bucket):
    work = dist.all_reduce(bucket.buffer(), group=group, async_op=True)
    return work.get_future().then(lambda done: done.value()[0])


@MEANS
def test_a_hook_that_sums(ranks, kind):
    def run():
        model, batches, loss, gradients = data_parallel_step()
        model = DistributedDataParallel(model)
        model.register_comm_hook(None, summing_hook)
        with pytest.raises(ValueError, match=r"hook summing_hook .* pass grad_reduction="):
            step(kind, model, batches, model=model)
        # A sum would add what has been reduced once again, so it takes one micro-batch.
        batch = [torch.cat(part) for part in zip(*batches, strict=True)]
        assert_near(step(kind, model, [batch], model=model, grad_reduction="sum"), loss)
        assert_gradients(model, gradients)

    ranks.run(run)


def test_which_hooks_are_known_to_average(ranks):
    def run():
        def mean_under(hook, wrap=DistributedDataParallel):
            model = wrap(nn.Linear(2, 3))
            model.register_comm_hook(None, hook)
            return sl.GlobalMean(TARGET, model=model)

        halved = default_hooks.fp16_compress_wrapper
        for hook in (default_hooks.allreduce_hook, halved(default_hooks.allreduce_hook)):
            mean_under(hook)
        for given in ([debugging_hooks.noop_hook], [halved(summing_hook)], [print, fsdp1.wrap]):
            with pytest.raises(ValueError, match="communication hook"):
                mean_under(*given)

    ranks.run(run)


@MEANS
@pytest.mark.parametrize("summed", [False, True])
def test_experts_on_a_mesh_of_one_rank(ranks, kind, summed):
    def run():
        model, batches, loss, gradients = data_parallel_step()
        fully_shard(model.block, mesh=mesh(4, 1)["axis1"])
        fully_shard(model, mesh=mesh(4))
        with pytest.raises(ValueError, match="call set_gradient_divide_factor"):
            step(kind, model, batches, model=model)
        for module in (model, model.block):
            module.set_gradient_divide_factor(4)
            module.set_force_sum_reduction_for_comms(summed)
        for _ in range(2):
            model.zero_grad()
            assert_near(step(kind, model, batches, model=model), loss)
            for parameter in model.block.parameters():  # an expert would have had all its tokens
                dist.all_reduce(parameter.grad.to_local())
            for ours, theirs in zip(model.parameters(), gradients.values(), strict=True):
                assert_near(ours.grad, theirs, 1e-5)

    ranks.run(run)


# What was scored


@MEANS
@pytest.mark.parametrize("terms", [("distillation",), ("metric",), ("value", "distillation")])
def test_further_losses_on_the_same_tokens(ranks, kind, terms):
    ranks.run(check_run, Run("plain", kind, terms=terms))


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (Run("plain", "deferred", terms=("penalty",)), "added to another term"),
        (Run("plain", "deferred", "fsdp", terms=("penalty",)), "added to another term"),
        (Run("pipeline", "deferred", ranks=2, batches=2, terms=("penalty",)), "another term"),
        (Run("plain", "deferred", terms=("second mean",)), "another term"),
        (Run("plain", "deferred", slip="mean a batch"), "two DeferredMeans"),
        (Run("plain", "deferred", slip="clips first"), "were clipped"),
        (Run("plain", "deferred", "fsdp", slip="clips first"), "were clipped"),
        (Run("plain", "deferred", slip="no scaling"), r"call its scale_gradients\(\)"),
        (Run("plain", "deferred", slip="divides"), "remove that division"),
        (Run("plain", "global", slip="divides"), "remove that division"),
        (Run("plain", "deferred", slip="reuses"), "has finished its step"),
        (Run("plain", "global", slip="reuses"), "has finished its step"),
    ],
    ids=lambda x: (
        " ".join([*map(str, x[:3]), *x.terms, x.slip or ""]) if isinstance(x, Run) else ""
    ),
)
def test_a_slip_raises_on_every_rank(ranks, run, message):
    def attempt():
        with pytest.raises((ValueError, RuntimeError), match=message):
            check_run(run)

    ranks.run(attempt)


@pytest.fixture
def model():
    return nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 3))


def loss_of(model, mean, rows=slice(None)):
    return sl.cross_entropy(model(torch.arange(4))[rows], TARGET[rows], normalizer=mean)


def assert_exact(model):
    exact = copy.deepcopy(model).double()
    exact.zero_grad()
    F.cross_entropy(exact(torch.arange(4)), TARGET).backward()
    assert_gradients(model, {name: x.grad for name, x in exact.named_parameters()})


@pytest.mark.parametrize("ended_by", ["value", "optimizer", "closure", "zero_grad"])
@pytest.mark.parametrize("given", [False, True], ids=["no model", "model"])
def test_a_global_mean_serves_one_step(model, given, ended_by):
    mean = sl.GlobalMean(TARGET, model=model if given else None)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    if ended_by == "closure":
        optimizer.step(lambda: loss_of(model, mean).backward())
    else:
        loss_of(model, mean).backward()
        {"value": mean.value, "optimizer": optimizer.step, "zero_grad": model.zero_grad}[ended_by]()
    with pytest.raises(RuntimeError, match="make a new one for each optimizer step"):
        loss_of(model, mean)
    assert_near(mean.value(), loss_of(model, None).double())


def test_a_used_up_generator_raises_from_the_first_loss(model):
    targets = (y for y in [TARGET])
    assert len(list(targets)) == 1
    with pytest.raises(ValueError, match="a generator serves only once"):
        loss_of(model, sl.GlobalMean(targets))


def test_an_optimizer_step_before_the_last_loss_raises_and_changes_nothing(model):
    mean, before = sl.GlobalMean(TARGET.split(2)), model[1].bias.clone()
    loss_of(model, mean, slice(2)).backward()
    with pytest.raises(ValueError, match="the losses counted 2 in all, but the GlobalMean 3"):
        torch.optim.SGD(model.parameters(), lr=1).step()
    assert torch.equal(model[1].bias, before)


def test_a_mean_may_be_made_ahead_and_outlast_another_models_step(model):
    mean, other = sl.GlobalMean(TARGET.split(2), model=model), nn.Linear(1, 1)
    torch.optim.SGD(model.parameters(), lr=0).step()
    for rows in (slice(2), slice(2, 4)):
        loss_of(model, mean, rows).backward()
        torch.optim.SGD(other.parameters(), lr=0).step()
    assert_exact(model)


def test_a_loop_may_move_each_gradient_to_a_buffer_of_its_own(model):
    mean, sums = sl.GlobalMean(TARGET.split(2), model=model), [0] * 3
    for rows in (slice(2), slice(2, 4)):
        loss_of(model, mean, rows).backward()
        sums = [total + x.grad for total, x in zip(sums, model.parameters(), strict=True)]
        model.zero_grad()
    for parameter, total in zip(model.parameters(), sums, strict=True):
        parameter.grad = total
    assert_exact(model)


@MEANS
@pytest.mark.parametrize("backward", [False, True])
def test_a_step_may_be_given_up(model, kind, backward):
    kept = sl.DeferredMean(model=model) if kind == "deferred" else sl.GlobalMean(TARGET.split(2))
    loss = loss_of(model, kept, slice(2))
    if backward:
        loss.backward()
    model.zero_grad()
    step(kind, model, [(torch.arange(4), TARGET)], model=model)
    torch.optim.SGD(model.parameters(), lr=0).step()
    assert_exact(model)


@pytest.mark.parametrize("metric", [False, True])
def test_a_loss_without_a_gradient_is_a_micro_batch_if_one_is_missing(model, metric):
    mean, logits = sl.GlobalMean(TARGET.split(2), model=model), model(torch.arange(4))
    loss_of(model, mean, slice(2)).backward()
    sl.cross_entropy(logits[2:].detach(), TARGET[2:], normalizer=mean)
    if metric:
        loss_of(model, mean, slice(2, 4)).backward()
    torch.optim.SGD(model.parameters(), lr=0).step()
    assert_near(mean.value(), F.cross_entropy(logits.double(), TARGET))


def summed(model, mean):
    sum(loss_of(model, mean, rows) for rows in (slice(2), slice(2, 4))).backward()


def chunked(model, mean):
    parts = zip(model(torch.arange(4)).chunk(2), TARGET.chunk(2), strict=True)
    torch.stack([sl.cross_entropy(z, y, normalizer=mean) for z, y in parts]).sum().backward()


def checkpointed(model, mean, reentrant):
    def head(hidden, y):
        return sl.cross_entropy(model[1](hidden), y, normalizer=mean)

    for x, y in zip(torch.arange(4).chunk(2), TARGET.chunk(2), strict=True):
        checkpoint(head, model[0](x), y, use_reentrant=reentrant).backward()


def detached_head(model, mean):
    for rows in (slice(2), slice(2, 4)):
        hidden = model[0](torch.arange(4)[rows])
        head = hidden.detach().requires_grad_()
        sl.cross_entropy(model[1](head), TARGET[rows], normalizer=mean).backward()
        hidden.backward(head.grad)


def unscaled_first(model, mean):
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(loss_of(model, mean)).backward()
    scaler.unscale_(torch.optim.SGD(model.parameters()))


def after_a_step_that_was_given_up(model, mean, set_to_none):
    loss_of(model, given_up := sl.DeferredMean(model=model)).backward()
    model.zero_grad(set_to_none)
    loss_of(model, mean).backward()
    return given_up


RIGHT = {
    "summed": summed,
    "chunked": chunked,
    "checkpointed": lambda *x: checkpointed(*x, False),
    "reentrant": lambda *x: checkpointed(*x, True),
    "detached head": detached_head,
    "unscaled first": unscaled_first,
    "given up": lambda *x: after_a_step_that_was_given_up(*x, True),
    "given up and zeroed": lambda *x: after_a_step_that_was_given_up(*x, False),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_deferred_mean_takes_what_is_right(model, name):
    mean = sl.DeferredMean(model=model)
    _kept = RIGHT[name](model, mean)
    mean.scale_gradients()
    torch.optim.SGD(model.parameters(), lr=0).step()
    assert_exact(model)


def twice(model, mean):
    logits = model(torch.arange(4))
    sum(sl.cross_entropy(z, TARGET, normalizer=mean) for z in (logits, logits / 2)).backward()


def two_heads(model, mean):
    hidden = model[0](torch.arange(4))
    heads = nn.Linear(2, 1)(hidden)[:, 0], hidden.sum(1)
    options = {"token_weight": TARGET >= 0, "normalizer": mean}
    sum(sl.reduce_tokens(values.square(), **options) for values in heads).backward()


def unequal(model, mean):
    logits = model(torch.arange(4))
    loss = sl.cross_entropy(logits, TARGET, normalizer=mean)
    (loss + sl.distillation_loss(logits, torch.ones(4, 3), normalizer=mean)).backward()


def apart(model, mean):
    loss_of(model, mean).backward()
    loss_of(model, sl.DeferredMean(model=model)).backward()


def detached_metric(model, mean):
    loss_of(model, mean).backward()
    sl.cross_entropy(model(torch.arange(4)).detach(), TARGET, normalizer=mean)


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        (twice, "scored the same tokens"),
        (two_heads, "scored the same tokens"),
        (unequal, "a count of 3 and another 4"),
        (apart, "two DeferredMeans"),
        (detached_metric, "has no gradient"),
    ],
)
def test_a_deferred_mean_refuses_what_one_scale_cannot_serve(model, slip, message):
    mean = sl.DeferredMean(model=model)
    slip(model, mean)
    before = model[0].weight.grad.clone()
    with pytest.raises(ValueError, match=message):
        mean.scale_gradients()
    assert torch.equal(model[0].weight.grad, before)


@pytest.mark.parametrize("how", ["dropped", "compiled"])
def test_the_optimizer_refuses_gradients_that_were_never_scaled(model, how):
    torch.compiler.reset()
    run = torch.compile(loss_of, backend="aot_eager") if how == "compiled" else loss_of
    mean = sl.DeferredMean(model=model)
    run(model, mean).backward()
    if how == "dropped":
        del mean
        gc.collect()
        sl.GlobalMean(TARGET)  # which clears out what no longer matters
    with pytest.raises(ValueError, match=r"call its scale_gradients\(\)"):
        torch.optim.SGD(model.parameters()).step()


def test_watching_a_step_keeps_no_model_alive():
    model = nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 3))
    loss_of(model, sl.DeferredMean(model=model)).backward()
    weight = weakref.ref(model[1].weight)
    del model
    gc.collect()
    assert weight() is None


def test_a_backward_on_a_thread_of_its_own_finds_its_caller():
    """A GPU's runs on one that Python did not start."""

    def hook(_):
        _thread.start_new_thread(lambda: roots.put(_frames.backward_roots()), ())
        assert roots.get(timeout=60) == [loss.grad_fn]

    roots, loss = queue.Queue(), torch.ones((), requires_grad=True) * 2
    loss.register_hook(hook)
    loss.backward()
