"""What is drawn for one random call. A failure prints it, and `run` and `judge` take it."""

import contextlib
import zlib
from typing import NamedTuple

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from tests.patching.calls import CALLS


class DrawnShards(NamedTuple):
    """Plain tensors and a `Vocab`."""

    mesh: tuple[int]
    cuts: tuple[float, ...] | None  # as fractions of the columns; None for the default split


class DrawnMesh(NamedTuple):
    """DTensors. A placement is "R", "P" or a sharded dimension, which wraps around."""

    mesh: tuple[int, ...]
    input: tuple[str | int, ...]
    linear_weight: tuple[str | int, ...]
    others: str  # "plain", "alike" or "random"


class Case(NamedTuple):
    loss: str  # with "F." in front for torch's function under the patch
    tokens: tuple[int, ...]
    classes: int
    class_dim: int
    dtype: torch.dtype
    backend: str
    values: str
    strides: str
    reduction: str
    options: tuple[str, ...]
    sharding: DrawnShards | DrawnMesh | None
    seed: int

    def has(self, *options):
        return any(option in self.options for option in options)

    @property
    def form(self):
        """Its key in `CALLS`, for a loss with no softmax."""
        return self.loss[2:] if self.loss[2:] in CALLS else None

    @property
    def fused(self):
        return "linear" in self.loss or self.has("fused")

    @property
    def autocast(self):
        return self.has("autocast") and self.dtype == torch.float32

    @property
    def half_operands(self):
        """Whether a layer is multiplied as on a GPU, which rounds the gradient of its logits."""
        return self.fused and (self.has("gpu_route") or self.backend.startswith("triton"))


@contextlib.contextmanager
def naming(case):
    try:
        yield
    except Exception as error:
        raise AssertionError(f"{error}\nin {case}") from error


_BACKWARD = ("summed", "twice", "no_grad")
_TARGETS = ("ignored", "ignore_index", "int32")
_MEAN = ("token_weight", "mask", "normalizer", "learned")
_TRANSFORM = ("softcap", "temperature", "token_temperature", "padding")
_FROZEN = ("frozen_input", "frozen_weight", "frozen_head")
_HEAD = ("bias", "keep_ignored", "partial", "autocast", *_FROZEN)
_TORCH = ("weight", "ignored", "ignore_index", "label_smoothing")
_SOFTMAX = (*_TORCH, "probabilities", "z_loss", "global_mean", "int32", *_MEAN, *_TRANSFORM)
_STATS = ("entropy", "argmax", "picks", "no_target", "support", "support", "fused")
_STATS += (*_TARGETS, *_TRANSFORM, *_HEAD)
_TEACHER = ("fused_teacher", "teacher_softcap", "teacher_dtype", "close_teacher")
_DENSE = (*_TEACHER, "fused", *_MEAN, *_TRANSFORM, *_HEAD)
OPTIONS = {
    "cross_entropy": (*_SOFTMAX, "inplace_backward", "module", "return_stats"),
    "nll_loss": ("weight", "padding", "global_mean", "module", *_TARGETS, *_MEAN),
    "linear_cross_entropy": (*_SOFTMAX, *_HEAD, "fuse_head", "return_stats"),
    "token_stats": (*_STATS, "learned", "log_sum_squares", "mean_logit", "skip_ignored"),
    "top_k": ("fused", *_TRANSFORM, *_HEAD),
    "reduce_sequences": ("packed", "token_weight", "mask", "learned", "int32"),
    "token_loss": (*_STATS, *_MEAN, "return_stats"),
    "forward_kl": _DENSE,
    "reverse_kl": _DENSE,
    "jsd": _DENSE,
    "top_teacher": ("raw_teacher", "renormalize_student", "fused", *_MEAN, *_TRANSFORM, *_HEAD),
    "F.cross_entropy": (*_TORCH, "probabilities"),
    "F.nll_loss": ("weight", "ignored", "ignore_index"),
    "F.linear_cross_entropy": (*_TORCH, "probabilities", "bias"),
}
FAMILIES = {
    "cross_entropy": ["cross_entropy", "cross_entropy", "cross_entropy", "nll_loss"],
    "linear": ["linear_cross_entropy"],
    "tokens": ["token_stats", "token_loss", "token_stats", "token_loss", "top_k"],
    "sequences": ["reduce_sequences"],
    "distillation": ["forward_kl", "reverse_kl", "jsd", "top_teacher"],
    "patched_softmax": [name for name in OPTIONS if name[:2] == "F." and hasattr(F, name[2:])],
    "patched_others": [f"F.{form}" for form in CALLS],
}

_SIZES = [3, 1, 2, 4, 5, 7, 8, 13] * 2 + [0]
_CLASSES = [10, 1, 2, 3, 5, 7, 16, 17, 31, 64, 67, 257, 1031]
_WIDE = [1025, 1100, 2113, 4111] * 2  # for Triton, whose other kernels take most of those
_DTYPES = [torch.float32, torch.float32, torch.float64, torch.bfloat16, torch.float16]
_VALUES = ["normal", "normal", "offset", "wide", "minus_infinity", "confident", "ties", "same_rows"]
_STRIDES = ["contiguous", "contiguous", "transposed", "stepped", "window", "mixed"]
_MESHES = [(2,), (2,), (3,), (4,), (2, 2), (2, 2), (2, 2), (1, 2), (2, 1, 2), (1,)]


def _pick(draw, values):
    return draw(st.sampled_from(values))


def _sharding(draw, where):
    if where in ("class_shards", "triton_shards"):
        ranks = _pick(draw, [2, 2, 3, 4])
        fractions = [0.5, 0.0, 0.1, 0.3, 0.7, 0.9, 1.0]
        cuts = draw(st.booleans()) and sorted(_pick(draw, fractions) for _ in range(ranks - 1))
        return DrawnShards((ranks,), tuple(cuts) if cuts else None)
    if where == "dtensor":
        mesh = _pick(draw, _MESHES)
        input = tuple(_pick(draw, [0, 0, 1, 2, -1, -1, "R", "P"]) for _ in mesh)
        weight = tuple(_pick(draw, [0, 0, 0, "R", "R", 1, "P"]) for _ in mesh)
        return DrawnMesh(mesh, input, weight, _pick(draw, ["plain", "alike", "random"]))
    return None


@st.composite
def cases(draw, family, where):
    """`where` is "whole", "class_shards", "dtensor", "triton" or "triton_shards"."""
    on_triton = where.startswith("triton")
    loss = _pick(draw, FAMILIES[family])
    dims = _pick(draw, [1, 1, 0] if loss == "F.linear_cross_entropy" else [1, 1, 1, 2, 2, 3, 0])
    dims = 1 if family == "patched_others" else dims
    # The interpreter takes some 30 ms a row.
    sizes = [2, 1, 3][: 4 - dims] if on_triton else [3, 1, 2, 0] if dims == 3 else _SIZES
    tokens = tuple(_pick(draw, sizes) for _ in range(dims))
    if loss.startswith("F.") and "linear" not in loss:
        class_dim = min(1, dims)
    elif family == "cross_entropy":
        class_dim = _pick(draw, [min(1, dims), dims, *range(dims)])
    else:
        class_dim = dims
    choices = st.sampled_from([*OPTIONS.get(loss, ()), *_BACKWARD])
    count = _pick(draw, [0, 1, 2, 4, 6, 9, 14])
    options = {draw(choices) for _ in range(min(count, len(OPTIONS.get(loss, "."))))}
    if "fused" in OPTIONS.get(loss, ()) and draw(st.booleans()):
        options.add("fused")
    if "fused" in options or loss == "linear_cross_entropy":  # these two choose the schedule
        options.update(option for option in ("chunks", "gpu_route") if draw(st.booleans()))
    backends = ["triton", "triton_matmul"] if on_triton else ["torch", "numba", "auto"]
    batchmean = ["batchmean"] * loss.startswith("F.kl_div")
    case = Case(
        loss,
        tokens,
        _pick(draw, _CLASSES[:8] if family == "patched_others" else _CLASSES + _WIDE * on_triton),
        class_dim,
        _pick(draw, _DTYPES[1:2] + _DTYPES[3:] if on_triton else _DTYPES),  # float64 runs on torch
        _pick(draw, backends),
        _pick(draw, _VALUES),
        _pick(draw, _STRIDES),
        _pick(draw, ["mean", "mean", "sum", "none", *batchmean]),
        tuple(sorted(options)),
        _sharding(draw, where),
        draw(st.integers(0, 2**20)),
    )
    if case.has("support"):  # a support goes with one target
        case = case._replace(options=tuple(sorted(options - {"picks"})))
    # Hypothesis makes many cases from one by changing a single draw. Give each its own numbers.
    return case._replace(seed=zlib.crc32(repr(case).encode()))
