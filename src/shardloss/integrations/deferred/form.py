"""`Form`: logits written as an output layer and a softcap, and the operations that keep them so."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Shard

_BY_CLASS = Shard(-1)


class Layer(NamedTuple):
    hidden: Any  # features last
    weight: Any
    bias: Any

    def times(self, factor: float | Tensor) -> "Layer":
        if not isinstance(factor, Tensor) and math.isclose(factor, 1, rel_tol=1e-15):
            return self
        bias = None if self.bias is None else self.bias * factor
        return Layer(self.hidden * factor, self.weight, bias)


class Form(NamedTuple):
    """``scale * F.linear(*layer())``, or ``cap * tanh`` of that.

    `layer` is a function so that nothing is copied for logits that end up being computed.
    """

    layer: Callable[[], Layer]
    meta: Tensor  # has the shape, strides and dtype that the logits would have
    device: torch.device
    class_dim: int
    scale: float = 1.0
    cap: float | None = None
    mesh: DeviceMesh | None = None  # if the layer holds DTensors
    placements: tuple[Placement, ...] | None = None  # if the logits are a DTensor too

    def then(self, change: Callable[[Layer], Layer], **fields: Any) -> "Form":
        layer = self.layer
        return self._replace(layer=lambda: change(layer()), **fields)

    def scaled_layer(self) -> Layer:
        """The layer whose logits, under a softcap of ``abs(cap)``, are these."""
        return self.layer().times(self.scale * (self.cap or 1))

    def shown_placements(self) -> tuple[Placement, ...]:
        return tuple(Shard(self.class_dim) if p == _BY_CLASS else p for p in self.placements or ())

    @property
    def splits_tokens(self) -> bool:
        return any(p.is_shard() and p != _BY_CLASS for p in self.placements or ())

    @property
    def classes_last(self) -> bool:
        return self.class_dim == self.meta.dim() - 1


def of_layer(layer: Layer) -> Form | None:
    """The form of ``F.linear(*layer)``, unless its classes or tokens would need a reduction."""
    hidden, weight, bias = layer
    meta = torch.empty((*hidden.shape[:-1], weight.shape[0]), dtype=hidden.dtype, device="meta")
    form = Form(lambda: layer, meta, hidden.device, hidden.dim() - 1)
    distributed = [isinstance(tensor, DTensor) for tensor in layer if tensor is not None]
    if not any(distributed):
        return form
    if not all(distributed) or hidden.device_mesh != weight.device_mesh:
        return None
    if bias is not None and bias.placements != weight.placements:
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
    return form._replace(mesh=hidden.device_mesh, placements=tuple(placements))


def after(name: str, form: Form, args: Sequence[Any], kwargs: dict[str, Any]) -> Form | None:
    """The form of ``logits.<name>(*args, **kwargs)``, or None if it has none."""
    rule = _RULES.get(name)
    return None if rule is None or "out" in kwargs else rule(form, name, *args, **kwargs)


# Arithmetic


def _multiply(form: Form, name: str, factor: Any = None, **options: Any) -> Form | None:
    divides = "div" in name
    if options:
        return None
    if isinstance(factor, (int, float)) and factor != 0 and math.isfinite(factor):
        factor = 1 / factor if divides else factor
        if form.cap is None:
            return form._replace(scale=form.scale * factor)
        return form._replace(cap=form.cap * factor)
    if isinstance(factor, Tensor) and factor.dim() == 0 and _takes_tensors(form, factor):
        return form.then(lambda layer: layer.times(1 / factor if divides else factor))
    return None


def _tanh(form: Form, name: str) -> Form | None:
    return form._replace(cap=1.0) if form.cap is None else None


def _add(form: Form, name: str, other: Any = None, **options: Any) -> Form | None:
    if options or form.cap is not None or not form.classes_last:
        return None
    if isinstance(other, Form):
        return _add_layers(form, other)
    if not isinstance(other, Tensor) or not _takes_tensors(form, other):
        return None
    classes = form.meta.shape[-1]
    if not 0 < other.dim() <= form.meta.dim() or not other.numel() == other.shape[-1] == classes:
        return None
    if other.dtype != form.meta.dtype:
        return None

    def with_bias() -> Layer:
        hidden, weight, bias = form.scaled_layer()
        shift = other.flatten().to(weight.dtype)
        return Layer(hidden, weight, shift if bias is None else bias + shift)

    return form._replace(layer=with_bias, scale=1.0)


def _add_layers(first: Form, second: Form) -> Form | None:
    """A sum of layers, as LoRA makes, is one layer with the features of both."""
    dtype = torch.promote_types(first.meta.dtype, second.meta.dtype)
    alike = ("device", "class_dim", "cap", "mesh", "placements")
    if any(getattr(first, field) != getattr(second, field) for field in alike):
        return None
    if first.meta.shape != second.meta.shape or not _same_precision(first, second.meta.dtype):
        return None

    def joined() -> Layer:
        layers = first.scaled_layer(), second.scaled_layer()
        narrow = max(layers, key=lambda layer: layer.weight.shape[1]).weight.dtype
        biases = [layer.bias.to(narrow) for layer in layers if layer.bias is not None]
        return Layer(
            torch.cat([layer.hidden.to(narrow) for layer in layers], -1),
            torch.cat([layer.weight.to(narrow) for layer in layers], 1),
            sum(biases[1:], biases[0]) if biases else None,
        )

    return first._replace(layer=joined, meta=first.meta.to(dtype), scale=1.0)


def _takes_tensors(form: Form, tensor: Tensor) -> bool:
    plain = form.mesh is None and not isinstance(tensor, DTensor)
    return plain and form.cap is None and tensor.is_floating_point()


def _convert(form: Form, name: str, *args: Any, **kwargs: Any) -> Form | None:
    """A fused loss keeps its logits in float32, so a cast changes only what the model sees."""
    if any(isinstance(value, (Form, DTensor)) for value in (*args, *kwargs.values())):
        return None
    probe = torch.empty(0, dtype=form.meta.dtype, device=form.device)
    probe = getattr(probe, name)(*args, **kwargs)
    if probe.device != form.device or not _same_precision(form, probe.dtype):
        return None
    return form._replace(meta=form.meta.to(probe.dtype))


def _same_precision(form: Form, dtype: torch.dtype) -> bool:
    narrow = (torch.float32, torch.bfloat16, torch.float16)
    return dtype == form.meta.dtype or (dtype in narrow and form.meta.dtype in narrow)


def _copy(form: Form, name: str, **options: Any) -> Form:
    return form._replace(meta=getattr(form.meta, name)(**options))


def detached(form: Form, name: str = "detach") -> Form:
    return form.then(lambda layer: Layer(*[x if x is None else x.detach() for x in layer]))


# Views


def _reshape(form: Form, name: str, *args: Any, **kwargs: Any) -> Form | None:
    if form.splits_tokens or not form.classes_last:
        return None
    meta = getattr(form.meta, name)(*args, **kwargs)
    if meta.shape[-1:] != form.meta.shape[-1:] or meta.dtype != form.meta.dtype:
        return None
    return _with_hidden(form, meta, lambda x: x.reshape(*meta.shape[:-1], x.shape[-1]))


def _permute(form: Form, name: str, *args: Any, **kwargs: Any) -> Form | None:
    if form.splits_tokens:
        return None
    # Dimensions of distinct sizes show where each one went.
    labelled = torch.empty(tuple(range(form.meta.dim())), device="meta")
    order = list(getattr(labelled, name)(*args, **kwargs).shape)
    tokens = [dim - (dim > form.class_dim) for dim in order if dim != form.class_dim]
    moved = _with_hidden(form, form.meta.permute(order), lambda x: x.permute(*tokens, len(tokens)))
    return moved._replace(class_dim=order.index(form.class_dim))


def _index(form: Form, name: str, index: Any) -> Form | None:
    parts = list(index) if isinstance(index, tuple) else [index]
    simple = (slice, type(None), type(...), Tensor)
    if not all(type(part) is int or isinstance(part, simple) for part in parts):
        return None
    tensors = [part for part in parts if isinstance(part, Tensor)]
    if form.splits_tokens or not form.classes_last or (tensors and form.mesh is not None):
        return None
    classes = slice(None)
    if any(part is ... for part in parts) or sum(map(_dims_indexed, parts)) >= form.meta.dim():
        if isinstance(parts[-1], slice):
            classes = parts.pop()
        elif parts[-1] is not ...:
            return None
    tokens = (*parts, slice(None))
    if tensors:  # a mask's values decide the shape
        column = torch.empty((*form.meta.shape[:-1], 1), dtype=torch.bool, device=form.device)
        meta = form.meta.new_empty((*column[tokens].shape[:-1], form.meta.shape[-1]))[..., classes]
    else:
        meta = form.meta[index]
    picked = _with_hidden(form, meta, lambda x: x[tokens])
    if meta.shape[-1] == form.meta.shape[-1]:
        return picked
    if form.mesh is not None:
        return None
    return picked.then(
        lambda x: Layer(x.hidden, x.weight[classes], None if x.bias is None else x.bias[classes])
    )


def _dims_indexed(part: Any) -> int:
    if isinstance(part, Tensor) and part.dtype in (torch.bool, torch.uint8):
        return part.dim()
    return part is not None


def _with_hidden(form: Form, meta: Tensor, change: Callable[[Tensor], Tensor]) -> Form:
    return form.then(
        lambda layer: layer._replace(hidden=change(layer.hidden)),
        meta=meta,
        class_dim=meta.dim() - 1,
    )


# What tensor parallelism does to a head's output


def _redistribute(
    form: Form,
    name: str,
    device_mesh: DeviceMesh | None = None,
    placements: Sequence[Placement] | None = None,
    *,
    async_op: bool = False,
    **options: Any,
) -> Form | None:
    """Gathering the classes changes no value, so a loss can do without it."""
    if options or placements is None or device_mesh not in (None, form.mesh):
        return None
    by_class = (Shard(form.class_dim), Shard(form.class_dim - form.meta.dim()))
    wanted = tuple(_BY_CLASS if placement in by_class else placement for placement in placements)
    for new, old in zip(wanted, form.placements or (), strict=True):
        if new != old and not (old == _BY_CLASS and new.is_replicate()):
            return None
    return form._replace(placements=wanted)


def _full_tensor(form: Form, name: str, *, grad_placements: Any = None) -> Form | None:
    return None if grad_placements or form.splits_tokens else form._replace(placements=None)


def _to_local(form: Form, name: str, *, grad_placements: Any = None) -> Form | None:
    placements = form.placements or ()
    if all(placement.is_replicate() for placement in placements):
        return _full_tensor(form, name, grad_placements=grad_placements)
    hidden, weight, bias = form.layer()
    if grad_placements or [p.is_shard() for p in weight.placements] != [
        p == _BY_CLASS for p in placements
    ]:
        return None

    def local(tensor: DTensor, other: DTensor) -> Tensor:
        """Where one operand is split, each rank has only a part of the other's gradient."""
        pairs = zip(tensor.placements, other.placements, strict=True)
        return tensor.to_local(grad_placements=[Partial() if b.is_shard() else a for a, b in pairs])

    bias = None if bias is None else local(bias, hidden)
    shard: Any = of_layer(Layer(local(hidden, weight), local(weight, hidden), bias))
    meta = shard.meta.to(form.meta.dtype).movedim(-1, form.class_dim)
    return form._replace(layer=shard.layer, meta=meta, mesh=None, placements=None)


_RULES: dict[str, Callable[..., Form | None]] = {
    **dict.fromkeys(("mul", "multiply", "__mul__", "__rmul__"), _multiply),
    **dict.fromkeys(("div", "divide", "true_divide", "__truediv__"), _multiply),
    **dict.fromkeys(("add", "__add__", "__radd__"), _add),
    **dict.fromkeys(("to", "float", "bfloat16", "half", "double", "type_as"), _convert),
    **dict.fromkeys(("contiguous", "clone"), _copy),
    **dict.fromkeys(("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"), _reshape),
    **dict.fromkeys(("permute", "transpose", "movedim", "swapaxes"), _permute),
    "mT": lambda form, name: _permute(form, "transpose", -2, -1),
    "tanh": _tanh,
    "detach": detached,
    "__getitem__": _index,
    "redistribute": _redistribute,
    "full_tensor": _full_tensor,
    "to_local": _to_local,
}
