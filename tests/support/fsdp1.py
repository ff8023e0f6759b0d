"""FSDP1 on a CPU."""

import torch
from torch.distributed.fsdp import FullyShardedDataParallel

from tests.support.reference import assert_near


def wrap(module, **options):
    options = {"device_id": torch.device("cpu"), "use_orig_params": True} | options
    return FullyShardedDataParallel(module, **options)


def assert_step(model, gradients):
    """Takes a step of SGD, since the gradients of flat parameters cannot be gathered."""

    def weights():
        with FullyShardedDataParallel.summon_full_params(model):
            return {name: x.detach().clone() for name, x in model.named_parameters()}

    before = weights()
    torch.optim.SGD(model.parameters(), lr=1000).step()
    after = weights()
    assert before.keys() == gradients.keys()
    for name, gradient in gradients.items():
        moved = (before[name] - after[name]) / 1000
        assert_near(moved, moved.double() * 0 if gradient is None else gradient, 1e-5)
