"""The patched losses that have no softmax, on real ranks."""

import functools
import inspect

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import shardloss as sl
from shardloss.patching.table import LOSSES
from tests.patching.calls import (
    CALLS,
    check_patched,
    fraction,
    function_of,
    pair,
    real,
    triplet,
)
from tests.support.devices import also_on_triton
from tests.support.placing import OnMesh, distribute, place
from tests.support.ranks import mesh
from tests.support.reference import assert_near
from tests.support.traffic import Traffic

PLACEMENTS = [Shard(0), Shard(1), Replicate(), Partial()]
WHOLE_ROWS = ("multi_margin", "multilabel_margin", "cosine", "triplet", "ctc")


def _reductions(form):
    return ["mean", "sum", "none", *["batchmean"] * form.startswith("kl_div")]


def _grid(placements):
    return mesh(4) if len(placements) == 1 else mesh(2, 2)


def _check_form(form, sizes, placements, alike):
    for reduction in _reductions(form):
        call = CALLS[form](*sizes) | {"reduction": reduction}
        others = dict.fromkeys(list(call)[1:], placements) if alike else None
        check_patched(function_of(form), call, OnMesh(_grid(placements), placements, others))


@also_on_triton(form=["mse_loss", "kl_div", "binary_cross_entropy_with_logits"])
@pytest.mark.parametrize("form", CALLS)
def test_every_form_on_uneven_and_empty_shards(ranks, form):
    def run():
        _check_form(form, (5, 3), [Shard(0)], alike=False)
        _check_form(form, (5, 3), [Shard(1), Shard(0)], alike=True)

    ranks.run(run)


@pytest.mark.slow
@pytest.mark.parametrize("form", CALLS)
def test_every_form_on_every_layout(ranks, form):
    def run():
        layouts = [[p] for p in PLACEMENTS] + [[p, q] for p in PLACEMENTS for q in PLACEMENTS]
        for placements in layouts:
            for sizes, alike in [((8, 4), True), ((5, 7), False), ((1, 2), True)]:
                _check_form(form, sizes, placements, alike)

    ranks.run(run)


def _through_module(module, inputs, **call):
    settings = {key: value for key, value in call.items() if key not in inputs}
    return module(**settings)(*(call[key] for key in inputs))


def test_every_module_and_its_legacy_arguments(ranks):
    def run():
        modules = [module for name, module in vars(nn).items() if name.endswith("Loss")]
        forms = [form for form in CALLS if " " not in form]
        assert len(forms) == len(LOSSES)
        for form in forms:
            (module,) = [m for m in modules if f"F.{form}(" in inspect.getsource(m.forward)]
            call, settings = CALLS[form](5, 3), inspect.signature(module).parameters
            inputs = list(call)[: len(inspect.signature(module.forward).parameters) - 1]
            call = {key: call[key] for key in call if key in settings or key in inputs}
            function = functools.partial(_through_module, module, inputs)
            check_patched(function, call, OnMesh(mesh(4), [Shard(0)]))
            if "size_average" in settings:
                for old in (call | {"size_average": False}, call | {"reduce": False}):
                    check_patched(function_of(form), old, OnMesh(mesh(4), [Shard(0)]))

    ranks.run(run)


def test_only_losses_of_whole_rows_gather_and_only_features(ranks):
    def run():
        for form in (form for form in CALLS if " " not in form):
            call = CALLS[form](256, 256)
            batch = 1 if form == "ctc_loss" else 0
            layouts = [batch] if form.startswith(WHOLE_ROWS) else [0, 1]
            for dim in layouts:
                alike = {
                    key: [Shard(dim)]
                    for key, value in list(call.items())[1:]
                    if getattr(value, "shape", None) == next(iter(call.values())).shape
                }
                sharded = place(call, OnMesh(mesh(4), [Shard(dim)], alike))
                with sl.patch(), Traffic() as traffic:
                    function_of(form)(**sharded).backward()
                assert traffic.sent, form
                assert max(sent.elements for sent in traffic.sent) < 300, (form, traffic.sent)

    ranks.run(run)


def test_results_are_placed_like_those_of_cross_entropy(ranks):
    def run():
        sharded = place(triplet(5, 3), OnMesh(mesh(2, 2), [Shard(0), Shard(1)]))
        placed = {"mean": Replicate(), "sum": Partial(), "none": Shard(0)}
        for reduction, placement in placed.items():
            with sl.patch():
                result = F.triplet_margin_loss(**sharded, reduction=reduction)
            assert result.placements == (placement, Replicate())

    ranks.run(run)


def test_plain_input_with_a_sharded_target(ranks):
    def run():
        call = pair(5, 3)
        check_patched(F.mse_loss, call, OnMesh(mesh(4), None, {"target": [Shard(0)]}))

    ranks.run(run)


def test_strided_shards(ranks):
    def run():
        call = pair(8, 3)
        placements = [_StridedShard(0, split_factor=2), Shard(0)]
        input = distribute(call["input"], mesh(2, 2), placements)
        check_patched(F.mse_loss, call, None, given={"input": input})

    ranks.run(run)


def test_a_distance_function_with_parameters(ranks):
    def run():
        def loss(scale, **points):
            def distance(left, right):
                return ((left - right) * scale).square().sum(-1)

            return F.triplet_margin_with_distance_loss(**points, distance_function=distance)

        call = triplet(5, 3, scale=real(3))
        sharded = place(call, OnMesh(mesh(4), [Shard(0)], {"scale": [Replicate()]}))
        sharded["scale"].register_hook(lambda grad: grad.redistribute(placements=[Replicate()]))
        check_patched(loss, call, None, given=sharded)

    ranks.run(run)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_sums_in_float32_and_returns_torchs_dtype(ranks, dtype):
    def run():
        input = (torch.rand(40_001, 4) + 1).to(dtype)  # the sum would overflow float16
        target = torch.zeros_like(input)
        for autocast in (False, True):
            with sl.patch(), torch.autocast("cpu", enabled=autocast):
                result = F.mse_loss(distribute(input, mesh(4), [Shard(0)]), target)
                assert result.dtype == F.mse_loss(input, target).dtype
            assert_near(result, F.mse_loss(input.double(), target.double()))

    ranks.run(run)


def test_a_mean_over_nothing_is_nan(ranks):
    def run():
        call = pair(0, 3)
        assert check_patched(F.l1_loss, call, OnMesh(mesh(4), [Shard(0)])).to_local().isnan()

    ranks.run(run)


BAD_VALUES = {
    "binary_cross_entropy": ("input", (0, 0), 1.5, "between 0 and 1"),
    "gaussian_nll_loss": ("var", (0, 0), -1.0, "negative"),
    "multi_margin_loss": ("target", 0, 3, "out of range"),
    "multilabel_margin_loss": ("target", (0, 0), 3, "out of range"),
    "ctc_loss": ("input_lengths", 0, 7, "at most 6"),
}


@pytest.mark.parametrize("name", BAD_VALUES)
def test_a_bad_value_on_one_rank_fails_on_all(ranks, name):
    def run():
        call = CALLS[name](5, 3)
        key, index, value, message = BAD_VALUES[name]
        call[key] = call[key].detach()
        call[key][index] = value
        sharded = place(call, OnMesh(mesh(4), [Shard(int(name == "ctc_loss"))]))
        message = "another rank" if dist.get_rank() else message
        with sl.patch(), pytest.raises((RuntimeError, ValueError), match=message):
            function_of(name)(**sharded)

    ranks.run(run)


@pytest.mark.parametrize("name", ["mse_loss", "multilabel_soft_margin_loss"])
@pytest.mark.parametrize("placements", [[Shard(0)], [Shard(1)], [Shard(0), Shard(1)]], ids=str)
def test_a_bad_shape_on_one_rank_fails_on_all(ranks, name, placements):
    def run():
        input = distribute(real(6, 5), _grid(placements), placements)
        target = fraction(6 if dist.get_rank() else 7, 5)
        message = "other rank" if dist.get_rank() else r"shape of target .* target \(7, 5\)"
        with sl.patch(), pytest.raises(ValueError, match=message):
            getattr(F, name)(input, target)

    ranks.run(run)


def test_shapes_that_torch_refuses_are_refused_though_each_shard_fits(ranks):
    def run():
        input = distribute(fraction(4, 3), mesh(4), [Shard(0)])
        calls = [
            lambda: F.binary_cross_entropy(input, fraction(1, 3)),
            lambda: F.mse_loss(input, input, weight=fraction(1, 3)),
            lambda: F.gaussian_nll_loss(input, input, fraction(3)),
            lambda: F.multi_margin_loss(input, torch.tensor([0])),
        ]
        for call in calls:
            with sl.patch(), pytest.raises(ValueError, match="does not fit"):
                call()
        with sl.patch(), pytest.raises(ValueError, match="reduction must be"):
            F.mse_loss(input, input, reduction="batchmean")

    ranks.run(run)


def test_uneven_shards_made_without_their_global_shape(ranks):
    def run():
        rows = real(7, 3).detach()
        input = DTensor.from_local(rows.chunk(4)[dist.get_rank()], mesh(4), [Shard(0)])
        with sl.patch():
            assert_near(F.mse_loss(input, input * 0), rows.square().mean())

    ranks.run(run)
