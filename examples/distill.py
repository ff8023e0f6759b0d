"""Distils gpt2 into distilgpt2 on two vocabulary shards, from hidden states to loss."""

import common
import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import say

import shardloss as sl

STEPS, ROWS, LENGTH, TEMPERATURE = 3, 4, 48, 2.0


def main():
    tokenizer, student, student_head = common.language_model("distilbert/distilgpt2")
    _, teacher, teacher_head = common.language_model("openai-community/gpt2")
    vocab = sl.Vocab(len(student_head), dist.group.WORLD)
    shard = student_head.chunk(2)[dist.get_rank()].clone().requires_grad_()
    teacher_shard = teacher_head.chunk(2)[dist.get_rank()]
    optimizer = torch.optim.SGD([*student.parameters(), shard], lr=2e-3)

    for step in range(STEPS):
        ids, labels = common.encode(tokenizer, common.paragraphs()[step::100][:ROWS], LENGTH)
        mask, hidden = labels != -100, student(ids).last_hidden_state
        with torch.no_grad():
            teacher_hidden = teacher(ids).last_hidden_state

        loss = sl.distillation_loss(
            sl.LinearLogits(hidden, shard),
            sl.LinearLogits(teacher_hidden, teacher_shard),
            temperature=TEMPERATURE,
            token_weight=mask,
            vocab=vocab,
        )
        optimizer.zero_grad()
        loss.backward(retain_graph=True)

        # The same step in one process.
        head = common.gather(shard.detach()).requires_grad_()
        logp = (F.linear(hidden[mask], head) / TEMPERATURE).double().log_softmax(-1)
        logq = (F.linear(teacher_hidden[mask], teacher_head) / TEMPERATURE).double().log_softmax(-1)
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
