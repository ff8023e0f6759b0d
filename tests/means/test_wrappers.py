"""Step means under torch's own wrappers."""

import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, ShardingStrategy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import shardloss as sl
from tests.support import fsdp1
from tests.support.models import assert_gradients, gradient_error
from tests.support.ranks import mesh
from tests.support.reference import assert_near
from tests.support.steps import data_parallel_step, follow_manual


@pytest.mark.parametrize("framework", ["DDP", "FSDP1", "FSDP2"])
def test_the_manuals_lines(ranks, framework):
    def run():
        model, batches, loss, gradients = data_parallel_step()
        wrap = {"DDP": DistributedDataParallel, "FSDP1": fsdp1.wrap}.get(framework)
        model = wrap(model) if wrap else fully_shard(model, mesh=mesh(4))
        assert_near(follow_manual(framework, batches, model=model)["mean"].value(), loss)
        (fsdp1.assert_step if framework == "FSDP1" else assert_gradients)(model, gradients)

    ranks.run(run)


def step(model, batches, deferred):
    mean = sl.DeferredMean(model=model) if deferred else None
    mean = mean or sl.GlobalMean([y for _, y in batches], model=model)
    for x, y in batches:
        sl.cross_entropy(model(x), y, class_dim=-1, normalizer=mean).backward()
    if deferred:
        mean.scale_gradients()
    return mean.value()


@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.parametrize("use_orig_params", [False, True])
@pytest.mark.parametrize("strategy", ["FULL_SHARD", "SHARD_GRAD_OP", "HYBRID_SHARD"])
def test_fsdp1(ranks, strategy, use_orig_params, deferred):
    def run():
        model, batches, loss, gradients = data_parallel_step()
        options = {"sharding_strategy": ShardingStrategy[strategy]}
        options["use_orig_params"] = use_orig_params
        if "HYBRID" in strategy:
            options["process_group"] = (mesh(2, 2).get_group(1), mesh(2, 2).get_group(0))
        model.block = fsdp1.wrap(model.block, **options)
        model = fsdp1.wrap(model, **options)
        assert_near(step(model, batches, deferred), loss)
        fsdp1.assert_step(model, gradients)

    ranks.run(run)


@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.parametrize("dtype", [None, torch.float16], ids=str)
def test_fsdp2_with_a_divide_factor_and_a_shard_group_of_one_rank(ranks, dtype, deferred):
    def run():
        model, batches, loss, gradients = data_parallel_step()
        grid, policy = mesh(4, 1, names=("replicate", "shard")), MixedPrecisionPolicy(None, dtype)
        fully_shard(model, mesh=grid, mp_policy=policy).set_gradient_divide_factor(4)
        model.set_force_sum_reduction_for_comms(dtype is None)
        assert_near(step(model, batches, deferred), loss)
        assert gradient_error(model, gradients) < (1e-5 if dtype is None else 6 * 2**-10)

    ranks.run(run)


@pytest.mark.parametrize("cause", ["a later forward", "a setting"])
def test_fsdp2_gradients_are_scaled_while_the_root_is_gathered(ranks, cause):
    def run():
        model, batches, _, gradients = data_parallel_step()
        for module in (model.block, model):
            fully_shard(module, mesh=mesh(4))
        model.set_reshard_after_backward(cause != "a setting", recurse=False)
        mean = sl.DeferredMean(model=model)
        for x, y in batches:
            sl.cross_entropy(model(x), y, class_dim=-1, normalizer=mean).backward()
        if cause == "a later forward":
            with torch.no_grad():
                model(x)
        mean.scale_gradients()
        model.reshard()
        assert_gradients(model, gradients)

    ranks.run(run)


def test_a_sparse_gradient_is_scaled():
    model, tokens = torch.nn.Embedding(5, 3, sparse=True), torch.tensor([0, 2, 2, 1])
    dense = model.weight.detach().double().requires_grad_()
    torch.nn.functional.cross_entropy(dense[tokens], tokens).backward()
    mean = sl.DeferredMean(model=model)
    sl.cross_entropy(model(tokens), tokens, normalizer=mean).backward()
    mean.scale_gradients()
    assert_near(model.weight.grad.to_dense(), dense.grad)


def test_scale_gradients_zeroes_and_skips_nothing_in_silence():
    model, target = torch.nn.Linear(2, 3), torch.tensor([1, -100])
    mean = sl.DeferredMean(model=model)
    sl.cross_entropy(model(torch.ones(2, 2)), target).backward()  # without the mean
    before = model.bias.grad.clone()
    with pytest.raises(ValueError, match="counted no token, so it would zero them"):
        mean.scale_gradients()
    assert torch.equal(model.bias.grad, before)

    sl.cross_entropy(model(torch.ones(2, 2)), target, normalizer=mean).backward()
    model.zero_grad()
    with pytest.raises(RuntimeError, match="no parameter has a gradient to scale"):
        mean.scale_gradients()

    evaluation = sl.DeferredMean(model=model)
    loss = sl.cross_entropy(model(torch.ones(2, 2)), target, normalizer=evaluation)
    evaluation.scale_gradients()
    assert evaluation.value() == loss
