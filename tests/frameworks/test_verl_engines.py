"""verl's `TrainingWorker` and its FSDP and Megatron engines, against one float64 process."""

import contextlib
import functools
import types
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.distributed.fsdp import FullyShardedDataParallel
from verl.utils import tensordict_utils
from verl.workers import config as configs

from shardloss.integrations import hooks
from shardloss.integrations import verl as adapter
from tests.frameworks import megatron_on_cpu, verl_on_cpu
from tests.frameworks.common import error_of
from tests.support.reference import whole

CLASSES, FEATURES, TEMPERATURE = 96, 16, 0.7
LENGTHS = (5, 2, 7, 3, 4, 6, 9, 2)
TOLERANCE = 1e-5


@pytest.fixture
def run(ranks):
    """Runs a function on each rank, with verl patched."""

    def patched(function):
        adapter.patch()
        try:
            function()
        finally:
            adapter.unpatch()

    return functools.partial(ranks.run, patched)


def sequences():
    """Tokens, and each one's advantage. The first rank of four has none that counts."""
    generator = torch.Generator().manual_seed(1)
    drawn = []
    for index, length in enumerate(LENGTHS):
        advantage = torch.randn(length, generator=generator) * (index > 1)
        advantage[-1] = 0  # it has no next token
        drawn.append((torch.randint(CLASSES, (length,), generator=generator), advantage))
    return drawn


def objective(logprob, entropy, advantage):
    return -(advantage * logprob + 0.3 * entropy * (advantage != 0)).sum()


def policy_loss(model_output, data, dp_group=None):
    values = (model_output["log_probs"], model_output["entropy"], data["advantages"])
    total = objective(*(x.values() for x in values))
    return total / data["batch_num_tokens"] * data["dp_size"], {}


def exact_step(logits_of):
    """Runs backward, and returns the loss and each sequence's log-probabilities."""
    total, count, logprobs = 0, 0, []
    for tokens, advantage in sequences():
        logp = (logits_of(tokens) / TEMPERATURE).log_softmax(-1)
        logprob = logp[range(len(tokens)), tokens.roll(-1)]
        total = total + objective(logprob, -(logp.exp() * logp).sum(-1), advantage)
        count += advantage.count_nonzero()
        logprobs.append(logprob[:-1].detach())
    (total / count).backward()
    return (total / count).detach(), logprobs


def mine(worker, items):
    size = len(items) // worker.engine.get_data_parallel_size()
    return items[worker.engine.get_data_parallel_rank() * size :][:size]


def batch(worker):
    tokens, advantages = zip(*mine(worker, sequences()), strict=True)
    columns = {
        "input_ids": tokens,
        "position_ids": [torch.arange(len(x)) for x in tokens],
        "advantages": advantages,
        "loss_mask": [(x != 0).long() for x in advantages],
    }
    return tensordict_utils.get_tensordict(
        {k: torch.nested.nested_tensor(list(x), layout=torch.jagged) for k, x in columns.items()},
        {"temperature": TEMPERATURE, "calculate_entropy": True, "global_token_num": None},
    )


def start(folder, engine, optimizer, **model):
    from verl.trainer.config import CheckpointConfig
    from verl.workers.engine_workers import TrainingWorker

    options = {"use_fused_kernels": True, "use_remove_padding": True, **model}
    model = configs.HFModelConfig(
        path=str(folder),
        load_tokenizer=False,
        override_config={"attn_implementation": "sdpa"},
        fused_kernel_options={"impl_backend": "torch"},
        **options,
    )
    model.tokenizer = types.SimpleNamespace(pad_token_id=0)
    config = configs.TrainingWorkerConfig(
        model_type="language_model",
        model_config=model,
        engine_config=engine,
        optimizer_config=optimizer,
        checkpoint_config=CheckpointConfig(),
    )
    worker = TrainingWorker(config)
    worker.reset()
    worker.set_loss_fn(policy_loss)
    return worker


def check_step(worker, exact, gradients):
    """One inference and one training step. `gradients()` gives ours beside the exact ones."""
    loss, logprobs = exact
    inferred = worker.infer_batch(batch(worker))
    pairs = []
    worker.engine.optimizer_step = lambda: pairs.extend(gradients()) or 0.0
    trained = worker.train_batch(batch(worker))
    if worker.engine.is_mp_src_rank_with_outputs():
        found = torch.cat([x[:-1] for x in inferred["log_probs"].unbind()])
        assert error_of(found, torch.cat(mine(worker, logprobs))) < TOLERANCE
        logged = torch.tensor(tensordict_utils.get(trained, "metrics")["loss"]).sum()
        assert error_of(logged, loss) < TOLERANCE
    errors = {name: error_of(found, expected) for name, found, expected in pairs}
    print(f"gradient error {max(errors.values()):.1e}")
    assert all(x < TOLERANCE for x in errors.values()), errors


# FSDP

MODELS = {
    "plain": (transformers.LlamaConfig, {}),
    "bias": (transformers.PhiConfig, {}),
    "softcap": (transformers.Gemma2Config, {"final_logit_softcapping": 1.5, "head_dim": 8}),
    "multiplied": (transformers.CohereConfig, {"logit_scale": 0.4}),
    "divided": (transformers.GraniteConfig, {"logits_scaling": 3.0}),
}


def save_model(name, folder):
    kind, options = MODELS[name]
    config = kind(
        vocab_size=CLASSES,
        hidden_size=FEATURES,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        bos_token_id=None,
        eos_token_id=None,
        pad_token_id=None,
        **options,
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data.normal_(std=0.4)
    model.save_pretrained(folder)


def start_fsdp(folder, strategy, **model):
    precision = dict.fromkeys(("param_dtype", "reduce_dtype", "buffer_dtype"), "fp32")
    engine = configs.FSDPEngineConfig(
        strategy=strategy,
        mixed_precision=precision,
        use_orig_params=True,
        use_torch_compile=False,
        use_dynamic_bsz=False,
        micro_batch_size_per_gpu=1,
        infer_micro_batch_size_per_gpu=2,
    )
    return start(folder, engine, configs.FSDPOptimizerConfig(total_training_steps=1), **model)


def whole_parameters(module, **options):
    if isinstance(module, FullyShardedDataParallel):
        return FullyShardedDataParallel.summon_full_params(module, writeback=False, **options)
    return contextlib.nullcontext()


@pytest.mark.parametrize(
    ("name", "strategy", "options"),
    [
        ("bias", "fsdp", {}),
        ("bias", "fsdp2", {"use_remove_padding": False}),
        ("softcap", "fsdp", {}),
        ("multiplied", "fsdp", {"use_remove_padding": False}),
        ("divided", "fsdp2", {}),
        ("softcap", "fsdp2", {"lora_rank": 2, "target_modules": ["v_proj", "lm_head"]}),
    ],
)
def test_the_fsdp_engine(run, tmp_path, name, strategy, options):
    save_model(name, tmp_path)

    def step():
        import peft

        with verl_on_cpu.worker():
            worker = start_fsdp(tmp_path, strategy, **options)
        module = worker.engine.module
        reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        if "lora_rank" in options:
            reference = peft.get_peft_model(reference, module.peft_config["default"])
            for key, parameter in module.named_parameters():
                if parameter.requires_grad:  # half of them start at zero
                    parameter.data.to_local().normal_()
                    reference.get_parameter(key).data.copy_(whole(parameter))
        reference.double()
        exact = exact_step(lambda tokens: reference(tokens[None]).logits[0])

        def gradients():
            with whole_parameters(module, with_grads=True):
                found = {
                    k: whole(x.grad).clone()
                    for k, x in module.named_parameters()
                    if x.requires_grad
                }
            trained = [(k, x) for k, x in reference.named_parameters() if x.requires_grad]
            # A key's bias cancels in the softmax.
            return [(k, found[k], x.grad) for k, x in trained if "k_proj.bias" not in k]

        with warnings.catch_warnings():
            warnings.filterwarnings("error", "shardloss cannot fuse")
            check_step(worker, exact, gradients)

    run(step)


# Megatron


class Bridge:
    """Builds a `GPTModel` with no attention, which for packed sequences would need a GPU."""

    def __init__(self, engine, tied, change):
        from megatron.core.transformer import TransformerConfig

        self.tied, self.change = tied, change
        self.config = TransformerConfig(
            num_layers=2,
            hidden_size=FEATURES,
            ffn_hidden_size=8,
            num_attention_heads=2,
            tensor_model_parallel_size=engine.tensor_model_parallel_size,
            pipeline_model_parallel_size=engine.pipeline_model_parallel_size,
            sequence_parallel=engine.sequence_parallel,
            pipeline_dtype=torch.float32,
            variable_seq_lengths=True,
            moe_token_dispatcher_type="alltoall",
            use_cpu_initialization=True,
            add_bias_linear=False,
            hidden_dropout=0.0,
        )

    def from_config(self, *args, **kwargs):
        return self

    def set_extra_args(self, **options):
        pass

    def get_model(self, ddp_config, **options):
        from megatron.core import distributed, parallel_state
        from megatron.core.models.gpt import GPTModel
        from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
        from megatron.core.transformer.enums import ModelType

        spec = get_gpt_layer_local_spec()
        parts = {x: getattr(spec.submodules, x) for x in ("mlp", "mlp_bda")}
        spec.submodules = type(spec.submodules)(**parts)
        self.model = model = GPTModel(
            self.config,
            spec,
            CLASSES,
            max(LENGTHS),
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            share_embeddings_and_output_weights=self.tied,
            position_embedding_type="none",
        )
        model.model_type = ModelType.encoder_or_decoder
        if model.post_process:
            self.change(model)
        wrapping = distributed.DistributedDataParallelConfig(**ddp_config)
        return [distributed.DistributedDataParallel(self.config, wrapping, model)]

    def load_weights(self, module, path):
        draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(2))
        shapes = {
            "word_embeddings.weight": (CLASSES, FEATURES),
            "output_layer.weight": (CLASSES, FEATURES),
            "output_layer.bias": (CLASSES,),
            "final_layernorm.weight": (FEATURES,),
            **{f"{i}.mlp.linear_fc1.weight": (8, FEATURES) for i in range(2)},
            **{f"{i}.mlp.linear_fc2.weight": (FEATURES, 8) for i in range(2)},
        }
        self.whole = {k: (draw(x) / 2).double().requires_grad_() for k, x in shapes.items()}
        if self.tied:
            self.whole["output_layer.weight"] = self.whole["word_embeddings.weight"]
        for _, parameter, part in self.parts(lambda x: x):
            parameter.data.copy_(part)

    def parts(self, of):
        """Each parameter, and this rank's part of `of(the whole one)`."""
        from megatron.core import parallel_state

        group = parallel_state.get_tensor_model_parallel_group()
        for name, parameter in self.model.named_parameters():
            name = name.replace(
                "layers.0", f"layers.{parallel_state.get_pipeline_model_parallel_rank()}"
            )
            (full,) = (of(x) for key, x in self.whole.items() if name.endswith(key))
            if full.shape != parameter.shape:
                full = full.chunk(group.size(), int("fc2" in name))[group.rank()]
            yield name, parameter, full

    def logits(self, tokens, bias=False, scale=1.0):
        w = self.whole
        hidden = w["word_embeddings.weight"][tokens]
        for i in range(2):
            inner = F.gelu(hidden @ w[f"{i}.mlp.linear_fc1.weight"].T)
            hidden = hidden + inner @ w[f"{i}.mlp.linear_fc2.weight"].T
        hidden = F.rms_norm(hidden, (FEATURES,), w["final_layernorm.weight"], 1e-5)
        return scale * F.linear(
            hidden, w["output_layer.weight"], w["output_layer.bias"] if bias else None
        )


@contextlib.contextmanager
def megatron_worker(folder, change=lambda model: None, tied=False, stages=1, **engine):
    engine = configs.McoreEngineConfig(
        tensor_model_parallel_size=2,
        pipeline_model_parallel_size=stages,
        vanilla_mbridge=True,
        use_distributed_optimizer=False,
        use_dynamic_bsz=False,
        micro_batch_size_per_gpu=2,
        infer_micro_batch_size_per_gpu=2,
        **engine,
    )
    vars(engine)["dtype"] = "float32"  # which its config refuses
    bridge = Bridge(engine, tied, change)
    with megatron_on_cpu.parallel(2, stages), verl_on_cpu.worker(bridge):
        yield start(folder, engine, configs.McoreOptimizerConfig(total_training_steps=1)), bridge


def add_bias_and_mup(model):
    """muP's two options are from Megatron 0.17."""
    model.output_layer.bias = torch.nn.Parameter(torch.zeros(CLASSES // 2))
    model.config.use_mup, model.config.mup_output_mult = True, 0.25


@pytest.mark.parametrize(
    ("options", "head"),
    [
        ({"sequence_parallel": True}, {}),
        ({"sequence_parallel": False}, {}),
        ({"sequence_parallel": False, "tied": True, "stages": 2}, {}),
        ({"tied": True, "change": add_bias_and_mup}, {"bias": True, "scale": 0.25}),
    ],
    ids=["sequence parallel", "not", "pipeline", "bias and muP"],
)
def test_the_megatron_engine(run, tmp_path, options, head):
    save_model("plain", tmp_path)

    def step():
        with megatron_worker(tmp_path, **options) as (worker, bridge):
            exact = exact_step(functools.partial(bridge.logits, **head))

            def gradients():
                return [(k, x.main_grad.clone(), y) for k, x, y in bridge.parts(lambda x: x.grad)]

            check_step(worker, exact, gradients)

    run(step)


def cap_in_the_layer(model):
    """As Megatron-Bridge does for Gemma 2."""

    class Capped(type(model.output_layer)):
        def forward(self, *args, **kwargs):
            logits, bias = super().forward(*args, **kwargs)
            return logits.tanh(), bias

    model.output_layer.__class__ = Capped


def scale_in_the_model(model):
    class Scaled(type(model)):
        def _postprocess(self, **arguments):
            return super()._postprocess(**arguments) / 2

    model.__class__ = Scaled


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (cap_in_the_layer, "a Capped with a forward of its own"),
        (lambda model: model.output_layer.register_forward_hook(lambda *args: None), "a hook"),
        (lambda model: setattr(model.config, "logit_scale", 0.5), "logit_scale=0.5"),
        (scale_in_the_model, "Scaled makes its logits"),
    ],
    ids=["softcap", "hook", "scale", "subclass"],
)
def test_another_megatron_head_raises_on_every_stage(run, tmp_path, change, message):
    save_model("plain", tmp_path)

    def build():
        with (
            pytest.raises(ValueError, match=f"{message}.*use_fused_kernels=False"),
            megatron_worker(tmp_path, change, stages=2),
        ):
            pass

    run(build)


@pytest.mark.parametrize("engine", ["fsdp2", "megatron"])
def test_a_worker_tries_an_untested_release_and_says_so(run, tmp_path, engine):
    save_model("bias", tmp_path)

    def infer():
        hooks.say_if_untested.cache_clear()
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(hooks, "installed_version", return_value="0.10"))
            stack.enter_context(pytest.warns(match="this is 0.10. Its hooks were checked"))
            if engine == "megatron":
                stack.enter_context(verl_on_cpu.verl_kernels())
                worker, _ = stack.enter_context(megatron_worker(tmp_path, add_bias_and_mup))
            else:
                stack.enter_context(verl_on_cpu.worker())
                worker = start_fsdp(tmp_path, engine)
            worker.infer_batch(batch(worker))

    run(infer)
