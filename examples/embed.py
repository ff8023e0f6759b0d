"""Fine-tunes a sentence encoder on two ranks with unequal batches, to match halves of paragraphs.

Each step's gradients are compared with one process on the whole batch. Beside shardloss's are
those of a common recipe, which gathers the other rank's features without their gradient.
"""

import copy
import math

import common
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from common import say
from torch.nn.parallel import DistributedDataParallel

import shardloss as sl

NAME, STEPS, ROWS = "sentence-transformers/all-MiniLM-L6-v2", 5, (11, 5)


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bert = transformers.AutoModel.from_pretrained(NAME, add_pooling_layer=False)
        self.log_scale = torch.nn.Parameter(torch.tensor(math.log(20)))

    def forward(self, ids, mask):
        """`ids` is [pairs, 2, length]. Gives the queries, the keys and the scale."""
        hidden = self.bert(ids.flatten(0, 1), mask.flatten(0, 1)).last_hidden_state
        pooled = F.normalize((hidden * mask.flatten(0, 1)[..., None]).sum(1), dim=-1)
        return pooled[::2], pooled[1::2], self.log_scale.exp()


def halves(tokenizer, texts):
    words = [text.split() for text in texts]
    parts = [" ".join(x) for w in words for x in (w[: len(w) // 2], w[len(w) // 2 :])]
    batch = tokenizer(parts, padding=True, truncation=True, max_length=32, return_tensors="pt")
    return [x.unflatten(0, (-1, 2)) for x in (batch.input_ids, batch.attention_mask)]


def stored(queries, keys, scale):
    logits, matches = scale * queries @ keys.T, torch.arange(len(queries))
    return (F.cross_entropy(logits, matches) + F.cross_entropy(logits.T, matches)) / 2


def with_the_other_ranks(features):
    parts = list(common.gather(features.detach()).split(ROWS))
    parts[dist.get_rank()] = features
    return torch.cat(parts)


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return [parameter.grad for parameter in model.parameters()]


def main():
    tokenizer, encoder = transformers.AutoTokenizer.from_pretrained(NAME), Encoder().eval()
    model = DistributedDataParallel(encoder)  # without dropout, gradients can be compared
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    say(f"{'':4}{'loss':>22}{'gradient error':>29}")
    say(f"{'step':4}{'one process':>14}{'shardloss':>12}{'plain gather':>17}{'shardloss':>12}")
    for step in range(STEPS):
        batch = halves(tokenizer, common.paragraphs()[step::20][: sum(ROWS)])
        own = [x.split(ROWS)[dist.get_rank()] for x in batch]

        one = copy.deepcopy(encoder).double()
        exact = gradients(one, whole := stored(*one(*batch)))
        *features, scale = model(*own)
        usual = gradients(model, stored(*map(with_the_other_ranks, features), scale))
        usual_error = common.relative_error(usual, exact)

        queries, keys, scale = model(*own)
        loss = sl.contrastive_loss(queries, keys, scale=scale, model=model)
        error = common.relative_error(gradients(model, loss), exact)
        optimizer.step()

        say(f"{step:4}{whole:14.6f}{loss:12.6f}{usual_error:17.1%}{error:12.1e}")
        common.require(error)
        common.require(abs(loss / whole - 1), of="loss")


if __name__ == "__main__":
    with common.ranks(2):
        main()
