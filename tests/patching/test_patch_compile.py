import functools
import os
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed.tensor import Replicate, Shard

import shardloss as sl
from tests.patching.calls import CALLS, check_patched, fraction, function_of, pair, real
from tests.support.placing import OnMesh, place
from tests.support.ranks import mesh

SOFTMAX_CALLS = {
    "cross_entropy": lambda n, c: {
        "input": real(n, c),
        "target": torch.randint(c, (n,)),
        "weight": fraction(c),
    },
    "nll_loss": lambda n, c: {"input": real(n, c), "target": torch.randint(c, (n,))},
}
if hasattr(F, "linear_cross_entropy"):
    SOFTMAX_CALLS["linear_cross_entropy"] = lambda n, c: {
        "input": real(n, 4),
        "linear_weight": real(c, 4),
        "target": torch.randint(c, (n,)),
    }
# torch itself cannot compile these two.
NOT_COMPILED = ("ctc_loss concatenated", "ctc_loss unbatched")
FORMS = {form: draw for form, draw in (SOFTMAX_CALLS | CALLS).items() if form not in NOT_COMPILED}


def _check_compiled(form, backend):
    torch.compiler.reset()
    function, call = function_of(form), FORMS[form](5, 3)
    compiled = torch.compile(lambda **call: function(**call), fullgraph=True, backend=backend)
    check_patched(function, call, OnMesh(mesh(2, 2), [Shard(0), Shard(1)]), compiled)


@pytest.mark.parametrize(
    "form",
    [
        "cross_entropy",
        "l1_loss weight",
        "gaussian_nll_loss rows",
        "triplet_margin_with_distance_loss custom",
        "ctc_loss infinite",
    ],
)
def test_no_graph_break(ranks, form):
    ranks.run(_check_compiled, form, "aot_eager")


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_every_form_with_inductor(ranks, form):
    ranks.run(_check_compiled, form, "inductor")


@pytest.mark.slow
@pytest.mark.parametrize("form", ["cross_entropy", "mse_loss weight", "kl_div", "ctc_loss"])
def test_changing_batch_sizes(ranks, form):
    def run():
        torch.compiler.reset()
        function = function_of(form)
        compiled = torch.compile(lambda **call: function(**call), fullgraph=True)
        batch = Shard(int(form == "ctc_loss"))
        for rows in (8, 12, 16, 7):
            call = FORMS[form](rows, 3)
            check_patched(function, call, OnMesh(mesh(4), [batch]), compiled)

    ranks.run(run)


def test_a_compiled_function_follows_the_patch_and_compiles_once_for_each_state(ranks):
    def run():
        torch.compiler.reset()
        graphs = []

        def backend(graph, inputs):
            graphs.append(graph)
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        call = pair(8, 3)
        module = torch.compile(nn.MSELoss(), fullgraph=True, backend=backend)
        for _ in range(2):
            sharded = place(call, OnMesh(mesh(4), [Shard(0)], {"target": [Shard(0)]}))
            assert module(**sharded).placements != (Replicate(),)  # stock leaves the mean pending
            assert check_patched(F.mse_loss, call, None, module, given=sharded).placements == (
                Replicate(),
            )
        assert len(graphs) == 2

    ranks.run(run)


def test_the_cache_tag_names_the_rank_for_one_compilation(ranks):
    def run():
        torch.compiler.reset()
        tags = []
        compiled = torch.compile(_mse, backend=lambda graph, _: tags.append(_tag()) or graph)
        call = pair(8, 3)
        check_patched(F.mse_loss, call, OnMesh(mesh(4), [Shard(0)]), compiled)
        assert _tag() == ""
        return tags[0]

    tags = ranks.run(run)
    assert len(set(tags)) == 4


@pytest.mark.slow
def test_a_disk_cache_filled_before_the_patch_or_by_another_rank(ranks, tmp_path):
    def run():
        call = pair(8, 3)
        call["target"] = call["target"].detach()

        def compiled(input, target):
            torch.compiler.reset()  # so that only the disk is warm
            return torch.compile(_mse, fullgraph=True)(input, target)

        def stock():
            compiled(**place(call, OnMesh(mesh(4), [Shard(0)], {"target": [Shard(0)]}))).backward()

        def patched(others):
            check_patched(F.mse_loss, call, OnMesh(mesh(4), [Shard(0)], others), compiled)

        with mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=str(tmp_path)):
            stock()
            assert not _from_the_cache(functools.partial(patched, {"target": [Shard(0)]}))
            # With a plain target, each rank's graph holds another offset into it.
            assert not _from_the_cache(functools.partial(patched, None))
            assert _from_the_cache(functools.partial(patched, None))
            assert _from_the_cache(stock)
        assert _tag() == ""

    ranks.run(run)


def _from_the_cache(step):
    counters.clear()
    step()
    assert counters["aot_autograd"]["total"] == 1
    return counters["aot_autograd"]["autograd_cache_hit"] > 0


def _tag():
    return torch.compiler.config.cache_key_tag


def _mse(input, target):
    return F.mse_loss(input, target)


def test_plain_tensors_compile_as_before():
    call = SOFTMAX_CALLS["cross_entropy"](5, 3) | {"points": real(5, 3)}

    def step(points, **call):
        return F.cross_entropy(**call) + F.triplet_margin_with_distance_loss(*[points] * 3)

    with sl.patch():
        assert torch.compile(step, fullgraph=True, backend="eager")(**call) == step(**call)
