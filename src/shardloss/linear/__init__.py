"""`LinearLogits`: logits that are made a chunk of tokens at a time, and never all exist."""
