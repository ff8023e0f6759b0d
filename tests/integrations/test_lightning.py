import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.data import DataLoader, DistributedSampler

import shardloss as sl
from tests.support.launching import a_trainer
from tests.support.reference import assert_near
from tests.support.traffic import Traffic
from tests.support.training import Run, assert_trained, check_run, make

pl = pytest.importorskip("lightning.pytorch")

from shardloss.integrations.lightning import ExactMean  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*(num_workers|LeafSpec|logger).*")
MEANS = pytest.mark.parametrize("mean", ["callback", "global", "deferred"])


@MEANS
@pytest.mark.parametrize("fp16", [False, True])
@pytest.mark.parametrize("window", [1, 4])
def test_one_process(mean, window, fp16):
    check_run(Run("lightning", mean, None, 1, window, 9, clip=True, fp16=fp16))


@MEANS
@pytest.mark.parametrize(("wrapper", "fp16"), [("ddp", False), ("ddp", True), ("fsdp", False)])
def test_several_ranks(ranks, mean, wrapper, fp16):
    run = Run("lightning", mean, wrapper, 4, 4, 6, ("distillation",), clip=True, fp16=fp16)
    ranks.run(check_run, run)


@pytest.mark.parametrize("window", [1, 3])
def test_the_callback_with_further_terms(ranks, window):
    run = Run("lightning", "callback", "ddp", 4, window, 4, ("distillation", "value", "penalty"))
    ranks.run(check_run, run)


@pytest.mark.parametrize("mean", ["global", "deferred"])
def test_a_mean_for_each_batch_raises(mean):
    with pytest.raises(RuntimeError, match="in the middle of an optimizer step"):
        check_run(Run("lightning", mean, None, 1, slip="mean a batch"))


def test_a_deferred_mean_that_is_never_scaled_raises():
    with pytest.raises(ValueError, match=r"call its scale_gradients\(\)"):
        check_run(Run("lightning", "deferred", None, 1, slip="no scaling"))


class Module(pl.LightningModule):
    def __init__(self, model, loss_of):
        super().__init__()
        self.model, self.loss_of = model, loss_of

    def training_step(self, batch):
        return self.loss_of(self.model, *batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


def fit(loss_of, exact_loss_of=None, callback=None, adapt=lambda module: module):
    """One step of batches with 1, 3 and 2 rows, which must move as one on all six does."""
    model, tokens, labels = make(Run("lightning", "callback", ranks=1, batches=6))
    tokens, labels = tokens[:, 0], labels[:, 0]
    before, exact = copy.deepcopy(model).double(), copy.deepcopy(model).double()
    (loss := (exact_loss_of or loss_of)(exact, tokens, labels)).backward()
    torch.optim.SGD(exact.parameters(), lr=1).step()
    trainer = a_trainer(accumulate_grad_batches=3, callbacks=[callback or ExactMean()])
    batches = list(zip(tokens.split([1, 3, 2]), labels.split([1, 3, 2]), strict=True))
    trainer.fit(adapt(Module(model, loss_of)), DataLoader(batches, batch_size=None))
    assert_trained(before, exact, dict(model.named_parameters()))
    assert_near(trainer.callback_metrics["step_loss"], loss, 1e-5)


def stock(model, x, y, **options):
    return F.cross_entropy(model(x).mT, y, **options)


def weights(model):
    return torch.arange(1.0, 8).to(model[0].weight)


def fused(model, x, y):
    sl.fuse_head(model, "1.1", strict=True)
    return model(x, loss_fn=lambda z: F.cross_entropy(z.flatten(0, 1), y.flatten()))


def decay(model):
    return model[0].weight.square().mean()


LOSSES = {
    "class weights": lambda m, x, y: stock(m, x, y, weight=weights(m), label_smoothing=0.1),
    "a term first": lambda m, x, y: decay(m) + 0.5 * stock(m, x, y),
    "stacked terms": lambda m, x, y: torch.stack([decay(m), stock(m, x, y)]).mean(),
    "halved": lambda m, x, y: (stock(m, x, y) + decay(m)).float() / 2,
    "a sum over a count": lambda m, x, y: (
        decay(m) * 0 + stock(m, x, y, reduction="sum") / (y >= 0).sum()
    ),
    "a mask": lambda m, x, y: (m(x)[..., 0].square() * (y >= 0)).sum() / (y >= 0).sum(),
    "selected": lambda m, x, y: m(x)[y >= 0].abs().mean(),
    "mse": lambda m, x, y: F.mse_loss(m(x)[..., 0], x.to(m[0].weight)) + decay(m),
    "margin": lambda m, x, y: F.multi_margin_loss(m(x)[:, 0], x[:, 1]),
    "probabilities": lambda m, x, y: F.cross_entropy(m(x)[:, 0], weights(m).expand(len(x), -1)),
    "ours": lambda m, x, y: decay(m) + sl.cross_entropy(m(x).mT, y, weights(m), z_loss=0.1),
    "reduce_tokens": lambda m, x, y: sl.reduce_tokens(m(x)[..., 0], token_weight=y >= 0),
    "a fused head": fused,
    "the mean of a scalar": lambda m, x, y: stock(m, x, y).mean().sum(),
    "two divisions": lambda m, x, y: m(x).square().sum() / 2 / len(x),
    "dim by dim": lambda m, x, y: m(x).square().mean(0).sum(-1).mean(),
    "two means": lambda m, x, y: stock(m, x, y, reduction="none").mean() / (y >= 0).double().mean(),
    "weights first": lambda m, x, y: decay(m) + m(x)[y >= 0].abs().mean(),
    "a cross entropy by hand": lambda m, x, y: (
        m[1](m[0].weight).mean() + stock(m, x, y, reduction="none").sum() / (y >= 0).sum()
    ),
    "stacked sums": lambda m, x, y: torch.stack([row.sum() for row in m(x)]).sum() / len(x),
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_callback_reads_what_a_mean_divides_by(name):
    fit(LOSSES[name])


def fit_on_rows(rows, seen=None, loader_options=None, **options):
    """One step through Lightning's own sampler, which must move as one on the first `seen` does."""
    model, tokens, labels = make(Run("lightning", "callback", ranks=1, batches=rows))
    tokens, labels = tokens[:, 0], labels[:, 0].index_fill(1, torch.tensor([0]), 1)
    before, exact = copy.deepcopy(model).double(), copy.deepcopy(model).double()
    (loss := stock(exact, tokens[:seen], labels[:seen])).backward()
    torch.optim.SGD(exact.parameters(), lr=1).step()

    def loss_of(model, x, more):
        assert len(more["name"]) == len(x)
        return stock(model, x, more["y"])

    data = [(x, {"y": y, "name": "a"}) for x, y in zip(tokens, labels, strict=True)]
    if seen is not None:  # Lightning's own would shuffle
        loader_options = {"sampler": DistributedSampler(data, shuffle=False), **loader_options}
    trainer = a_trainer(
        accumulate_grad_batches=3, callbacks=[ExactMean()], use_distributed_sampler=True, **options
    )
    trainer.fit(Module(model, loss_of), DataLoader(data, 2, **loader_options or {}))
    assert_trained(before, exact, dict(model.named_parameters()))
    assert_near(trainer.callback_metrics["step_loss"], loss, 1e-5)
    assert "batch_to_device" not in vars(trainer.strategy)


@pytest.mark.parametrize("rows", [3, 9, 14])
def test_examples_that_the_sampler_repeats_count_once(ranks, rows):
    ranks.run(fit_on_rows, rows)


def test_no_example_is_cut_if_the_repeats_are_never_reached(ranks):
    def run():
        fit_on_rows(9, 8, {"drop_last": True})
        fit_on_rows(14, 8, {}, limit_train_batches=1)

    ranks.run(run)


def test_repeats_that_cannot_be_cut_raise(ranks):
    def packed(examples):
        return torch.cat([x for x, _ in examples])[None], {}

    def run():
        with pytest.raises(ValueError, match=r"DistributedSampler\(dataset, drop_last=True\)"):
            fit_on_rows(14, loader_options={"collate_fn": packed})

    ranks.run(run)


def test_a_last_batch_that_is_skipped():
    fit(
        lambda m, x, y: stock(m, x, y) if len(x) != 2 else None,
        lambda m, x, y: stock(m, x[:4], y[:4]),
    )


def test_a_batch_that_is_zeroed():
    fit(
        lambda m, x, y: stock(m, x, y) if len(x) != 2 else m(x).sum() * 0,
        lambda m, x, y: stock(m, x[:4], y[:4]),
    )


@pytest.mark.parametrize("average", [lambda x: sum(x) / len(x), lambda x: torch.stack(x).mean()])
def test_an_average_of_means_needs_its_count(average):
    def loss_of(model, x, y):
        return average([F.cross_entropy(*row) for row in zip(model(x), y, strict=True)])

    with pytest.raises(ValueError, match="an average of means"):
        fit(loss_of)
    fit(loss_of, callback=ExactMean(count=lambda batch: len(batch[0])))


def test_a_compiled_step_needs_its_count():
    def compiled(module):
        return torch.compile(module, backend="aot_eager")

    with pytest.raises(ValueError, match=r"pass ExactMean\(count=\.\.\.\)"):
        fit(stock, adapt=compiled)
    fit(stock, callback=ExactMean(count=lambda batch: (batch[1] != -100).sum()), adapt=compiled)


def test_what_the_callback_refuses():
    with pytest.raises(ValueError, match="as for a sum"):
        fit(lambda m, x, y: stock(m, x, y, reduction="sum"))
    with pytest.raises(ValueError, match="would be weighed twice"):
        fit(lambda m, x, y: sl.cross_entropy(m(x).mT, y, normalizer=sl.GlobalMean(y)), stock)
    module = Module(torch.nn.Linear(1, 1), stock)
    module.automatic_optimization = False
    with pytest.raises(ValueError, match="manual optimization"):
        a_trainer(callbacks=[ExactMean()]).fit(module, DataLoader([0]))


def test_the_callback_serves_both_of_lightnings_packages():
    assert isinstance(ExactMean(), pytest.importorskip("pytorch_lightning").Callback)


def test_the_callback_sends_one_small_message_a_step(ranks):
    def run():
        def messages(batches):
            with Traffic() as traffic:
                check_run(Run("lightning", "callback", batches=batches))
            return sum(sent == ("all_reduce", 2) for sent in traffic.sent)

        assert messages(6) - messages(2) <= 2

    ranks.run(run)


@pytest.mark.parametrize("deferred", [False, True])
def test_fabric(ranks, deferred):
    def run():
        from lightning.fabric import Fabric

        model, tokens, labels = make(Run("plain", "global"))
        exact = copy.deepcopy(model).double()
        stock(exact, tokens.flatten(0, 1), labels.flatten(0, 1)).backward()
        environment = a_trainer().strategy.cluster_environment
        fabric = Fabric(accelerator="cpu", strategy="ddp", num_nodes=4, plugins=[environment])
        fabric.launch()
        model, rank = fabric.setup(model), slice(dist.get_rank(), dist.get_rank() + 1)
        batches = list(zip(tokens[:, rank], labels[:, rank], strict=True))
        mean = sl.DeferredMean(model=model) if deferred else None
        mean = mean or sl.GlobalMean([y for _, y in batches], model=model)
        for i, (x, y) in enumerate(batches):
            with fabric.no_backward_sync(model, enabled=i < 2):
                fabric.backward(sl.cross_entropy(model(x).mT, y, normalizer=mean))
        if deferred:
            mean.scale_gradients()
        for ours, theirs in zip(model.parameters(), exact.parameters(), strict=True):
            assert_near(ours.grad, theirs.grad)

    ranks.run(run)
