"""`Call`, and the steps that read its arguments into checked, local tensors."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardloss import _checks, _private
from shardloss._checks import LARGEST, SMALLEST, as_integer, as_number, check_floats, check_tensor
from shardloss._derivatives import refuse_transforms
from shardloss.kernels import memory, ops
from shardloss.linear.layer import Layer
from shardloss.linear.logits import LinearLogits
from shardloss.linear.opening import open_layer, open_teacher_layer
from shardloss.means.step_mean import StepMean
from shardloss.sharding.faults import KINDS
from shardloss.sharding.layout import Layout, plain_layout
from shardloss.sharding.vocab import Vocab
from shardloss.softmax.statistics import Stats, like_targets

Normalizer = float | Tensor | StepMean | None


class Call(NamedTuple):
    """One call of `per_token`. From `weight` on, the fields are as in `cross_entropy`."""

    input: Any
    target: Any
    maths: Callable[..., Tensor] | Mapping[str, float] | None  # None to get the statistics
    extras: tuple[Any, ...] = ()  # for `maths`, as in `token_loss`
    needs: tuple[str, ...] = ()  # the `Stats` that `maths` reads, beside `logprob`
    several_targets: bool = False  # whether a token may have K targets, or none
    check_maths: bool = False  # whether it is the user's, and so may mix tokens
    teacher: Any = None  # logits, for the statistic `divergence`
    teacher_softcap: float | None = None
    beta: float = 0.0
    support: Any = None  # as in `token_stats`, like the next
    skip_ignored: bool = False
    kind: str = "cross entropy"  # by which a `DeferredMean` tells the terms of a step apart
    top: int = 0  # the k of `top_k`
    read_targets: Callable[..., "Tokens"] | None = None  # in place of `class_indices`
    read_stats: Callable[..., Stats] | None = None  # in place of the softmax

    weight: Tensor | None = None
    ignore_index: int = -100
    reduction: str = "mean"
    label_smoothing: float = 0.0
    class_dim: int | None = None
    token_weight: Tensor | None = None
    softcap: float | None = None
    temperature: float | Tensor = 1.0
    vocab: Vocab | None = None
    normalizer: Normalizer = None
    inplace_backward: bool = False


class Tokens(NamedTuple):
    """What this rank's tokens are scored against, and for how much each counts."""

    targets: Tensor  # [...] or [..., K] classes, or `NO_TARGET`
    scored: Tensor | None  # None if all are
    probs: Tensor | None = None
    extras: tuple[Tensor, ...] = ()  # for the maths, before the call's own
    support: Tensor | None = None  # [..., K] classes, or `NO_TARGET`
    class_weight: Tensor | None = None
    weight: Any = None  # zero where not scored
    share: Any = None  # of the mean's denominator: `weight` times its target's class weight


def checked_normalizer(reduction: str, normalizer: Normalizer) -> Normalizer:
    _checks.check_choice("reduction", reduction, ("mean", "sum", "none"))
    if normalizer is None:
        return None
    if reduction != "mean":
        raise ValueError(
            f"normalizer replaces the denominator of a mean, but reduction is {reduction!r}; "
            "use reduction='mean' or drop normalizer"
        )
    if not isinstance(normalizer, (Tensor, StepMean)):
        return as_number("normalizer", normalizer)
    if isinstance(normalizer, Tensor) and normalizer.numel() != 1:
        raise ValueError(f"normalizer must have one element, got shape {tuple(normalizer.shape)}")
    return normalizer


def checked_options(call: Call) -> Call:
    """`call`, with its numeric options as Python's own ints and floats."""
    if call.vocab is not None and not isinstance(call.vocab, Vocab):
        raise TypeError(
            f"vocab must be a shardloss.Vocab, got {call.vocab!r}; write Vocab(size, group)"
        )
    cap, teacher_cap, temperature = call.softcap, call.teacher_softcap, call.temperature
    if not isinstance(temperature, Tensor):
        temperature = as_number("temperature", temperature)
    return call._replace(
        normalizer=checked_normalizer(call.reduction, call.normalizer),
        ignore_index=as_integer("ignore_index", call.ignore_index),
        class_dim=None if call.class_dim is None else as_integer("class_dim", call.class_dim),
        softcap=None if cap is None else as_number("softcap", cap),
        teacher_softcap=None if teacher_cap is None else as_number("teacher_softcap", teacher_cap),
        temperature=temperature,
    )


def read_in_backward(call: Call) -> list[object]:
    """The arguments that backward may read as they are. It has copies of the others."""
    found: list[object] = [call.target, call.weight]
    for logits in (call.input, call.teacher):
        found += logits._layer().tensors if isinstance(logits, LinearLogits) else [logits]
    return found


def check_transforms(call: Call) -> None:
    fused = isinstance(call.input, LinearLogits) or isinstance(call.teacher, LinearLogits)
    ops_only = call.support is None and call.read_stats is None and not (call.check_maths or fused)
    whole = call.vocab is None or call.vocab.group is None
    can_map = ops_only and whole and not isinstance(call.normalizer, StepMean)
    refuse_transforms([*call, *call.extras, *read_in_backward(call)], can_map)


def open_input(input: Any, class_dim: int | None, vocab: Vocab | None) -> tuple[Layer, Layout]:
    """This rank's logits, with their classes last, and where they lie among all."""
    if isinstance(input, LinearLogits):
        if class_dim is not None and class_dim not in (-1, input.hidden.dim() - 1):
            raise ValueError(
                f"class_dim is {class_dim}, but the classes of LinearLogits come last; leave it out"
            )
        return open_layer(input, vocab)
    check_floats("input", input)
    ndim = input.dim()
    if ndim == 0:
        raise ValueError("input is a scalar; it needs a dimension of classes")
    class_dim = min(1, ndim - 1) if class_dim is None else class_dim
    if not -ndim <= class_dim < ndim:
        raise ValueError(
            f"class_dim must be from {-ndim} to {ndim - 1} for input of shape "
            f"{tuple(input.shape)}, got {class_dim}"
        )
    class_dim %= ndim
    layout: Layout
    if _checks.is_dtensor(input):
        from shardloss.sharding.mesh_layout import read_logits

        input, layout = read_logits(input, class_dim, vocab)
    else:
        layout = plain_layout(input.shape, class_dim, input, vocab)
    return Layer(input if class_dim == ndim - 1 else input.movedim(class_dim, -1)), layout


def open_teacher(teacher: Any, layout: Layout) -> Layer:
    if isinstance(teacher, LinearLogits):
        return open_teacher_layer(teacher, layout)
    return Layer(layout.per_logit("teacher", teacher.detach()))


def claim_for_gradient(input: Any, local: Tensor) -> bool:
    """Whether the gradient can take the logits' memory, with any later misuse sure to raise."""
    if not isinstance(input, Tensor) or _private.is_traced(local) or _private.is_simulated():
        return False
    if _private.saved_tensors_are_hooked() or memory.may_overlap(local):
        return False
    if _checks.is_dtensor(input) and _checks.wants_gradient(local):
        pending = [input]  # emptied by the hook, or a kept loss would keep the logits alive

        def mark_overwritten(gradient: Tensor) -> None:
            # A DTensor keeps a version counter apart from its local tensor's.
            torch.autograd.graph.increment_version(pending)
            pending.clear()

        local.register_hook(mark_overwritten)
    return True


def read_tokens(call: Call, layout: Layout) -> Tokens:
    weight: Any = None
    if call.token_weight is not None:
        check_tensor("token_weight", call.token_weight)
        if call.token_weight.is_complex():
            raise TypeError(f"token_weight must be real, got {call.token_weight.dtype}")
        weight = layout.per_token("token_weight", call.token_weight).to(layout.dtype)
    read = call.read_targets or class_indices
    tokens = read(call, layout, None if weight is None else weight != 0)
    if weight is not None:
        weight = only_scored(weight, tokens.scored)
    elif tokens.weight is not None:
        weight = tokens.weight
    elif tokens.scored is not None:
        weight = tokens.scored.to(layout.dtype)
    elif call.maths is not None:
        weight = torch.ones(layout.local_tokens, dtype=layout.dtype, device=layout.device)
    share, class_weight = weight, None
    if call.weight is not None:
        check_floats("weight", call.weight)
        if _checks.wants_gradient(call.weight):
            raise ValueError("weight requires grad, but class weights get none; pass it detached")
        class_weight = layout.per_class("weight", call.weight.detach()).to(layout.dtype)
        if tokens.probs is None:  # with probabilities, torch divides by the number of tokens
            share = only_scored(class_weight.take(tokens.targets), tokens.scored) * weight
    return tokens._replace(class_weight=class_weight, weight=weight, share=share)


def class_indices(call: Call, layout: Layout, scored: Tensor | None) -> Tokens:
    """`scored` is what the token weights say. A token whose targets are all ignored is not."""
    target = call.target
    if target is None and call.several_targets:
        return Tokens(no_targets(layout), scored)
    reject_unless_indices("target", target, layout)
    several = call.several_targets and target.dim() > len(layout.token_shape)
    if several and call.support is not None:
        layout.reject(
            f"target has shape {tuple(target.shape)}, but with support a token has one target; "
            f"it must be {layout.token_shape}"
        )
        return Tokens(no_targets(layout), scored)
    if not (call.several_targets or layout.token_shape) and tuple(target.shape) == (1,):
        target = target.squeeze(0)  # torch takes this for unbatched input
    indices = layout.per_token("target", target, trailing=int(several)).long()
    allowed = None if scored is None else like_targets(scored, indices).expand_as(indices)
    targets, used, ones = screen(layout, indices, allowed, call.ignore_index, "target")
    if call.maths is None and not call.skip_ignored:  # an ignored token has other statistics
        return Tokens(targets, scored)
    return Tokens(targets, used.any(-1)) if several else Tokens(targets, used, weight=ones)


def reject_unless_indices(name: str, value: Any, layout: Layout) -> None:
    """The wrong dtype changes no message, so the other ranks can be told."""
    if not isinstance(value, Tensor) or value.dtype not in _checks.INDICES:
        check_tensor(name, value)
        layout.reject(_checks.not_indices(name, value), TypeError)


def no_targets(layout: Layout) -> Tensor:
    return torch.zeros((*layout.local_tokens, 0), dtype=torch.long, device=layout.device)


def screen(
    layout: Layout, indices: Tensor, allowed: Tensor | None, ignore_index: int | None, fault: str
) -> list[Tensor]:
    """The targets, which of them are used, and the same as numbers. One out of range is a fault."""
    settings = (layout.classes.size, KINDS.index(fault), layout.dtype, layout.backend)
    *results, record = ops.screen(indices, allowed, ignore_index, *settings)
    layout.faults.receive(record)
    return results  # type: ignore[no-any-return]


def read_temperature(
    temperature: float | Tensor, layout: Layout, scored: Tensor | None
) -> tuple[float | Tensor, Tensor | None]:
    """This rank's part of it; and ``1 / temperature`` for each local token, or None if it is 1."""
    shape = layout.local_tokens
    if not isinstance(temperature, Tensor):
        like = {"dtype": layout.dtype, "device": layout.device}
        if _checks.may_change(temperature):  # only arithmetic leaves it a symbol
            return temperature, torch.ones(shape, **like) / temperature  # type: ignore[call-overload]
        return temperature, None if temperature == 1 else torch.full(shape, 1 / temperature, **like)  # type: ignore[call-overload]
    if temperature.dim() == 0:
        local = layout.shared_by_tokens("temperature", temperature)
        each = local.to(layout.device, non_blocking=local.is_cpu).expand(shape)
    else:
        each = layout.per_token("temperature", temperature)
    each = only_scored(each.to(layout.dtype), scored, 1)
    layout.faults.check("bad_temperature", ~((each >= SMALLEST) & (each <= LARGEST)), each)
    return each if temperature.dim() else local, each.reciprocal()


def only_scored(values: Tensor, scored: Tensor | None, otherwise: int = 0) -> Tensor:
    """By selection, not by a product, since an ignored token may hold NaN."""
    return values if scored is None else torch.where(scored, values, otherwise)
