"""The contrastive loss of embedding and CLIP models, with every rank's keys as negatives."""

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
# What each rank tells the others first. They must agree on the second part.
_FIELDS = ("failed", "queries", "keys", "trains_queries", "trains_keys", "checksum")
_SHARED = ("the number of features", "the dtype", "symmetric", "scale", "no_grad")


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
    told = _compare(queries, keys, scale, symmetric, copies or axes, device)
    if copies and any(len(set(column)) > 1 for column in told.values()):
        raise ValueError(
            "other ranks hold other rows, which this loss would leave out; pass the wrapped model "
            "as model=, group= with grad_reduction=, or local=True if no other rank counts"
        )
    sizes = {
        name: list(map(int, told[name][: 1 if copies else None])) for name in ("queries", "keys")
    }
    temperature = 1 / (scale.reshape(()).double() if isinstance(scale, Tensor) else scale)

    def summed(own: Tensor, name: str, others: Tensor) -> Tensor:
        everyones, start = gather_rows(others, sizes[name], axes, any(told[f"trains_{name}"]))
        logits = LinearLogits(own, everyones, workspace_bytes=_WORKSPACE_BYTES, skip_ignored=False)
        matches = torch.arange(start, start + len(own), device=device)
        return cross_entropy(logits, matches, temperature=temperature, reduction="sum")

    if not (rows := sum(sizes["queries"])):
        return (queries.sum() + keys[:0].sum()) * temperature * 0
    total = summed(queries, "keys", keys)
    share = (total + summed(keys, "queries", queries)) / (2 * rows) if symmetric else total / rows
    return collectives.as_sum_of(share * divisor, collectives.all_reduce(share.detach(), axes))


def _compare(
    queries: Tensor,
    keys: Tensor,
    scale: float | Tensor,
    symmetric: bool,
    axes: Axes,
    device: torch.device,
) -> dict[str, list[float]]:
    """Each of `_FIELDS` for every rank. Raises on all of them if any has bad input."""
    error, message = None, torch.ones(len(_FIELDS + _SHARED), dtype=torch.float64, device=device)
    try:
        _check(queries, keys, scale, symmetric)
        dtype, trains = FLOATS.index(queries.dtype), [wants_gradient(x) for x in (queries, keys)]
        numbers = [0, len(queries), len(keys), *trains, 0, queries.shape[1], dtype, symmetric]
        message = message.new_tensor([*numbers, 0, torch.is_grad_enabled()])
        message[_FIELDS.index("checksum")] = sum(
            x.detach().sum(dtype=message.dtype) for x in (queries, keys)
        )
        message[-2] = scale.detach().reshape(()) if isinstance(scale, Tensor) else scale
    except (TypeError, ValueError) as found:
        error = found
    columns = collectives.all_gather(message, axes).nan_to_num().T.tolist()
    if error is not None or any(columns[0]):
        raise error or ValueError("another rank got bad queries, keys or scale; see its error")
    for name, values in zip(_SHARED, columns[len(_FIELDS) :], strict=True):
        if len(set(values)) > 1:
            seen = f": {values}" if name in ("scale", _SHARED[0]) else ""
            raise ValueError(f"{name} differs between the ranks{seen}; use the same on all of them")
    as_number("scale", columns[-2][0])
    return dict(zip(_FIELDS, columns, strict=False))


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
    if (queries.dtype, queries.device) != (keys.dtype, keys.device):
        raise TypeError(
            f"queries is {queries.dtype} on {queries.device}, but keys is {keys.dtype} on "
            f"{keys.device}; convert one of them"
        )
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
