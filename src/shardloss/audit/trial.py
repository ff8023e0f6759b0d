"""One rank's part of one case: run it sharded, run it whole, compare."""

import contextlib
import functools
import math
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from shardloss import _private
from shardloss._records import present
from shardloss.audit.calls import Argument, Call, draw_call
from shardloss.audit.matrix import LAYOUTS, PARTIAL, Case
from shardloss.audit.outcome import Outcome
from shardloss.patching.patch import patch
from shardloss.sharding import dtensors
from shardloss.testing import compare

# Everything is float64, so rounding stays far below this and a fault far above.
_TOLERANCE = 1e-9


def run_trial(case: Case, patched: bool, device_type: str) -> Outcome:
    layout, ranks = LAYOUTS[case.layout], dist.get_world_size()
    rows, columns = layout.sizes(ranks)
    call = {**draw_call(case.variant, rows, columns), "reduction": case.reduction}
    function = getattr(F, case.loss)
    upstream, expected = _on_one_process(function, call)

    mesh = _mesh(device_type, layout.mesh_shape(ranks))
    first = next(iter(call))
    sharded: Call = {
        name: _distribute(value, mesh, layout.axes, name == first)
        if isinstance(value, Argument)
        else value
        for name, value in call.items()
    }
    gathered = [0]

    def note_gathers(kind: str, sent: Tensor) -> None:
        if kind in ("allgather", "alltoall"):
            gathered.append(sent.numel())

    try:
        with patch() if patched else contextlib.nullcontext():
            with _private.collectives.watch_collectives(note_gathers):
                loss = function(**sharded)
            whole_loss = loss.full_tensor()
            with _private.collectives.watch_collectives(note_gathers):
                loss.backward(_placed_like(loss, upstream))
        actual = {"loss": whole_loss}
        for name in _learned(call):
            actual[f"{name} gradient"] = sharded[name].grad.full_tensor()
        differences = {name: compare(actual[name], expected[name]) for name in expected}
    except Exception as error:
        message = next(iter(str(error).strip().splitlines()), "")
        return Outcome("raises", f"{type(error).__name__}: {message}")

    name = max(differences, key=lambda name: differences[name].error)
    largest, factor = differences[name]
    if largest > _TOLERANCE:
        return Outcome("wrong", f"{name} {_describe(largest, factor)}", largest)
    if max(gathered) >= rows * columns // ranks:
        return Outcome("gathers", f"gathers {max(gathered)} values from each rank", largest)
    return Outcome("right", error=largest)


def _describe(error: float, factor: float | None) -> str:
    if math.isinf(error):
        return "NaN or misshapen"
    return f"off by {100 * error:.3g}%" if factor is None else f"x{factor:.4g}"


def _learned(call: Call) -> list[str]:
    return [name for name, value in call.items() if isinstance(value, Argument) and value.learned]


def _on_one_process(
    function: Callable[..., Tensor], call: Call
) -> tuple[Tensor, dict[str, Tensor]]:
    """An upstream gradient that differs by element, and the true loss and gradients."""
    whole = {
        name: value.value.clone().requires_grad_(value.learned)
        if isinstance(value, Argument)
        else value
        for name, value in call.items()
    }
    loss = function(**whole)
    upstream = torch.linspace(0.5, 1.5, loss.numel(), dtype=loss.dtype).view(loss.shape)
    loss.backward(upstream)
    gradients = {f"{name} gradient": present(whole[name].grad) for name in _learned(call)}
    return upstream, {"loss": loss.detach(), **gradients}


@functools.cache
def _mesh(device_type: str, shape: tuple[int, ...]) -> DeviceMesh:
    return init_device_mesh(device_type, shape)


def _distribute(argument: Argument, mesh: DeviceMesh, axes: str, is_input: bool) -> Tensor:
    value, dims, learned = argument
    if dims == "c":
        dims = ""  # class weights are whole, as in a module's buffer
    placements: list[Placement] = [
        Shard(dims.index(axis)) if axis in dims else Replicate() for axis in axes
    ]
    if axes == PARTIAL and is_input:
        # Unequal terms, in the ratio 1 : 2 : 3 : ...
        placements, ranks = [Partial()], mesh.size()
        value = value * (mesh.get_local_rank() + 1) / (ranks * (ranks + 1) / 2)
    return _cut(value, mesh, placements).requires_grad_(learned)


def _placed_like(loss: DTensor, upstream: Tensor) -> DTensor:
    placements = [p if p.is_shard() else Replicate() for p in loss.placements]
    return _cut(upstream, loss.device_mesh, placements)


def _cut(whole: Tensor, mesh: DeviceMesh, placements: list[Placement]) -> DTensor:
    """Cut without a collective, since every rank drew the same tensor."""
    local = dtensors.local_part("input", whole, mesh, tuple(placements))
    local = local.to(mesh.device_type, copy=True)
    return dtensors.from_local(local, mesh, tuple(placements), whole.shape)
