import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import shardloss as sl
from tests.support import reference
from tests.support.devices import also_on_triton, current_device
from tests.support.placing import distribute
from tests.support.problems import check_loss, problem
from tests.support.ranks import mesh
from tests.support.reference import assert_near
from tests.support.traffic import Traffic

CLASSES = 7


def _ddp(model):
    return DistributedDataParallel(model), dist.group.WORLD


def _fsdp(model, grid=None):
    fully_shard(model[0], mesh=grid or mesh(4))
    return fully_shard(model, mesh=grid or mesh(4)), dist.group.WORLD


def _fsdp_summing(model):
    _fsdp(model)
    for module in (model, model[0]):
        module.set_gradient_divide_factor(1)
        module.set_force_sum_reduction_for_comms(True)
    return model, dist.group.WORLD


def _fsdp_tp(model):
    grid = mesh(2, 2, names=("dp", "tp"))
    parallelize_module(model[2], grid["tp"], ColwiseParallel(use_local_output=False))
    return _fsdp(model, grid["dp"])[0], grid["dp"].get_group()


def _hsdp_tp(model):
    grid = mesh(2, 1, 2, names=("replicate", "shard", "tp"))
    parallelize_module(model[2], grid["tp"], ColwiseParallel(use_local_output=False))
    return _fsdp(model, grid["replicate", "shard"])[0], grid["replicate"].get_group()


WRAPPERS = {
    "ddp": _ddp,
    "fsdp": _fsdp,
    "fsdp, summing": _fsdp_summing,
    "hsdp": lambda model: _fsdp(model, mesh(2, 2)),
    "fsdp x tp": _fsdp_tp,
    "hsdp x tp": _hsdp_tp,
}


def _step():
    """A model, and a batch whose first rank and first micro-batch score nothing."""
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, CLASSES + 1))
    inputs, targets = torch.randn(12, 8, 4), torch.randint(CLASSES, (12, 8))
    targets[torch.rand(12, 8) < 0.3] = -100
    targets[:4] = targets[:, :2] = -100
    return model, inputs, targets, torch.rand(12, 8), torch.rand(CLASSES + 1) + 0.1


def _one_process(model, inputs, targets, token_weight, weight):
    model = copy.deepcopy(model).double()
    options = {"class_dim": -1, "token_weight": token_weight.double()}
    loss = reference.cross_entropy(model(inputs.double()), targets, weight.double(), **options)
    loss.backward()
    return loss, [parameter.grad for parameter in model.parameters()]


@contextlib.contextmanager
def _synchronizing(model, on):
    if isinstance(model, DistributedDataParallel):
        with contextlib.nullcontext() if on else model.no_sync():
            yield
    else:
        model.set_requires_gradient_sync(on)
        yield


@also_on_triton(wrapper=["ddp", "fsdp x tp"], split=[0])
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(
    ("split", "no_sync", "deferred"),
    [(0, False, False), (1, True, False), (0, True, True)],
    ids=["batch", "sequence, no_sync", "deferred"],
)
def test_gradients_equal_one_process(ranks, wrapper, split, no_sync, deferred):
    wrap = WRAPPERS[wrapper]

    def run():
        model, *batch, weight = _step()
        loss, gradients = _one_process(model, *batch, weight)
        model, weight, *batch = (x.to(current_device()) for x in (model, weight, *batch))
        model, data = wrap(model)
        inputs, targets, token_weights = (
            tensor.chunk(data.size(), split)[data.rank()].chunk(3) for tensor in batch
        )
        with Traffic() as counting:
            if deferred:
                mean = sl.DeferredMean(model=model)
            else:
                mean = sl.GlobalMean(
                    targets, weight=weight, token_weight=token_weights, model=model
                )
        for i in range(3):
            with _synchronizing(model, i == 2 or not no_sync):
                options = {"class_dim": -1, "token_weight": token_weights[i], "normalizer": mean}
                sl.cross_entropy(model(inputs[i]), targets[i], weight, **options).backward()
        with Traffic() as closing:
            if deferred:
                mean.scale_gradients()
            assert_near(mean.value(), loss)
        # A second one shows that tensor-parallel ranks hold the same tokens.
        counted = ["all_reduce"] * (2 if "tp" in wrapper else 1)
        expected = ([], counted) if deferred else (counted, ["all_reduce"])
        assert (counting.kinds, closing.kinds) == expected
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            assert_near(parameter.grad, gradient)

    ranks.run(run)


@pytest.mark.parametrize("grad_reduction", ["mean", "sum"])
def test_a_bare_group_with_fused_vocab_shards(ranks, grad_reduction):
    def run():
        data, vocab = (mesh(2, 2).get_group(axis) for axis in (0, 1))
        hidden, weight, target = torch.randn(10, 4), torch.randn(7, 4), torch.randint(7, (10,))
        target[:5] = -100
        exact = weight.double().requires_grad_()
        loss = F.cross_entropy(hidden.double() @ exact.T, target)
        loss.backward()
        shard = weight.chunk(2)[vocab.rank()].requires_grad_()
        hidden, target = hidden.chunk(2)[data.rank()], target.chunk(2)[data.rank()]
        mean = sl.GlobalMean(target, group=data, grad_reduction=grad_reduction)
        options = {"vocab": sl.Vocab(7, vocab), "normalizer": mean, "workspace_bytes": 100}
        sl.linear_cross_entropy(hidden, shard, target, **options).backward()
        dist.all_reduce(shard.grad, group=data)
        gradient = shard.grad / (2 if grad_reduction == "mean" else 1)
        assert_near(gradient, exact.grad.chunk(2)[vocab.rank()])
        assert_near(mean.value(), loss)

    ranks.run(run)


def test_a_lone_token_among_micro_batches(ranks):
    def run():
        group = mesh(2).get_group()
        scale = torch.ones((), requires_grad=True)
        batches = [[11.0], [1.0] * 3] if group.rank() == 0 else [[1.0] * 3] * 2
        targets = [torch.zeros(len(losses), dtype=torch.long) for losses in batches]
        mean = sl.GlobalMean(targets, group=group, grad_reduction="sum")
        for losses, target in zip(batches, targets, strict=True):
            sl.nll_loss(-scale * torch.tensor(losses)[:, None], target, normalizer=mean).backward()
        dist.all_reduce(scale.grad, group=group)
        return mean.value().item(), scale.grad.item()

    assert ranks.run(run) == [pytest.approx((2, 2))] * 4


@also_on_triton()
def test_a_world_of_one_rank_with_targets_counted_on_the_host(device, lone_rank):
    call = problem((5, 7), ("ignored",))
    mean = sl.GlobalMean(call["target"], group=lone_rank, grad_reduction="mean", device=device)
    loss = check_loss("cross_entropy", call, given={"normalizer": mean})
    assert_near(mean.value(), loss.cpu().double())


@pytest.mark.parametrize("placed_targets", [False, True])
def test_dtensor_micro_batches(ranks, placed_targets):
    def run():
        logits, target = torch.randn(10, 5, requires_grad=True), torch.randint(5, (10,))
        loss = F.cross_entropy(logits.double(), target)
        (gradient,) = torch.autograd.grad(loss, logits)
        parts = [distribute(part, mesh(4), [Shard(0)]) for part in logits.split([7, 3])]
        targets = target.split([7, 3])
        if placed_targets:
            targets = [distribute(part, mesh(4), [Shard(0)]) for part in targets]
        mean = sl.GlobalMean(targets)
        for part, part_target in zip(parts, targets, strict=True):
            sl.cross_entropy(part, part_target, normalizer=mean).backward()
        assert_near(mean.value(), loss)
        assert_near(torch.cat([part.grad.full_tensor() for part in parts]), gradient.double())

    ranks.run(run)


@also_on_triton()
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_counts_a_loss_once(device, reentrant):
    logits, target = torch.randn(4, 5).to(device).requires_grad_(), torch.arange(4, device=device)
    mean = sl.GlobalMean(target)
    with torch.utils.checkpoint.set_checkpoint_early_stop(False):
        loss = checkpoint(
            lambda x: sl.cross_entropy(x, target, normalizer=mean).exp(),
            logits,
            use_reentrant=reentrant,
        )
    loss.backward()
    torch.testing.assert_close(mean.value(), F.cross_entropy(logits, target).detach())


@pytest.mark.parametrize("deferred", [False, True])
def test_a_step_that_scores_nothing_gives_zero(deferred):
    logits, target = torch.randn(4, 5, requires_grad=True), torch.full((4,), -100)
    mean = sl.DeferredMean() if deferred else sl.GlobalMean(target)
    loss = sl.cross_entropy(logits, target, normalizer=mean)
    loss.backward()
    if deferred:
        mean.scale_gradients([logits])
    assert loss == mean.value() == 0
    assert not logits.grad.any()


def test_probability_targets_and_losses_without_targets():
    logits, probs, mask = torch.randn(6, 5), torch.rand(6, 5), torch.rand(6) < 0.6
    mean = sl.GlobalMean(probs.split(4))
    for part, target in zip(logits.split(4), probs.split(4), strict=True):
        sl.cross_entropy(part, target, torch.arange(5.0), normalizer=mean)
    torch.testing.assert_close(mean.value(), F.cross_entropy(logits, probs, torch.arange(5.0)))
    mean = sl.GlobalMean(None, token_weight=mask.split(4))
    for student, teacher, weights in zip(*(x.split(4) for x in (logits, probs, mask)), strict=True):
        sl.distillation_loss(student, teacher, token_weight=weights, normalizer=mean)
    torch.testing.assert_close(mean.value(), sl.distillation_loss(logits, probs, token_weight=mask))


TARGET, ONES = torch.tensor([0, 1, 2, -100]), torch.ones(4)


@pytest.mark.parametrize(
    ("counted", "scored", "message"),
    [
        ({"ignore_index": 0}, {}, "ignore_index is -100, but the GlobalMean counted with 0"),
        ({"weight": ONES}, {}, "weight was given to the GlobalMean but not to the loss"),
        ({}, {"weight": ONES}, "weight was given to the loss but not to the GlobalMean"),
        ({"weight": ONES}, {"weight": 2 * ONES}, "weight holds 2 where the GlobalMean's holds 1"),
        ({"weight": ONES[:3]}, {"weight": ONES}, r"GlobalMean's has \(3,\)"),
        ({}, {"token_weight": ONES}, "token_weight was given to the loss"),
        ({"token_weight": ONES}, {"token_weight": ONES / 2}, "count for 1.5"),
        ({}, {"target": torch.arange(4)}, "count for 4, which matches no micro-batch"),
    ],
)
def test_a_loss_that_disagrees_raises_and_is_not_recorded(counted, scored, message):
    mean = sl.GlobalMean(TARGET, **counted)
    with pytest.raises(ValueError, match=message):
        sl.cross_entropy(**{"input": torch.zeros(4, 4), "target": TARGET} | scored, normalizer=mean)
    with pytest.raises(ValueError, match=r"the losses counted 0 in all.*fuse_loss.*shift"):
        mean.value()


def test_targets_counted_in_another_shape_raise():
    logits, labels = torch.zeros(2, 3, 5), torch.zeros(2, 3, dtype=torch.long)
    with pytest.raises(ValueError, match="shift the labels before"):
        sl.cross_entropy(
            logits[:, :-1], labels[:, 1:], class_dim=-1, normalizer=sl.GlobalMean(labels)
        )
    with pytest.raises(ValueError, match="give it class_dim="):
        sl.cross_entropy(logits, logits, class_dim=-1, normalizer=sl.GlobalMean(logits))
    picks = labels[..., None].expand(2, 3, 4)
    with pytest.raises(ValueError, match="count a mask"):
        sl.token_loss(logits, picks, lambda s: s.logprob.sum(-1), normalizer=sl.GlobalMean(picks))


def test_a_rank_with_no_micro_batch(ranks):
    def run():
        targets = [] if dist.get_rank() == 1 else [TARGET]
        mean = sl.GlobalMean(targets, group=mesh(4), grad_reduction="sum")
        losses = [sl.nll_loss(-torch.ones(4, 4), target, normalizer=mean) for target in targets]
        return [loss.item() for loss in (*losses, mean.value())]

    assert ranks.run(run)[:2] == [pytest.approx([1 / 3, 1]), [1]]


def test_bad_arguments(ranks):
    def run():
        world = dist.group.WORLD
        mixed, _ = _fsdp(_step()[0])
        mixed[0].set_gradient_divide_factor(1)
        for options, message in [
            ({"model": mixed}, r"mixed gradient divisors, \[1.0, 4.0\]"),
            ({"model": nn.Linear(1, 1), "group": world}, "group needs grad_reduction"),
            ({"model": mixed, "grad_reduction": "sum"}, "model already says"),
            ({"group": world}, "group needs grad_reduction"),
            ({"grad_reduction": "mean"}, "there is no group"),
            ({"group": world, "grad_reduction": "avg"}, "grad_reduction must be one of"),
        ]:
            with pytest.raises(ValueError, match=message):
                sl.GlobalMean(TARGET, **options)
        with pytest.raises(ValueError, match="tokens would count twice"):
            sl.GlobalMean(
                distribute(TARGET, mesh(4), [Shard(0)]), group=world, grad_reduction="sum"
            )
        weights = torch.ones(3 if dist.get_rank() == 2 else 4)
        with pytest.raises(ValueError, match="shape"):
            sl.GlobalMean(TARGET, token_weight=weights, group=world, grad_reduction="sum")
        mean = sl.GlobalMean(TARGET, group=world, grad_reduction="sum")
        with pytest.raises(ValueError, match="tokens would count twice"):
            sl.cross_entropy(
                distribute(torch.zeros(4, 4), mesh(4), [Shard(0)]), TARGET, normalizer=mean
            )
        with pytest.raises(ValueError, match="tokens would count twice"):
            sl.cross_entropy(torch.zeros(4, 1), TARGET, vocab=sl.Vocab(4, world), normalizer=mean)

    ranks.run(run)


def test_a_deferred_mean_serves_one_step():
    mean = sl.DeferredMean()
    with pytest.raises(RuntimeError, match="call scale_gradients first"):
        mean.value()
    with pytest.raises(ValueError, match="pass the parameters"):
        mean.scale_gradients()
    mean.scale_gradients([])
    with pytest.raises(RuntimeError, match="make a new one"):
        mean.scale_gradients([])
    with pytest.raises(RuntimeError, match="make a new one"):
        sl.cross_entropy(torch.zeros(4, 4), TARGET, normalizer=mean)


def test_labels_shifted_before_sharding_lose_no_target(ranks):
    def run():
        group = mesh(2).get_group()
        for labels, scored in [(torch.zeros(1, 6), 5), (torch.zeros(2, 4), 6)]:
            target = sl.shift_labels(labels.long()).chunk(2, 1)[group.rank()]
            logprobs = torch.full((*target.shape, 1), -1.0)
            count = sl.nll_loss(logprobs, target, class_dim=-1, reduction="sum")
            dist.all_reduce(count, group=group)
            mean = sl.GlobalMean(target, group=group, grad_reduction="mean")
            sl.nll_loss(logprobs, target, class_dim=-1, normalizer=mean)
            assert (count.item(), mean.value().item()) == (scored, 1)

    ranks.run(run)
