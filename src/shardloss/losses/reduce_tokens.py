"""The exact reduction, for values of the caller's own."""

from torch import Tensor

from shardloss._checks import check_floats, is_dtensor
from shardloss._derivatives import refuse_transforms
from shardloss.losses.call import INDICES, Call, Normalizer, Options
from shardloss.losses.reduction import Term, reduce
from shardloss.losses.tokens import only_scored, read_tokens, weigh
from shardloss.losses.typecheck import values_rule
from shardloss.sharding import spmd
from shardloss.sharding.layout import Layout, plain_layout


@spmd.checked(lambda given: values_rule(given["values"], given))
def reduce_tokens(
    values: Tensor,
    *,
    token_weight: Tensor | None = None,
    reduction: str = "mean",
    normalizer: Normalizer = None,
) -> Tensor:
    """Reduces a value for each token, sequence or pair, as the losses reduce theirs.

    The mean is ``sum(values * token_weight) / sum(token_weight)``, over all shards of a DTensor.
    For plain tensors on several ranks, or for micro-batches, pass a step's mean as `normalizer`.

    Args:
        values: Of any shape; every element counts as one token.
        token_weight: Shaped like `values`. Where it is zero, a value may be NaN.
        reduction, normalizer: As in `cross_entropy`. A `GlobalMean` counts these values as
            ``GlobalMean(None, token_weight=masks)``.

    Returns:
        In float32 for half-precision values, and otherwise in their dtype.

    >>> errors, mask = torch.tensor([1.0, 3.0, torch.nan]), torch.tensor([1, 1, 0])
    >>> shardloss.reduce_tokens(errors, token_weight=mask)
    tensor(2.)
    """
    check_floats("values", values)
    refuse_transforms([values, token_weight])
    options = Options(reduction=reduction, token_weight=token_weight, normalizer=normalizer)
    return reduce_values(values, options.checked())


def reduce_values(values: Tensor, options: Options) -> Tensor:
    call = Call(values, None, options, {}, target_kind=INDICES, kind="reduce_tokens")
    local, layout = open_values(values)
    tokens = read_tokens(call, layout)
    weights = weigh(tokens, layout)
    term = Term(only_scored(local.to(layout.dtype), tokens.scored), weights.token)
    return reduce([term], call, layout, tokens, weights)


def open_values(values: Tensor) -> tuple[Tensor, Layout]:
    """This rank's values, in the layout of logits with a single class."""
    shape, ndim = (*values.shape, 1), values.dim()
    if not is_dtensor(values):
        return values, plain_layout(shape, ndim, values, None)
    from shardloss.sharding import dtensors
    from shardloss.sharding.mesh_layout import MeshLayout, usable

    mesh, placements = values.device_mesh, tuple(usable(x, ndim, ndim) for x in values.placements)
    local = dtensors.local_part("values", values, mesh, placements)
    return local, MeshLayout(mesh, placements, shape, (*local.shape, 1), ndim, local, None)
