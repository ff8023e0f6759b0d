"""Caches gpt2's top classes on two vocabulary shards, and distils them into distilgpt2."""

import common
import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import say

import shardloss as sl

STEPS, ROWS, LENGTH, K, TEMPERATURE = 3, 4, 48, 64, 2.0


@torch.no_grad()
def cache_teacher(batches):
    """A `TopK` for each batch. The teacher is freed on return."""
    _, teacher, head = common.language_model("openai-community/gpt2")
    vocab, shard = sl.Vocab(len(head), dist.group.WORLD), head.chunk(2)[dist.get_rank()]
    cache, errors = [], []
    for ids, _ in batches:
        hidden = teacher(ids).last_hidden_state
        top = sl.top_k(sl.LinearLogits(hidden, shard), K, vocab=vocab)
        cache.append(top)

        # The same in one process. Near ties may swap ids, so those are judged by their values.
        logq = F.linear(hidden.double(), head.double()).log_softmax(-1)
        found = [top.logprobs, logq.gather(-1, top.indices)]
        errors.append(common.relative_error(found, [logq.topk(K).values] * 2))
    mass = torch.cat([top.logprobs.exp().sum(-1) for top in cache]).mean()
    say(f"cached {K} of {len(head)} classes, {mass:.0%} of the mass; error {max(errors):.1e}")
    common.require(max(errors), of="log-probability")
    return cache


def main():
    tokenizer, student, student_head = common.language_model("distilbert/distilgpt2")
    texts = [common.paragraphs()[step::100][:ROWS] for step in range(STEPS)]
    batches = [common.encode(tokenizer, each, LENGTH) for each in texts]
    cache = cache_teacher(batches)
    vocab = sl.Vocab(len(student_head), dist.group.WORLD)
    shard = student_head.chunk(2)[dist.get_rank()].clone().requires_grad_()
    optimizer = torch.optim.SGD([*student.parameters(), shard], lr=2e-3)

    for step, ((ids, labels), top) in enumerate(zip(batches, cache, strict=True)):
        mask, hidden = labels != -100, student(ids).last_hidden_state
        loss = sl.distillation_loss(
            sl.LinearLogits(hidden, shard),
            top,
            temperature=TEMPERATURE,
            token_weight=mask,
            vocab=vocab,
        )
        optimizer.zero_grad()
        loss.backward(retain_graph=True)

        # The same step in one process.
        head = common.gather(shard.detach()).requires_grad_()
        logp = (F.linear(hidden[mask], head) / TEMPERATURE).double().log_softmax(-1)
        logp = logp.gather(-1, top.indices[mask])
        logq = (top.logprobs[mask].double() / TEMPERATURE).log_softmax(-1)
        exact = F.kl_div(logp, logq, log_target=True, reduction="batchmean")
        gradients = [*(p.grad for p in student.parameters()), common.gather(shard.grad)]
        error = common.relative_error(
            gradients, torch.autograd.grad(exact, [*student.parameters(), head])
        )
        say(f"step {step}: KL {loss:.6f}, in one process {exact:.6f}; gradient error {error:.1e}")
        common.require(error)
        optimizer.step()


if __name__ == "__main__":
    with common.ranks(2):
        main()
