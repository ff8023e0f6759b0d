"""Whatever backward reads has been copied or is checked for changes, and backward frees it."""

import contextlib
import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.multiprocessing.reductions import StorageWeakRef

import shardloss as sl
from tests.support.placing import distribute
from tests.support.ranks import mesh
from tests.support.reference import whole

SHAPES = {
    **dict.fromkeys(("logits", "teacher", "probs"), (4, 6)),
    **dict.fromkeys(("hidden", "teacher_hidden"), (4, 3)),
    **dict.fromkeys(("weight", "teacher_weight"), (6, 3)),
    **dict.fromkeys(("bias", "class_weight"), (6,)),
    **dict.fromkeys(("mask", "extra"), (4,)),
    "scalar": (),
}
CLASS_DIMS = {"logits": 1, "teacher": 1, "probs": 1, "weight": 0, "teacher_weight": 0, "bias": 0}
L = sl.LinearLogits

# The first argument of each gets the gradient.
LOSSES = {
    "indices": lambda logits, target, class_weight, mask, extra, scalar: sl.cross_entropy(
        logits,
        target,
        class_weight,
        label_smoothing=0.1,
        token_weight=mask,
        temperature=extra,
        normalizer=scalar,
    ),
    "probabilities": lambda logits, probs, class_weight, scalar: sl.cross_entropy(
        logits, probs, class_weight, temperature=scalar
    ),
    "teacher": lambda logits, teacher: sl.distillation_loss(logits, teacher),
    "fused teacher": lambda logits, teacher_hidden, teacher_weight: sl.distillation_loss(
        logits, L(teacher_hidden, teacher_weight)
    ),
    "fused student": lambda hidden, weight, teacher: sl.distillation_loss(
        L(hidden, weight), teacher, reduction="none"
    ),
    "fused mean": lambda weight, hidden, bias, target: sl.cross_entropy(
        L(hidden, weight, bias), target
    ),
    "fused per token": lambda weight, hidden, bias, target: sl.cross_entropy(
        L(hidden, weight, bias), target, reduction="none"
    ),
    "frozen head": lambda hidden, weight, bias, target: (
        sl.token_stats(L(hidden, weight, bias), target, entropy=True).entropy
    ),
    "support": lambda hidden, weight, bias, target, support: (
        sl.token_stats(L(hidden, weight, bias), target, support=support).logprob
    ),
    "token_loss": lambda logits, target, extra: sl.token_loss(
        logits, target, lambda stats, x: stats.logprob * x, extra
    ),
    "sequences": lambda logits, probs: sl.reduce_sequences(logits, token_weight=probs),
}


def arguments_of(loss):
    return loss.__code__.co_varnames[: loss.__code__.co_argcount]


def gradient(loss, name, kind, overwrite):
    """With the argument `name` of this `kind`. Also whether backward has let go of it."""
    torch.manual_seed(0)
    drawn = {key: torch.rand(shape) + 0.5 for key, shape in SHAPES.items()}
    drawn |= {"target": torch.arange(4), "support": torch.tensor([[1, 4]] * 4)}
    call = {key: drawn.pop(key) for key in arguments_of(loss)}
    if kind == "dtensor":
        placed = {key: Shard(CLASS_DIMS[key]) if key in CLASS_DIMS else Replicate() for key in call}
        call = {key: distribute(x, mesh(2), [placed[key]]) for key, x in call.items()}
    leaf = next(iter(call.values())).requires_grad_()
    call = {key: x.clone() for key, x in call.items()}
    mode = torch.inference_mode if kind == "inference" else contextlib.nullcontext
    with mode():
        call[name] = call[name].clone()
    result = loss(**call).sum()
    if overwrite:
        with mode(), torch.no_grad():
            call[name].copy_(call[name] * call[name] % 5)
    (found,) = torch.autograd.grad(result, leaf)
    with torch.no_grad():
        local = call[name].to_local() if isinstance(call[name], DTensor) else call[name]
    storage = StorageWeakRef(local.untyped_storage())
    del call, local
    gc.collect()
    return whole(found), storage.expired()


def check_every_argument(loss, kind):
    gc.freeze()  # so that each collection skips what earlier tests have left
    for name in arguments_of(loss)[kind == "inference" :]:
        exact, freed = gradient(loss, name, kind, overwrite=False)
        assert freed, f"the loss keeps {name} alive after backward"
        try:
            found, _ = gradient(loss, name, kind, overwrite=True)
        except RuntimeError as error:
            if kind == "inference" or "modified by an inplace operation" not in str(error):
                raise
        else:
            assert torch.equal(found, exact), f"backward reads {name} as it has become"


@pytest.mark.parametrize("kind", ["plain", "inference"])
@pytest.mark.parametrize("name", LOSSES)
def test_an_argument_that_is_overwritten_before_backward(name, kind):
    check_every_argument(LOSSES[name], kind)


@pytest.mark.parametrize("name", LOSSES)
def test_a_dtensor_that_is_overwritten_before_backward(ranks, name):
    ranks.run(check_every_argument, LOSSES[name], "dtensor")


def test_a_patched_loss_on_a_dtensor_that_is_overwritten(ranks):
    def run():
        with sl.patch():
            check_every_argument(lambda logits, probs: F.mse_loss(logits, probs), "dtensor")

    ranks.run(run)


@pytest.mark.parametrize("local_output", [False, True])
def test_a_tensor_parallel_head_that_is_overwritten(ranks, local_output):
    def run():
        model = nn.Sequential(nn.Linear(3, 6))
        parallelize_module(model, mesh(2), {"0": ColwiseParallel(use_local_output=local_output)})
        vocab = sl.Vocab(6, mesh(2)) if local_output else None
        logprobs = sl.fuse_head(model, "0", strict=True)(
            torch.randn(4, 3),
            loss_fn=lambda z: sl.token_stats(z, torch.arange(4), vocab=vocab).logprob,
        )
        with torch.no_grad():
            model[0].weight.mul_(2)
        with pytest.raises(RuntimeError, match="modified"):
            logprobs.sum().backward()

    ranks.run(run)


def test_a_teacher_from_inference_mode_that_is_used_again():
    student, running, teachers = torch.zeros(1, 2, requires_grad=True), 0, []
    for _ in range(3):
        with torch.inference_mode():
            teacher = torch.tensor([[5.0, 0.0]])
        loss = sl.distillation_loss(student, teacher)
        with torch.inference_mode():
            teacher.copy_(teacher.flip(1))
        (found,) = torch.autograd.grad(loss, student)
        torch.testing.assert_close(found, torch.tensor([[-0.4933, 0.4933]]), rtol=1e-4, atol=0)
        running = running + loss
        teachers.append(StorageWeakRef(teacher.untyped_storage()))
    del teacher
    assert all(each.expired() for each in teachers)
