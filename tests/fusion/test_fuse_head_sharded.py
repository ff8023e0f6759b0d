import copy
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

import shardloss as sl
from tests.support import fsdp1
from tests.support.devices import also_on_triton, current_device
from tests.support.models import (
    CLASSES,
    Lora,
    Model,
    assert_gradients,
    batch,
    expected,
    gradient_error,
    stock_loss,
)
from tests.support.ranks import mesh
from tests.support.reference import assert_near, whole
from tests.support.traffic import Largest, Traffic


def capped(logits, labels):
    return stock_loss((logits.float() / 2).tanh() * 2, labels)


def entropy(logits, labels):
    """Its backward needs the weights again."""
    stats = sl.token_stats(logits, labels, entropy=True)
    return (stats.entropy - stats.logprob).sum()


def policy(logits, labels):
    """The same loss, with its gradients formed inside the chunks."""
    total = sl.token_loss(logits, labels, lambda stats: -stats.logprob, reduction="sum")
    options = {"entropy": True, "reduction": "sum"}
    return total + sl.token_loss(logits, None, lambda stats: stats.entropy, **options)


def reference(loss):
    if loss is capped:
        return lambda x, y: stock_loss((x / 2).tanh() * 2, y)
    return lambda x, y: stock_loss(x, y) - (x.softmax(-1) * x.log_softmax(-1)).sum()


def problem(loss=capped, lora=False, **options):
    """A model, a batch, and the loss and gradients of a quarter of its sum."""
    model, data = Model(loss=reference(loss), **options), batch(32, 16)
    model.lm_head = Lora(model.lm_head) if lora else model.lm_head
    answer = expected(model, *data, divisor=4)
    model.loss = loss
    return model.to(current_device()), data, *answer


def mine(data, parts=4, part=None):
    return [x.chunk(parts)[dist.get_rank() if part is None else part] for x in data]


def fuse(model, head="lm_head"):
    return sl.fuse_head(model, head, strict=True, workspace_bytes=2000)


@also_on_triton(options=[{}], kind=[{"tied": True}])
@pytest.mark.parametrize("options", [{}, {"find_unused_parameters": True}, {"static_graph": True}])
@pytest.mark.parametrize("kind", [{"tied": True}, {"lora": True}])
def test_ddp(ranks, options, kind):
    def run():
        model, data, _, gradients = problem(**kind)
        wrapped = fuse(DistributedDataParallel(model, **options))
        tokens, labels = mine(data)
        for _ in range(3):
            model.zero_grad()
            with Largest() as largest:
                loss, logits = wrapped(tokens, loss_fn=lambda x: (capped(x, labels), x))
                loss.backward()
            assert largest.elements < tokens.numel() * CLASSES / 3
            assert_gradients(model, gradients)
        loss, logits = wrapped(tokens, loss_fn=lambda x: (capped(x, labels), x))
        with pytest.raises(RuntimeError, match="after its model's forward returned"):
            logits.sum().backward()

    ranks.run(run)


# What to wrap before the root, and the model's options.
FSDP_LAYOUTS = {
    "in the root": (lambda m: [], {}),
    "alone": (lambda m: [m.lm_head], {"bias": True}),
    "with the norm": (lambda m: [[m.norm, m.lm_head]], {}),
    "tied, in the root": (lambda m: [], {"tied": True}),
    "tied, in a group": (lambda m: [[m.embed, m.norm, m.lm_head]], {"tied": True}),
    "lora": (lambda m: [m.lm_head], {"lora": True}),
    "lora, in parts": (lambda m: list(m.lm_head.children()), {"lora": True}),
}


def shard(model, layout, **options):
    model.block = checkpoint_wrapper(model.block)
    for part in (model.block, *FSDP_LAYOUTS[layout][0](model), model):
        fully_shard(part, **options)
    return model


@also_on_triton(layout=["with the norm", "tied, in the root"], loss=[capped])
@pytest.mark.parametrize(("loss", "reshard"), [(capped, None), (entropy, True), (policy, True)])
@pytest.mark.parametrize("layout", FSDP_LAYOUTS)
def test_fsdp(ranks, layout, loss, reshard):
    def run():
        model, data, _, gradients = problem(loss, **FSDP_LAYOUTS[layout][1])
        sent = []
        for prepare in (lambda x: x, fuse):
            wrapped = prepare(
                shard(copy.deepcopy(model), layout, mesh=mesh(4), reshard_after_forward=reshard)
            )
            with Largest() as traffic:
                for half in range(2):
                    wrapped(*mine(mine(data), 2, half)).backward()
            sent.append(traffic.sent)
        assert sent[0] == sent[1]
        assert traffic.elements < 64 * CLASSES / 2
        assert_gradients(wrapped, gradients)
        assert all(isinstance(p, DTensor) for p in wrapped.parameters())

    ranks.run(run)


@also_on_triton()
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_a_world_of_one_rank(lone_rank, wrapper):
    model, data, _, gradients = problem(bias=True)
    if wrapper == "ddp":
        wrapped = DistributedDataParallel(model)
    else:
        wrapped = shard(model, "alone", mesh=lone_rank)
    (fuse(wrapped)(*data) / 4).backward()
    assert_gradients(model, gradients)


@pytest.mark.parametrize("layout", ["in the root", "alone", "with the norm"])
def test_a_fused_teacher_under_fsdp(ranks, layout):
    def run():
        teacher, (tokens, _) = Model().requires_grad_(False), batch(32, 16)
        logq = copy.deepcopy(teacher).double()(tokens).log_softmax(-1)
        student = Model(loss=lambda x, _: (logq.exp() * (logq - x.log_softmax(-1))).sum())
        _, gradients = expected(student, tokens, tokens, divisor=4)
        student, teacher = (fuse(shard(x, layout, mesh=mesh(4))) for x in (student, teacher))
        (tokens,) = mine([tokens])

        def distil(ours):
            return teacher(tokens, loss_fn=lambda q: sl.distillation_loss(ours, q, reduction="sum"))

        with Largest() as largest:
            student(tokens, loss_fn=distil).backward()
        assert largest.elements < tokens.numel() * CLASSES / 2
        assert_gradients(student, gradients)

    ranks.run(run)


def test_fsdp_around_the_heads_parent(ranks):
    def run():
        model, data, _, gradients = problem(entropy)
        model.lm_head = nn.Sequential(model.lm_head)
        fully_shard(model.lm_head, mesh=mesh(4))
        fully_shard(fuse(model, "lm_head.0"), mesh=mesh(4))(*mine(data)).backward()
        assert_gradients(model, gradients)

    ranks.run(run)


@also_on_triton(layout=["with the norm"])
@pytest.mark.parametrize("layout", ["in the root", "with the norm", "lora"])
def test_fsdp_mixed_precision_is_no_worse_than_stock(ranks, layout):
    def run():
        model, data, loss, gradients = problem(**FSDP_LAYOUTS[layout][1])
        model.norm.register_forward_pre_hook(lambda _, args: args[0].bfloat16())
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, output_dtype=torch.float32)
        errors = []
        for prepare in (lambda x: x, fuse):
            wrapped = prepare(shard(copy.deepcopy(model), layout, mesh=mesh(4), mp_policy=policy))
            actual = wrapped(*mine(data))
            actual.backward()
            dist.all_reduce(total := actual.detach() / 4)
            assert_near(total, loss, 2**-8)
            errors.append(gradient_error(wrapped, gradients))
        assert errors[1] <= 1.5 * errors[0]

    ranks.run(run)


@pytest.mark.parametrize("layout", ["in the root", "alone"])
def test_fsdp_logits_are_right_or_refused(ranks, layout):
    def run():
        model, (tokens, labels), _, _ = problem()
        stock = model(tokens).detach()
        fuse(shard(model, layout, mesh=mesh(4)))
        set_model_state_dict(model, get_model_state_dict(model))

        def logits():
            return model(tokens, loss_fn=lambda x: (capped(x, labels), x))

        with torch.no_grad():
            assert torch.equal(logits()[1], stock)
        loss, early = logits()
        assert torch.equal(early, stock)
        loss.backward()
        loss, late = logits()
        loss.backward()
        torch.optim.SGD(model.parameters()).step()
        if layout == "alone":  # it has its own copy
            assert torch.equal(late, stock)
            return
        with pytest.raises(RuntimeError, match="FSDP has released its weights"):
            late.argmax(-1)
        logits()  # gathers the new weights into the same memory
        with pytest.raises(RuntimeError, match="changed in place"):
            late.argmax(-1)

    ranks.run(run)


def parallel(model, tp, output, sequence):
    inputs = Shard(1) if sequence else Replicate()
    layouts = {"whole": Replicate(), "shard": Shard(-1), "dtensor": Shard(-1)}
    plan = {
        "lm_head": ColwiseParallel(
            input_layouts=inputs,
            output_layouts=layouts[output],
            use_local_output=output != "dtensor",
        )
    }
    if sequence:
        plan["norm"] = SequenceParallel(use_local_output=True)
        model.norm.register_forward_pre_hook(
            lambda _, args: DTensor.from_local(args[0], tp, [Replicate()]).redistribute(
                tp, [inputs]
            )
        )
    vocab = sl.Vocab(CLASSES, tp) if output == "shard" else None

    def loss(logits, labels):
        logits = (logits.float() / 2).tanh() * 2
        if output == "whole":
            return stock_loss(logits, labels)
        return sl.cross_entropy(logits, labels, class_dim=-1, reduction="sum", vocab=vocab)

    model.loss = loss
    return parallelize_module(model, tp, plan)


@also_on_triton(data_ranks=[2], output=["whole", "dtensor"])
@pytest.mark.parametrize("sequence", [False, True])
@pytest.mark.parametrize("output", ["whole", "shard", "dtensor"])
@pytest.mark.parametrize("data_ranks", [1, 2])
def test_tensor_parallelism(ranks, data_ranks, output, sequence):
    def run():
        model, data, loss, gradients = problem(bias=True)
        if data_ranks == 1:
            parallel(fuse(model), mesh(4), output, sequence)
        else:
            grid = mesh(2, 2, names=("dp", "tp"))
            parallel(model, grid["tp"], output, sequence)
            fully_shard([model.norm, model.lm_head], mesh=grid["dp"])
            fuse(fully_shard(model, mesh=grid["dp"]))
            data = mine(data, 2, grid["dp"].get_local_rank())
        with Traffic() as traffic:
            actual = model(*data)
            (actual * data_ranks / 4).backward()
        assert isinstance(actual, DTensor) == (output == "dtensor")
        assert max(sent.elements for sent in traffic.sent) <= data[0].numel() * 8  # hidden states
        dist.all_reduce(total := whole(actual).detach() * data_ranks / 16)
        assert_near(total, loss, 1e-5)
        assert_gradients(model, gradients)

    ranks.run(run)


def test_lora_on_a_tensor_parallel_head(ranks):
    def run():
        model, data, _, gradients = problem(lora=True)
        plan = {name: ColwiseParallel(use_local_output=False) for name in ("base", "up")}
        parallelize_module(model.lm_head, mesh(4), plan)
        model.loss = lambda x, y: sl.cross_entropy(x, y, class_dim=-1, reduction="sum", softcap=2)
        with Traffic() as traffic:
            (fuse(model)(*data) / 4).backward()
        assert max(sent.elements for sent in traffic.sent) <= data[0].numel() * 10  # hidden states
        assert_gradients(model, gradients)

    ranks.run(run)


def test_whole_arguments_fit_logits_that_were_never_gathered(ranks):
    def run():
        model, (tokens, labels) = Model(), batch()
        teacher = torch.randn(8, 8, CLASSES)

        def stock(x, y):
            kl = F.kl_div(x.log_softmax(-1), teacher.double().softmax(-1), reduction="sum")
            soft = F.cross_entropy(x.mT, teacher.double().softmax(-1).mT, reduction="none")
            return kl + soft.square().sum() + x.logsumexp(-1)[0, 0]

        def ours(x, y):
            soft = F.cross_entropy(x.mT, teacher.softmax(-1).mT, reduction="none")
            kl = sl.distillation_loss(x, teacher, reduction="sum")
            return kl + soft.square().sum() + sl.token_stats(x).logsumexp[0, 0]

        model.loss = stock
        loss, gradients = expected(model, tokens, labels)
        parallel(model, mesh(4), "whole", False).loss = ours
        with Traffic() as traffic:
            actual = fuse(model)(tokens, labels)
        actual.backward()
        assert type(actual) is torch.Tensor
        assert max(sent.elements for sent in traffic.sent) < 64 * 9
        assert_near(actual, loss, 1e-5)
        assert_gradients(model, gradients)

    ranks.run(run)


@pytest.mark.parametrize("style", ["row-wise", "other operation", "by token"])
def test_tensor_parallel_heads_that_cannot_fuse(ranks, style):
    def run():
        change = torch.sigmoid if style == "other operation" else lambda x: x
        model, data = Model(loss=lambda x, y: stock_loss(whole(change(x)), y)), batch()
        _, gradients = expected(model, *data)
        styles = {
            "row-wise": RowwiseParallel(input_layouts=Replicate()),
            "other operation": ColwiseParallel(use_local_output=False),
            "by token": ColwiseParallel(output_layouts=Shard(1), use_local_output=False),
        }
        parallelize_module(sl.fuse_head(model), mesh(4), {"lm_head": styles[style]})
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model(*data).backward()
        assert any("cannot fuse" in str(warning.message) for warning in caught)
        assert_gradients(model, gradients)

    ranks.run(run)


@pytest.mark.parametrize("before", [False, True], ids=["wrapped first", "fused first"])
@pytest.mark.parametrize(("loss", "use_orig_params"), [(capped, False), (entropy, True)])
@pytest.mark.parametrize("layout", ["in the root", "alone", "tied, in the root", "lora"])
def test_fsdp1(ranks, layout, loss, use_orig_params, before):
    def run():
        model, data, _, gradients = problem(loss, **FSDP_LAYOUTS[layout][1])
        options = {"use_orig_params": use_orig_params or layout == "lora"}
        model = fuse(model) if before else model
        model.block = fsdp1.wrap(model.block, **options)
        if "root" not in layout:
            model.lm_head = fsdp1.wrap(model.lm_head, **options)
        model = fsdp1.wrap(model, **options)
        model = model if before else fuse(model)
        (tokens, labels), (others, their_labels) = (mine(mine(data), 2, half) for half in (0, 1))
        with Largest() as largest:
            model(tokens, labels).backward()
            model(others, loss_fn=lambda x: (loss(x, their_labels), x))[0].backward()
        assert largest.elements < 64 * CLASSES / 2
        fsdp1.assert_step(model, gradients)

    ranks.run(run)
