"""Cuts the tensors of one call alike, so that a rank's parts form a smaller call of the same loss.

An argument's dimensions are written as in einsum. ``...`` stands for its token dimensions, which
broadcast against the other arguments' and may stay sharded. A letter is a dimension needed whole.

Imported only once a DTensor is seen.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate

from shardloss import _private
from shardloss.sharding import dtensors
from shardloss.sharding.dtensors import Placements, sharded_dim
from shardloss.sharding.layout import Shape
from shardloss.sharding.mesh_layout import MeshLayout, usable

# Given an argument's token shape and the first argument's, whether the loss accepts them.
ShapeRule = Callable[[Shape, Shape], bool]


class _Argument(NamedTuple):
    """All that aligning needs to know of a tensor."""

    name: str
    dims: str
    rule: ShapeRule | None
    shape: Shape
    placements: Placements | None  # None for a plain tensor
    requires_grad: bool
    first: int = 0  # its first token dimension
    tokens: Shape = ()

    def own_dim(self, dim: int | None, frame: Shape) -> int | None:
        """Where it has dimension `dim` of the broadcast `frame`, unless it is broadcast there."""
        if dim is None:
            return None
        index = dim - (len(frame) - len(self.tokens))
        return self.first + index if index >= 0 and self.tokens[index] == frame[dim] else None


def mesh_of(tensors: Mapping[str, Tensor]) -> DeviceMesh:
    return next(t.device_mesh for t in tensors.values() if isinstance(t, DTensor))


def align(
    tensors: Mapping[str, Tensor],
    dims: Mapping[str, str],
    rules: Mapping[str, ShapeRule],
    class_dim: int | None = None,
) -> tuple[dict[str, Tensor] | None, MeshLayout]:
    """This rank's part of each tensor, and the layout of the losses that come from them.

    The parts are None if they were rejected. `class_dim` is a token dimension that the caller
    reduces before it asks for a result.
    """
    like = next(tensor for tensor in tensors.values() if isinstance(tensor, DTensor))
    mesh = like.device_mesh
    described = []
    for name, tensor in tensors.items():
        given = tuple(tensor.placements) if isinstance(tensor, DTensor) else None
        shape, learned = tuple(tensor.shape), tensor.requires_grad
        described.append(_Argument(name, dims[name], rules.get(name), shape, given, learned))
        if isinstance(tensor, DTensor):
            dtensors.check_mesh(name, tensor, mesh)
    frame, placements, cuts, shared, problem = _alignment(mesh, tuple(described), class_dim)

    parts = {name: dtensors.local_part(name, tensors[name], mesh, *cut) for name, cut in cuts}
    local = list(frame)
    for dim, ((owner, owners_dim), *others) in shared:
        local[dim] = parts[owner].shape[owners_dim]
        for name, own in others:
            if parts[name].shape[own] != local[dim]:
                problem = problem or (
                    f"this rank's shard of {name} has shape {tuple(parts[name].shape)}, which does "
                    f"not fit that of {owner}, {tuple(parts[owner].shape)}; give shape= to "
                    "DTensor.from_local for uneven shards"
                )

    if class_dim is None:  # a layout always has classes, so give it a dimension of one
        class_dim, frame, local = len(frame), (*frame, 1), [*local, 1]
    layout = MeshLayout(mesh, placements, frame, local, class_dim, like, None)
    if problem:
        layout.reject(problem)
    return None if problem else parts, layout


class _Alignment(NamedTuple):
    frame: Shape  # the arguments' token shapes, broadcast
    placements: Placements  # of the frame
    cuts: list[tuple[str, tuple[Placements, Placements]]]  # of each argument, and of its gradient
    # For each sharded dimension of the frame, who has it and where. The first decides its size.
    shared: list[tuple[int, list[tuple[str, int]]]]
    problem: str


@dtensors.remembered
def _alignment(
    mesh: DeviceMesh, described: tuple[_Argument, ...], class_dim: int | None
) -> _Alignment:
    arguments, frame, problem = _broadcast(_with_tokens(list(described)))
    class_dim = len(frame) if class_dim is None else class_dim
    placements, owners = _choose_placements(arguments, frame, mesh, class_dim)
    cuts = [(argument.name, _cut(argument, frame, placements)) for argument in arguments]
    shared = []
    for dim, owner in owners.items():
        places = [(each.name, each.own_dim(dim, frame)) for each in (owner, *arguments)]
        shared.append((dim, [(name, own) for name, own in places if own is not None]))
    return _Alignment(frame, placements, cuts, shared, problem)


def as_dtensor(tensor: Tensor, mesh: DeviceMesh) -> DTensor:
    if isinstance(tensor, DTensor):
        return tensor
    return DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim, run_check=False)


def with_whole_rows(tensor: Tensor, mesh: DeviceMesh) -> DTensor:
    """`tensor` as a DTensor with no pending sum, whose last dimension is not sharded."""
    tensor, ndim = as_dtensor(tensor, mesh), tensor.dim()
    kept = [
        Replicate() if sharded_dim(p, ndim) in (None, ndim - 1) else p for p in tensor.placements
    ]
    return dtensors.redistributed(tensor, kept)


def _with_tokens(described: list[_Argument]) -> list[_Argument]:
    arguments: list[_Argument] = []
    unbatched = False
    for argument in described:
        before, has_tokens, after = argument.dims.partition("...")
        count = max(len(argument.shape) - len(before) - len(after), 0)
        if not arguments:
            # torch takes several shapes beside a single row. Whole, they are all torch's to judge.
            unbatched = bool(before or after) and count == 0
        count = count if has_tokens and not unbatched else 0
        tokens = argument.shape[len(before) : len(before) + count]
        arguments.append(argument._replace(first=len(before), tokens=tokens))
    return arguments


def _broadcast(arguments: list[_Argument]) -> tuple[list[_Argument], Shape, str]:
    """Those that fit together, their common token shape, and what is wrong with the rest."""
    first = arguments[0]
    frame: Shape = ()
    misfits: list[str] = []
    # DTensors go first: every rank sees the same shapes there, so all make the same collectives.
    for sharded in (True, False):
        for argument in arguments:
            if (argument.placements is not None) == sharded:
                rule, merged = argument.rule, _merged(frame, argument.tokens)
                if merged is None or (rule and not rule(argument.tokens, first.tokens)):
                    misfits.append(argument.name)
                else:
                    frame = merged
    fitting = [argument for argument in arguments if argument.name not in misfits]
    if not misfits:
        return fitting, frame, ""
    shapes = ", ".join([f"{each.name} {each.shape}" for each in arguments])
    return fitting, frame, f"the shape of {misfits[0]} does not fit this loss; got {shapes}"


def _merged(left: Shape, right: Shape) -> Shape | None:
    """`torch.broadcast_shapes`, but None for an error, which torch.compile could not catch."""
    ndim = max(len(left), len(right))
    left, right = (1,) * (ndim - len(left)) + left, (1,) * (ndim - len(right)) + right
    if any(a != b and a != 1 and b != 1 for a, b in zip(left, right, strict=True)):
        return None
    return tuple(b if a == 1 else a for a, b in zip(left, right, strict=True))


def _choose_placements(
    arguments: list[_Argument], frame: Shape, mesh: DeviceMesh, class_dim: int
) -> tuple[Placements, dict[int, _Argument]]:
    """Placements for the frame, and for each sharded dimension the argument it was taken from.

    The first argument to shard a dimension decides it, so the input's tokens never move.
    """
    placements: list[Placement] = [Replicate()] * mesh.ndim
    owners: dict[int, _Argument] = {}
    for argument in arguments:
        for axis, placement in enumerate(argument.placements or ()):
            own = sharded_dim(placement, len(argument.shape))
            for dim in range(len(frame)):
                free = placements[axis].is_replicate() and owners.get(dim, argument) is argument
                if free and own is not None and argument.own_dim(dim, frame) == own:
                    moved = _private.dtensor.moved_shard(placement, dim)
                    placements[axis] = usable(moved, len(frame), class_dim)
                    owners[dim] = argument
    return tuple(placements), owners


def _cut(
    argument: _Argument, frame: Shape, placements: Placements
) -> tuple[Placements, Placements]:
    own_placements, grad_placements = [], []
    for placement in placements:
        dim = sharded_dim(placement, len(frame))
        own = argument.own_dim(dim, frame)
        placed = Replicate() if own is None else _private.dtensor.moved_shard(placement, own)
        own_placements.append(placed)
        # Where it is broadcast over shards, each rank finds only a part of its gradient.
        summed = own is None and dim is not None and argument.requires_grad
        grad_placements.append(Partial() if summed else placed)
    return tuple(own_placements), tuple(grad_placements)
