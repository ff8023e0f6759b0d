"""Folds the operations that follow an output layer into that layer and a softcap."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Shard

from shardloss._records import present, tensors_in
from shardloss.kernels.contract import compute_dtype
from shardloss.linear.layer import Layer

_BY_CLASS = Shard(-1)
CASTS = ("to", "float", "bfloat16", "half", "double", "type_as")


def _is_one(factor: float | Tensor) -> bool:
    return not isinstance(factor, Tensor) and math.isclose(factor, 1, rel_tol=1e-15)


def _times(layer: Layer, factor: float | Tensor, widen: bool) -> Layer:
    """With `widen`, half-precision operands become float32, unless the product is exact."""
    if _is_one(factor):
        return layer
    hidden, weight, bias, adapter = layer
    if widen and (isinstance(factor, Tensor) or abs(factor) != 1):
        hidden, weight = _wide(hidden), weight.to(hidden.dtype)
    return Layer(hidden * factor, weight, None if bias is None else _wide(bias) * factor, adapter)


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(compute_dtype(tensor.dtype))


class FoldedLogits(NamedTuple):
    """`scale` times the logits of ``layer()``, or ``cap * tanh`` of that.

    `layer` is a function so that nothing is copied for logits that end up being computed. Its
    weight counts as converted to the dtype of its hidden states.
    """

    layer: Callable[[], Layer]
    meta: Tensor  # has the shape, strides and dtype that the logits would have
    device: torch.device
    class_dim: int
    scale: float | Tensor = 1.0
    cap: float | None = None
    mesh: DeviceMesh | None = None  # if the layer holds DTensors
    placements: tuple[Placement, ...] | None = None  # if the logits are a DTensor too
    scaled_wide: bool = False  # whether the model applied a part of `scale` in float32

    def then(self, change: Callable[[Layer], Layer]) -> "FoldedLogits":
        layer = self.layer
        return self._replace(layer=lambda: change(layer()))

    def scaled_layer(self) -> Layer:
        """The layer whose logits, under a softcap of ``abs(cap)``, are these."""
        return _times(self.layer(), self.factor, self.scaled_wide)

    @property
    def factor(self) -> float | Tensor:
        """The slope of these logits at zero, over the layer's."""
        return self.scale * self.cap if self.cap else self.scale

    def unscaled_layer(self) -> Layer:
        """The layer whose logits, with `factor` replaced by its size, give these."""
        factor = self.factor
        sign = factor.detach().sign() if isinstance(factor, Tensor) else math.copysign(1, factor)
        return _times(self.layer(), sign, widen=False)

    def shown_placements(self) -> tuple[Placement, ...]:
        return tuple(Shard(self.class_dim) if p == _BY_CLASS else p for p in self.placements or ())

    @property
    def splits_tokens(self) -> bool:
        return any(p.is_shard() and p != _BY_CLASS for p in self.placements or ())

    @property
    def classes_last(self) -> bool:
        return self.class_dim == self.meta.dim() - 1


def of_layer(layer: Layer) -> FoldedLogits | None:
    """`layer` as logits, unless its classes or tokens would need a reduction."""
    hidden, weight, bias, _ = layer
    meta = torch.empty((*hidden.shape[:-1], weight.shape[0]), dtype=hidden.dtype, device="meta")
    folded = FoldedLogits(lambda: layer, meta, hidden.device, hidden.dim() - 1)
    distributed = [isinstance(tensor, DTensor) for tensor in layer if tensor is not None]
    if not any(distributed):
        return folded
    if not all(distributed):
        return None
    hidden, weight = cast(DTensor, hidden), cast(DTensor, weight)
    if hidden.device_mesh != weight.device_mesh:
        return None
    if isinstance(bias, DTensor) and bias.placements != weight.placements:
        return None
    placements: list[Placement] = []
    for tokens, classes in zip(hidden.placements, weight.placements, strict=True):
        by_token = type(tokens) is Shard and tokens.dim < hidden.dim() - 1
        if tokens.is_replicate() and classes == Shard(0):
            placements.append(_BY_CLASS)
        elif classes.is_replicate() and (by_token or tokens.is_replicate()):
            placements.append(tokens)
        else:
            return None
    return folded._replace(mesh=hidden.device_mesh, placements=tuple(placements))


def has_rule(name: str) -> bool:
    return name in _RULES


def after(
    name: str, folded: FoldedLogits, args: Sequence[object], kwargs: Mapping[str, object]
) -> FoldedLogits | None:
    """``logits.<name>(*args, **kwargs)``, or None if it cannot be folded."""
    return None if "out" in kwargs else _RULES[name](folded, name, *args, **kwargs)


# Arithmetic


def _multiply(
    folded: FoldedLogits, name: str, factor: object = None, **options: object
) -> FoldedLogits | None:
    divides = "div" in name
    if options:
        return None
    if isinstance(factor, Tensor) and factor.dim() == 0 and _takes_tensors(folded, factor):
        factor = factor.to(compute_dtype(folded.meta.dtype))
    elif not (isinstance(factor, (int, float)) and factor != 0 and math.isfinite(factor)):
        return None
    factor = 1 / factor if divides else factor
    folded = folded._replace(scaled_wide=folded.scaled_wide or folded.meta.dtype.itemsize > 2)
    if folded.cap is None:
        return folded._replace(scale=folded.scale * factor)
    return folded._replace(cap=folded.cap * float(factor))  # a number, beside a cap


def _tanh(folded: FoldedLogits, name: str) -> FoldedLogits | None:
    return folded._replace(cap=1.0) if folded.cap is None else None


def _add(
    folded: FoldedLogits, name: str, other: object = None, **options: object
) -> FoldedLogits | None:
    if options or folded.cap is not None or not folded.classes_last:
        return None
    if isinstance(other, FoldedLogits):
        return _add_layers(folded, other)
    if not isinstance(other, Tensor) or not _takes_tensors(folded, other):
        return None
    classes = folded.meta.shape[-1]
    if not 0 < other.dim() <= folded.meta.dim() or not other.numel() == other.shape[-1] == classes:
        return None
    if other.dtype != folded.meta.dtype:
        return None

    # A number stays outside, where a loss applies it in float32. A tensor might be zero.
    inside = isinstance(folded.scale, Tensor)

    def with_bias() -> Layer:
        layer: Layer = folded.scaled_layer() if inside else folded.layer()
        shift = _wide(other.flatten())
        shift = shift if inside or _is_one(folded.scale) else shift / folded.scale
        return layer._replace(bias=shift if layer.bias is None else layer.bias + shift)

    return folded._replace(layer=with_bias, scale=1.0 if inside else folded.scale)


def _add_layers(first: FoldedLogits, second: FoldedLogits) -> FoldedLogits | None:
    """A sum of layers, as LoRA makes, is one layer with the features of both."""
    dtype = torch.promote_types(first.meta.dtype, second.meta.dtype)
    alike = ("device", "class_dim", "cap", "mesh", "placements")
    if any(getattr(first, field) != getattr(second, field) for field in alike):
        return None
    if first.meta.shape != second.meta.shape or not _same_precision(first, second.meta.dtype):
        return None

    def joined() -> Layer:
        layers = [x._replace(scaled_wide=False).scaled_layer() for x in (first, second)]
        # The widest weight is left as it is: it may be large, and frozen.
        layers.sort(key=lambda layer: -layer.weight.shape[1])
        weight, *others = [
            x for each in layers for x in (each.weight, each.adapter) if x is not None
        ]
        biases = [_wide(layer.bias) for layer in layers if layer.bias is not None]
        return Layer(
            torch.cat([layer.hidden.to(layers[0].hidden.dtype) for layer in layers], -1),
            weight,
            sum(biases[1:], biases[0]) if biases else None,
            torch.cat(others, 1),
        )

    return first._replace(layer=joined, meta=first.meta.to(dtype), scale=1.0)


def _takes_tensors(folded: FoldedLogits, tensor: Tensor) -> bool:
    plain = folded.mesh is None and not isinstance(tensor, DTensor)
    return plain and folded.cap is None and tensor.is_floating_point()


def _convert(
    folded: FoldedLogits, name: str, *args: object, **kwargs: object
) -> FoldedLogits | None:
    """A fused loss keeps its logits in float32, so a cast changes only what the model sees."""
    if any(isinstance(value, (FoldedLogits, DTensor)) for value in (*args, *kwargs.values())):
        return None
    probe = torch.empty(0, dtype=folded.meta.dtype, device=folded.device)
    probe = getattr(probe, name)(*args, **kwargs)
    if probe.device != folded.device or not _same_precision(folded, probe.dtype):
        return None
    return folded._replace(meta=folded.meta.to(probe.dtype))


def _same_precision(folded: FoldedLogits, dtype: torch.dtype) -> bool:
    narrow = (torch.float32, torch.bfloat16, torch.float16)
    return dtype == folded.meta.dtype or (dtype in narrow and folded.meta.dtype in narrow)


def _copy(folded: FoldedLogits, name: str, **options: object) -> FoldedLogits:
    return folded._replace(meta=getattr(folded.meta, name)(**options))


def detached(folded: FoldedLogits, name: str = "detach") -> FoldedLogits:
    scale = folded.scale.detach() if isinstance(folded.scale, Tensor) else folded.scale
    return folded.then(Layer.detached)._replace(scale=scale)


# Views


def _reshape(
    folded: FoldedLogits, name: str, *args: object, **kwargs: object
) -> FoldedLogits | None:
    if folded.splits_tokens or not folded.classes_last:
        return None
    meta = getattr(folded.meta, name)(*args, **kwargs)
    if meta.shape[-1:] != folded.meta.shape[-1:] or meta.dtype != folded.meta.dtype:
        return None
    return _with_hidden(folded, meta, lambda x: x.reshape(*meta.shape[:-1], x.shape[-1]))


def _permute(
    folded: FoldedLogits, name: str, *args: object, **kwargs: object
) -> FoldedLogits | None:
    if folded.splits_tokens:
        return None
    # Dimensions of distinct sizes show where each one went.
    labelled = torch.empty(tuple(range(folded.meta.dim())), device="meta")
    order = list(getattr(labelled, name)(*args, **kwargs).shape)
    tokens = [dim - (dim > folded.class_dim) for dim in order if dim != folded.class_dim]
    moved = _with_hidden(
        folded, folded.meta.permute(order), lambda x: x.permute(*tokens, len(tokens))
    )
    return moved._replace(class_dim=order.index(folded.class_dim))


def _index(folded: FoldedLogits, name: str, index: Any) -> FoldedLogits | None:
    parts = list(index) if isinstance(index, tuple) else [index]
    simple = (slice, type(None), type(...), Tensor)
    if not all(type(part) is int or isinstance(part, simple) for part in parts):
        return None
    tensors = [part for part in parts if isinstance(part, Tensor)]
    if folded.splits_tokens or not folded.classes_last or (tensors and folded.mesh is not None):
        return None
    classes = slice(None)
    if any(part is ... for part in parts) or sum(map(_dims_indexed, parts)) >= folded.meta.dim():
        if isinstance(parts[-1], slice):
            classes = parts.pop()
        elif parts[-1] is not ...:
            return None
    tokens = (*parts, slice(None))
    if tensors:  # a mask's values decide the shape
        column = torch.empty((*folded.meta.shape[:-1], 1), dtype=torch.bool, device=folded.device)
        meta = folded.meta.new_empty((*column[tokens].shape[:-1], folded.meta.shape[-1]))[
            ..., classes
        ]
    else:
        meta = folded.meta[index]
    picked = _with_hidden(folded, meta, lambda x: x[tokens])
    if meta.shape[-1] == folded.meta.shape[-1]:
        return picked
    if folded.mesh is not None:
        return None
    return picked.then(lambda layer: layer.by_class(lambda x: x[classes]))


def _dims_indexed(part: object) -> int:
    if isinstance(part, Tensor) and part.dtype in (torch.bool, torch.uint8):
        return part.dim()
    return part is not None


def _with_hidden(
    folded: FoldedLogits, meta: Tensor, change: Callable[[Tensor], Tensor]
) -> FoldedLogits:
    changed = folded.then(lambda layer: layer._replace(hidden=change(layer.hidden)))
    return changed._replace(meta=meta, class_dim=meta.dim() - 1)


# What tensor parallelism does to a head's output


def _redistribute(
    folded: FoldedLogits,
    name: str,
    device_mesh: DeviceMesh | None = None,
    placements: Sequence[Placement] | None = None,
    *,
    async_op: bool = False,
    **options: object,
) -> FoldedLogits | None:
    """Gathering the classes changes no value, so a loss can do without it."""
    if options or placements is None or device_mesh not in (None, folded.mesh):
        return None
    by_class = (Shard(folded.class_dim), Shard(folded.class_dim - folded.meta.dim()))
    wanted = tuple(_BY_CLASS if placement in by_class else placement for placement in placements)
    for new, old in zip(wanted, folded.placements or (), strict=True):
        if new != old and not (old == _BY_CLASS and new.is_replicate()):
            return None
    return folded._replace(placements=wanted)


def _full_tensor(
    folded: FoldedLogits, name: str, *, grad_placements: object = None
) -> FoldedLogits | None:
    return None if grad_placements or folded.splits_tokens else folded._replace(placements=None)


def _to_local(
    folded: FoldedLogits, name: str, *, grad_placements: object = None
) -> FoldedLogits | None:
    placements = folded.placements or ()
    if all(placement.is_replicate() for placement in placements):
        return _full_tensor(folded, name, grad_placements=grad_placements)
    layer = folded.layer()
    hidden, weight, *others = cast(list[DTensor], tensors_in(layer))
    by_class = [p == _BY_CLASS for p in placements]
    splits = [[p.is_shard() for p in x.placements] for x in (weight, *others)]
    if grad_placements or any(split != by_class for split in splits):
        return None

    def local(tensor: DTensor, other: DTensor) -> Tensor:
        """Where one operand is split, each rank has only a part of the other's gradient."""
        pairs = zip(tensor.placements, other.placements, strict=True)
        return tensor.to_local(grad_placements=[Partial() if b.is_shard() else a for a, b in pairs])

    layer = layer.by_class(lambda x: local(cast(DTensor, x), hidden))
    layer = layer._replace(hidden=local(hidden, weight))
    shard = present(of_layer(layer))
    meta = shard.meta.to(folded.meta.dtype).movedim(-1, folded.class_dim)
    return folded._replace(layer=shard.layer, meta=meta, mesh=None, placements=None)


_RULES: dict[str, Callable[..., FoldedLogits | None]] = {
    **dict.fromkeys(("mul", "multiply", "__mul__", "__rmul__"), _multiply),
    **dict.fromkeys(("div", "divide", "true_divide", "__truediv__"), _multiply),
    **dict.fromkeys(("add", "__add__", "__radd__"), _add),
    **dict.fromkeys(CASTS, _convert),
    **dict.fromkeys(("contiguous", "clone"), _copy),
    **dict.fromkeys(("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"), _reshape),
    **dict.fromkeys(("permute", "transpose", "movedim", "swapaxes"), _permute),
    "mT": lambda folded, name: _permute(folded, "transpose", -2, -1),
    "tanh": _tanh,
    "detach": detached,
    "__getitem__": _index,
    "redistribute": _redistribute,
    "full_tensor": _full_tensor,
    "to_local": _to_local,
}
