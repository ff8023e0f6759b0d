"""The spmd_types rule that all losses share. It looks at every mesh axis, one at a time.

On the vocab's axis, whatever has a class dimension is sharded there, nothing else varies, and the
result is invariant. On any other axis, no class dimension is sharded, and either all per-token
arguments are sharded alike or none is.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import spmd_types as spmd
import torch.distributed as dist
from spmd_types import runtime
from torch import Tensor

from shardloss import _private

CLASSES = "classes"
_Axis = Hashable  # of the mesh
_Type = object  # one of spmd_types' R, I, V and P
_Dim = int | str | None


class Argument(NamedTuple):
    name: str
    tensor: Tensor
    dims: tuple[_Dim, ...]  # each a token dimension's number, CLASSES, or neither
    per_token: bool
    partial_gradient: bool = False  # over the vocab's axis


class Verdict(NamedTuple):
    types: dict[_Axis, _Type]  # of a per-token result
    token_dims: dict[int, tuple[_Axis, ...]]  # the axes that are known to split each

    def give_per_token(self, result: Tensor) -> None:
        entries = [self.token_dims.get(dim) for dim in range(result.dim())]
        axes = [entry[0] if entry and len(entry) == 1 else entry for entry in entries]
        spec = spmd.PartitionSpec(*axes) if self.token_dims else None
        spmd.assert_type(result, self.types, partition_spec=spec)

    def give_sum(self, result: Tensor) -> None:
        spmd.assert_type(result, {a: spmd.P if t is spmd.V else t for a, t in self.types.items()})

    def give_mean(self, result: Tensor) -> None:
        spmd.assert_type(result, self.types)

    def refuse_local_mean(self) -> None:
        if _private.spmd_types.checks_globally() and spmd.V in self.types.values():
            raise spmd.SpmdTypeError(
                "the tokens are sharded, so reduction='mean' would be each rank's own mean; "
                "pass normalizer=GlobalMean(...), or use reduction='sum'"
            )


def judge(arguments: Sequence[Argument], vocab_group: dist.ProcessGroup | None) -> Verdict:
    """The types of the result, or a `SpmdTypeError`."""
    axes = dict.fromkeys(axis for x in arguments for axis in spmd.get_local_type(x.tensor))
    vocab_axis = None
    if vocab_group is not None and vocab_group.size() > 1:
        vocab_axis = spmd.normalize_axis(vocab_group)
        axes[vocab_axis] = None
    types = {}
    for axis in axes:
        typed = [(x, spmd.get_local_type(x.tensor).get(axis)) for x in arguments]
        for argument, type_ in typed:
            if type_ is spmd.P:
                _refuse(argument, axis, "is partial; reduce it first")
            if (
                type_ is None
                and _private.spmd_types.is_strict()
                and (argument.per_token or CLASSES in argument.dims)
            ):
                _refuse(argument, axis, "has no type; give it one with assert_type")
        typed = [(argument, type_) for argument, type_ in typed if type_ is not None]
        types[axis] = (_on_vocab_axis if axis == vocab_axis else _on_other_axis)(typed, axis)
    return Verdict(types, _token_dims(arguments))


def _on_vocab_axis(typed: Sequence[tuple[Argument, _Type]], axis: _Axis) -> _Type:
    for argument, type_ in typed:
        if CLASSES in argument.dims:
            if type_ is not spmd.V or _split(argument, axis) not in (CLASSES, _UNKNOWN):
                _refuse(
                    argument, axis, "must be sharded on its class dimension: this is the vocab's"
                )
        elif type_ is spmd.V:
            _refuse(argument, axis, "must be invariant or replicated: this is the vocab's")
        elif argument.tensor.requires_grad and (type_ is spmd.R) != argument.partial_gradient:
            gets, need = ("a partial", "R") if argument.partial_gradient else ("the whole", "I")
            _refuse(argument, axis, f"gets {gets} gradient on each rank, so it must be {need}")
    return spmd.I


def _on_other_axis(typed: Sequence[tuple[Argument, _Type]], axis: _Axis) -> _Type:
    varying = [argument for argument, type_ in typed if type_ is spmd.V]
    for argument in varying:
        split = _split(argument, axis)
        if split == CLASSES:
            _refuse(argument, axis, "has its classes sharded, but this is not the vocab's group")
        if not argument.per_token or split is None:
            _refuse(argument, axis, "is sharded, but not by token; gather it first")
    # As for any op, a result that varies, or is replicated, sends back partial gradients.
    learned = [type_ for argument, type_ in typed if argument.tensor.requires_grad]
    result = spmd.V if varying else spmd.R if spmd.R in (learned or [typed[0][1]]) else spmd.I
    for argument, type_ in typed:
        if varying and argument.per_token and type_ is not spmd.V:
            _refuse(argument, axis, f"is not sharded, but {varying[0].name} is")
        if type_ is spmd.I and result is not spmd.I and argument.tensor.requires_grad:
            _refuse(argument, axis, "gets a partial gradient on each rank, so it must be R")
    return result


def _token_dims(arguments: Sequence[Argument]) -> dict[int, tuple[_Axis, ...]]:
    """Per-token arguments must split each token dimension over the same axes, in the same order."""
    agreed: dict[int, tuple[_Axis, ...]] = {}
    first = None
    for argument in arguments:
        entries = _entries(argument)
        mine = {dim: axes for dim, axes in entries if isinstance(dim, int)}
        if mine and first is None:
            agreed, first = mine, argument
        elif mine and first is not None and mine != agreed:
            raise spmd.SpmdTypeError(
                f"{argument.name} shards its token dimensions as {mine}, but {first.name} as "
                f"{agreed}; shard them alike"
            )
    return agreed


_UNKNOWN = "unknown"


def _entries(argument: Argument) -> list[tuple[_Dim, tuple[_Axis, ...]]]:
    spec = runtime.get_partition_spec(argument.tensor) or ()
    return [
        (dim, entry if isinstance(entry, tuple) else (entry,))
        for dim, entry in zip(argument.dims, spec, strict=False)
        if entry is not None
    ]


def _split(argument: Argument, axis: _Axis) -> _Dim:
    """Which dimension `axis` shards. Local checking may only know that the tensor varies."""
    return next((dim for dim, axes in _entries(argument) if axis in axes), _UNKNOWN)


def _refuse(argument: Argument, axis: _Axis, reason: str) -> None:
    raise spmd.SpmdTypeError(f"on mesh axis {axis}, {argument.name} {reason}")
