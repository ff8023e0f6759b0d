"""The first step: check a call's arguments, and cut out this rank's part of each."""

from typing import NamedTuple

from torch import Tensor

from shardloss._checks import check_floats, is_dtensor, wants_gradient
from shardloss._derivatives import refuse_transforms, under_transform
from shardloss.kernels import backends
from shardloss.kernels.contract import SoftTargets
from shardloss.kernels.statistics import Needs
from shardloss.linear.layer import Linear, Source, Stored
from shardloss.linear.logits import LinearLogits
from shardloss.linear.opening import open_layer, open_teacher_layer
from shardloss.losses import consistency
from shardloss.losses.call import TOP_K, Call, Function
from shardloss.losses.tokens import Tokens, read_temperature, read_tokens
from shardloss.means.step_mean import StepMean
from shardloss.sharding.layout import Layout, plain_layout
from shardloss.sharding.vocab import Vocab
from shardloss.softmax.statistics import Request


class Inputs(NamedTuple):
    call: Call
    layout: Layout
    student: Source
    teacher: Source | None
    tokens: Tokens
    request: Request
    learned_scale: Tensor | None  # 1 / temperature, if that wants a gradient


def prepare(call: Call) -> Inputs:
    """A bad value is only noted, and raised after the collectives, so that no peer waits."""
    options = call.options
    if under_transform():
        refuse_transforms([*call.arguments(), *call.read_in_backward()], _can_map(call))
    student, layout = open_input(call.input, options.class_dim, options.vocab)
    if options.skip_ignored and isinstance(student, Linear):
        student = student._replace(skip_ignored=True)
    tokens = read_tokens(call, layout)
    temperature, scale = read_temperature(options.temperature, layout, tokens.scored)
    learned_scale = scale if wants_gradient(scale) and _may_learn(call, layout) else None
    teacher = None if call.teacher is None else _open_teacher(call.teacher, layout)
    request = _request(call, layout, tokens, scale, learned_scale is not None)
    if layout.classes.axes:
        layout.faults.consistency = consistency.of_call(call, student, tokens, request, temperature)
    return Inputs(call, layout, student, teacher, tokens, request, learned_scale)


def open_input(
    input: Tensor | LinearLogits, class_dim: int | None, vocab: Vocab | None
) -> tuple[Source, Layout]:
    """This rank's logits, and where they lie among all."""
    if isinstance(input, LinearLogits):
        if class_dim is not None and class_dim not in (-1, input.hidden.dim() - 1):
            raise ValueError(
                f"class_dim is {class_dim}, but the classes of LinearLogits come last; leave it out"
            )
        return open_layer(input, vocab)
    ndim = check_floats("input", input).dim()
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
    if is_dtensor(input):
        from shardloss.sharding.mesh_layout import read_logits

        local, layout = read_logits(input, class_dim, vocab)
    else:
        local, layout = input, plain_layout(input.shape, class_dim, input, vocab)
    return Stored(local if class_dim == ndim - 1 else local.movedim(class_dim, -1)), layout


def _open_teacher(teacher: Tensor | LinearLogits, layout: Layout) -> Source:
    if isinstance(teacher, LinearLogits):
        return open_teacher_layer(teacher, layout)
    return Stored(layout.per_logit("teacher", teacher.detach()))


def _can_map(call: Call) -> bool:
    """Whether vmap could run it: it is made of ops alone, and has no other rank and no state."""
    options = call.options
    fused = isinstance(call.input, LinearLogits) or isinstance(call.teacher, LinearLogits)
    is_users = isinstance(call.objective, Function) and call.objective.is_users
    ops_only = options.support is None and not (call.normalized or is_users or fused)
    whole = options.vocab is None or options.vocab.group is None
    return ops_only and whole and not isinstance(options.normalizer, StepMean)


def _may_learn(call: Call, layout: Layout) -> bool:
    if call.teacher is not None or call.target_kind == TOP_K:
        layout.reject("temperature requires grad, but gets none here; pass temperature.detach()")
    elif "entropy" in call.needs:
        layout.reject(
            "temperature requires grad, but entropy has no gradient for it; "
            "pass temperature.detach(), or divide the logits by it yourself"
        )
    else:
        return True
    return False


def _needs(call: Call, learns_scale: bool) -> Needs:
    needs = [*call.needs, *call.logged]
    if call.objective is not None and not isinstance(call.objective, Function):
        needs += [name for name in call.objective if name not in ("logprob", "divergence")]
    if "squared_logsumexp" in needs:
        needs.append("logsumexp")
    return (*needs, "logprob_slope") if learns_scale else tuple(needs)


def _request(
    call: Call, layout: Layout, tokens: Tokens, scale: Tensor | None, learns_scale: bool
) -> Request:
    options, classes, backend = call.options, layout.classes, layout.backend
    needs, soft, top = _needs(call, learns_scale), SoftTargets(), options.k or 0
    if "soft_logprob" in needs:
        soft = SoftTargets(
            class_weight=None if tokens.class_weight is None else tokens.class_weight.contiguous(),
            probs=tokens.probs,
            confidence=1 - options.label_smoothing,
            uniform=options.label_smoothing / classes.size,
        )
    if top > classes.size:
        layout.reject(f"k is {top}, but there are only {classes.size} classes")
        top = 1
    if call.objective is None:  # `token_stats` promises a token the same bits in any company
        backend = backends.for_any_rows(backend, layout.device, classes.size)
    return Request(
        classes=classes,
        backend=backend,
        targets=tokens.targets,
        scored=tokens.scored,
        softcap=options.softcap,
        scale=None if scale is None else scale.detach(),
        soft=soft,
        needs=needs,
        learns_scale=learns_scale,
        teacher_softcap=options.teacher_softcap,
        beta=options.beta,
        top=top,
    )
