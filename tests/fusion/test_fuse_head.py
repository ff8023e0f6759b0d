import copy
import functools
import gc
import inspect
import io
import pathlib
import pickle
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

import shardloss as sl
from tests.support.devices import also_on_triton, current_device
from tests.support.models import (
    CLASSES,
    FEATURES,
    Lora,
    Model,
    assert_gradients,
    batch,
    expected,
    gradient_error,
    stock_loss,
)
from tests.support.reference import assert_near
from tests.support.traffic import Largest

pytestmark = pytest.mark.filterwarnings("error:shardloss cannot fuse")

SHIFT = torch.linspace(-1, 1, CLASSES)


def check(model, tolerance=1e-5, fused=True):
    tokens, labels = batch(16, 16)
    loss, gradients = expected(model, tokens, labels)
    sl.fuse_head(model.to(current_device()), workspace_bytes=2000)
    with Largest() as largest:
        if fused:
            actual = model(tokens, labels)
        else:
            with pytest.warns(UserWarning, match="cannot fuse the head of"):
                actual = model(tokens, labels)
        (actual * 3).backward()
    assert (largest.elements < tokens.numel() * CLASSES / 3) == fused
    assert_near(actual, loss, tolerance)
    assert_gradients(model, {k: g if g is None else 3 * g for k, g in gradients.items()}, tolerance)


def through(change):
    return lambda x, y: stock_loss(change(x), y)


FUSED = {
    "plain": stock_loss,
    "mean": lambda x, y: F.cross_entropy(x.view(-1, x.size(-1)), y.view(-1), label_smoothing=0.1),
    "module": lambda x, y: nn.CrossEntropyLoss(SHIFT.to(x.device, x.dtype) + 2)(
        x.transpose(1, 2), y
    ),
    "per token": lambda x, y: F.cross_entropy(x.mT, y, reduction="none").square().sum(),
    "permuted": lambda x, y: F.cross_entropy(x.permute(1, 2, 0).contiguous(), y.T),
    "shifted": lambda x, y: stock_loss(x[..., :-1, :].contiguous(), y[:, 1:]),
    "masked": lambda x, y: F.cross_entropy(x[y != -100], y[y != -100]),
    "last position": lambda x, y: F.cross_entropy(x[:, -1], y[:, -1]),
    "unpadded": lambda x, y: stock_loss(x[..., :30], y.clamp(max=29)),
    "scaled": through(lambda x: 0.5 * x / -0.3),
    "capped": through(lambda x: torch.tanh(x / 0.7) * 0.7),
    "scaled around a cap": through(lambda x: (x * 2).tanh() * -3),
    "cast": through(lambda x: x.to(x.device).to(x.dtype).clone()),
    "biased": through(lambda x: SHIFT.to(x.device, x.dtype) + x * 2),
    "scaled by a tensor": through(lambda x: x / torch.tensor(0.5)),
    "two losses": lambda x, y: stock_loss(x, y) + stock_loss(x * 2, y.flip(0)),
    "detached": lambda x, y: stock_loss(x, y) * stock_loss(x.detach(), y) / 100,
    "cross_entropy": lambda x, y: sl.cross_entropy(x, y, class_dim=-1, z_loss=0.1, softcap=2.0),
    "token_stats": lambda x, y: sl.token_stats(x.tanh(), y, entropy=True).entropy.sum(),
    "token_loss": lambda x, y: sl.token_loss(x * 2, y, lambda s: s.logprob.exp()),
    "support": lambda x, y: sl.token_stats(x, y, support=y.flip(0).abs()[..., None] % 9)[0].sum(),
    "self-distillation": lambda x, y: sl.distillation_loss(x.tanh(), teacher=(x * 3).tanh() * 2),
}


@also_on_triton(loss=["plain", "module", "per token", "masked", "capped", "token_loss"])
@pytest.mark.parametrize("loss", FUSED)
def test_losses_that_fuse(loss):
    check(Model(bias=True, loss=FUSED[loss]))


@pytest.mark.parametrize("loss", FUSED)
def test_they_fuse_with_lora_too(loss):
    model = Model(bias=True, loss=FUSED[loss])
    model.lm_head = Lora(model.lm_head)
    check(model)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Unchanged(Reversed):
    @staticmethod
    def forward(ctx, x):
        return x


def written_after_a_copy(x, y):
    copied, viewed = x * 2, x.view(x.shape)
    x[..., 0] = 5
    return stock_loss(copied, y) + stock_loss(viewed, y)


def hooked(x, y):
    x.register_hook(lambda gradient: gradient * 2)
    return stock_loss(x, y)


UNFUSED = {
    "other operation": through(torch.sigmoid),
    "constant added": lambda x, y: sl.token_stats(x + 1, y).logsumexp.sum(),
    "two caps": lambda x, y: sl.cross_entropy(x.tanh(), y, class_dim=-1, softcap=0.5),
    "tokens as classes": lambda x, y: F.cross_entropy(x, torch.zeros(16, CLASSES).long()),
    "class picked": lambda x, y: x[..., 0].sum(),
    "classes reshaped": lambda x, y: F.cross_entropy(x.view(-1, 16), torch.zeros(592).long()),
    "log_softmax": lambda x, y: sl.nll_loss(x.log_softmax(-1), y, class_dim=-1),
    "written in place": written_after_a_copy,
    "custom function": through(Reversed.apply),
    "custom identity": through(lambda x: Unchanged.apply(x * 2)),
    "tensor hook": hooked,
}


@pytest.mark.parametrize("loss", UNFUSED)
def test_anything_else_is_exact_and_warns(loss):
    check(Model(loss=UNFUSED[loss]), fused=False)


def test_logits_can_be_used_after_a_fused_loss():
    model = Model(loss=lambda x, y: stock_loss(x, y) + x.square().mean())
    tokens, labels = batch()
    _, gradients = expected(model, tokens, labels)
    with pytest.warns(UserWarning, match="square needs the values"):
        sl.fuse_head(model)(tokens, labels).backward()
    assert_gradients(model, gradients)


@pytest.mark.parametrize("call", [torch.Tensor.retain_grad, lambda x: x.register_hook(print)])
def test_a_hook_after_a_fused_loss_raises(call):
    with pytest.raises(RuntimeError, match="would miss the gradient"):
        sl.fuse_head(Model(loss=lambda x, y: (stock_loss(x, y), call(x))))(*batch())


def with_z_loss(x, y):
    return stock_loss(x, y).sqrt() + x.logsumexp(-1).square().mean()


@pytest.mark.parametrize("inside", [True, False])
def test_logits_needed_in_or_after_a_checkpointed_loss(inside):
    def loss(x, y):
        if inside:
            return checkpoint(with_z_loss, x, y, use_reentrant=False)
        first = checkpoint(lambda x: F.cross_entropy(x, y).sqrt(), x.mT, use_reentrant=False)
        return first + x.logsumexp(-1).mean()

    check(Model(loss=loss), fused=False)


def test_export_tracing_and_transforms():
    model, (tokens, _) = Model(), batch()
    stock = model(tokens)
    sl.fuse_head(model)
    with torch.no_grad():
        assert torch.equal(torch.export.export(model, (tokens,)).module()(tokens), stock)
        if hasattr(torch.jit, "trace"):  # torch 2.16 has none
            assert torch.equal(torch.jit.trace(model, tokens)(tokens), stock)
        torch.testing.assert_close(torch.vmap(model)(tokens), stock)


class Temperature(nn.Linear):
    def __init__(self):
        super().__init__(FEATURES, CLASSES)
        self.scale = nn.Parameter(torch.tensor(1.5))

    def forward(self, hidden):
        return super().forward(hidden) * self.scale


HEADS = {
    "lora": Lora,
    "frozen": lambda head: head.requires_grad_(False),
    "weight norm": nn.utils.parametrizations.weight_norm,
    "two layers": lambda head: nn.Sequential(nn.Linear(FEATURES, FEATURES), nn.GELU(), head),
    "learnt scale": lambda head: Temperature(),
}


@also_on_triton(head=["lora", "frozen"])
@pytest.mark.parametrize("head", HEADS)
def test_heads_that_end_in_a_linear_layer(head):
    model = Model(bias=True)
    model.lm_head = HEADS[head](model.lm_head)
    check(model)


@also_on_triton()
def test_tied_head():
    check(Model(tied=True))


def test_hooks_run_once_and_their_changes_count():
    model, calls = Model(), []
    model.lm_head.register_forward_pre_hook(lambda _, args: calls.append("pre") or args[0] * 2)
    model.lm_head.register_forward_hook(lambda _, args, out: calls.append(out.shape) or out / 3)
    check(model)
    assert calls == ["pre", (16, 16, CLASSES)] * 2  # the reference's, then ours
    assert len(model.lm_head._forward_hooks) == len(model.lm_head._forward_pre_hooks) == 1


def test_backward_hook_on_the_head():
    model = Model()
    model.lm_head.register_full_backward_hook(lambda _, inputs, outputs: (inputs[0] * 2,))
    check(model, fused=False)


class Checkpointed(Model):
    def __init__(self, part, reentrant):
        super().__init__()
        self.part, self.run = part, functools.partial(checkpoint, use_reentrant=reentrant)

    def forward(self, tokens, labels):
        parts = {
            "block": self.block,
            "head": lambda x: self.lm_head(self.norm(x)),
            "loss": lambda x: stock_loss(x, labels),
        }
        x = self.embed(tokens)
        if self.part == "head and loss":
            return self.run(lambda x: parts["loss"](parts["head"](self.block(x))), x)
        for name, part in parts.items():
            x = self.run(part, x) if name == self.part else part(x)
        return x


@also_on_triton()
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("part", ["block", "head", "loss", "head and loss"])
def test_checkpointing(part, reentrant):
    check(Checkpointed(part, reentrant), fused=part == "block")


@also_on_triton()
def test_checkpointing_around_the_whole_model(device):
    model, (tokens, labels) = Model(), batch()
    _, gradients = expected(model, tokens, labels)
    checkpoint_wrapper(sl.fuse_head(model.to(device)))(tokens, labels).backward()
    assert_gradients(model, gradients)


@also_on_triton(lora=[False])
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_is_no_worse_than_stock(device, autocast, lora):
    model = Model(bias=True, loss=through(lambda x: (x.float() / 3).tanh() * 3))
    model.lm_head = Lora(model.lm_head) if lora else model.lm_head
    model.to(device, torch.float32 if autocast else torch.bfloat16)
    tokens, labels = batch(64, 16)
    errors = []
    loss, gradients = expected(model, tokens, labels)
    for candidate in (copy.deepcopy(model), sl.fuse_head(model)):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            actual = candidate(tokens, labels)
        actual.backward()
        assert actual.dtype == torch.float32
        assert_near(actual, loss, 2**-8)
        errors.append(gradient_error(candidate, gradients))
    assert errors[1] <= 1.5 * errors[0]


def test_loss_fn_runs_inside_the_forward():
    model, (tokens, labels) = Model(), batch()
    _, gradients = expected(model, tokens, labels)
    sl.fuse_head(model, strict=True)(tokens, loss_fn=lambda x: stock_loss(x, labels)).backward()
    assert_gradients(model, gradients)


def test_a_fused_teacher():
    student, teacher, (tokens, _) = Model(), Model().requires_grad_(False), batch(16, 16)
    student.loss = lambda x, y: (
        F.kl_div(x.log_softmax(-1), y.double().softmax(-1), reduction="sum") / 256
    )
    loss, gradients = expected(student, tokens, teacher(tokens))
    for model in (student, teacher):
        sl.fuse_head(model, workspace_bytes=2000, strict=True)
    with Largest() as largest:
        actual = teacher(
            tokens, loss_fn=lambda t: student(tokens, loss_fn=lambda s: sl.distillation_loss(s, t))
        )
        actual.backward()
    assert largest.elements < tokens.numel() * CLASSES / 3
    assert_near(actual, loss, 1e-5)
    assert_gradients(student, gradients)


def test_logits_that_no_loss_used_are_ordinary():
    model, (tokens, labels) = Model(), batch()
    stock = model(tokens)
    _, gradients = expected(model, tokens, labels)
    sl.fuse_head(model)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            logits = model(tokens)
            _, beside = model(tokens, loss_fn=lambda x: (stock_loss(x, labels), x))
        assert type(logits) is type(beside) is torch.Tensor
        assert torch.equal(logits, stock)
        assert torch.equal(beside, stock)
    with pytest.warns(UserWarning, match="left the forward"):
        logits = model(tokens)
    stock_loss(logits, labels).backward()
    assert_gradients(model, gradients)
    with pytest.raises(ValueError, match="cannot fuse the head of Model: its logits left"):
        sl.fuse_head(model, strict=True)(tokens)


def test_logits_beside_a_fused_loss_serve_metrics_only():
    model, (tokens, labels) = Model(), batch()
    stock = model(tokens).detach()
    run = functools.partial(
        sl.fuse_head(model), tokens, loss_fn=lambda x: (stock_loss(x, labels), x)
    )
    loss, logits = run()
    loss.backward()
    assert torch.equal(logits[:, 1:].float().argmax(-1), stock[:, 1:].argmax(-1))
    assert logits.detach().numpy().tolist() == stock.tolist()
    for use in (torch.sum, lambda x: stock_loss(x * 2, labels), lambda x: Reversed.apply(x).sum()):
        loss, logits = run()
        with pytest.raises(RuntimeError, match="after its model's forward returned"):
            (loss + use(logits)).backward()
    for fused in (False, True):
        _, logits = run()
        torch.optim.AdamW(model.parameters(), lr=1e-5, fused=fused).step()
        with pytest.raises(RuntimeError, match="changed in place"):
            logits.argmax(-1)


def test_a_head_under_no_grad_gets_no_gradient():
    class Twice(Model):
        def forward(self, tokens, labels):
            hidden = self.embed(tokens)
            with torch.no_grad():
                constant = self.lm_head(hidden)
            return stock_loss(self.lm_head(hidden), labels) + stock_loss(constant * 2, labels)

    check(Twice())


def test_changing_the_heads_input_before_the_loss_raises():
    model, inputs = Model(loss=lambda x, y: (inputs[0].mul_(2), stock_loss(x, y))), []
    model.lm_head.register_forward_pre_hook(lambda _, args: inputs.extend(args))
    with pytest.raises(RuntimeError, match="changed in place"):
        sl.fuse_head(model)(*batch())


def test_nothing_outlives_the_step():
    model, (tokens, labels), hidden = sl.fuse_head(Model()), batch(), []
    model.norm.register_forward_hook(lambda _, args, out: hidden.append(weakref.ref(out)))
    model(tokens, labels).backward()
    gc.disable()
    try:
        model(tokens, labels).backward()
        assert hidden[1]() is None
    finally:
        gc.enable()


def test_an_error_leaves_no_trace():
    model, (tokens, labels) = sl.fuse_head(Model()), batch()
    model.lm_head = nn.Linear(FEATURES + 1, CLASSES)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        model(tokens, labels)
    assert type(model.lm_head(torch.zeros(FEATURES + 1))) is torch.Tensor
    assert not model.lm_head._forward_hooks


def test_another_thread_gets_ordinary_logits():
    model, (tokens, labels), seen = sl.fuse_head(Model()), batch(), []

    def loss(logits):
        thread = threading.Thread(target=lambda: seen.append(model.lm_head(torch.ones(FEATURES))))
        thread.start()
        thread.join()
        return stock_loss(logits, labels)

    model(tokens, loss_fn=loss)
    assert type(seen[0]) is torch.Tensor


def saved_and_loaded(model):
    torch.save(model, stream := io.BytesIO())
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), saved_and_loaded]
)
def test_a_copy_is_fused_and_independent(duplicate):
    model, (tokens, labels) = Model(tied=True), batch()
    keys, signature = list(model.state_dict()), inspect.signature(model.forward)
    _, gradients = expected(model, tokens, labels)
    twin = duplicate(sl.fuse_head(model, strict=True))
    twin(tokens, labels).backward()
    assert_gradients(twin, gradients)
    assert model.embed.weight.grad is None
    assert list(twin.state_dict()) == keys
    assert inspect.signature(twin.forward) == signature
    with pytest.raises(ValueError, match="cannot fuse"):
        twin(tokens)


def test_a_pickle_from_the_first_release_is_still_fused():
    stored = pathlib.Path(__file__).with_name("fused_model.pt")
    model, tokens = torch.load(stored, weights_only=False), torch.tensor([0, 1, 2])
    loss = model(tokens, loss_fn=lambda logits: F.cross_entropy(logits, tokens))
    with pytest.raises(ValueError, match="cannot fuse"):
        model(tokens)
    assert_near(loss, F.cross_entropy(sl.unfuse_head(model)(tokens).double(), tokens))


def test_undoing():
    model, (tokens, _) = Model(), batch()
    before = set(vars(model))
    sl.unfuse_head(nn.Sequential(sl.fuse_head(sl.fuse_head(model))))
    assert set(vars(sl.unfuse_head(model))) == before

    sl.fuse_head(model, strict=True)
    model.forward = functools.partial(model.forward)  # as other libraries do
    assert type(sl.unfuse_head(model)(tokens)) is torch.Tensor
    with pytest.raises(ValueError, match="cannot fuse"):
        sl.fuse_head(model, strict=True)(tokens)


def recording(graphs):
    return lambda graph, _: graphs.append(graph) or graph.forward


@pytest.mark.parametrize("kind", ["labels", "loss_fn", "lora", "token_loss"])
def test_a_compiled_model_stays_fused(kind):
    model = Model(loss=FUSED["token_loss" if kind == "token_loss" else "capped"])
    if kind == "lora":
        model.lm_head = Lora(model.lm_head)
    torch.compiler.reset()
    graphs, twin = [], copy.deepcopy(model)
    backend = recording(graphs)
    compiled = torch.compile(sl.fuse_head(model, strict=True), backend=backend)
    for step in range(3):
        tokens, labels = (x.roll(step, 0) for x in batch())
        loss, gradients = expected(twin, tokens, labels)
        if kind == "loss_fn":
            torch.compile(twin, backend=backend)(tokens)  # whose graph must not serve the other
            actual = compiled(tokens, loss_fn=functools.partial(model.loss, y=labels))
        else:
            actual = compiled(tokens, labels)
        model.zero_grad()
        actual.backward()
        assert_near(actual, loss, 1e-5)
        assert_gradients(model, gradients)
    assert len(graphs) == 1 + (kind == "loss_fn")
    assert sum(node.target is F.linear or "linear" in node.name for node in graphs[-1].graph.nodes)
    assert "forward" not in vars(model.lm_head)


def test_compiling_the_whole_model_to_one_graph_is_exact_and_warns():
    torch.compiler.reset()
    model, (tokens, labels) = Model(), batch()
    _, gradients = expected(model, tokens, labels)
    compiled = torch.compile(sl.fuse_head(model), backend="aot_eager", fullgraph=True)
    with pytest.warns(UserWarning, match="runs the whole model"):
        compiled(tokens, labels).backward()
    assert_gradients(model, gradients)


def test_compiled_blocks_leave_the_head_fused():
    model, (tokens, labels) = Model(), batch()
    _, gradients = expected(model, tokens, labels)
    model.block.compile(backend="aot_eager")
    sl.fuse_head(model, strict=True)(tokens, labels).backward()
    assert_gradients(model, gradients)


def test_bad_arguments_change_nothing():
    model = Model()
    with pytest.raises(ValueError, match="no such module; its last linear layer is 'lm_head'"):
        sl.fuse_head(model, "output")
    with pytest.raises(TypeError, match="the name of its head"):
        sl.fuse_head(model, model.lm_head)
    with pytest.raises(ValueError, match="workspace_bytes"):
        sl.fuse_head(model, workspace_bytes=0)
    assert "forward" not in vars(model)
