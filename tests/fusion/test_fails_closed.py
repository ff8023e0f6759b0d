"""Whatever is done to a fused head's logits is exact, or raises."""

import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils import checkpoint

import shardloss as sl
from tests.support.devices import half_operands
from tests.support.models import CLASSES, Model, assert_gradients, batch, expected, stock_loss
from tests.support.reference import assert_near

pytestmark = pytest.mark.filterwarnings("ignore:shardloss cannot fuse")


class Doubling(torch.autograd.Function):
    """With a backward that is not its derivative, so that skipping it shows."""

    @staticmethod
    def forward(ctx, x, in_place):
        if in_place:
            ctx.mark_dirty(x)
            x.mul_(2)
        return x if in_place else x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 3, None


def bias(z):
    return torch.linspace(-1, 1, CLASSES, dtype=z.dtype)


def then_changed(operation, change):
    def step(z, y):
        operand = bias(z)
        result = operation(z, operand)
        change(operand)
        return result

    return step


def under(mode, operation):
    def step(z, y):
        with mode():
            operation(z)
        return z

    return step


def beside(operation):
    return lambda z, y: (operation(z), z)[1]


def mul(z, factor):
    """Not torch's, but it has that name."""
    if torch.overrides.has_torch_function((z,)):
        return torch.overrides.handle_torch_function(mul, (z,), z, factor)
    return z.sin() * factor


@functools.cache
def compiled_z_loss():
    return torch.compile(lambda z: z.logsumexp(-1).square().sum(), backend="aot_eager")


# Each takes the logits and the labels. A step gives new logits, and a term adds to the loss.
STEPS = {
    "scale": lambda z, y: z * -0.7,
    "tensor scale": lambda z, y: z / torch.tensor(-1.5, dtype=z.dtype),
    "cap": lambda z, y: z.tanh() * 2,
    "bias": lambda z, y: z + bias(z),
    "view": lambda z, y: z.view(z.shape),
    "transposed twice": lambda z, y: z.mT.mT,
    "keyword operand": then_changed(lambda z, b: z.add(other=b), torch.Tensor.zero_),
    "operand's data": then_changed(torch.add, lambda b: b.data.mul_(2)),
    "metric in inference mode": under(torch.inference_mode, lambda z: z.argmax(-1)),
    "view in inference mode": under(torch.inference_mode, lambda z: z[:, 1:].sum()),
    "metric without grad": under(torch.no_grad, lambda z: (z * 2).amax()),
    "written": lambda z, y: z.mul_(0.5),
    "written through a view": beside(lambda z: z[..., :3].add_(1)),
    "written without grad": under(torch.no_grad, lambda z: z.add_(bias(z))),
    "custom function": lambda z, y: Doubling.apply(z, False),
    # torch crashes on a hook for a view that was written to, unless its node is renewed first.
    "hook": beside(lambda z: (z.grad_fn and z.sum(), z.register_hook(lambda g: g * 2))),
    "hook on its node": beside(lambda z: z.grad_fn.register_prehook(lambda g: (g[0] * 2,))),
    "as_subclass": lambda z, y: z.as_subclass(torch.Tensor),
    "another's mul": lambda z, y: mul(z, 2.0),
}
MAY_RAISE = {
    "marked dirty": lambda z, y: Doubling.apply(z, True),
    "written through a subclass": beside(lambda z: z.as_subclass(torch.Tensor).mul_(2)),
}
TERMS = {
    "cross entropy": stock_loss,
    "statistics": lambda z, y: sl.token_stats(z, y, entropy=True).entropy.sum(),
    "vmap": lambda z, y: torch.vmap(functools.partial(F.cross_entropy, reduction="sum"))(
        z, y
    ).sum(),
    "closed over by vmap": lambda z, y: torch.vmap(lambda t: (z * t).sum())(bias(z)[:2]).sum(),
    "compiled": lambda z, y: compiled_z_loss()(z),
}
REFUSABLE = {*MAY_RAISE, "hook", "hook on its node", "custom function", "as_subclass", "vmap"}


def check(names):
    def program(z, labels):
        total = 0
        for name in names if names and names[-1] in TERMS else (*names, "cross entropy"):
            if name in TERMS:
                total = total + TERMS[name](z, labels)
            else:
                z = (STEPS | MAY_RAISE)[name](z, labels)
        return total

    model, data = Model(bias=True, loss=program).double(), batch(3, 2)
    try:
        loss, gradients = expected(model, *data)
    except RuntimeError:  # such as a write to what an earlier step has saved
        return False
    found = sl.fuse_head(model)(*data)
    found.backward()
    assert_near(found, loss, 1e-10)
    assert_gradients(model, gradients, 1e-10)
    return True


@pytest.mark.parametrize("name", STEPS | TERMS)
def test_each_alone_is_exact(name):
    assert check([name])


@pytest.mark.parametrize("name", MAY_RAISE)
def test_a_write_that_autograd_records_elsewhere_raises(name):
    with pytest.raises(RuntimeError, match="its backward would be skipped"):
        check([name])


@settings(max_examples=400)
@given(st.lists(st.sampled_from([*STEPS, *MAY_RAISE, *TERMS, *["cross entropy"] * 4]), max_size=5))
def test_random_programs(names):
    try:
        check(names)
    except RuntimeError as error:
        if not any(words in str(error) for words in ("a fused head", "a fused loss")):
            raise
        assert REFUSABLE & {*names}


def test_an_index_that_is_changed_before_the_loss():
    def loss(z, y):
        picked = z[mask := y != -100, :]
        mask.logical_not_()
        return F.cross_entropy(picked, y[~mask], reduction="sum")

    model, data = Model(), batch()
    _, gradients = expected(model, *data)
    model.loss = loss
    sl.fuse_head(model, strict=True)(*data).backward()
    assert_gradients(model, gradients)


def test_a_metric_in_inference_mode_between_two_losses():
    assert check(["cross entropy", "metric in inference mode", "cross entropy"])


@pytest.mark.parametrize(
    "call",
    [
        lambda z, loss: z.grad_fn.register_hook(print),
        lambda z, loss: torch.autograd.grad(loss, z, allow_unused=True),
        lambda z, loss: loss.backward(inputs=[z]),
    ],
)
def test_asking_for_the_logits_gradient_after_a_fused_loss_raises(call):
    with pytest.raises(RuntimeError, match="would miss the gradient"):
        sl.fuse_head(Model(loss=lambda z, y: call(z, stock_loss(z, y))))(*batch())


def test_a_compiled_loss_on_the_returned_logits_raises():
    tokens, labels = batch()
    loss, z = sl.fuse_head(Model())(tokens, loss_fn=lambda z: (stock_loss(z, labels), z))
    with pytest.raises(RuntimeError, match="after its model's forward returned"):
        (loss + compiled_z_loss()(z)).backward()


class Head(nn.Module):
    def __init__(self, change, dtype):
        super().__init__()
        self.lm_head, self.change = nn.Linear(4, 7).to(dtype), change
        self.scale = nn.Parameter(torch.tensor(0.7))

    def forward(self, hidden, loss):
        z = self.lm_head(hidden.to(self.lm_head.weight.dtype))
        return loss(self.change(z if z.dtype == torch.float64 else z.float(), self.scale))


MASK, OFFSET = torch.tensor([0, 0, -1e9, 0, 0, -1e9, 0]), 1000 + torch.linspace(0, 3, 7)
TARGET = torch.tensor([0, 1, 3, 4, 6, -100])
IN_FLOAT32 = {
    "a large scale": (lambda z, t: z / 0.01, 200),
    "a negative one": (lambda z, t: z * -1.3, 1),
    "a large bias": (lambda z, t: z + OFFSET.to(z.dtype), 1),
    "a scale and then a bias": (lambda z, t: z * 0.3 + OFFSET.to(z.dtype), 1),
    "a mask and a learned scale": (lambda z, t: (z + MASK.to(z.dtype)) / t, 1),
    "a learned scale and then a mask": (lambda z, t: z * -t + MASK.to(z.dtype), 1),
    "a cap": (lambda z, t: (z / 0.01).tanh() * 3, 0.01),
}
LOSSES = {
    "cross entropy": lambda z: F.cross_entropy(z, TARGET),
    "capped": lambda z: sl.cross_entropy(z, TARGET, softcap=2000.0, temperature=2.0),
    "support": lambda z: sl.token_stats(z, TARGET, support=TARGET[:2].expand(6, 2)).logprob.sum(),
    "entropy": lambda z: sl.token_stats(z, entropy=True).entropy.sum(),
    "distillation": lambda z: sl.distillation_loss(z, MASK.expand(6, 7).to(z.dtype)),
}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("change", IN_FLOAT32)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_what_follows_a_cast_is_applied_in_float32(dtype, change, loss):
    fuses = (change, loss) != ("a cap", "capped")
    model = Head(IN_FLOAT32[change][0], dtype)
    hidden = (torch.randn(6, 4) * IN_FLOAT32[change][1]).to(dtype)
    exact, gradients = expected(model, hidden, LOSSES[loss])
    with half_operands():
        found = sl.fuse_head(model, strict=fuses)(hidden, LOSSES[loss])
        found.backward()
    assert_near(
        found, exact, 1e-4 if fuses else 2**-8, floor=1
    )  # a float32 logit near 1000 is only so precise
    for parameter, gradient in zip(model.parameters(), gradients.values(), strict=True):
        if gradient is not None:
            assert_near(parameter.grad, gradient, 2**-7, floor=0.1)


@pytest.mark.parametrize("name", ["a large scale", "a mask and a learned scale"])
def test_and_the_matmuls_stay_in_half_precision(name):
    model, seen = sl.fuse_head(Head(IN_FLOAT32[name][0], torch.float16)), []
    run = sl.linear.opening._source

    def spy(layer, *others):
        seen.append(layer.weight.dtype)
        return run(layer, *others)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sl.linear.opening, "_source", spy)
        model(torch.randn(6, 4), LOSSES["cross entropy"])
    assert seen == [torch.float16]


def matmuls(context, op, *args, **kwargs):
    return op.overloadpacket.__name__ in ("mm", "addmm")


@pytest.mark.parametrize("mutable", [False, True])
@pytest.mark.parametrize("policy", [matmuls, lambda *_, **__: True], ids=["matmuls", "all"])
@pytest.mark.parametrize("reduction", ["sum", "none"])
@pytest.mark.parametrize("fused", ["fuse_head", "LinearLogits"])
def test_selective_checkpointing(fused, reduction, policy, mutable):
    def loss(z, y):
        return sl.cross_entropy(z, y, class_dim=-1, reduction=reduction).sum().square()

    model, (tokens, labels) = Model(bias=True, loss=loss), batch()
    _, gradients = expected(model, tokens, labels)

    def direct(tokens, labels):
        hidden, head = model.norm(model.block(model.embed(tokens))), model.lm_head
        return loss(sl.LinearLogits(hidden, head.weight, head.bias, workspace_bytes=2000), labels)

    run = sl.fuse_head(model, strict=True, workspace_bytes=2000) if fused == "fuse_head" else direct
    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, policy, mutable)
    checkpoint.checkpoint(run, tokens, labels, use_reentrant=False, context_fn=contexts).backward()
    assert_gradients(model, gradients)
