"""The steps of every softmax loss: prepare, statistics, objective and reduce."""

from torch import Tensor

from shardloss._records import map_tensors
from shardloss.kernels.statistics import Stats
from shardloss.losses.call import Call
from shardloss.losses.entry import enter
from shardloss.losses.objectives import objective_of
from shardloss.losses.prepare import prepare
from shardloss.losses.reduction import reduce
from shardloss.losses.statistics import statistics, visible
from shardloss.losses.tokens import weigh


def per_token(call: Call) -> Tensor:
    """The weighted and reduced objective of each token's statistics, for any kind of input."""
    return enter(_loss, call)


def per_token_stats(call: Call) -> Stats:
    """The statistics themselves, for a call with no objective."""
    return enter(_stats, call)


def _loss(call: Call) -> Tensor:
    inputs = prepare(call)  # checks the arguments, and cuts out this rank's part
    weights = weigh(inputs.tokens, inputs.layout)
    objective = objective_of(inputs, weights)
    stats, zero_with_gradients = statistics(inputs, objective.sum_grads)
    terms = objective.terms(stats)
    return reduce(terms, call, inputs.layout, inputs.tokens, weights, zero_with_gradients)


def _stats(call: Call) -> Stats:
    inputs = prepare(call)
    stats, _ = statistics(inputs, None)
    stats = visible(stats, inputs.tokens.targets, inputs.tokens.scored)
    return map_tensors(stats, inputs.layout.token_result)
