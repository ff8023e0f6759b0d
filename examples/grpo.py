"""GRPO on distilgpt2 with top-k sampling, through TRL's trainer: once stock, and once patched."""

import tempfile
from unittest import mock

import common
import datasets
import pyarrow
import transformers
import trl
from common import say

from shardloss.integrations import trl as shardloss_trl

MODEL, TOP_K, STEPS = "distilbert/distilgpt2", 20, 3
LOGGED = ("reward", "entropy", "grad_norm")


class ReplayingTrainer(trl.GRPOTrainer):
    """TRL normalises over the classes that the sampler kept, but only vLLM tells it which they
    were. This reads them from transformers' sampler, and hands them over in the same way."""

    def _generate_single_turn(self, *args, **kwargs):
        kept, stock = [], transformers.TopKLogitsWarper.__call__

        def record(warper, input_ids, scores):
            scores = stock(warper, input_ids, scores)
            kept.append([row.isfinite().nonzero()[:, 0].tolist() for row in scores])
            return scores

        with mock.patch.object(transformers.TopKLogitsWarper, "__call__", record):
            completions, logprobs, _ = super()._generate_single_turn(*args, **kwargs)
        sets = [[step[row] for step in kept[: len(ids)]] for row, ids in enumerate(completions)]
        return completions, logprobs, sets


class GradientSum(transformers.TrainerCallback):
    """Under SGD this is how far the parameters move, without float32's rounding of each step."""

    def on_train_begin(self, *_, model, **__):
        self.totals = [p.new_zeros(p.shape) for p in model.parameters()]

    def on_pre_optimizer_step(self, *_, model, **__):
        for total, parameter in zip(self.totals, model.parameters(), strict=True):
            total += parameter.grad


def varied_words(completions, **_):
    return [len(set(text.split())) / 16 for text in completions]


def train(folder):
    """The trained parameters, the sum of the steps' gradients, and each step's log."""
    prompts = [" ".join(text.split()[:6]) for text in common.paragraphs()[:32]]
    config = trl.GRPOConfig(
        folder,
        top_k=TOP_K,
        temperature=0.8,
        max_completion_length=16,
        num_generations=4,
        per_device_train_batch_size=8,
        max_steps=STEPS,
        # Adam or clipping would hide a wrong gradient scale from the comparison.
        optim="sgd",
        max_grad_norm=0,
        learning_rate=2e-3,
        use_cpu=True,
        bf16=False,
        ddp_find_unused_parameters=False,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    gradients = GradientSum()
    trainer = ReplayingTrainer(
        MODEL,
        reward_funcs=varied_words,
        args=config,
        callbacks=[gradients],
        train_dataset=datasets.Dataset(pyarrow.table({"prompt": prompts}), fingerprint="prompts"),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    parameters = [p.detach() for p in trainer.model.parameters()]
    return parameters, gradients.totals, trainer.state.log_history[:STEPS]


def main():
    with tempfile.TemporaryDirectory() as folder:
        stock, stock_gradients, stock_logs = train(folder)
        shardloss_trl.patch()  # all that your own script needs
        spy = mock.patch.object(shardloss_trl, "token_stats", wraps=shardloss_trl.token_stats)
        with spy as token_stats:
            ours, gradients, logs = train(folder)

    for step, (log, theirs) in enumerate(zip(logs, stock_logs, strict=True)):
        both = (f"{key} {log[key]:.6f} (stock {theirs[key]:.6f})" for key in LOGGED)
        say(f"step {step}: {', '.join(both)}")
    sets = [call.kwargs["support"] for call in token_stats.call_args_list]
    if len(sets) != STEPS or any(x is None for x in sets):
        raise SystemExit("TRL did not pass the support to shardloss.")
    say(f"shardloss scored each token over its support of {sets[0].shape[-1]} classes.")
    error = common.relative_error(gradients, stock_gradients)
    apart = max((a - b).abs().max() for a, b in zip(ours, stock, strict=True))
    say(f"Against the stock trainer: gradient error {error:.1e}; parameters within {apart:.1e}.")
    common.require(error)


if __name__ == "__main__":
    with common.ranks(2):
        main()
