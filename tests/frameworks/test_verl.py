"""verl's fused functions and its FSDP and Megatron forward passes, stock against patched."""

import contextlib
import copy
import functools
import importlib
import inspect
import os
import pathlib
import re
import subprocess
import sys
import types
import warnings
from unittest import mock

import hydra
import pytest
import torch
import torch.distributed as dist
import transformers
import verl
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from verl.models.transformers import dense_common, monkey_patch
from verl.utils.experimental.torch_functional import FusedLinearForPPO
from verl.utils.kernel import linear_cross_entropy as kernel
from verl.workers import config as configs

from shardloss import token_stats
from shardloss.integrations import hooks
from shardloss.integrations import verl as adapter
from shardloss.integrations.verl import forward, functions
from tests.frameworks import megatron_on_cpu, verl_on_cpu
from tests.frameworks.common import (
    error_of,
    gradients,
    in_float64,
    snapshot,
    step_error,
)
from tests.support.ranks import mesh
from tests.support.steps import MANUAL, manual_block
from tests.support.traffic import Traffic

CLASSES, FEATURES, TEMPERATURE = 96, 128, 0.7  # verl's kernel needs a multiple of 128 features
VARIABLE = "VERL_USE_EXTERNAL_MODULES"


@pytest.fixture(autouse=True)
def _unpatched():
    yield
    adapter.unpatch()


@contextlib.contextmanager
def patched():
    """Gives a spy on the adapter's `token_stats`, and fails unless that was called."""
    spy = mock.Mock(wraps=token_stats)
    adapter.patch()
    try:
        with (
            mock.patch.object(forward, "token_stats", spy),
            mock.patch.object(functions, "token_stats", spy),
        ):
            yield spy
    finally:
        adapter.unpatch()
    assert spy.called, "verl went round shardloss"


def layer(*tokens, dtype=torch.float32):
    hidden, weight = torch.randn(*tokens, FEATURES), torch.randn(CLASSES, FEATURES) / 6
    labels = torch.randint(CLASSES, tokens)
    return hidden.to(dtype).requires_grad_(), weight.to(dtype).requires_grad_(), labels


def scores(logits, labels):
    logp = (logits / TEMPERATURE).log_softmax(-1)
    return logp.gather(-1, labels[..., None])[..., 0], -(logp.exp() * logp).sum(-1)


def with_gradients(outputs, *leaves):
    return [*outputs, *gradients(outputs, leaves)]


@pytest.mark.parametrize("backend", ["torch", "liger"])
@pytest.mark.parametrize("tokens", [(7,), (2, 5)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_module(backend, tokens, dtype):
    hidden, weight, labels = layer(*tokens, dtype=dtype)

    def run():
        outputs = FusedLinearForPPO(impl_backend=backend)(hidden, weight, labels.int(), TEMPERATURE)
        return with_gradients(outputs, hidden, weight)

    stock = run()
    with patched():
        ours = run()
    h, w = in_float64(hidden, weight)
    exact = with_gradients(scores(h @ w.T, labels), h, w)
    for found, theirs, expected in zip(ours, stock, exact, strict=True):
        assert found.dtype == theirs.dtype
        assert error_of(found, expected) < (2e-6 if found.dtype == torch.float32 else 2**-8)


def test_the_module_under_autocast():
    hidden, weight, labels = layer(7)
    with patched(), torch.autocast("cpu", torch.bfloat16):
        ours = FusedLinearForPPO()(hidden, weight, labels, TEMPERATURE)
    h, w = in_float64(hidden.bfloat16(), weight.bfloat16())
    for found, expected in zip(ours, scores(h @ w.T, labels), strict=True):
        assert error_of(found, expected) < 2e-6


@pytest.mark.parametrize(
    ("shards", "reduction"),
    [(None, "none"), (None, "Mean"), (1, "sum"), (4, "none"), (4, "sum"), (4, "Mean")],
)
def test_the_function(ranks, shards, reduction):
    def run():
        # As from Megatron. The stock sum and mean are right only for whole blocks of 16 tokens.
        hidden, weight, labels = layer(16, 1)
        group = shards and mesh(shards).get_group()
        rows = torch.arange(CLASSES).chunk(shards or 1)[group.rank() if group else 0]
        shard = weight.detach()[rows].requires_grad_()

        def call():
            arguments = (hidden, shard, labels.T, TEMPERATURE, reduction, group)
            return with_gradients(kernel.linear_cross_entropy(*arguments), hidden, shard)

        with patched():
            ours = call()
        h, w = in_float64(hidden, weight)
        logits = h[:, 0] @ w.T
        logprob, entropy = scores(logits, labels[:, 0])
        logprob = {"none": logprob, "sum": logprob.sum(), "Mean": logprob.mean()}[reduction]
        *exact, of_logits, of_weight = with_gradients([logprob, entropy], logits, w)
        partial = (of_logits[:, rows] @ w[rows])[:, None]
        for found, expected in zip(ours, [*exact, partial, of_weight[rows]], strict=True):
            assert error_of(found, expected) < 2e-6

        if group and reduction != "none":
            return  # the stock kernel would add up memory that it has not written
        with verl_on_cpu.verl_kernels():
            stock = call()
        for found, theirs in zip(ours, stock, strict=True):
            assert found.dtype == theirs.dtype
            assert error_of(found, theirs) < 1e-5

    ranks.run(run)


def test_bad_input_raises_on_every_rank(ranks):
    def run():
        hidden, weight, labels = layer(3)
        with patched():
            call = functools.partial(kernel.linear_cross_entropy, hidden, weight)
            with pytest.raises((IndexError, ValueError), match=str(4 * CLASSES)):
                call(labels * 0 + 4 * CLASSES, 1.0, "none", dist.group.WORLD)
            with pytest.raises(ValueError, match="reduction"):
                call(labels, 1.0, "batchmean", dist.group.WORLD)

    ranks.run(run)


# The fused forward


def fused_llama(backend="torch", tied=False):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=CLASSES,
        hidden_size=FEATURES,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.1,
        tie_word_embeddings=tied,
    )
    model = transformers.LlamaForCausalLM(config)
    model.__class__ = type("Llama", (type(model),), {})  # verl patches the class
    monkey_patch.patch_forward_with_backends(model, True, backend)
    return model


def test_the_fused_forward_costs_what_token_stats_does_and_can_be_copied():
    adapter.patch()
    model, ids = copy.deepcopy(fused_llama()), torch.randint(CLASSES, (1, 12))
    assert inspect.signature(model.forward) == inspect.signature(type(model).forward.__get__(model))
    with torch.no_grad():
        with Traffic() as unfused:
            logits = type(model).forward(model, ids).logits
        with Traffic() as fused:
            output = model(ids, temperature=TEMPERATURE)
    assert fused.multiplications == unfused.multiplications
    assert output.logits is None
    exact = scores(logits.double(), ids.roll(-1, -1))
    assert max(map(error_of, (output.log_probs, output.entropy), exact)) < 2e-6


def test_a_model_that_cannot_have_our_forward_raises():
    model = fused_llama()
    adapter.patch()
    monkey_patch.patch_forward_with_backends(model, True, "torch")
    with pytest.raises(RuntimeError, match="already replaced"):
        model(torch.tensor([[1, 2]]))
    with pytest.raises(ValueError, match="no output embeddings"):
        monkey_patch.patch_forward_with_backends(model.model, True, "torch")


# Two optimizer steps


def two_steps(model, score, seed):
    """`score(ids)` gives each token's log-probability and entropy."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    generator = torch.Generator().manual_seed(seed)
    for _ in range(2):
        ids = torch.randint(CLASSES, (1, 12), generator=generator)
        logprob, entropy = (x.flatten() for x in score(ids))
        (-logprob * torch.randn(12, generator=generator) - 0.3 * entropy).mean().backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(
    ("backend", "wrapper", "tied"),
    [
        ("torch", "fsdp", False),
        ("torch", "fsdp2", True),
        ("liger", "fsdp2", False),
        ("triton", "fsdp", True),
    ],
)
def test_two_steps_under_fsdp(ranks, backend, wrapper, tied):
    def train():
        model = inner = fused_llama(backend, tied)
        start = snapshot(model)
        if wrapper == "fsdp":
            cpu = torch.device("cpu")
            model = FullyShardedDataParallel(model, device_id=cpu, use_orig_params=True)
        else:
            fully_shard(model.model.layers[0], mesh=mesh(4))
            fully_shard(model, mesh=mesh(4))

        def score(ids):
            output = model(input_ids=ids, temperature=TEMPERATURE, return_dict=True)
            return output.log_probs, output.entropy

        two_steps(model, score, dist.get_rank())
        if wrapper == "fsdp2":
            return start, {name: x.full_tensor() for name, x in snapshot(model).items()}
        with FullyShardedDataParallel.summon_full_params(model):
            return start, snapshot(inner)

    def run():
        with verl_on_cpu.verl_kernels():
            start, stock = train()
        with patched() as spy:
            _, ours = train()
        assert spy.call_count == 2
        assert step_error(start, ours, stock) < 1e-4

    ranks.run(run)


def train_megatron(route, tied, sequence_parallel):
    """Tensor parallelism of 2. Each of the two copies of the model gets its own data."""
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region
    from megatron.core.transformer import TransformerConfig
    from verl.models.mcore import model_forward_fused as fused

    with megatron_on_cpu.parallel(2) as state:
        torch.manual_seed(0)
        config = TransformerConfig(
            num_layers=1,
            hidden_size=FEATURES,
            ffn_hidden_size=32,
            num_attention_heads=2,
            tensor_model_parallel_size=2,
            sequence_parallel=sequence_parallel,
            use_cpu_initialization=True,
            add_bias_linear=False,
            hidden_dropout=0.0,
            attention_dropout=0.0,
            init_method_std=0.1,
        )
        spec = get_gpt_layer_local_spec()
        model = GPTModel(config, spec, CLASSES, 12, share_embeddings_and_output_weights=tied)
        start, mask = snapshot(model), torch.ones(1, 1, 12, 12).triu(1).bool()
        if route != "unfused":
            fused.patch_fused_forward(model)

        def with_processor(ids, positions, mask, labels, temperature):
            """Megatron 0.18 calls that after its decoder."""
            hidden = model.decoder(model.embedding(ids, positions), mask)
            if route == "mended":  # as a later verl might sum the hidden gradient
                hidden = copy_to_tensor_model_parallel_region(hidden)
            return fused.fused_output_processor(
                hidden_states=hidden,
                output_layer=model.output_layer,
                output_weight=model.shared_embedding_or_output_weight() if tied else None,
                labels=labels,
                context=fused.FusedOutputProcessorContext(temperature),
                config=config,
            )

        if route in ("processor", "mended"):
            model.forward = with_processor

        def score(ids):
            inputs, labels = (ids, torch.arange(12)[None], mask), ids.roll(-1, -1)
            if route == "unfused":
                return scores(model(*inputs, runtime_gather_output=True), labels)
            output = model(*inputs, labels=labels, temperature=TEMPERATURE)
            return output.log_probs, output.entropy

        two_steps(model, score, state.get_data_parallel_rank())
        return start, snapshot(model)


@pytest.mark.parametrize(
    ("route", "tied", "sequence_parallel"),
    [
        ("forward", False, True),
        ("processor", True, True),
        ("forward", True, False),
        ("processor", False, False),
        ("mended", False, False),
    ],
)
def test_two_steps_under_megatron(ranks, route, tied, sequence_parallel):
    def run():
        with patched() as spy:
            start, ours = train_megatron(route, tied, sequence_parallel)
        assert spy.call_count == 2
        assert spy.call_args.args[0].weight.shape == (CLASSES // 2, FEATURES)
        _, unfused = train_megatron("unfused", tied, sequence_parallel)
        assert step_error(start, ours, unfused) < 1e-4
        if route == "forward" and sequence_parallel:  # without it, verl's own gradient is wrong
            with verl_on_cpu.verl_kernels():
                _, stock = train_megatron(route, tied, sequence_parallel)
            assert step_error(start, ours, stock) < 1e-4

    ranks.run(run)


# The hooks


def test_every_use_in_verl_is_one_that_we_replace():
    root = pathlib.Path(verl.__file__).parent
    sources = {x.relative_to(root).as_posix(): x.read_text() for x in root.rglob("*.py")}

    def files_with(pattern):
        return {name for name, text in sources.items() if re.search(pattern, text, re.MULTILINE)}

    assert files_with(r"FusedLinearForPPOFunction|LigerFusedLinear") == {
        "utils/experimental/torch_functional.py"
    }
    assert files_with(r"\bLinearCrossEntropy\b|\.efficient_entropy_forward\(") == {
        "utils/kernel/linear_cross_entropy.py"
    }
    assert not files_with(r"import linear_cross_entropy as")
    bound = files_with(r"^from .* import linear_cross_entropy")
    assert len(bound) == 2
    names = ["verl." + x.removesuffix(".py").replace("/", ".") for x in bound]
    modules, stock = [importlib.import_module(x) for x in names], kernel.linear_cross_entropy
    adapter.patch()
    assert {x.linear_cross_entropy for x in modules} == {kernel.linear_cross_entropy} != {stock}
    adapter.unpatch()
    assert {x.linear_cross_entropy for x in (*modules, kernel)} == {stock}


def test_patching_twice_and_unpatching(monkeypatch):
    def state():
        classes = (FusedLinearForPPO, kernel.LinearCrossEntropy, configs.TrainingWorkerConfig)
        return [dict(vars(x)) for x in (*classes, kernel, monkey_patch)], os.environ[VARIABLE]

    monkeypatch.setenv(VARIABLE, "json")
    stock = state()
    exec(manual_block("verl"), {})
    once = state()
    adapter.patch()
    assert state() == once != stock
    late = types.ModuleType("late")
    monkeypatch.setitem(sys.modules, "late", late)
    exec("from verl.utils.kernel.linear_cross_entropy import linear_cross_entropy", vars(late))
    adapter.unpatch()
    adapter.unpatch()
    assert state() == stock
    assert late.linear_cross_entropy is kernel.linear_cross_entropy


def test_a_reference_from_before_the_patch_raises():
    stale = kernel.linear_cross_entropy
    adapter.patch()
    with pytest.raises(RuntimeError, match="shardloss has patched verl"):
        stale(*layer(3))


def another(model): ...


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("utils.experimental.torch_functional.FusedLinearForPPO", None),
        ("utils.kernel.linear_cross_entropy.linear_cross_entropy", None),
        ("models.transformers.monkey_patch.patch_forward_with_backends", None),
        ("models.transformers.monkey_patch.apply_monkey_patch", another),
        ("models.mcore.model_forward_fused.patch_fused_forward", None),
        ("models.mcore.model_forward_fused.fused_output_processor", another),
        ("workers.config.engine.TrainingWorkerConfig", None),
    ],
)
def test_a_changed_hook_raises_and_nothing_is_replaced(monkeypatch, path, value):
    importlib.import_module("verl.models.mcore")
    if value is None:
        monkeypatch.delattr(f"verl.{path}")
    else:
        monkeypatch.setattr(f"verl.{path}", value)
    before = FusedLinearForPPO.forward, dict(vars(kernel))
    with pytest.raises(RuntimeError, match=r"hook has changed.*supports verl 0\.9\.1"):
        adapter.patch()
    assert (FusedLinearForPPO.forward, vars(kernel)) == before
    assert VARIABLE not in os.environ


@pytest.fixture
def untested(monkeypatch):
    monkeypatch.setattr(hooks, "installed_version", lambda name: "0.10.0")
    hooks.say_if_untested.cache_clear()


@pytest.mark.usefixtures("untested")
def test_an_untested_release_is_tried_and_named_once(monkeypatch):
    known = FusedLinearForPPO.forward

    def newer(self, hidden_states, vocab_weights, input_ids, bias=None, temperature=1.0):
        return known(self, hidden_states, vocab_weights, input_ids, temperature)

    monkeypatch.setattr(FusedLinearForPPO, "forward", newer)
    hidden, weight, labels = layer(3)
    with warnings.catch_warnings(record=True) as caught, verl_on_cpu.verl_kernels(), patched():
        warnings.simplefilter("always")
        by_module, _ = FusedLinearForPPO()(hidden, weight, labels, None, TEMPERATURE)
        by_function, _ = kernel.linear_cross_entropy(hidden, weight, labels, TEMPERATURE)
        assert fused_llama()(labels[None]).log_probs.shape == (1, 3)
        with pytest.raises(RuntimeError, match="was given bias"):
            FusedLinearForPPO()(hidden, weight, labels, torch.ones(CLASSES))
    assert sum("this is 0.10.0. Its hooks were checked" in str(x.message) for x in caught) == 1
    exact, _ = scores(hidden.double() @ weight.double().T, labels)
    assert max(error_of(by_module, exact), error_of(by_function, exact)) < 2e-6


@pytest.mark.usefixtures("untested")
def test_an_untested_release_with_another_meaning_raises(monkeypatch):
    known = FusedLinearForPPO.forward

    def multiplying(self, hidden_states, vocab_weights, input_ids, temperature=1.0):
        return known(self, hidden_states, vocab_weights, input_ids, 1 / temperature)

    monkeypatch.setattr(FusedLinearForPPO, "forward", multiplying)
    adapter.patch()
    for use in (lambda: FusedLinearForPPO()(*layer(3)), lambda: fused_llama()(layer(1, 3)[2])):
        with pytest.raises(RuntimeError, match=r"does not do what shardloss would.*0\.10\.0"):
            use()


def test_a_new_argument_of_the_fused_forward_raises_once_it_has_a_value(monkeypatch):
    monkeypatch.setattr(dense_common, "forward_with_torch_backend", lambda self, top_k=None: None)
    adapter.patch()
    model, ids = fused_llama(), torch.tensor([[1, 2]])
    assert torch.equal(model(ids, top_k=None).log_probs, model(ids).log_probs)
    with pytest.raises(RuntimeError, match="was given top_k"):
        model(ids, top_k=5)


FSDP, MEGATRON = configs.FSDPEngineConfig(), configs.McoreEngineConfig()


@pytest.mark.parametrize(
    ("kind", "options", "engine", "warning"),
    [
        ("language_model", {"use_remove_padding": False}, FSDP, None),
        ("language_model", {}, None, None),
        ("language_model", {}, MEGATRON, None),
        ("value_model", {"use_fused_kernels": False}, FSDP, None),
        ("language_model", {"use_fused_kernels": False}, FSDP, "use_fused_kernels=True"),
        ("language_model", {}, configs.VeOmniEngineConfig(), "veomni engine will not call"),
        ("language_model", {"use_remove_padding": False}, MEGATRON, "use_remove_padding=True"),
        ("language_model", {"mtp": configs.MtpConfig(enable=True)}, MEGATRON, "mtp.enable"),
    ],
)
def test_a_worker_that_would_go_round_us_warns(tmp_path, kind, options, engine, warning):
    adapter.patch()
    transformers.LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(tmp_path)
    options = {"use_fused_kernels": True, "use_remove_padding": True, **options}
    model = configs.HFModelConfig(path=str(tmp_path), load_tokenizer=False, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        worker = configs.TrainingWorkerConfig(
            model_type=kind, model_config=model, engine_config=engine
        )
    assert worker.engine_config is engine
    assert [warning in str(x.message) for x in caught] == [True] * bool(warning)


# Other processes

WORKER = """if True:
    import sys, verl
    from verl.utils.experimental.torch_functional import FusedLinearForPPO
    assert "megatron" not in sys.modules
    from verl.models.mcore.model_forward_fused import patch_fused_forward
    functions = FusedLinearForPPO.forward, patch_fused_forward
    (owner,) = {x.__globals__["__name__"].partition(".")[0] for x in functions}
    print(owner)
"""


def owner_in_a_new_process(first=""):
    command = [sys.executable, "-c", f"{first}\n{WORKER}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()[-1]


def test_processes_started_after_the_patch_get_it():
    adapter.patch()
    assert os.environ[VARIABLE] == "shardloss.integrations.verl_plugin"
    # There verl's import patches first, from inside this call.
    again = "from shardloss.integrations.verl import patch; patch()"
    assert owner_in_a_new_process(again) == "shardloss"


def test_the_variable_as_the_manual_sets_it(monkeypatch):
    (block,) = re.findall(r"```sh\n(.*?)```", MANUAL.with_stem("frameworks").read_text(), re.DOTALL)
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        config = hydra.compose("ppo_trainer", block.replace("\\", "").split())
    assert config.actor_rollout_ref.model.use_fused_kernels
    monkeypatch.setenv(VARIABLE, config.ray_kwargs.ray_init.runtime_env.env_vars[VARIABLE])
    assert owner_in_a_new_process() == "shardloss"
