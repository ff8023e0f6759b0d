"""Fine-tunes SmolLM2-135M-Instruct with the transformers Trainer, on two ranks with accumulation.

`fine_tune` is a stock script but for one import. Each step's gradients are compared with the stock
model in one process on the whole batch.
"""

import copy
import tempfile

import common
import torch
import transformers
from common import say

from shardloss.integrations.transformers import Trainer  # was: from transformers import Trainer

NAME, STEPS, MICRO_BATCHES, ROWS = "HuggingFaceTB/SmolLM2-135M-Instruct", 3, 2, 8


def fine_tune(model, data, collator, folder, callback):
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        per_device_train_batch_size=ROWS // 2 // MICRO_BATCHES,
        gradient_accumulation_steps=MICRO_BATCHES,
        max_steps=STEPS,
        max_grad_norm=0,  # clipping would hide a wrong scale
        train_sampling_strategy="sequential",
        logging_steps=1,
        ddp_find_unused_parameters=False,
        save_strategy="no",
        disable_tqdm=True,
        report_to=[],
    )
    trainer = Trainer(model, arguments, collator, data, callbacks=[callback])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()


def conversations(tokenizer):
    """Requests to finish a paragraph. Only the answers have labels."""
    for paragraph in common.paragraphs()[: STEPS * ROWS]:
        words = paragraph.split()
        question = {"role": "user", "content": f"Finish this: {' '.join(words[:6])}"}
        prompt = tokenizer.apply_chat_template([question], add_generation_prompt=True)["input_ids"]
        answer = tokenizer(" ".join(words[6:40]) + tokenizer.eos_token)["input_ids"]
        yield {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


class CompareWithOneProcess(transformers.TrainerCallback):
    def __init__(self, model, data, collator):
        self.single = copy.deepcopy(model)
        self.batches = (collator(data[i : i + ROWS]) for i in range(0, len(data), ROWS))

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.single.load_state_dict(model.state_dict())
        batch = next(self.batches)
        logits = self.single(batch["input_ids"], batch["attention_mask"]).logits
        # In float32, torch's own softmax over this many classes would be the largest error.
        logits, labels = logits[:, :-1].flatten(0, 1).double(), batch["labels"][:, 1:].flatten()
        self.loss = torch.nn.functional.cross_entropy(logits, labels)
        exact = torch.autograd.grad(self.loss, list(self.single.parameters()))
        self.error = common.relative_error([p.grad for p in model.parameters()], exact)
        common.require(self.error)

    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            figures = f"{self.loss.item():>13.6f}{float(logs['loss']):>13.6f}{self.error:>17.1e}"
            say(f"step {state.global_step}{figures}")


def main():
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    data, collator = list(conversations(tokenizer)), transformers.DataCollatorForSeq2Seq(tokenizer)
    say(f"{'loss:':<6}{'one process':>13}{'two ranks':>13}{'gradient error':>17}")
    with tempfile.TemporaryDirectory() as folder:
        fine_tune(model, data, collator, folder, CompareWithOneProcess(model, data, collator))


if __name__ == "__main__":
    with common.ranks(2):
        main()
