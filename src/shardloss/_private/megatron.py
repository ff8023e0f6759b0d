"""Megatron-Core."""

GPT_POSTPROCESS = "_postprocess"  # where Megatron's GPTModel makes the logits that verl skips
