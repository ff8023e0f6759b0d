import inspect
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import loss_parallel
from torch.nn.functional import cross_entropy as imported_before_the_patch
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import shardloss as sl
from shardloss.kernels.token_contract import HEADER_SIZE
from shardloss.patching.patch import LOSS_NAMES
from tests.patching.calls import CALLS, check_patched, fraction, function_of, pair, real
from tests.support.devices import also_on_triton, sized
from tests.support.harness import check
from tests.support.placing import OnMesh, distribute, place
from tests.support.problems import check_loss, problem
from tests.support.ranks import mesh
from tests.support.traffic import Traffic


def _through(stock):
    def call(input, target, class_dim, **options):
        if isinstance(stock, type):
            return stock(**options)(input, target)
        return stock(input, target, **options)

    return call


@also_on_triton(reduction=["mean"], stock=[imported_before_the_patch, F.nll_loss])
@pytest.mark.parametrize(
    ("name", "stock", "options"),
    [
        ("cross_entropy", imported_before_the_patch, ("weight", "ignored", "label_smoothing")),
        ("cross_entropy", nn.CrossEntropyLoss, ("weight", "probabilities")),
        ("nll_loss", F.nll_loss, ("weight", "ignored")),
        ("nll_loss", nn.NLLLoss, ("weight",)),
    ],
)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_unchanged_calls_are_exact(ranks, name, stock, options, reduction):
    def run():
        call = problem(sized((5, 7, 3), (3, 7, 1)), options, class_dim=1, reduction=reduction)
        with sl.patch():
            for others in ({}, {"target": [Shard(0), Replicate()], "weight": [Replicate()] * 2}):
                check_loss(
                    name, call, OnMesh(mesh(2, 2), [Shard(0), Shard(1)], others), _through(stock)
                )

    ranks.run(run)


def test_nothing_is_gathered_and_the_dtype_is_torchs(ranks):
    def run():
        logits, target = torch.randn(4, 1000).bfloat16(), torch.arange(4)
        sharded = distribute(logits, mesh(4), [Shard(1)])
        for function in (F.cross_entropy, F.nll_loss):
            for autocast in (False, True):
                with sl.patch(), Traffic() as traffic, torch.autocast("cpu", enabled=autocast):
                    assert function(sharded, target).dtype == function(logits, target).dtype
                assert [sent.elements <= HEADER_SIZE + 4 * 4 for sent in traffic.sent] == [True]

    ranks.run(run)


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="new in torch 2.13")
def test_linear_cross_entropy(ranks):
    def run():
        call = {"input": real(5, 3), "linear_weight": real(7, 3), "linear_bias": real(7)}
        call |= {"target": torch.tensor([0, 6, 2, 3, 3]), "weight": fraction(7), "ignore_index": 2}
        layout = [Shard(0), Replicate()], {"linear_weight": [Replicate(), Shard(0)]}
        for more in ({"label_smoothing": 0.1}, {"reduction": "none"}, {"reduction": "sum"}):
            check_patched(F.linear_cross_entropy, call | more, OnMesh(mesh(2, 2), *layout))
        with_options = place(call, OnMesh(mesh(2, 2), *layout)) | {
            "options": nn.LinearCrossEntropyOptions()
        }
        check_patched(F.linear_cross_entropy, call, None, given=with_options)

        half = {key: call[key].detach().bfloat16() for key in ("input", "linear_weight")}
        half["target"] = call["target"]
        for autocast in (False, True):
            with sl.patch(), torch.autocast("cpu", enabled=autocast):
                result = F.linear_cross_entropy(**place(half, OnMesh(mesh(2, 2), *layout)))
                assert result.dtype == F.linear_cross_entropy(**half).dtype

    ranks.run(run)


def test_every_loss_with_a_reduction_is_patched():
    functions = inspect.getmembers(F, inspect.isfunction)
    losses = {
        name
        for name, function in functions
        if "reduction" in inspect.signature(function).parameters and not name.startswith("_")
    }
    assert losses == set(LOSS_NAMES)


@pytest.mark.parametrize("name", LOSS_NAMES)
def test_torch_hands_over_every_argument(name):
    """One that it forgot would silently take its default. The patch fetches l1_loss's weight."""

    class Recorder(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return {*args, *kwargs.values()}

    parameters = inspect.signature(getattr(F, name)).parameters
    with Recorder():
        received = getattr(F, name)(**{parameter: parameter for parameter in parameters})
    assert set(parameters) - received <= ({"weight"} if name == "l1_loss" else set())


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_plain_tensors_are_untouched():
    for form, draw in CALLS.items():
        call = draw(4, 3)
        stock = function_of(form)(**call)
        with sl.patch():
            patched = function_of(form)(**call)
        assert torch.equal(patched, stock)
        assert patched.grad_fn.name() == stock.grad_fn.name()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_script_pickle_modes_and_warnings_are_untouched():
    input, target = torch.randn(4, 3), torch.randn(4, 3)
    stock, signature = F.huber_loss(input, target), inspect.signature(F.huber_loss)
    with sl.patch():
        if hasattr(torch.jit, "script"):  # gone in torch 2.16
            assert torch.jit.script(nn.HuberLoss())(input, target) == stock
        assert torch.fx.symbolic_trace(nn.HuberLoss())(input, target) == stock
        assert pickle.loads(pickle.dumps(F.huber_loss)) is F.huber_loss
        assert inspect.signature(F.huber_loss) == signature
        with torch.device("cpu"):
            assert F.huber_loss(input, target) == stock
        with pytest.warns(UserWarning, match="target size") as caught:
            F.huber_loss(input, target[0])
    assert caught[0].filename == __file__


def _state():
    return {name: (value, getattr(value, "__code__", None)) for name, value in vars(F).items()}


def test_patching_nests_and_is_undone():
    stock = _state()
    with sl.patch():
        patched = _state()
        with sl.patch():
            assert _state() == patched
        assert _state() == patched != stock
    assert _state() == stock
    sl.patch()
    sl.patch()
    sl.unpatch()
    assert _state() == stock
    sl.unpatch()
    with pytest.raises(KeyError), sl.patch():
        raise KeyError
    assert _state() == stock


def test_the_patch_holds_until_its_last_user_leaves(ranks):
    def run():
        stock, entered, left = _state(), threading.Event(), threading.Event()

        def second_user():
            with sl.patch():
                entered.set()
                assert left.wait(60)
                check(F.mse_loss, F.mse_loss, pair(5, 3), OnMesh(mesh(4), [Shard(0)]), floor=0.1)
                return _state()

        with ThreadPoolExecutor() as threads:
            with sl.patch():
                patched, second = _state(), threads.submit(second_user)
                assert entered.wait(60)
            left.set()
            assert second.result() == patched
        assert _state() == stock

    ranks.run(run)


def test_a_bare_call_outlasts_blocks_and_unpatch_ends_them():
    stock, block = _state(), sl.patch()
    with block:
        patched = _state()
        sl.patch()
    assert _state() == patched
    with block:
        sl.unpatch()
        assert _state() == stock
        sl.patch()
    assert _state() == patched
    sl.unpatch()
    with block:
        with block:
            pass
        assert _state() == patched
    assert _state() == stock


def test_as_a_decorator():
    stock = _state()

    @sl.patch()
    def step(depth, *, fails=False):
        if depth:
            step(depth - 1, fails=fails)
        if fails:
            raise KeyError
        return _state()

    assert _state() == stock != step(0) == step(2)
    assert step.__name__ == "step"
    with pytest.raises(KeyError):
        step(1, fails=True)
    with pytest.raises(TypeError, match="generator"):
        sl.patch()(lambda: (yield))
    assert _state() == stock


@pytest.mark.parametrize("replacement", [None, lambda input, target: input])
def test_a_missing_name_raises_and_changes_nothing(monkeypatch, replacement):
    monkeypatch.delattr(F, "soft_margin_loss")
    if replacement:
        monkeypatch.setattr(F, "soft_margin_loss", replacement, raising=False)
    before = _state()
    with pytest.raises(RuntimeError, match=r"soft_margin_loss.*nothing was patched"):
        sl.patch()
    assert _state() == before


def test_unpatching_spares_a_call_that_has_begun():
    begun, unpatched = threading.Event(), threading.Event()

    def pause(frame, event, argument):
        if frame.f_code.co_name == "mse_loss" and not begun.is_set():
            begun.set()
            unpatched.wait()

    def call():
        sys.settrace(pause)
        return F.mse_loss(torch.ones(2), torch.zeros(2))

    with ThreadPoolExecutor() as threads:
        with sl.patch():
            loss = threads.submit(call)
            assert begun.wait(60)
        unpatched.set()
        assert loss.result() == 1
    sl.unpatch()


def _in_a_thread(function):
    def call(**arguments):
        with ThreadPoolExecutor() as threads:
            return threads.submit(function, **arguments).result()

    return call


def _checkpointed(function):
    return lambda **arguments: checkpoint(function, **arguments, use_reentrant=False)


def _in_loss_parallel(function):
    def call(**arguments):
        with loss_parallel():
            return function(**arguments)

    return call


@pytest.mark.parametrize("setting", [_in_a_thread, _checkpointed, _in_loss_parallel])
def test_other_settings(ranks, setting):
    def run():
        soft = {"input": real(5, 3), "target": fraction(5, 3), "label_smoothing": 0.1}
        with sl.patch():  # around backward too, where checkpointing calls the loss again
            for function, call in [(F.mse_loss, pair(5, 3)), (F.cross_entropy, soft)]:
                for dim in (0, 1):
                    check_patched(function, call, OnMesh(mesh(4), [Shard(dim)]), setting(function))

    ranks.run(run)


def test_backward_inside_loss_parallel_and_the_patch_outlives_it(ranks):
    def run():
        call = {"input": real(5, 3), "target": torch.tensor([0, 2, -100, 1, 1])}
        with sl.patch():
            with loss_parallel():
                check_patched(F.cross_entropy, call, OnMesh(mesh(4), [Shard(1)]))
            check_patched(F.cross_entropy, call, OnMesh(mesh(4), [Shard(0)]))

    ranks.run(run)
