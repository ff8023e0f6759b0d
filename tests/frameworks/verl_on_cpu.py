"""Stand-ins for the CUDA calls of verl. Its Triton kernels are interpreted."""

import contextlib
import functools
import importlib
import os
import sys
import types
from unittest import mock

import torch
import torch.distributed as dist
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import set_platform


class _Device:
    """A device module that has no memory in use, and does nothing."""

    mem_get_info = staticmethod(lambda *args: (1, 1))
    get_device_name = staticmethod(lambda *args: "CPU")

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *args, **kwargs: 0


class _CPU(PlatformCUDA):
    device_name, device_module = "cpu", _Device()

    def current_device(self):
        return "cpu"

    def communication_backend_name(self):
        return "gloo"

    def empty_cache(self):
        pass


# verl's engines copy the device's name as they are imported. The ranks inherit them from here.
set_platform(_CPU())
importlib.import_module("verl.workers.engine_workers")
importlib.import_module("verl.workers.engine")


@contextlib.contextmanager
def worker(bridge=None):
    """What Ray gives a worker. `bridge` takes the place of mbridge's, which needs a GPU."""
    environment = {
        "RANK": str(dist.get_rank()),
        "WORLD_SIZE": str(dist.get_world_size()),
        "MASTER_ADDR": "127.0.0.1",  # only stored: the group exists
        "MASTER_PORT": "0",
        "VERL_ENGINE_DEVICE": "cuda",  # under which the engines are registered
    }
    mbridge = types.SimpleNamespace(
        AutoBridge=bridge, freeze_moe_router=None, make_value_model=None
    )
    sys.modules["verl.models.mcore.mbridge"] = mbridge
    no_cpu = "torch.distributed.fsdp._init_utils._check_module_states_for_sync_module_states"
    with mock.patch.dict(os.environ, environment), mock.patch(no_cpu):
        yield


@contextlib.contextmanager
def verl_kernels():
    from triton.runtime.interpreter import InterpreterBuilder
    from verl.utils.kernel import kernels

    store = InterpreterBuilder.create_masked_store

    def masked_store(builder, pointers, values, mask, *rest):
        mask.data = mask.data.astype(bool)  # the interpreter gives a scalar's comparison its dtype
        return store(builder, pointers, values, mask, *rest)

    def believing_in_cuda(function):
        def call(*args):
            with mock.patch.object(torch.Tensor, "is_cuda", True):
                return function(*args)

        return call

    with contextlib.ExitStack() as stack:
        swap = functools.partial(_swap, stack)
        swap(InterpreterBuilder, "create_masked_store", masked_store)
        swap(torch.cuda.nvtx, "range", contextlib.nullcontext)
        swap(kernels, "get_torch_device", mock.MagicMock)  # for streams and events
        for name in ("efficient_entropy_forward", "efficient_entropy_backward"):
            swap(kernels, name, believing_in_cuda(getattr(kernels, name)))
        yield


def _swap(stack, owner, name, value):
    stack.enter_context(mock.patch.object(owner, name, value))
