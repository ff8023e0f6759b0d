"""A whole training step of a transformers model."""

import copy

import torch

NAME, ROWS = "distilbert/distilgpt2", 2


def training_step(report):
    import transformers

    from shardloss.integrations.transformers import fuse_loss

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    length = 16 if report.quick else 1024
    stock = transformers.AutoModelForCausalLM.from_pretrained(NAME).train()
    tokens = torch.randint(stock.config.vocab_size, (ROWS, length))
    labels = tokens.where(torch.arange(length) >= length // 2, -100)

    def case(model):
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

        def run():
            model(tokens, labels=labels, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return run

    fused = fuse_loss(copy.deepcopy(stock), strict=True)
    title = f"distilgpt2 step, {ROWS} x {length} tokens, half prompt, float32"
    times = report.table(title, {"stock": case(stock), "shardloss": case(fused)}, plot=True)
    report.target("speed-up", times["stock"] / times["shardloss"], least=1.2)
    saved = (report.peak_mib("stock") - report.peak_mib("shardloss")) / 1024
    report.target("peak memory saved", saved, least=0.8, unit="GiB")
