"""Step means under `torch.distributed.pipelining`, from the first step on."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import shardloss as sl
from tests.support import fsdp1
from tests.support.models import CLASSES, FEATURES, assert_gradients, stock_loss
from tests.support.ranks import mesh
from tests.support.reference import assert_near
from tests.support.steps import follow_manual, unequal_batch
from tests.support.traffic import Largest

COUNTS = [6, 0, 1, 6, 0, 0, 2, 5]
STAGES_A_RANK = {"GPipe": 1, "1F1B": 1, "Interleaved1F1B": 2, "ZBVZeroBubble": 2}


class Stage(nn.Module):
    """The last one returns its loss if it is given labels."""

    def __init__(self, index, count):
        super().__init__()
        self.body = nn.Linear(FEATURES, FEATURES) if index else nn.Embedding(CLASSES, FEATURES)
        self.lm_head = nn.Linear(FEATURES, CLASSES) if index == count - 1 else None

    def forward(self, x, labels=None):
        x = self.body(x).tanh()
        if self.lm_head is None:
            return x
        return self.lm_head(x) if labels is None else self.loss_of(self.lm_head(x), labels)


class Pipeline:
    """Two ranks deep, on two data ranks. Without a `wrap`, both copies take the same batch."""

    def __init__(self, kind, wrap=None, micro_batches=4, fused=False, **options):
        grid = mesh(2, 2, names=("data", "stages"))
        self.data, rank, count = grid["data"], grid["stages"].get_local_rank(), STAGES_A_RANK[kind]
        self.whole = nn.Sequential(*[Stage(i, 2 * count) for i in range(2 * count)])
        self.indices = [rank, 3 - rank if kind == "ZBVZeroBubble" else rank + 2][:count]
        self.parts = [copy.deepcopy(self.whole[i]) for i in self.indices]
        self.wrap, self.micro_batches, self.fused = wrap, micro_batches, fused
        stages, group = [], grid["stages"].get_group()
        for index, part in zip(self.indices, self.parts, strict=True):
            if fused and part.lm_head is not None:
                sl.fuse_head(part, strict=True, workspace_bytes=400).loss_of = self.loss_of
            if wrap == "ddp":
                # Otherwise torch's trial run of the stage breaks DDP's rebuilding of its buckets.
                settings = {"process_group": self.data.get_group(), "find_unused_parameters": True}
                part = DistributedDataParallel(part, **settings)
            elif wrap == "fsdp1":
                part = fsdp1.wrap(part, process_group=self.data.get_group())
            elif wrap == "fsdp":
                part = fully_shard(part, mesh=self.data)
            stages.append(pipelining.PipelineStage(part, index, 2 * count, "cpu", group=group))
        loss_fn = (lambda loss, _: loss) if fused else lambda *x: self.loss_of(*x)
        self.schedule = getattr(pipelining, f"Schedule{kind}")(
            stages if count > 1 else stages[0], micro_batches, loss_fn, **options
        )
        self.arguments = {"schedule": self.schedule}
        if wrap is None:  # the two copies share nothing
            self.arguments |= {"group": mesh(4, 1).get_group(1), "grad_reduction": "sum"}

    def loss_of(self, logits, labels):
        return sl.cross_entropy(logits, labels, class_dim=-1, normalizer=self.mean)

    def draw(self):
        """This rank's batch. It keeps the exact results."""
        tokens, labels = unequal_batch(COUNTS[: self.micro_batches * (2 if self.wrap else 1)])
        self.exact = copy.deepcopy(self.whole).double()
        self.loss = stock_loss(self.exact(tokens), labels) / (labels != -100).sum()
        self.loss.backward()
        for part in self.parts:
            part.zero_grad()
        rank = self.data.get_local_rank()
        return [x.chunk(2)[rank] if self.wrap else x for x in (tokens, labels)]

    def run(self, tokens, labels, method="step"):
        keywords = {"labels": labels} if self.fused else {}
        inputs = [tokens] if 0 in self.indices else []
        getattr(self.schedule, method)(*inputs, target=labels, return_outputs=False, **keywords)

    def check_step(self, deferred):
        tokens, labels = self.draw()
        kind = sl.DeferredMean if deferred else functools.partial(sl.GlobalMean, labels)
        self.mean = kind(**self.arguments)
        self.run(tokens, labels)
        if deferred:
            self.mean.scale_gradients()
        self.check(self.mean)

    def check(self, mean):
        assert_near(mean.value(), self.loss)
        for index, part in zip(self.indices, self.parts, strict=True):
            assert_gradients(part, {k: p.grad for k, p in self.exact[index].named_parameters()})


@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.parametrize("wrap", [None, "fsdp"])
@pytest.mark.parametrize("kind", STAGES_A_RANK)
def test_every_stage_and_step(ranks, kind, wrap, deferred):
    if kind == "ZBVZeroBubble" and torch.__version__ < "2.12":
        pytest.skip("this torch has a rank send to itself, which gloo cannot do")

    def run():
        pipeline = Pipeline(kind, wrap)
        for _ in range(2):
            pipeline.check_step(deferred)

    ranks.run(run)


@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"micro_batches": 1},
        {"scale_grads": False},
        {"wrap": "ddp"},
        {"fused": True},
        {"fused": True, "wrap": "fsdp"},
    ],
    ids=str,
)
def test_other_settings(ranks, options, deferred):
    def run():
        pipeline = Pipeline("GPipe", **options)
        for _ in range(2):
            pipeline.check_step(deferred)

    ranks.run(run)


def test_a_pipeline_that_spans_the_world_needs_no_other_argument(ranks):
    def run():
        whole, rank = nn.Sequential(*[Stage(i, 4) for i in range(4)]), dist.get_rank()
        tokens, labels = unequal_batch(COUNTS[:4])
        exact = copy.deepcopy(whole).double()
        (loss := stock_loss(exact(tokens), labels) / 13).backward()
        names = {"inputs": [] if rank else [tokens], "targets": labels}
        names |= {"stage": pipelining.PipelineStage(whole[rank], rank, 4, "cpu")}
        names = follow_manual("Pipelining", [], Schedule1F1B=pipelining.Schedule1F1B, **names)
        assert_near(names["mean"].value(), loss)
        assert_gradients(whole[rank], {k: p.grad for k, p in exact[rank].named_parameters()})

    ranks.run(run)


def test_a_fused_last_stage_holds_no_logits(ranks):
    def run():
        pipeline = Pipeline("1F1B", fused=True)
        tokens, labels = unequal_batch([50, 0, 1, 50], length=50)
        pipeline.mean = sl.GlobalMean(labels, **pipeline.arguments)
        with Largest() as largest:
            pipeline.run(tokens, labels)
        assert 0 < largest.elements < 50 * CLASSES / 2

    ranks.run(run)


def test_evaluation_between_steps(ranks):
    def run():
        pipeline = Pipeline("1F1B")
        for _ in range(2):
            pipeline.check_step(deferred=False)
            tokens, labels = pipeline.draw()
            pipeline.mean = sl.GlobalMean(labels, **pipeline.arguments)
            with torch.no_grad():
                pipeline.run(tokens, labels, "eval")
            assert_near(pipeline.mean.value(), pipeline.loss)

    ranks.run(run)


def test_accumulating_over_two_runs_of_the_schedule(ranks):
    def run():
        pipeline = Pipeline("GPipe", micro_batches=2, scale_grads=False)
        pipeline.micro_batches = 4
        tokens, labels = pipeline.draw()
        pipeline.mean = sl.GlobalMean(labels, **pipeline.arguments)
        for half in zip(tokens.chunk(2), labels.chunk(2), strict=True):
            pipeline.run(*half)
        pipeline.check(pipeline.mean)

        # One stage alone, so that no other waits for the one that raises.
        alone = pipelining.PipelineStage(Stage(0, 1), 0, 1, "cpu", group=mesh(4, 1).get_group(1))
        schedule = pipelining.ScheduleGPipe(alone, 2, pipeline.loss_of)
        pipeline.mean = sl.DeferredMean(**pipeline.arguments | {"schedule": schedule})
        schedule.step(tokens, target=labels)
        with pytest.raises(RuntimeError, match="build it with scale_grads=False"):
            schedule.step(tokens, target=labels)

    ranks.run(run)


def test_a_wrapper_that_would_miss_gradients_is_refused(ranks):
    def run():
        for kind, wrap in (("ZBVZeroBubble", "ddp"), ("1F1B", "fsdp1")):
            with pytest.raises(ValueError, match="leaves gradients unreduced"):
                sl.DeferredMean(schedule=Pipeline(kind, wrap).schedule)
        sl.DeferredMean(schedule=Pipeline("Interleaved1F1B", "ddp").schedule)

    ranks.run(run)


def test_what_cannot_be_known_raises(ranks):
    def run():
        pipeline = Pipeline("GPipe", "fsdp")
        tokens, labels = pipeline.draw()
        with pytest.raises(ValueError, match="group= with grad_reduction="):
            sl.GlobalMean(labels, schedule=Pipeline("GPipe").schedule)  # which has no wrapper
        with pytest.raises(TypeError, match=r"schedule of torch\.distributed\.pipelining"):
            sl.DeferredMean(schedule="1F1B")
        pipeline.mean = sl.DeferredMean(model=pipeline.parts)
        pipeline.run(tokens, labels)
        with pytest.raises(ValueError, match="schedule= for a pipeline"):
            pipeline.mean.scale_gradients()

    ranks.run(run)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("wrap", [None, "fsdp"])
def test_a_global_mean_that_was_not_given_its_schedule(ranks, wrap, compiled):
    def run():
        pipeline = Pipeline("1F1B", wrap)
        if compiled:
            pipeline.loss_of = torch.compile(pipeline.loss_of, backend="aot_eager", fullgraph=True)
        pipeline.arguments = {"model": pipeline.parts} if wrap else {}
        pipeline.check_step(deferred=False)

    ranks.run(run)
