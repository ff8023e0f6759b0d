"""A whole training step of a transformers model."""

import copy

import torch

NAME, ROWS = "distilbert/distilgpt2", 2


def training_step(report, dropout=True):
    import transformers

    from shardloss.integrations.transformers import fuse_loss

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    length = 16 if report.quick else 1024
    stock = transformers.AutoModelForCausalLM.from_pretrained(NAME).train(dropout)
    tokens = torch.randint(stock.config.vocab_size, (ROWS, length))
    labels = tokens.where(torch.arange(length) >= length // 2, -100)

    def case(model, keep_outputs):
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

        def run():
            outputs = model(tokens, labels=labels, use_cache=False)
            loss = outputs.loss
            if not keep_outputs:
                del outputs
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return run

    # A plain loop holds the outputs, and so the logits, through backward. The Trainer does not.
    models = {"stock": stock, "shardloss": fuse_loss(copy.deepcopy(stock), strict=True)}
    loops = {"outputs kept": True, "outputs dropped": False}
    cases = {
        f"{name}, {loop}": case(models[name], loops[loop]) for loop in loops for name in models
    }
    name = f"distilgpt2 step {'with' if dropout else 'without'} dropout"
    title = f"{name}, half prompt, {ROWS} x {length} tokens, float32"
    times = report.table(title, cases, plot=dropout)
    for loop in loops:
        theirs, ours = f"stock, {loop}", f"shardloss, {loop}"
        report.target(f"speed-up, {loop}", times[theirs] / times[ours], least=1.2)
        saved = (report.peak_mib(theirs) - report.peak_mib(ours)) / 1024
        report.target(f"peak memory saved, {loop}", saved, least=0.8, unit="GiB")


def step_without_dropout(report):
    """With dropout, a CPU stores the attention matrices, which then outweigh the logits."""
    training_step(report, dropout=False)
