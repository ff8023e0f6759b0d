import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from shardloss.testing import assert_gradients_match
from tests.support.ranks import mesh


def _problem(rows=8):
    """A fresh model, a batch, and a copy of the model after a step on the whole batch."""
    model = nn.Sequential(nn.Linear(3, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 4))
    inputs, targets = torch.randn(rows, 3), torch.randn(rows, 4)
    reference = copy.deepcopy(model)
    F.mse_loss(reference(inputs), targets).backward()
    return model, inputs, targets, reference


def _mine(*tensors):
    return [tensor.chunk(4)[dist.get_rank()] for tensor in tensors]


WRAPPERS = {
    "ddp": DistributedDataParallel,
    "fsdp": lambda model: fully_shard(model, mesh=mesh(4)),
    "none": lambda model: model,
}


@pytest.mark.parametrize(
    ("wrapper", "rows", "scale", "cause"),
    [
        ("ddp", 8, 1, None),
        ("fsdp", 8, 1, None),
        ("ddp", 8, 4, r"3\.weight is 4 times too large, the number of ranks"),
        ("fsdp", 8, 1 / 4, r"0\.weight is 4 times too small, the number of ranks"),
        ("fsdp", 8, 2, "2 times too large, the size of a group of 2 ranks"),
        ("ddp", 8, 0.917, "0.917 times the reference"),
        ("ddp", 7, 1, "mean of means"),
        ("none", 8, 1, "never reduced"),
        ("ddp", 8, float("nan"), "NaN"),
    ],
)
def test_data_parallel_steps(ranks, wrapper, rows, scale, cause):
    def run():
        model, inputs, targets, reference = _problem(rows)
        model, (inputs, targets) = WRAPPERS[wrapper](model), _mine(inputs, targets)
        (F.mse_loss(model(inputs), targets) * scale).backward()
        if cause is None:
            return assert_gradients_match(model, reference)
        with pytest.raises(AssertionError, match=cause):
            assert_gradients_match(model, reference)

    ranks.run(run)


def test_a_fault_on_one_rank_fails_on_all(ranks):
    def run():
        *_, reference = _problem()
        gradients = {name: p.grad for name, p in reference.named_parameters()}
        if dist.get_rank() == 2:
            gradients["3.bias"] = None
        with pytest.raises(AssertionError) as failure:
            assert_gradients_match(gradients, reference)
        return str(failure.value).splitlines()[1:]

    for (line,) in ranks.run(run):
        assert line.startswith("  3.bias (on ranks [2]) has no gradient in the sharded step")


def test_micro_batches_in_one_process():
    model, inputs, targets, reference = _problem()
    for input, target in zip(inputs.chunk(2), targets.chunk(2), strict=True):
        F.mse_loss(model(input), target).backward()
    with pytest.raises(AssertionError, match="2 times too large, the number of micro-batches"):
        assert_gradients_match(model, reference, micro_batches=2)


def test_other_weights_are_blamed_first():
    model, inputs, targets, reference = _problem()
    nn.init.normal_(model[0].weight)
    F.mse_loss(model(inputs), targets).backward()
    with pytest.raises(AssertionError, match=r"0\.weight has other weights"):
        assert_gradients_match(model, reference)


def test_a_small_gradient_is_checked_but_one_of_pure_rounding_is_not():
    reference = {
        "big": torch.ones(4),
        "small": torch.full((4,), 1e-5),
        "noise": torch.ones(4) / 1e9,
    }
    assert_gradients_match(reference | {"noise": -reference["noise"]}, reference)
    with pytest.raises(AssertionError, match="small is 2 times the reference"):
        assert_gradients_match(reference | {"small": 2 * reference["small"]}, reference)


def test_tolerance():
    ours, theirs = {"w": torch.tensor([1.0, 1.001])}, {"w": torch.ones(2)}
    assert_gradients_match(ours, theirs, tolerance=1e-2)
    with pytest.raises(AssertionError, match=r"w is off by 0\.07"):
        assert_gradients_match(ours, theirs)


@pytest.mark.parametrize(
    ("sharded", "reference", "message"),
    [
        ({}, {"w": torch.ones(2)}, "w is missing from the sharded model"),
        ({"w": torch.ones(2), "v": None}, {"w": torch.ones(2)}, "v is missing from the reference"),
        ({"w": torch.ones(1)}, {"w": torch.ones(2)}, r"w has shape \(1,\), but \(2,\)"),
        (nn.Linear(2, 2), nn.Linear(2, 2), "call backward"),
    ],
)
def test_it_cannot_pass_by_comparing_nothing(sharded, reference, message):
    with pytest.raises(AssertionError, match=message):
        assert_gradients_match(sharded, reference)


def test_bad_arguments():
    with pytest.raises(TypeError, match="sharded must be a module or a dict"):
        assert_gradients_match([torch.ones(1)], {})
    with pytest.raises(ValueError, match="tolerance"):
        assert_gradients_match({}, {}, tolerance=-1)
