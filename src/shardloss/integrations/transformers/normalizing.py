"""Makes a model's own loss a part of a step's mean."""

from collections.abc import Callable

import torch

from shardloss import _private
from shardloss.integrations.transformers.task import loss_of, with_loss
from shardloss.integrations.transformers.watching import Watching
from shardloss.losses.reduce_tokens import reduce_tokens
from shardloss.means import observed
from shardloss.means.weighing import as_doubles


@_private.compiler.breaks_graph
def with_normalizer(forward: Callable[[], object], normalizer: object) -> object:
    with Watching().observing(without_gradients=not torch.is_grad_enabled()):
        outputs = forward()
        terms = _terms_of(outputs)
    return _normalized(outputs, terms, normalizer)


@torch.compiler.disable
def _terms_of(outputs: object) -> list[observed.Term]:
    if (loss := loss_of(outputs)) is None:
        raise ValueError("the model got a normalizer, but has returned no loss; pass labels= too")
    return observed.terms_of_loss(loss)


@torch.compiler.disable
def _normalized(outputs: object, terms: list[observed.Term], normalizer: object) -> object:
    loss, counted = loss_of(outputs), [x for x in terms if x.rank == observed.OF_CLASSES]
    if loss is None or len(counted) > 1 or not terms or (count := terms[0].count) is None:
        raise ValueError(
            "the model's loss is not one mean over its labels, so it cannot take a normalizer; "
            "compute the loss in loss_fn=, and give the normalizer to that"
        )
    observed.shield_empty(terms)
    (weight,) = as_doubles([count], loss.device)
    part = reduce_tokens(loss.reshape(()), token_weight=weight, normalizer=normalizer)  # type: ignore[arg-type]
    return with_loss(outputs, part)
