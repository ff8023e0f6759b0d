"""Per-token statistics of a softmax over class shards, and their gradients."""
