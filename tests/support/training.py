"""A short training run in each kind of loop, and the same in float64 on one process."""

import copy
import functools
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import shardloss as sl
from tests.support.launching import a_trainer, an_accelerator
from tests.support.ranks import mesh
from tests.support.reference import assert_near, whole

CLASSES, LENGTH, CLIP = 7, 5, 0.2
TEACHER = torch.linspace(-1, 1, CLASSES)


class Run(NamedTuple):
    loop: str  # "plain", "accelerate", "lightning" or "pipeline"
    mean: str  # "global", "deferred" or, in Lightning, "callback"
    wrapper: str | None = "ddp"  # or "fsdp"
    ranks: int = 4  # with other tokens. The rest of the world are copies or stages.
    window: int = 2  # micro-batches in a full step
    batches: int = 3  # on each rank, in all
    terms: tuple[str, ...] = ()  # of `TERMS`
    clip: bool = False
    fp16: bool = False
    slip: str | None = None  # one of `SLIPS`
    seed: int = 0
    loss_scale: float = 2.0**16

    def windows(self):
        return [
            range(self.batches)[i : i + self.window] for i in range(0, self.batches, self.window)
        ]


TERMS = ("distillation", "value", "second mean", "penalty", "metric")
SLIPS = (
    "no model",
    "no schedule",
    "divides",
    "multiplies",
    "reuses",
    "mean a batch",
    "clips first",
    "no scaling",
)


def make(run):
    """The model, and ``[batches, ranks, LENGTH]`` tokens and labels, with some rows all ignored."""
    torch.manual_seed(run.seed)
    model = nn.Sequential(nn.Embedding(CLASSES, 4), nn.Sequential(nn.Tanh(), nn.Linear(4, CLASSES)))
    tokens, labels = torch.randint(CLASSES, (2, run.batches, run.ranks, LENGTH))
    labels[torch.arange(LENGTH) >= torch.randint(LENGTH + 1, (*labels.shape[:2], 1))] = -100
    labels[:, -1, 0] = tokens[:, -1, 0]  # so that no step is empty
    return model, tokens, labels


def penalty(head):
    return 0.1 * head.bias.square().sum()


def exact_steps(run):
    """The weights before and after, and each step's loss without a second mean's or a penalty."""
    model, tokens, labels = make(run)
    model, losses = model.double(), []
    before = copy.deepcopy(model)
    for window in run.windows():
        y = labels[list(window)]
        z = model(tokens[list(window)])
        loss = loss_with_stock(run, z, y)
        losses.append(loss.detach())
        loss = loss + (z[..., 1].square().mean() if "second mean" in run.terms else 0)
        loss = loss + (penalty(model[1][1]) if "penalty" in run.terms else 0)
        loss.backward()
        if run.clip:
            nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        torch.optim.SGD(model.parameters(), lr=1).step()
        model.zero_grad()
    return before, model, losses


def loss_with_stock(run, z, y):
    loss, scored = F.cross_entropy(z.flatten(0, -2), y.flatten()), z[y != -100]
    if "distillation" in run.terms:
        teacher = TEACHER.to(z).softmax(0).expand_as(scored)
        loss = loss + F.kl_div(scored.log_softmax(-1), teacher, reduction="batchmean")
    return loss + (scored[:, 0].square().mean() if "value" in run.terms else 0)


class Steps:
    """What a user's loop does with its means. `labels` are this rank's."""

    def __init__(self, run, labels, **given):
        self.run, self.labels, self.losses = run, labels, []
        self.given = {} if run.slip == "no model" else given
        self.means, self.window = None, None

    def begin(self, index):
        """Before each micro-batch."""
        (window,) = (x for x in self.run.windows() if index in x)
        self.window, slip = window, self.run.slip
        if slip == "mean a batch":
            window = [index]
        elif index != window[0] or (slip == "reuses" and self.means):
            return
        targets = [self.labels[i][None] for i in window]
        everything = [torch.ones_like(x) for x in targets]
        counted = [{"targets": targets}, {"targets": None, "token_weight": everything}]
        self.means = [
            sl.GlobalMean(**each, **self.given)
            if self.run.mean == "global"
            else sl.DeferredMean(**self.given)
            for each in counted[: 1 + ("second mean" in self.run.terms)]
        ]

    def loss(self, z, y, head, divided_by):
        """`divided_by` is what the loop divides it by, which matters to the penalty alone."""
        terms, mask, options = self.run.terms, y != -100, {"normalizer": self.means[0]}
        loss = sl.cross_entropy(z, y, class_dim=-1, **options)
        if "distillation" in terms:
            loss = loss + sl.distillation_loss(
                z, TEACHER.expand_as(z), token_weight=mask, **options
            )
        if "value" in terms:
            loss = loss + sl.reduce_tokens(z[..., 0].square(), token_weight=mask, **options)
        if "second mean" in terms:
            loss = loss + sl.reduce_tokens(z[..., 1].square(), normalizer=self.means[1])
        if "penalty" in terms:
            loss = loss + penalty(head) * (divided_by / len(self.window))
        if "metric" in terms:
            with torch.no_grad():
                sl.cross_entropy(z * 2, y, class_dim=-1, **options)
        if self.run.slip == "multiplies":
            return loss * divided_by
        return loss / len(self.window) if self.run.slip == "divides" else loss

    def end(self, parameters, clip):
        """After a step's last backward. Returns with the gradients ready for the optimizer."""
        if self.run.slip == "clips first":
            clip()
        if self.run.mean == "deferred" and self.run.slip != "no scaling":
            for mean in self.means:
                mean.scale_gradients(None if self.given else parameters)
        if self.run.slip != "no scaling":
            self.losses.append(self.means[0].value())
        if self.run.clip and self.run.slip != "clips first":
            clip()


def wrapped(module, wrapper, grid):
    if wrapper == "fsdp":
        return fully_shard(module, mesh=grid)
    settings = {"process_group": grid and grid.get_group(), "find_unused_parameters": True}
    return DistributedDataParallel(module, **settings) if wrapper else module


def step(steps, module):
    steps.end(module.parameters(), lambda: nn.utils.clip_grad_norm_(module.parameters(), CLIP))
    torch.optim.SGD(module.parameters(), lr=1).step()
    module.zero_grad()


def plain(run, model, tokens, labels):
    grid = mesh(run.ranks) if run.wrapper else None
    rank, head = grid.get_local_rank() if grid else 0, model[1][1]
    trained = wrapped(model, run.wrapper, grid)
    steps = Steps(run, labels[:, rank], model=trained)
    for window in run.windows():
        for i in window:
            steps.begin(i)
            steps.loss(trained(tokens[i, rank][None]), labels[i, rank][None], head, 1).backward()
        step(steps, trained)
    return dict(model.named_parameters()), steps.losses


def pipeline(run, model, tokens, labels):
    """Two stages, on two data ranks or as two copies."""
    grid = mesh(2, 2, names=("data", "stages"))
    rank, index = grid["data"].get_local_rank() % run.ranks, grid["stages"].get_local_rank()
    part = wrapped(model[index], run.wrapper, grid["data"])
    stage = pipelining.PipelineStage(part, index, 2, "cpu", group=grid["stages"].get_group())
    loss_of = lambda z, y: steps.loss(z, y, model[1][1], run.window)  # noqa: E731
    schedule = pipelining.ScheduleGPipe(stage, run.window, loss_of)
    given = {"model": part} if run.slip == "no schedule" else {"schedule": schedule}
    steps = Steps(run, labels[:, rank], **given)
    for window in map(list, run.windows()):
        steps.begin(window[0])
        inputs = [] if index else [tokens[window, rank]]
        schedule.step(*inputs, target=labels[window, rank], return_outputs=False)
        step(steps, part)
    return dict(model[index].named_parameters(prefix=str(index))), steps.losses


def accelerated(run, model, tokens, labels):
    options = {"gradient_accumulation_steps": run.window}
    with an_accelerator(run.wrapper, run.fp16, run.loss_scale, **options) as accelerator:
        rows = list(zip(tokens.flatten(0, 1), labels.flatten(0, 1), strict=True))
        loader, head = torch.utils.data.DataLoader(rows), model[1][1]
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        trained, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        steps = Steps(run, labels[:, accelerator.process_index], model=trained)
        for i, (x, y) in enumerate(loader):
            steps.begin(i)
            with accelerator.accumulate(trained):
                accelerator.backward(steps.loss(trained(x), y, head, run.window))
                if accelerator.sync_gradients:
                    clip = functools.partial(
                        accelerator.clip_grad_norm_, trained.parameters(), CLIP
                    )
                    steps.end(trained.parameters(), clip)
                optimizer.step()
                optimizer.zero_grad()
    return dict(model.named_parameters()), steps.losses


def lightning(run, model, tokens, labels):
    from lightning import pytorch as pl

    from shardloss.integrations.lightning import ExactMean

    class Module(pl.LightningModule):
        def configure_model(self):
            self.model = model
            if run.wrapper == "fsdp":
                fully_shard(model, mesh=self.device_mesh["data_parallel"])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1)

        def training_step(self, batch, index):
            x, y = batch
            if run.mean == "callback":
                loss = loss_with_stock(run, model(x), y)
                return loss + penalty(model[1][1]) if "penalty" in run.terms else loss
            steps.begin(index)
            return steps.loss(model(x), y, model[1][1], run.window)

        def on_before_optimizer_step(self, optimizer):
            if run.mean != "callback":
                steps.end(
                    self.parameters(), lambda: nn.utils.clip_grad_norm_(self.parameters(), CLIP)
                )
            elif "penalty" not in run.terms:
                steps.losses.append(self.trainer.callback_metrics["step_loss"])

    rank, module = dist.get_rank() if dist.is_initialized() else 0, Module()
    steps, options = Steps(run, labels[:, rank], model=module), {}
    if run.mean == "callback":
        options = {"callbacks": [ExactMean()], "gradient_clip_val": CLIP * run.clip}
    trainer = a_trainer(
        run.wrapper, run.fp16, run.loss_scale, accumulate_grad_batches=run.window, **options
    )
    rows = list(zip(tokens[:, rank], labels[:, rank], strict=True))
    trainer.fit(module, torch.utils.data.DataLoader(rows))
    return dict(model.named_parameters()), steps.losses


LOOPS = {"plain": plain, "pipeline": pipeline, "accelerate": accelerated, "lightning": lightning}


def assert_trained(before, after, parameters, tolerance=2e-5):
    """The `parameters`, by name, have moved as the exact ones did."""
    before, after = dict(before.named_parameters()), dict(after.named_parameters())
    for name, parameter in parameters.items():
        moved = whole(parameter).detach().double() - before[name]
        assert_near(moved, after[name] - before[name], tolerance, floor=0.02)


def check_run(run):
    parameters, losses = LOOPS[run.loop](run, *make(run))
    before, after, exact_losses = exact_steps(run)
    tolerance = 2**-8 if run.fp16 else 2e-5
    assert_trained(before, after, parameters, tolerance)
    for loss, exact in zip(losses, exact_losses, strict=bool(losses)):
        assert_near(loss, exact, tolerance)
