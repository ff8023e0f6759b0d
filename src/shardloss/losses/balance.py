"""The loss that spreads a router's tokens over its experts."""

from torch import Tensor

from shardloss._checks import check_floats, is_dtensor, wants_gradient
from shardloss._derivatives import refuse_transforms
from shardloss.kernels.contract import compute_dtype
from shardloss.losses.call import Normalizer, Options
from shardloss.losses.reduce_tokens import reduce_values
from shardloss.losses.typecheck import values_rule
from shardloss.sharding import spmd


@spmd.checked(lambda given: values_rule(given["probs"], given | {"reduction": "mean"}, trailing=1))
def balance_loss(
    probs: Tensor,
    load: Tensor,
    *,
    token_weight: Tensor | None = None,
    normalizer: Normalizer = None,
) -> Tensor:
    """The mean over tokens of ``experts * (probs @ load)``, which is 1 at perfect balance.

    With the `expert_load` of the whole step, and a step's mean as `normalizer`, it is the balance
    loss of one process on the whole batch.

    Args:
        probs: ``[..., experts]``, the router's probabilities, plain or DTensor.
        load: ``[experts]``. It may also be a running or an earlier one.
        token_weight, normalizer: As in `reduce_tokens`.

    >>> probs, load = torch.tensor([[0.75, 0.25]]), torch.tensor([1.0, 0.0])
    >>> shardloss.balance_loss(probs, load)
    tensor(1.5000)
    """
    if not check_floats("probs", probs).dim():
        raise ValueError("probs is a scalar; it needs a dimension of experts")
    refuse_transforms([probs, load, token_weight])
    options = Options(token_weight=token_weight, normalizer=normalizer).checked()
    experts = probs.shape[-1]
    if check_floats("load", load).shape != (experts,):
        error = ValueError(f"load has shape {tuple(load.shape)}, but probs has {experts} experts")
        options, load = options._replace(error=error), load.new_zeros(experts)
    load = load.to(probs.device, compute_dtype(probs.dtype), non_blocking=load.is_cpu) * experts
    if is_dtensor(probs) and not is_dtensor(load):
        from torch.distributed.tensor import DTensor

        load = DTensor.from_local(load, probs.device_mesh)
    values = (probs * load.detach()).sum(-1)  # autocast would round a matmul
    if wants_gradient(load):  # by a zero that keeps an ignored token's NaN out of it
        values = values + (probs.detach().nan_to_num(0, 0, 0) * (load - load.detach())).sum(-1)
    return reduce_values(values, options)
