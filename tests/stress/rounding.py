"""How far rounding alone moves a torch computation.

One float32 run is no yardstick: on a few numbers, its error is often zero by luck. So the float64
reference is run again with a random rounding error after each operation, as often as needed.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from shardloss import _private

_ROUNDS_ITS_RESULT = {"add", "sub", "rsub", "mul", "div", "exp", "log", "log1p", "pow", "sqrt"}
_ROUNDS_ITS_RESULT |= {"tanh", "sigmoid", "logaddexp", "reciprocal", "addcmul"}
# Terms may cancel inside these, so each operand gets an error too.
_ROUNDS_ITS_TERMS = {"mm", "addmm", "bmm", "mv", "addmv", "sum", "mean", "linalg_vector_norm"}


def _log_softmax(x, dim, _):
    x = x - x.amax(dim, keepdim=True)
    return x - x.exp().sum(dim, keepdim=True).log()


def _logsumexp(x, dim, keepdim=False):
    peak = x.amax(dim, keepdim=True)
    result = (x - peak).exp().sum(dim, keepdim=True).log() + peak
    return result if keepdim else result.squeeze(dim)


# The steps inside torch's own kernels.
_STEPS = {
    "_log_softmax": _log_softmax,
    "_log_softmax_backward_data": lambda g, y, dim, _: g - y.exp() * g.sum(dim, keepdim=True),
    "logsumexp": _logsumexp,
    "tanh_backward": lambda g, y: g * (1 - y * y),
}


class Rounding(TorchDispatchMode):
    """Gives each inexact float64 operation a relative error of up to `size`.

    An exponential in backward gets one of up to `drift` besides.
    """

    def __init__(self, size, generator, drift=0.0):
        super().__init__()
        self._size, self._generator, self._drift = size, generator, drift

    def _errors(self, tensor, more=0.0):
        errors, size = torch.empty_like(tensor), self._size + more
        return errors.uniform_(1 - size, 1 + size, generator=self._generator)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        if name in _STEPS and args[0].numel():
            with self:
                return _STEPS[name](*args)
        terms = name in _ROUNDS_ITS_TERMS or "loss" in name or "cross_entropy" in name
        if terms:
            args = [x * self._errors(x) if _is_double(x) else x for x in args]
        result = function(*args, **(kwargs or {}))
        if terms or name.rstrip("_") in _ROUNDS_ITS_RESULT:
            first = result[0] if isinstance(result, tuple) else result
            if _is_double(first):
                drifts = name == "exp" and _private.autograd.in_backward()
                first.mul_(self._errors(first, self._drift * drifts))
        return result


def _is_double(value):
    return isinstance(value, torch.Tensor) and value.dtype == torch.float64
