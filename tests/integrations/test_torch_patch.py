import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.nn.functional import cross_entropy as imported_before_the_patch

import shardloss as sl
from tests.support.problems import check_dtensor, distribute, problem
from tests.support.ranks import mesh
from tests.support.traffic import Traffic


def _through(stock):
    def call(input, target, class_dim, **options):
        if isinstance(stock, type):
            return stock(**options)(input, target)
        return stock(input, target, **options)

    return call


@pytest.mark.parametrize(
    ("name", "stock", "options"),
    [
        ("cross_entropy", imported_before_the_patch, ("weight", "ignored", "label_smoothing")),
        ("cross_entropy", nn.CrossEntropyLoss, ("weight", "probabilities")),
        ("nll_loss", F.nll_loss, ("weight", "ignored")),
        ("nll_loss", nn.NLLLoss, ("weight",)),
    ],
)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_unchanged_calls_are_exact(ranks, name, stock, options, reduction):
    def run():
        call = problem((5, 7, 3), options, class_dim=1, reduction=reduction)
        with sl.patch():
            for others in ({}, {"target": [Shard(0), Replicate()], "weight": [Replicate()] * 2}):
                check_dtensor(name, call, mesh(2, 2), [Shard(0), Shard(1)], others, _through(stock))

    ranks.run(run)


def test_nothing_is_gathered_and_the_dtype_is_torchs(ranks):
    def run():
        logits, target = torch.randn(4, 1000).bfloat16(), torch.arange(4)
        sharded = distribute(logits, mesh(4), [Shard(1)])
        for function in (F.cross_entropy, F.nll_loss):
            for autocast in (False, True):
                with sl.patch(), Traffic() as traffic, torch.autocast("cpu", enabled=autocast):
                    assert function(sharded, target).dtype == function(logits, target).dtype
                assert [sent.elements <= 20 for sent in traffic.sent] == [True]

    ranks.run(run)


def test_plain_tensors_are_untouched():
    logits, target = torch.randn(4, 9, requires_grad=True), torch.arange(4)
    stock = F.cross_entropy(logits, target)
    with sl.patch():
        patched = F.cross_entropy(logits, target)
    assert torch.equal(patched, stock)
    assert patched.grad_fn.name() == stock.grad_fn.name()


def test_patching_nests_and_is_undone():
    original = torch._C._nn.nll_loss_nd
    with sl.patch():
        with sl.patch():
            pass
        assert torch._C._nn.nll_loss_nd is not original
    assert torch._C._nn.nll_loss_nd is original
    sl.patch()
    sl.patch()
    sl.unpatch()
    assert torch._C._nn.nll_loss_nd is original
