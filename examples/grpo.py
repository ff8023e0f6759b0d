"""GRPO on distilgpt2 with two vocabulary shards: sample a group, then take clipped policy steps."""

import common
import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import say

import shardloss as sl

PROMPT = "A Python program is made of"
GROUP, NEW_TOKENS, STEPS, CLIP, ENTROPY_BONUS = 6, 16, 3, 0.2, 0.01


def objective(stats, old_logprob, advantage):
    ratio = (stats.logprob - old_logprob).exp()
    gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
    return -gain - ENTROPY_BONUS * stats.entropy


@torch.no_grad()
def sample(trunk, head, prompt):
    ids = prompt.repeat(GROUP, 1)
    for _ in range(NEW_TOKENS):
        probs = F.linear(trunk(ids).last_hidden_state[:, -1], head).softmax(-1)
        ids = torch.cat([ids, torch.multinomial(probs, 1)], 1)
    dist.broadcast(ids, 0)
    return ids


def main():
    tokenizer, trunk, head = common.language_model("distilbert/distilgpt2")
    prompt = tokenizer(PROMPT, return_tensors="pt").input_ids
    ids = sample(trunk, head, prompt)
    rewards = torch.tensor([len(set(tokenizer.decode(row).split())) for row in ids]).float()
    advantage = ((rewards - rewards.mean()) / (rewards.std() + 1e-6))[:, None]  # for varied words
    actions = sl.shift_labels(ids)
    actions[:, : prompt.shape[1] - 1] = -100

    vocab = sl.Vocab(len(head), dist.group.WORLD)
    shard = head.chunk(2)[dist.get_rank()].clone().requires_grad_()
    optimizer = torch.optim.SGD([*trunk.parameters(), shard], lr=2e-3)
    with torch.no_grad():
        logits = sl.LinearLogits(trunk(ids).last_hidden_state, shard)
        old_logprob = sl.token_stats(logits, actions, vocab=vocab).logprob

    for step in range(STEPS):
        hidden = trunk(ids).last_hidden_state
        logits, extras = sl.LinearLogits(hidden, shard), (old_logprob, advantage)
        loss = sl.token_loss(logits, actions, objective, *extras, entropy=True, vocab=vocab)
        optimizer.zero_grad()
        loss.backward(retain_graph=True)

        # The same step in one process.
        head = common.gather(shard.detach()).requires_grad_()
        logp = F.linear(hidden, head).double().log_softmax(-1)
        logprob = logp.gather(-1, actions.clamp(min=0)[..., None])[..., 0]
        stats = sl.TokenStats(logprob, None, -(logp.exp() * logp).sum(-1), None)
        exact = objective(stats, *extras)[actions != -100].mean()
        gradients = [*(p.grad for p in trunk.parameters()), common.gather(shard.grad)]
        error = common.relative_error(
            gradients, torch.autograd.grad(exact, [*trunk.parameters(), head])
        )
        say(f"step {step}: loss {loss:.6f}, in one process {exact:.6f}; gradient error {error:.1e}")
        common.require(error)
        optimizer.step()


if __name__ == "__main__":
    with common.ranks(2):
        main()
