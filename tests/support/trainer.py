"""One step of a transformers Trainer, and its evaluation."""

import contextlib
import tempfile
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from shardloss.integrations.transformers import Trainer
from tests.support.devices import current_device, sized
from tests.support.launching import launched, taking_the_cpu_for_a_gpu
from tests.support.pretrained import CLASSES
from tests.support.reference import whole

ROWS, LENGTH = 24, 8
needs_version_5 = pytest.mark.skipif(transformers.__version__ < "5", reason="needs transformers 5")


def rows(labels):
    """With unequal numbers of labels. Rank 0's first micro-batch has none."""
    tokens = torch.randint(3, CLASSES, (ROWS, LENGTH))
    labels = tokens.clone() if labels is None else labels
    if not labels.is_floating_point():
        labels[torch.rand(labels.shape) < sized(0.3, 0.7)] = -100
        labels[:2] = -100
    return tokens, labels


def next_token(logits, labels, **options):
    return F.cross_entropy(logits[:, :-1].mT, labels[:, 1:], **options)


def per_token(logits, labels, **options):
    return F.cross_entropy(logits.mT, labels, **options)


def examples(tokens, labels):
    """`labels` may be a dict of fields."""
    fields = {"input_ids": tokens, **(labels if isinstance(labels, dict) else {"labels": labels})}
    fields = {key: x for key, x in fields.items() if x is not None}
    return [dict(zip(fields, row, strict=True)) for row in zip(*fields.values(), strict=True)]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return iter(self.data)


class Gradients(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **_):
        with FullyShardedDataParallel.summon_full_params(model, with_grads=True):
            self.copy(model)

    def copy(self, model):
        self.model = torch.nn.ParameterList(torch.empty(p.shape) for p in model.parameters())
        for copied, parameter in zip(self.model, model.parameters(), strict=True):
            if parameter.grad is not None:
                copied.grad = whole(parameter.grad).to("cpu", copy=True)


@contextlib.contextmanager
def arguments(cls=transformers.TrainingArguments, **settings):
    """For steps that change no weight, on examples in their order."""
    usual = {
        "use_cpu": current_device() == "cpu",
        "ddp_backend": str(dist.get_backend()) if dist.is_initialized() else None,
        "max_steps": 1,
        "learning_rate": 0,
        "max_grad_norm": 0,
        "remove_unused_columns": False,
        "logging_steps": 1,
        "logging_nan_inf_filter": False,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }

    def in_order(trainer, data=None):
        return torch.utils.data.SequentialSampler(trainer.train_dataset)

    ordered = mock.patch.object(transformers.Trainer, "_get_train_sampler", in_order)
    with launched(), ordered, tempfile.TemporaryDirectory() as folder:
        yield cls(folder, **usual | settings)


def train(
    model,
    tokens,
    labels,
    label_smoothing_factor=0.0,
    bf16=False,
    fsdp=False,
    cls=Trainer,
    settings=(),
    parts=3,
    as_data_set=list,
    predicts=True,
    **options,
):
    """One step of `parts` micro-batches a rank, and an evaluation in as many batches."""
    size = ROWS // (dist.get_world_size() if dist.is_initialized() else 1) // parts
    data = as_data_set(examples(tokens, labels))
    usual = {
        "fsdp": bool(fsdp) or "",
        "fsdp_config": {"version": 1, "sync_module_states": False} if fsdp == "1" else None,
        "per_device_train_batch_size": size,
        "per_device_eval_batch_size": size,
        "gradient_accumulation_steps": parts,
        "label_names": list(labels) if isinstance(labels, dict) else ["labels"],
        "label_smoothing_factor": label_smoothing_factor,
    }
    with arguments(bf16=bf16, **usual | dict(settings)) as args, contextlib.ExitStack() as stack:
        if fsdp and current_device() == "cpu":
            stack.enter_context(taking_the_cpu_for_a_gpu())
        trainer = cls(model, args, train_dataset=data, callbacks=[seen := Gradients()], **options)
        if fsdp:  # accelerate shards no model without its optimizer, so training must come first
            reported, predicted = trainer.train().training_loss, trainer.predict(data)
        else:
            predicted, reported = predicts and trainer.predict(data), trainer.train().training_loss
    assert {p.device.type for p in model.parameters()} == {current_device()}
    assert any(isinstance(p, DTensor) for p in model.parameters()) == (fsdp is True)
    return reported, seen.model, predicted


def evaluate(
    model, tokens, labels, size, cls=Trainer, metrics=None, settings=(), as_data_set=list, **options
):
    smoothing = {"label_smoothing_factor": options.pop("label_smoothing_factor", 0)}
    with arguments(per_device_eval_batch_size=size, **smoothing | dict(settings)) as args:
        trainer = cls(model, args, compute_metrics=metrics, **options)
        data = as_data_set(examples(tokens, labels))
        return trainer.evaluate(data, metric_key_prefix="held")["held_loss"]
