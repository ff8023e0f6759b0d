"""Ways to use shardloss without rewriting a training loop."""
