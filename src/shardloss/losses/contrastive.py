"""The contrastive loss of embedding and CLIP models, with every rank's keys as negatives."""

from typing import NamedTuple

import torch
from torch import Tensor

from shardloss._checks import FLOATS, as_number, check_floats, is_dtensor, wants_gradient
from shardloss.linear.logits import LinearLogits
from shardloss.losses.cross_entropy import cross_entropy
from shardloss.means.data_parallel import Group, Model, data_axes, read_data_ranks
from shardloss.means.step_mean import default_device
from shardloss.sharding import collectives, spmd
from shardloss.sharding.collectives import Axes
from shardloss.sharding.rows import gather_rows

_WORKSPACE_BYTES = 2**27  # a GPU's default would save all logits, and so grow with their square
_SAME_ON_ALL = ("features", "dtype", "symmetric", "scale", "no_grad")


class _Header(NamedTuple):
    """What each rank tells the others before it sends its rows."""

    failed: float = 0
    queries: float = 0  # how many
    keys: float = 0
    trains_queries: float = 0
    trains_keys: float = 0
    features: float = 0
    dtype: float = 0
    symmetric: float = 0
    no_grad: float = 0
    scale: float = 0
    checksum: float = 0


@spmd.unchecked
def contrastive_loss(
    queries: Tensor,
    keys: Tensor,
    *,
    scale: float | Tensor = 1.0,
    symmetric: bool = True,
    model: Model = None,
    group: Group = None,
    grad_reduction: str | None = None,
    local: bool = False,
) -> Tensor:
    """Cross entropy over ``scale * queries @ keys.T``, with the keys of all data ranks.

    Row i of this rank's `queries` matches row i of its `keys`, and every other key is a negative.
    The logits are never stored. Every rank gets the whole batch's loss, and the gradients are
    exact after the wrapper's reduction. Ranks exchange their sizes, which waits for the device.

    Args:
        queries: ``[rows, features]``. A rank may have any number of rows, or none.
        keys: The same. Unless `symmetric`, any further rows are hard negatives.
        scale: A positive number, or a tensor with one element, which may be learned.
        symmetric: Whether to average with the loss of each key against all queries.
        model, group, grad_reduction, local: Which ranks share the batch, as in `GlobalMean`. With
            none of them, any other ranks must hold the same rows, or it raises.

    >>> shardloss.contrastive_loss(torch.eye(2), torch.eye(2), scale=2.0)
    tensor(0.1269)
    """
    axes, divisor = read_data_ranks(model, group, grad_reduction, None, local)[:2]
    copies = collectives.world_beyond(()) if data_axes(model, group) is None and not local else ()
    device = queries.device if isinstance(queries, Tensor) else default_device(model, None)
    headers = _exchange(queries, keys, scale, symmetric, copies or axes, device)
    if copies and len(headers := [*set(headers)]) > 1:
        raise ValueError(
            "other ranks hold other rows, which this loss would leave out; pass the wrapped model "
            "as model=, group= with grad_reduction=, or local=True if no other rank counts"
        )
    dtype = torch.result_type(queries, keys)  # under autocast, two towers may differ
    queries, keys = queries.to(dtype), keys.to(dtype)
    temperature = 1 / (scale.reshape(()).double() if isinstance(scale, Tensor) else scale)

    def summed(own: Tensor, others: Tensor, told: list[tuple[float, float]]) -> Tensor:
        sizes, trains = [int(size) for size, _ in told], any(trains for _, trains in told)
        everyones, start = gather_rows(others, sizes, axes, trains)
        logits = LinearLogits(own, everyones, workspace_bytes=_WORKSPACE_BYTES, skip_ignored=False)
        matches = torch.arange(start, start + len(own), device=device)
        return cross_entropy(logits, matches, temperature=temperature, reduction="sum")

    if not (rows := sum(x.queries for x in headers)):
        return (queries.sum() + keys[:0].sum()) * temperature * 0
    share = summed(queries, keys, [(x.keys, x.trains_keys) for x in headers]) / rows
    if symmetric:
        back = summed(keys, queries, [(x.queries, x.trains_queries) for x in headers]) / rows
        share = (share + back) / 2
    return collectives.as_sum_of(share * divisor, collectives.all_reduce(share.detach(), axes))


def _exchange(
    queries: Tensor,
    keys: Tensor,
    scale: float | Tensor,
    symmetric: bool,
    axes: Axes,
    device: torch.device,
) -> list[_Header]:
    """Every rank's header. It raises on all of them if any has bad input."""
    error, wide = None, torch.float64
    try:
        _check(queries, keys, scale, symmetric)
        own = _Header(
            queries=len(queries),
            keys=len(keys),
            trains_queries=wants_gradient(queries),
            trains_keys=wants_gradient(keys),
            features=queries.shape[1],
            dtype=FLOATS.index(torch.result_type(queries, keys)),
            symmetric=symmetric,
            no_grad=not torch.is_grad_enabled(),
        )
        message = torch.tensor(own, dtype=wide, device=device)
        checksum = queries.detach().sum(dtype=wide) + keys.detach().sum(dtype=wide)
        message[_Header._fields.index("checksum")] = checksum
        size = scale.detach().reshape(()) if isinstance(scale, Tensor) else float(scale)
        message[_Header._fields.index("scale")] = size
    except (TypeError, ValueError) as found:
        error, message = found, torch.tensor(_Header(failed=1), dtype=wide, device=device)
    headers = [_Header(*x) for x in collectives.all_gather(message, axes).nan_to_num().tolist()]
    if any(x.failed for x in headers):
        raise error or ValueError("another rank got bad queries, keys or scale; see its error")
    for name in _SAME_ON_ALL:
        if len({getattr(x, name) for x in headers}) > 1:
            raise ValueError(f"the ranks differ in {name}; use the same on all of them")
    as_number("scale", headers[0].scale)
    return headers


def _check(queries: Tensor, keys: Tensor, scale: float | Tensor, symmetric: bool) -> None:
    for name, value in (("queries", queries), ("keys", keys), ("scale", scale)):
        if is_dtensor(value):
            raise TypeError(f"{name} is a DTensor; pass this rank's part, and model= or group=")
    shapes = tuple(check_floats("queries", queries).shape), tuple(check_floats("keys", keys).shape)
    if queries.dim() != 2 or shapes[0][1:] != shapes[1][1:]:
        raise ValueError(
            f"queries has shape {shapes[0]} and keys {shapes[1]}; both must be [rows, features], "
            "with the same features"
        )
    if queries.device != keys.device:
        raise ValueError(f"queries is on {queries.device}, but keys is on {keys.device}")
    if len(keys) < len(queries) or (symmetric and len(keys) > len(queries)):
        remedy = (
            "further keys need symmetric=False"
            if len(keys) > len(queries)
            else "each needs its key"
        )
        raise ValueError(f"there are {len(queries)} queries and {len(keys)} keys; {remedy}")
    if not isinstance(scale, Tensor):
        as_number("scale", scale)
    elif scale.numel() != 1:
        raise ValueError(f"scale must have one element, got shape {tuple(scale.shape)}")
