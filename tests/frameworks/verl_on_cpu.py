"""Stand-ins for the CUDA calls of verl. Its Triton kernels are interpreted."""

import contextlib
import functools
from unittest import mock

import torch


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
