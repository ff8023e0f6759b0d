"""Fine-tunes bert-base-NER with class weights and gradient accumulation, under DDP and FSDP2.

Each step is taken with the usual mean of local means and with `GlobalMean`, and both gradients are
compared with one process on the whole batch. The text is model-labelled: the pretrained model tags
it as written, and then learns to find the same entities in lower case.
"""

import copy
import warnings

import common
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from common import say
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import shardloss as sl

NAME, STEPS, MICRO_BATCHES, ROWS, LENGTH = "dslim/bert-base-NER", 2, 2, 8, 40
NAMES = ("Python", "Unicode", "Guido", "Windows", "Unix", "Fortran", "Pascal", "Java", "Boolean")


def labelled_batches(tokenizer, model):
    texts = [text for text in common.paragraphs() if any(name in text[:120] for name in NAMES)]
    texts, options = texts[: STEPS * ROWS], {"truncation": True, "max_length": LENGTH}
    cased = tokenizer(texts, padding=True, return_tensors="pt", **options)
    lower = tokenizer(
        [text.lower() for text in texts], padding=True, return_tensors="pt", **options
    )
    with torch.no_grad():
        tags = model(**cased).logits.argmax(-1)
    labels = torch.full_like(lower.input_ids, -100)
    for row in range(len(texts)):  # a word's label sits on its first piece
        for word in (set(cased.word_ids(row)) & set(lower.word_ids(row))) - {None}:
            first = cased.word_to_tokens(row, word).start
            labels[row, lower.word_to_tokens(row, word).start] = tags[row, first]
    columns = (lower.input_ids, lower.attention_mask, labels)
    return list(zip(*(column.split(ROWS) for column in columns), strict=True))


def with_fsdp(model):
    for layer in model.bert.encoder.layer:
        fully_shard(layer)
    warnings.filterwarnings("ignore", ".*returned a view tensor")  # nothing here writes to it
    return fully_shard(model)


def local_means(model, micro_batches, weight):
    for ids, mask, labels in micro_batches:
        loss = F.cross_entropy(model(ids, mask).logits.flatten(0, 1), labels.flatten(), weight)
        (loss / len(micro_batches)).backward()
    return loss.item()


def global_mean(model, micro_batches, weight):
    mean = sl.GlobalMean([labels for _, _, labels in micro_batches], weight=weight, model=model)
    for ids, mask, labels in micro_batches:
        logits = model(ids, mask).logits
        sl.cross_entropy(logits, labels, weight, class_dim=-1, normalizer=mean).backward()
    return mean.value().item()


def main():
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    pretrained = transformers.AutoModelForTokenClassification.from_pretrained(NAME).eval()
    batches = labelled_batches(tokenizer, pretrained)
    weight = torch.full((pretrained.num_labels,), 10.0)
    weight[pretrained.config.label2id["O"]] = 1  # entities are rare

    say(f"{'':<12}{'loss':^26}{'gradient error':^26}")
    say(f"{'':<12}{'one process':>13}{'GlobalMean':>13}{'local mean':>13}{'GlobalMean':>13}")
    for name, wrap in {"DDP": DistributedDataParallel, "FSDP2": with_fsdp}.items():
        single, model = copy.deepcopy(pretrained), wrap(copy.deepcopy(pretrained))
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
        for step, batch in enumerate(batches):
            for own, parameter in zip(single.parameters(), model.parameters(), strict=True):
                own.data, own.grad = common.whole(parameter.detach()).clone(), None
            exact_loss = local_means(single, [batch], weight)
            exact = [parameter.grad for parameter in single.parameters()]
            mine = [column.chunk(2)[dist.get_rank()].chunk(MICRO_BATCHES) for column in batch]
            errors = []
            for method in (local_means, global_mean):
                optimizer.zero_grad()
                loss = method(model, list(zip(*mine, strict=True)), weight)
                gradients = [common.whole(parameter.grad) for parameter in model.parameters()]
                errors.append(common.relative_error(gradients, exact))
            optimizer.step()
            figures = f"{exact_loss:>13.6f}{loss:>13.6f}{errors[0]:>13.1e}{errors[1]:>13.1e}"
            say(f"{name:<6}step {step}{figures}")
            common.require(errors[1], 1e-5)


if __name__ == "__main__":
    with common.ranks(2):
        main()
