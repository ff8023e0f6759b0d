"""The steps of every softmax loss: prepare, statistics, objective and reduce."""

from torch import Tensor

from shardloss._records import map_tensors
from shardloss.kernels.statistics import Stats
from shardloss.losses.call import Call
from shardloss.losses.entry import enter
from shardloss.losses.objectives import objective_of
from shardloss.losses.prepare import Inputs, prepare
from shardloss.losses.reduction import reduce
from shardloss.losses.statistics import only, statistics, visible
from shardloss.losses.tokens import weigh


def per_token(call: Call) -> Tensor:
    """The weighted and reduced objective of each token's statistics, for any kind of input."""
    return enter(_loss, call)


def per_token_and_stats(call: Call) -> tuple[Tensor, Stats]:
    """That, and the statistics that the call has `logged`."""
    return enter(_loss_and_stats, call)


def per_token_stats(call: Call) -> Stats:
    """The statistics themselves, for a call with no objective."""
    return enter(_stats, call)


def _loss(call: Call) -> Tensor:
    return _run(prepare(call))[0]  # which checks the arguments, and cuts out this rank's part


def _run(inputs: Inputs) -> tuple[Tensor, Stats]:
    call, layout, tokens = inputs.call, inputs.layout, inputs.tokens
    weights = weigh(tokens, layout)
    objective = objective_of(inputs, weights)
    stats, zero_with_gradients = statistics(inputs, objective.sum_grads)
    terms = objective.terms(stats)
    return reduce(terms, call, layout, tokens, weights, zero_with_gradients), stats


def _loss_and_stats(call: Call) -> tuple[Tensor, Stats]:
    inputs = prepare(call)
    loss, stats = _run(inputs)
    return loss, _placed(map_tensors(only(stats, call.logged), Tensor.detach), inputs)


def _stats(call: Call) -> Stats:
    inputs = prepare(call)
    return _placed(statistics(inputs, None)[0], inputs)


def _placed(stats: Stats, inputs: Inputs) -> Stats:
    stats = visible(stats, inputs.tokens.targets, inputs.tokens.scored)
    return map_tensors(stats, inputs.layout.token_result)
