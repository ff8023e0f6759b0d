"""The torchtitan losses on real ranks, against one float64 process and torchtitan's own losses."""

import contextlib
import copy
import dataclasses
import importlib
import inspect
import logging
import types
import warnings
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from tests.support.ranks import mesh
from tests.support.reference import assert_near, whole
from tests.support.steps import follow_manual
from tests.support.traffic import Largest, Traffic

stock = pytest.importorskip("torchtitan.components.loss")

import spmd_types as spmd  # noqa: E402
from spmd_types.checker import typecheck  # noqa: E402
from torchtitan.distributed import batch_invariant  # noqa: E402
from torchtitan.distributed.spmd_types import set_current_spmd_mesh  # noqa: E402
from torchtitan.rl.trainer.losses import DAPOLoss, GRPOLoss, dapo  # noqa: E402

from shardloss.integrations import hooks  # noqa: E402
from shardloss.integrations.torchtitan import CrossEntropyLoss, FusedCrossEntropyLoss, trials  # noqa: E402

CLASSES, FEATURES, TOKENS = 13, 8, 16  # no TP degree divides the classes
OPTIONS = {"label_smoothing": 0.1, "softcap": 2.0, "z_loss": 0.01}
FLOAT32 = 1e-5  # through a small model, not the loss alone


def needs_models(name):
    """torchtitan's losses import with spmd_types alone; its models need more."""
    if torch.__version__ < "2.16":
        pytest.skip("torchtitan's models need torch 2.16")
    return pytest.importorskip(f"torchtitan.models.{name}", exc_type=ImportError)


def grid(dp, cp, tp):
    return mesh(dp, cp, tp, names=("dp", "cp", "tp"))


def build(kind, size=CLASSES, **options):
    if not isinstance(kind, str):
        return kind.build()
    inner = stock.CrossEntropyLoss if kind.startswith("stock") else CrossEntropyLoss
    config = inner.Config(global_vocab_size=size, **options)
    if kind == "stock chunked":
        config = stock.ChunkedLossWrapper.Config(loss_fn=config, num_chunks=2)
    elif kind == "fused":
        config = FusedCrossEntropyLoss.Config(loss_fn=config, num_chunks=2, workspace_bytes=512)
    return config.build()


def classes_of(where, size=CLASSES):
    width = -(-size // where["tp"].size())
    return slice(where["tp"].get_local_rank() * width, (where["tp"].get_local_rank() + 1) * width)


def tokens_of(where):
    index = where["dp"].get_local_rank() * where["cp"].size() + where["cp"].get_local_rank()
    count = TOKENS // (where["dp"].size() * where["cp"].size())
    return slice(index * count, (index + 1) * count)


def draw_labels(size=CLASSES):
    """The first half, which is all that some ranks hold, is ignored."""
    labels = torch.randint(size, (TOKENS,))
    labels[: TOKENS // 2 + 1] = -100
    labels[-2:] = torch.tensor([0, size - 1])
    return labels


def exact_sum(logits, labels, label_smoothing=0.0, softcap=None, z_loss=0.0):
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    total = F.cross_entropy(logits, labels, reduction="sum", label_smoothing=label_smoothing)
    return total + z_loss * logits.logsumexp(-1)[labels != -100].square().sum()


def summed(tensor, where, *axes):
    tensor = whole(tensor).detach().clone()
    for axis in axes:
        dist.all_reduce(tensor, group=where.get_group(axis))
    return tensor


class SumOverTP(torch.autograd.Function):
    """Partial to replicated, as torchtitan's hidden states are: backward sums too."""

    @staticmethod
    def forward(ctx, tensor, where):
        ctx.where = where
        return summed(tensor, where, "tp")

    @staticmethod
    def backward(ctx, grad):
        return summed(grad, ctx.where, "tp"), None


class Embedding(nn.Linear):
    def forward(self, one_hot):
        return one_hot.to(self.weight.dtype) @ self.weight


class Capped(nn.Linear):
    def forward(self, input):
        return torch.tanh(super().forward(input))


def titan_head(kind):
    """Makes one of torchtitan's own output layers."""

    def make(features, classes, bias):
        from torchtitan.models.common import HiMidLoLinear, Linear
        from torchtitan.models.common.lora import get_lora_linear
        from torchtitan.models.muse_glimmer.model import SoftCappedLinear

        head, options = {
            "Linear": (Linear, {}),
            "HiMidLo": (HiMidLoLinear, {}),
            "SoftCapped": (SoftCappedLinear, {"output_soft_cap_temp": 1.0}),
            "LoRA": (get_lora_linear(Linear), {"rank": 2, "alpha": 4.0}),
        }[kind]
        return head.Config(in_features=features, out_features=classes, bias=bias, **options).build()

    return make


class Decoder(nn.Module):
    """The two ends of a torchtitan decoder, on plain vocabulary shards."""

    def __init__(self, classes, head, tied, where=None):
        super().__init__()
        self.embedding = Embedding(FEATURES, classes, bias=False)
        self.norm = nn.LayerNorm(FEATURES)
        self.lm_head = head(FEATURES, classes, bias=True)
        if tied:
            self.embedding.weight = self.lm_head.weight
        self.where, self.skip_head = where, False

    def forward(self, one_hot):
        hidden = self.embedding(one_hot)
        hidden = self.norm(hidden if self.where is None else SumOverTP.apply(hidden, self.where))
        return hidden if self.skip_head else self.lm_head(hidden)


class Step(NamedTuple):
    loss: torch.Tensor
    grads: dict
    traffic: Traffic


@dataclasses.dataclass
class Case:
    shape: tuple = (2, 1, 2)
    fsdp: str | None = None
    head: object = nn.Linear
    size: int = CLASSES
    dtype: torch.dtype | None = None
    frozen: tuple = ()
    options: dict = dataclasses.field(default_factory=dict)
    micro_batches: int = 1
    watched: bool = False

    def draw(self):
        torch.manual_seed(0)
        model = Decoder(self.size, self.head, self.fsdp == "tied")
        for parameter in model.parameters():
            parameter.data.copy_(torch.randn(parameter.shape).bfloat16() / 2)
        batches = [
            (F.one_hot(torch.randint(self.size, (TOKENS,)), self.size), draw_labels(self.size))
            for _ in range(self.micro_batches)
        ]
        for index, (_, labels) in enumerate(batches):
            labels[TOKENS - index :] = -100
        return model, batches, sum((labels != -100).sum() for _, labels in batches)

    def mine(self, name):
        replicated = name.startswith(("norm", "lm_head.lora_a"))
        return slice(None) if replicated else classes_of(grid(*self.shape), self.size)

    def freeze(self, model):
        for name in self.frozen:
            getattr(model, name).requires_grad_(False)

    def exact(self):
        model, batches, count = self.draw()
        self.freeze(model.double())
        loss = sum(exact_sum(model(x).double(), y, **self.options) for x, y in batches) / count
        loss.backward()
        grads = {n: p.grad[self.mine(n)] for n, p in model.named_parameters() if p.requires_grad}
        return Step(loss, grads, None)

    def shard(self, full):
        where = grid(*self.shape)
        width = len(range(self.size)[classes_of(where, self.size)])
        model = Decoder(width, self.head, self.fsdp == "tied", where)
        model.load_state_dict({n: t[self.mine(n)] for n, t in full.state_dict().items()})
        self.freeze(model)
        if self.fsdp is None:
            return model
        policy = MixedPrecisionPolicy(self.dtype, torch.float32, cast_forward_inputs=False)
        unit = {
            "root": None,
            "alone": model.lm_head,
            "grouped": [model.norm, model.lm_head],
            "tied": [model.embedding, model.norm, model.lm_head],
        }[self.fsdp]
        if unit is not None:
            fully_shard(unit, mesh=where["dp"], mp_policy=policy, reshard_after_forward=False)
        fully_shard(model, mesh=where["dp"], mp_policy=policy)
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.set_gradient_divide_factor(1.0)
                module.set_force_sum_reduction_for_comms(True)
        return model

    def step(self, kind):
        """What torchtitan's trainer does in one step."""
        where = grid(*self.shape)
        full, batches, count = self.draw()
        model, loss_fn = self.shard(full), build(kind, self.size, **self.options)
        if isinstance(loss_fn, stock.ChunkedLossWrapper):
            loss_fn.set_lm_head(model.lm_head)
            model.skip_head = True
        total, rows = 0, tokens_of(where)
        watch = Traffic() if self.watched else contextlib.nullcontext()
        with set_current_spmd_mesh(where), watch as traffic:
            for inputs, labels in batches:
                pred = model(inputs[rows, classes_of(where, self.size)])
                loss, metrics = loss_fn(pred, labels[rows], global_loss_token_counts=count)
                assert metrics == {}
                if torch.is_grad_enabled():
                    loss.backward()
                total = total + loss.detach()
        grads = {}
        for name, parameter in model.named_parameters():
            if parameter.grad is not None:
                axes = ["cp"] + ["dp"] * (not self.fsdp) + ["tp"] * (self.mine(name).stop is None)
                grads[name] = summed(parameter.grad, where, *axes)
        return Step(summed(total, where, "dp", "cp"), grads, traffic)


def assert_same(actual, expected, tolerance=FLOAT32):
    assert_near(actual.loss, expected.loss, tolerance)
    assert actual.grads.keys() == expected.grads.keys()
    for name, grad in expected.grads.items():
        assert_near(actual.grads[name], grad, tolerance)


def count(step, kind):
    return step.traffic.kinds.count(kind)


@pytest.mark.parametrize("shape", [(2, 1, 2), (1, 1, 4), (4, 1, 1), (1, 2, 2)])
@pytest.mark.parametrize(("ours", "theirs"), [("logits", "stock"), ("fused", "stock chunked")])
def test_equals_one_process_and_torchtitan(ranks, shape, ours, theirs):
    def run():
        case = Case(shape)
        step = case.step(ours)
        assert_same(step, case.exact())
        assert_same(step, case.step(theirs))

    ranks.run(run)


@pytest.mark.parametrize("kind", ["logits", "fused"])
@pytest.mark.parametrize(
    "case", [Case(options=OPTIONS), Case((1, 1, 4), size=9)], ids=["options", "empty shard"]
)
def test_beyond_torchtitan(ranks, kind, case):
    ranks.run(lambda: assert_same(case.step(kind), case.exact()))


def test_the_manuals_lines_with_unequal_micro_batches(ranks):
    def run():
        names = {"FusedCrossEntropyLoss": FusedCrossEntropyLoss, "config": types.SimpleNamespace()}
        per_token = CrossEntropyLoss.Config(global_vocab_size=CLASSES)
        config = follow_manual("torchtitan", [], per_token=per_token, **names)["config"]
        case = Case(fsdp="alone", micro_batches=3)
        assert len({int((labels != -100).sum()) for _, labels in case.draw()[1]}) == 3
        assert_same(case.step(config.loss), case.exact())

    ranks.run(run)


def skip_if_fsdp_cannot_split(fsdp):
    if fsdp in ("grouped", "tied") and torch.__version__ < "2.13":
        pytest.skip("this FSDP cannot run part of a unit, so ChunkedLossWrapper fails too")


@pytest.mark.parametrize("fsdp", ["root", "alone", "grouped", "tied"])
def test_fsdp_sends_no_more_than_for_torchtitan(ranks, fsdp):
    skip_if_fsdp_cannot_split(fsdp)

    def run():
        case = Case(fsdp=fsdp, micro_batches=2)
        assert_same(case.step("fused"), case.exact())
        # Without TP, all that is sent is FSDP's.
        case = Case((4, 1, 1), fsdp, watched=True)
        ours, theirs = case.step("fused"), case.step("stock chunked")
        assert_same(ours, case.exact())
        for kind in ("all_gather", "reduce_scatter"):
            assert 0 < count(ours, kind) <= count(theirs, kind)

    ranks.run(run)


@pytest.mark.parametrize("fsdp", ["alone", "tied"])
def test_mixed_precision_is_as_close_as_torchtitan(ranks, fsdp):
    skip_if_fsdp_cannot_split(fsdp)

    def run():
        case = Case(fsdp=fsdp, dtype=torch.bfloat16)
        exact = case.exact()

        def error(step):
            assert step.loss.dtype == torch.float32
            assert_near(step.loss, exact.loss, 2**-8)
            squares = sum((step.grads[n] - g).square().sum() for n, g in exact.grads.items())
            return summed(squares, grid(*case.shape), "tp").sqrt()

        allowed = 2 * error(case.step("stock chunked"))
        assert error(case.step("fused")) <= allowed
        assert error(case.step("logits")) <= allowed

    ranks.run(run)


@pytest.mark.parametrize("fsdp", [None, "alone"])
@pytest.mark.parametrize("frozen", [("embedding", "norm"), ("lm_head",)], ids=["decoder", "head"])
def test_frozen(ranks, fsdp, frozen):
    case = Case(fsdp=fsdp, frozen=frozen)
    ranks.run(lambda: assert_same(case.step("fused"), case.exact()))


@pytest.mark.parametrize("fsdp", ["grouped", "root"])
@pytest.mark.parametrize("head", [nn.Linear, Capped])
def test_frozen_decoder_in_the_heads_fsdp_unit_raises_and_the_remedies_work(ranks, head, fsdp):
    skip_if_fsdp_cannot_split(fsdp)

    def run():
        case = Case(fsdp=fsdp, head=head, frozen=("embedding", "norm"))
        with pytest.raises(ValueError, match="decoder is frozen"):
            case.step("fused")
        assert_same(case.step("logits"), case.exact())
        case.frozen = ("embedding",)
        assert_same(case.step("fused"), case.exact())

    ranks.run(run)


@pytest.mark.parametrize("kind", ["logits", "fused"])
def test_no_grad(ranks, kind):
    def run():
        case = Case(fsdp="alone")
        with torch.no_grad():
            step = case.step(kind)
        assert not step.grads
        assert_near(step.loss, case.exact().loss, FLOAT32)

    ranks.run(run)


def is_fused(case, step):
    """Only the fused loss saves the matmuls of ignored tokens."""
    saved = case.step("stock chunked").traffic.multiplications - step.traffic.multiplications
    return bool(summed(torch.tensor(saved), grid(*case.shape), "dp") > 0)


@pytest.mark.parametrize("head", [nn.Linear, Capped, "Linear", "SoftCapped", "LoRA", "HiMidLo"])
def test_only_a_plain_head_is_fused_and_all_are_exact(ranks, head):
    plain = head in (nn.Linear, "Linear", "HiMidLo")
    if isinstance(head, str):
        needs_models("muse_glimmer.model")
        head = titan_head(head)

    def run():
        case = Case(fsdp="alone", head=head, watched=True)
        step = case.step("fused")
        assert_same(step, case.exact())
        assert is_fused(case, step) == plain

    ranks.run(run)


def typed_operands(where):
    """Hidden states, a head, labels and a count, typed as torchtitan types them."""
    hidden, labels = torch.randn(TOKENS, FEATURES), draw_labels()
    weight, count = torch.randn(CLASSES, FEATURES), (labels != -100).sum()
    exact = [tensor.double().requires_grad_() for tensor in (hidden, weight)]
    loss = exact_sum(F.linear(*exact), labels) / count
    loss.backward()

    rows, columns = tokens_of(where), classes_of(where)
    hidden, labels = hidden[rows].requires_grad_(), labels[rows]
    head = nn.Linear(FEATURES, 1, bias=False)
    head.weight = nn.Parameter(weight[columns])
    data, by_token = {"dp": spmd.V, "cp": spmd.V}, spmd.PartitionSpec(("dp", "cp"))
    spmd.assert_type(hidden, {**data, "tp": spmd.R}, spmd.PartitionSpec(("dp", "cp"), None))
    spmd.assert_type(labels, {**data, "tp": spmd.I}, by_token)
    spmd.assert_type(head.weight, {"dp": spmd.R, "cp": spmd.R, "tp": spmd.S(0)})
    grads = {"hidden": exact[0].grad[rows], "weight": exact[1].grad[columns]}
    return hidden, head, labels, count, Step(loss, grads, None)


def call(loss_fn, hidden, head, labels, count=None):
    if isinstance(loss_fn, stock.ChunkedLossWrapper):
        loss_fn.set_lm_head(head)
        return loss_fn(hidden, labels, count)[0]
    return loss_fn(head(hidden), labels, count)[0]


@pytest.mark.parametrize("shape", [(2, 1, 2), (1, 2, 2), (2, 2, 1)])
@pytest.mark.parametrize(("ours", "theirs"), [("logits", "stock"), ("fused", "stock chunked")])
def test_type_checking(ranks, shape, ours, theirs):
    def run():
        where, types = grid(*shape), []
        for kind in (ours, theirs):
            with set_current_spmd_mesh(where), typecheck(local=False):
                with spmd.no_typecheck():
                    hidden, head, labels, count, exact = typed_operands(where)
                loss = call(build(kind), hidden, head, labels, count)
                types.append(dict(spmd.get_local_type(loss)))
                with spmd.no_typecheck():
                    loss.backward()
            grads = {
                "hidden": summed(hidden.grad, where, "tp"),
                "weight": summed(head.weight.grad, where, "dp", "cp"),
            }
            assert_same(Step(summed(loss, where, "dp", "cp"), grads, None), exact)
        assert types[0] == types[1]

    ranks.run(run)


def test_type_checking_refuses_hidden_states_whose_gradient_nobody_sums(ranks):
    def run():
        where = grid(2, 1, 2)
        with set_current_spmd_mesh(where), typecheck(local=False):
            with spmd.no_typecheck():
                hidden, head, labels, count, _ = typed_operands(where)
                hidden = torch.randn(hidden.shape, requires_grad=True)
                spmd.assert_type(hidden, {"dp": spmd.S(0), "tp": spmd.I})
            with pytest.raises(spmd.SpmdTypeError, match="hidden gets a partial gradient"):
                call(build("fused"), hidden, head, labels, count)

    ranks.run(run)


class TwoObjectives(stock.CrossEntropyLoss):
    """A loss on tuples, built on torchtitan's cross entropy as its MTPLoss is."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(stock.CrossEntropyLoss.Config):
        pass

    def __call__(self, pred, labels, counts):
        main, extra = (
            stock.CrossEntropyLoss.__call__(self, *pair)[0]
            for pair in zip(pred, labels, counts, strict=True)
        )
        return pred[0].new_zeros(()) + main + 0.3 * extra, {}


@pytest.mark.parametrize("real", [False, True], ids=["subclass", "MTPLoss"])
def test_several_outputs(ranks, real):
    if real:
        needs_models("deepseek_v3.mtp")

    def run():
        where, case = grid(2, 1, 2), Case(fsdp="alone", micro_batches=2)
        full, batches, _ = case.draw()
        counts = torch.tensor([7, 5])
        model, rows = case.shard(full), tokens_of(where)
        source = "torchtitan.models.deepseek_v3.mtp" if real else __name__
        inner = getattr(importlib.import_module(source), "MTPLoss" if real else "TwoObjectives")
        loss_fn = FusedCrossEntropyLoss.Config(loss_fn=inner.Config(global_vocab_size=CLASSES))
        loss_fn = loss_fn.build()
        loss_fn.set_lm_head(model.lm_head)
        model.skip_head = True
        with set_current_spmd_mesh(where):
            pred = model(torch.cat([x[rows, classes_of(where)] for x, _ in batches])).chunk(2)
            loss, _ = loss_fn(pred, tuple(y[rows] for _, y in batches), counts)
            loss.backward()

        main, extra = (exact_sum(full.double()(x), y) for x, y in batches)
        exact = main / 7 + 0.3 * extra / 5
        exact.backward()
        assert_near(summed(loss, where, "dp"), exact, FLOAT32)
        for name in ("lm_head.weight", "lm_head.bias", "embedding.weight"):
            expected = full.get_parameter(name).grad[classes_of(where)]
            assert_near(model.get_parameter(name).grad, expected, FLOAT32)

    ranks.run(run)


@pytest.mark.parametrize("kind", ["logits", "fused"])
def test_wrong_vocab_size(ranks, kind):
    def run():
        where = grid(2, 1, 2)
        head, hidden = nn.Linear(FEATURES, 7), torch.randn(4, FEATURES)
        labels = torch.zeros(4, dtype=torch.long)
        with set_current_spmd_mesh(where):
            with pytest.raises(ValueError, match="global_vocab_size is None"):
                call(build(kind, None), hidden, head, labels)
            with pytest.raises(ValueError, match="shards"):
                call(build(kind, 16), hidden, head, labels)
            last = where["tp"].get_local_rank() == 1
            with (
                pytest.raises(ValueError, match="at class 14") if last else contextlib.nullcontext()
            ):
                call(build(kind, 13), hidden, head, labels)

    ranks.run(run)


@pytest.fixture
def operands():
    hidden = torch.randn(TOKENS, FEATURES, requires_grad=True)
    return hidden, nn.Linear(FEATURES, CLASSES), draw_labels()


@pytest.mark.parametrize("kind", ["logits", "fused"])
def test_no_mesh_and_no_count_gives_the_sum(operands, kind):
    hidden, head, labels = operands
    exact = exact_sum(copy.deepcopy(head).double()(hidden.double()), labels)
    assert_near(call(build(kind, None), *operands), exact)


def test_micro_batches_add_up_unrounded_in_a_float32_gradient(operands):
    hidden, head, labels = operands
    hidden, head = hidden.detach().bfloat16().requires_grad_(), head.bfloat16()
    exact = copy.deepcopy(head).double()
    head.weight.grad_dtype, hooks_saw = torch.float32, []  # as FSDP sets it
    head.weight.register_post_accumulate_grad_hook(lambda x: hooks_saw.append(x.grad.data_ptr()))
    for _ in range(3):
        call(build("fused"), hidden, head, labels).backward()
        exact_sum(exact(hidden.detach().double()), labels).backward()
    assert hooks_saw == [head.weight.grad.data_ptr()] * 3
    assert_near(head.weight.grad, exact.weight.grad, FLOAT32)


def test_head_runs_once_with_its_hooks_and_is_left_as_it_was(operands):
    hidden, head, labels = operands
    expected, calls = head(2 * hidden), []
    head.register_forward_pre_hook(lambda module, args: 2 * args[0])
    head.register_forward_hook(lambda *args: calls.append(1))
    assert_near(call(build("fused"), *operands), exact_sum(expected.double(), labels))
    assert calls == [1]
    assert torch.equal(head(hidden), expected)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x * 2,
        lambda x: x / 2,
        lambda x: x / torch.ones(TOKENS, 1),
        lambda x: x.float(),
        torch.tanh,
        lambda x: torch.ones(1) + x,
    ],
)
def test_hook_that_changes_the_logits_raises(operands, change):
    hidden, head, _ = operands
    head.register_forward_hook(lambda module, args, output: change(output))
    with pytest.raises((TypeError, AttributeError), match="makes no logits"):
        call(build("fused"), *operands)
    assert head(hidden).shape == (TOKENS, CLASSES)


def test_replaced_forward_is_chunked_and_says_so(operands, caplog):
    hidden, head, labels = operands
    rows = []

    def halved(input):
        rows.append(len(input))
        return F.linear(input, head.weight, head.bias) / 2

    head.forward = halved
    with caplog.at_level(logging.WARNING):
        loss = call(build("fused"), *operands)
    assert "not fused" in caplog.text
    assert rows == [TOKENS // 2] * 2
    assert_near(loss, exact_sum(head(hidden).double(), labels))


@pytest.mark.parametrize(
    ("option", "matmuls"), [({"skip_ignored": False}, TOKENS), ({}, TOKENS // 2 - 1)]
)
def test_skip_ignored(operands, option, matmuls):
    loss_fn = FusedCrossEntropyLoss.Config(**option).build()
    with Traffic() as traffic:
        call(loss_fn, *operands)
    assert traffic.multiplications == 3 * matmuls * FEATURES * CLASSES


def test_bad_config(operands):
    with pytest.raises(TypeError, match=r"must be a cross entropy, .* got MSELoss\.Config"):
        FusedCrossEntropyLoss.Config(loss_fn=stock.MSELoss.Config()).build()
    with pytest.raises(ValueError, match="workspace_bytes"):
        call(FusedCrossEntropyLoss.Config(workspace_bytes=0).build(), *operands)


@pytest.mark.parametrize("frozen", [False, True], ids=["trained", "frozen"])
def test_scaling_the_fused_loss_raises_and_the_remedies_work(operands, frozen):
    hidden, head, labels = operands
    hidden.requires_grad_(not frozen)
    exact = copy.deepcopy(head).double()
    (0.25 * exact_sum(exact(hidden.detach().double()), labels) / 7).backward()
    count = torch.tensor(7)
    with pytest.raises(RuntimeError, match="scaled before backward"):
        (0.25 * call(build("fused"), *operands, count)).backward()
    for remedy in (
        lambda: call(build("fused"), *operands, count / 0.25) + 1,
        lambda: 0.25 * call(build("logits"), *operands, count),
    ):
        head.zero_grad()
        remedy().backward()
        assert_near(head.weight.grad, exact.weight.grad)


# The RL trainer's losses

POLICY_LOSSES = {
    "DAPO": (DAPOLoss.Config(ratio_clip_high=0.28, global_vocab_size=CLASSES), 0.2, 0.28),
    "GRPO": (GRPOLoss.Config(clip_eps=0.1, global_vocab_size=CLASSES), 0.1, 0.1),
}


def draw_rollout(logits, low=0.2, high=0.2):
    """What the RL trainer gives its loss, and that loss and its entropy by the formula."""
    labels, temperature = torch.randint(CLASSES, (TOKENS,)), 0.5 + torch.rand(TOKENS)
    logp = (logits / temperature[:, None]).log_softmax(-1)
    logprob, entropy = logp[range(TOKENS), labels], -(logp.exp() * logp).sum(-1)
    old = logprob.detach().float() + torch.randn(TOKENS) / 3
    advantages, mask = torch.randn(TOKENS), torch.arange(TOKENS) > TOKENS // 2
    ratio = (logprob - old).exp()
    surrogate = torch.min(ratio * advantages, ratio.clamp(1 - low, 1 + high) * advantages)
    old[-1] = torch.nan
    scored = mask & old.isfinite()
    inputs = {
        "generator_logprobs": old,
        "temperature": temperature,
        "advantages": advantages,
        "loss_mask": mask,
    }
    return labels, scored.sum(), inputs, -surrogate[scored].mean(), entropy[scored].mean()


@pytest.mark.parametrize(
    ("name", "head", "shape"),
    [
        ("DAPO", nn.Linear, (2, 1, 2)),
        ("GRPO", nn.Linear, (1, 1, 4)),
        ("GRPO", Capped, (2, 1, 2)),
        ("DAPO", "HiMidLo", (2, 1, 2)),
    ],
)
def test_a_policy_loss_is_exact_and_sends_one_message(ranks, name, head, shape):
    chunks = 2 if head is Capped else 1
    if isinstance(head, str):
        needs_models("common")
        head = titan_head(head)

    def run():
        where, case = grid(*shape), Case(shape, "alone", head)
        config, *clips = POLICY_LOSSES[name]
        full, [(tokens, _)], _ = case.draw()
        labels, total, inputs, exact, entropy = draw_rollout(full.double()(tokens).double(), *clips)
        exact.backward()
        model, rows = case.shard(full), tokens_of(where)

        loss_fn = FusedCrossEntropyLoss.Config(loss_fn=config, num_chunks=2).build()
        loss_fn.set_lm_head(model.lm_head)
        model.skip_head = True
        with set_current_spmd_mesh(where):
            pred = model(tokens[rows, classes_of(where)])
            model.lm_head.unshard()
            with Traffic() as traffic:
                mine = {key: x[rows] for key, x in inputs.items()}
                loss, metrics = loss_fn(pred, labels[rows], total, **mine)
            loss.backward()
        assert [x for x in traffic.kinds if x != "reduce_scatter"] == ["all_gather"] * chunks
        assert dapo.compute_logprobs is stock.compute_logprobs
        assert_near(summed(loss, where, "dp"), exact, FLOAT32)
        assert_near(summed(metrics["trainer/entropy/mean"], where, "dp"), entropy, FLOAT32)
        for key in ("lm_head.weight", "lm_head.bias", "embedding.weight"):
            expected = full.get_parameter(key).grad[classes_of(where)]
            assert_near(model.get_parameter(key).grad, expected, FLOAT32)

    ranks.run(run)


@pytest.mark.parametrize("kind", [nn.Linear, "HiMidLo"])
def test_a_half_precision_policy_has_float32_logits_and_stores_none(kind):
    if isinstance(kind, str):
        needs_models("common")
        kind = titan_head(kind)
    head, hidden = kind(2, CLASSES, bias=False).bfloat16(), torch.randn(TOKENS, 2).bfloat16()
    labels, total, inputs, exact, _ = draw_rollout(hidden.double() @ head.weight.double().T)
    config = FusedCrossEntropyLoss.Config(loss_fn=GRPOLoss.Config(), workspace_bytes=128)
    loss_fn = config.build()
    loss_fn.set_lm_head(head)
    with Largest() as seen:
        loss, _ = loss_fn(hidden.requires_grad_(), labels, total, **inputs)
    assert_near(loss, exact, FLOAT32)
    assert seen.elements < TOKENS * CLASSES


def test_a_policy_loss_in_batch_invariant_mode_raises(monkeypatch):
    monkeypatch.setattr(batch_invariant, "_batch_invariant_enabled", True)
    with pytest.raises(ValueError, match="batch-invariant"):
        FusedCrossEntropyLoss.Config(loss_fn=GRPOLoss.Config()).build()


# Other versions


@pytest.fixture
def release(monkeypatch):
    """Gives a function that replaces one of torchtitan's, as a later release might."""

    def forget():
        for cached in (trials.check_cross_entropy, trials.checked_logprobs, hooks.say_if_untested):
            cached.cache_clear()

    def replace(name, function):
        for module in (stock, dapo):
            monkeypatch.setattr(module, name, function, raising=False)

    forget()
    monkeypatch.setattr(hooks, "installed_version", lambda name: "0.5.0")
    yield replace
    forget()


def test_a_release_with_a_new_parameter_works_and_says_so_once(release, operands):
    known = stock.cross_entropy_loss

    def newer(pred, labels, sharpness=None, *, global_vocab_size=None):
        return known(pred, labels, global_vocab_size=global_vocab_size)

    release("cross_entropy_loss", newer)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fused, plain = build("fused"), build("logits")
    assert ["this is 0.5.0. Its hooks were checked" in str(x.message) for x in caught] == [True]
    hidden, head, labels = operands
    assert_near(call(fused, *operands), exact_sum(head(hidden).double(), labels))
    with pytest.raises(RuntimeError, match="was given sharpness"):
        plain.fn(head(hidden), labels, 2.0)


@pytest.mark.filterwarnings("ignore:shardloss is tested with")
@pytest.mark.parametrize("name", ["cross_entropy_loss", "compute_logprobs"])
def test_a_release_with_another_meaning_raises(release, name):
    known = getattr(stock, name).__wrapped__

    def halving(logits, *args, **kwargs):
        return known(logits / 2, *args, **kwargs)

    halving.__signature__ = inspect.signature(known)
    release(name, halving)
    with pytest.raises(RuntimeError, match=r"does not do what shardloss would.*this is 0\.5\.0"):
        FusedCrossEntropyLoss.Config(loss_fn=GRPOLoss.Config()).build()


def test_a_head_whose_matmul_has_changed_makes_its_own_logits(monkeypatch, operands):
    needs_models("common")
    hidden, _, labels = operands
    head = titan_head("HiMidLo")(FEATURES, CLASSES, bias=True)
    monkeypatch.setattr(type(head), "_linear", lambda self, *args: F.linear(*args) / 2)
    loss = call(build("fused"), hidden, head, labels)
    assert_near(loss, exact_sum(head(hidden).double(), labels))


@pytest.mark.parametrize("kind", ["plain", "fused"])
def test_accuracy_and_entropy_are_among_its_metrics(kind):
    hidden, head, loss_fn = (
        torch.randn(TOKENS, FEATURES),
        nn.Linear(FEATURES, CLASSES),
        build(kind, log_stats=True),
    )
    logp = head(hidden).detach().double().log_softmax(-1)
    labels = logp.argmax(-1).where(torch.arange(TOKENS) % 3 == 0, draw_labels())
    if kind == "fused":
        loss_fn.set_lm_head(head)
    scored = labels != stock.IGNORE_INDEX
    _, metrics = loss_fn(hidden if kind == "fused" else head(hidden), labels, 2 * scored.sum())
    assert_near(metrics["accuracy/mean"], (logp.argmax(-1) == labels)[scored].double().mean() / 2)
    assert_near(metrics["entropy/mean"], -(logp.exp() * logp).sum(-1)[scored].mean() / 2)
