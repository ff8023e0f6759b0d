"""Unsharded float64 answers from `torch.nn.functional`, and comparisons with them."""

import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor

# Relative error allowed in the 2-norm. Half precision rounds the gradient once.
TOLERANCE = {
    torch.float64: 1e-12,
    torch.float32: 2e-6,
    torch.bfloat16: 2**-8,
    torch.float16: 2**-10,
}


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def double(value):
    """A float64 copy of a float tensor, as a leaf that wants a gradient if `value` does."""
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.detach().cpu().double().requires_grad_(value.requires_grad)
    return value.cpu() if isinstance(value, torch.Tensor) else value


def assert_near(actual, expected, tolerance=None, floor=0.0):
    """`actual` is within `tolerance` of `expected`, relative to its norm plus `floor`."""
    actual, expected = whole(actual).detach(), expected.detach()
    tolerance = tolerance or TOLERANCE[actual.dtype]
    actual = actual.cpu().double()
    assert actual.shape == expected.shape, (actual.shape, expected.shape)
    finite = expected.isfinite()
    torch.testing.assert_close(actual[~finite], expected[~finite].double(), equal_nan=True)
    error, size = (actual - expected)[finite].norm(), expected[finite].norm()
    assert error <= tolerance * (size + floor), f"error {error:.3g} in a norm of {size:.3g}"


def transformed(logits, softcap=None, temperature=1.0, size=None):
    """Logits with their classes last, without padding, capped and tempered."""
    z = logits[..., :size]
    if softcap is not None:
        z = softcap * torch.tanh(z / softcap)
    return z / (temperature[..., None] if isinstance(temperature, torch.Tensor) else temperature)


def centred(logits, softcap=None, temperature=1.0, size=None):
    """`transformed` less each row's peak, and that peak. An offset then costs no precision."""
    y = logits[..., :size] if softcap is None else transformed(logits, softcap, size=size)
    peak = y.detach().amax(-1, keepdim=True)
    z, peak = (transformed(part, temperature=temperature) for part in (y - peak, peak))
    return z, peak.squeeze(-1)


def tiny_losses(logits, target):
    """The cross entropy of confident rows. Near 1e-11, even float64's own is off by 1e-4."""
    odds = (logits - logits.gather(1, target[:, None])).exp()
    return odds.scatter(1, target[:, None], 0).sum(1).log1p()


def reduced(losses, shares, reduction, normalizer=None):
    if reduction == "mean":
        return losses.sum() / (shares.sum() if normalizer is None else normalizer)
    return losses.sum() if reduction == "sum" else losses


def cross_entropy(
    input,
    target,
    weight=None,
    *,
    ignore_index=-100,
    reduction="mean",
    label_smoothing=0.0,
    class_dim=None,
    token_weight=None,
    softcap=None,
    temperature=1.0,
    z_loss=0.0,
    vocab=None,
    normalizer=None,
    inplace_backward=False,
    function=F.cross_entropy,
):
    class_dim = min(1, input.dim() - 1) if class_dim is None else class_dim
    z, peak = input.movedim(class_dim, -1)[..., : vocab and vocab.size], 0
    if function is F.cross_entropy:
        z, peak = centred(z, softcap, temperature)
    tokens, size = z.shape[:-1], z.shape[-1]
    if target.is_floating_point():
        flat, shares = (
            target.movedim(class_dim, -1)[..., :size].reshape(-1, size),
            z.new_ones(tokens),
        )
    else:
        flat, shares = target.reshape(-1), (target != ignore_index).double()
        if weight is not None:
            shares = shares * weight[target.clamp(0, size - 1)]
    options = {"label_smoothing": label_smoothing} if label_smoothing else {}
    losses = function(
        z.reshape(-1, size), flat, weight, ignore_index=ignore_index, reduction="none", **options
    ).view(tokens)
    if z_loss:
        losses = losses + z_loss * shares * (peak + z.logsumexp(-1)) ** 2
    if token_weight is not None:
        token_weight = token_weight.where(token_weight != 0, 0)  # an ignored token gets no gradient
        losses, shares = losses * token_weight, shares * token_weight
    if reduction == "mean" and normalizer is None and shares.sum() == 0:
        return losses.sum() * 0 + torch.nan
    return reduced(losses, shares, reduction, normalizer)


def linear_cross_entropy(
    input, linear_weight, linear_bias=None, workspace_bytes=None, skip_ignored=None, **options
):
    return cross_entropy(F.linear(input, linear_weight, linear_bias), **options)


def nll_loss(*args, **kwargs):
    return cross_entropy(*args, **kwargs, function=F.nll_loss)
