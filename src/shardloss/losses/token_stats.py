"""Per-token statistics of the softmax."""

from typing import NamedTuple

import torch
from torch import Tensor

from shardloss._checks import check_integer
from shardloss.kernels.backends import for_any_rows
from shardloss.losses import arguments
from shardloss.losses.deferred import takes_deferred
from shardloss.losses.typecheck import typechecked
from shardloss.sharding.vocab import Vocab
from shardloss.softmax.inputs import open_logits
from shardloss.softmax.linear_logits import LinearLogits
from shardloss.softmax.source import Source, only_scored, wants_gradient
from shardloss.softmax.statistics import Query, Summary


class TokenStats(NamedTuple):
    """Each token's statistics. A field that was not asked for is None."""

    logprob: Tensor | None  # shaped like target; 0 where it is ignored
    logsumexp: Tensor
    entropy: Tensor | None
    argmax: Tensor | None  # the lowest class among equals


@takes_deferred
@typechecked
def token_stats(
    input: Tensor | LinearLogits,
    target: Tensor | None = None,
    *,
    entropy: bool = False,
    argmax: bool = False,
    ignore_index: int = -100,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    vocab: Vocab | None = None,
) -> TokenStats:
    """Statistics of ``softmax(input)`` over the last dimension, in one pass and one collective.

    `logprob`, `logsumexp` and `entropy` are differentiable. `target` is ``[...]``, or ``[..., K]``
    for K classes a token. An ignored target affects `logprob` only. The other arguments are as in
    `cross_entropy`.

    >>> logits = torch.tensor([[0, 0, -torch.inf, -torch.inf]])
    >>> stats = shardloss.token_stats(logits, torch.tensor([1]), entropy=True)
    >>> stats.logprob, stats.entropy
    (tensor([-0.6931]), tensor([0.6931]))
    """
    softcap = arguments.read_softcap(softcap)
    source = open_logits(input, -1, vocab)
    source.backend = for_any_rows(source.backend, source.layout.device, source.layout.classes.size)
    picks = Picks.read(source, target, ignore_index)
    targets = arguments.checked_indices(source.layout.classes, picks.indices, picks.used)
    scale = read_scale(source, temperature, None, entropy)
    query = Query(targets, None, softcap, scale, entropy=entropy, argmax=argmax)
    stats = picks.present(source.summary(query), targets, entropy)
    fields = [None if field is None else source.layout.token_result(field) for field in stats]
    return TokenStats(*fields)  # type: ignore[arg-type]


class Picks(NamedTuple):
    """The classes whose log-probabilities are wanted."""

    indices: Tensor  # [..., K], local and not yet checked
    used: Tensor
    dims: int | None  # how many the caller's target has beyond the tokens; None without one

    @staticmethod
    def read(source: Source, target: Tensor | None, ignore_index: int) -> "Picks":
        check_integer("ignore_index", ignore_index)
        layout = source.layout
        if target is None:
            dims = None
            indices = torch.zeros((*layout.local_tokens, 0), dtype=torch.long, device=layout.device)
        else:
            arguments.check_targets(source, target)
            dims = int(target.dim() > len(layout.token_shape))
            indices = layout.per_token("target", target, trailing=dims).long()
            indices = indices if dims else indices.unsqueeze(-1)
        return Picks(indices, indices != ignore_index, dims)

    def present(
        self, summary: Summary, targets: Tensor, entropy: bool, scored: Tensor | None = None
    ) -> TokenStats:
        """What the caller sees. Selection keeps whatever ignored tokens hold out of gradients."""
        stats = summary.stats
        logprob = torch.where(targets != arguments.NO_TARGET, stats.logprob, 0)
        return TokenStats(
            None if self.dims is None else logprob if self.dims else logprob.squeeze(-1),
            only_scored(stats.logsumexp, scored),  # type: ignore[arg-type]
            only_scored(stats.entropy, scored) if entropy else None,  # type: ignore[arg-type]
            summary.argmax,
        )


def read_scale(
    source: Source, temperature: float | Tensor, scored: Tensor | None, entropy: bool
) -> Tensor | None:
    scale = arguments.read_scale(source, temperature, scored)
    if entropy and wants_gradient(scale):
        raise ValueError(
            "temperature requires grad, but entropy has no gradient for it; "
            "pass temperature.detach(), or divide the logits by it yourself"
        )
    return scale
