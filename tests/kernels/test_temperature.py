"""A learned temperature's gradient among nearly tied logits, where it is far below ``log p``."""

import pytest
import torch

import shardloss as sl
from tests.support import reference
from tests.support.devices import half_operands
from tests.support.harness import check
from tests.support.heads import computed, described
from tests.support.placing import ClassShards
from tests.support.ranks import mesh


def nearly_tied(classes, offset, fused):
    """Logits a few steps of 2**-13 apart. A bfloat16 layer makes them exactly too."""
    steps = torch.randint(-4, 5, (classes, 2)) * 2.0**-13
    steps[:2] = 2.0**-9  # or a target's own step might cancel against the mean
    call = {"input": torch.eye(2), "linear_weight": steps, "linear_bias": offset + 0 * steps[:, 0]}
    call = {key: x.bfloat16() for key, x in call.items()} if fused else {"input": computed(call)}
    temperature = torch.tensor([0.7, 1.3], requires_grad=True)
    return call | {"target": torch.arange(2), "temperature": temperature}


def smoothed(**call):
    return sl.cross_entropy(described(call), **call, label_smoothing=0.3, reduction="none")


def exactly_smoothed(**call):
    return reference.cross_entropy(computed(call), **call, label_smoothing=0.3, reduction="none")


@pytest.mark.parametrize("offset", [0.0, 512.0])
@pytest.mark.parametrize(("classes", "fused"), [(21, False), (1100, False), (150, True)])
def test_a_loss(device, classes, fused, offset):
    with half_operands():
        check(smoothed, exactly_smoothed, nearly_tied(classes, offset, fused))


def test_uneven_and_empty_class_shards(device, ranks):
    def run():
        group = mesh(4).get_group()
        layout = ClassShards(group, [(9, 11), (0, 9), (0, 0), (20, 1)][group.rank()])
        check(smoothed, exactly_smoothed, nearly_tied(21, 512.0, False), layout)

    ranks.run(run)


@pytest.mark.parametrize("support", [None, 7])
def test_logsumexp(device, support):
    call = nearly_tied(21, 0.0, False)
    call["input"] = call["input"].abs()
    call |= {"support": torch.arange(support).expand(2, -1)} if support else {}

    def exact(input, temperature, **_):
        return (input[:, :support] / temperature[:, None]).logsumexp(1)

    check(lambda **call: sl.token_stats(**call).logsumexp, exact, call)
