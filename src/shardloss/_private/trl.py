"""TRL."""

# The name under which `trl.trainer.utils` calls its fused output layer.
KERNEL = "_ChunkedLogProbFunction"
DIVERGENCE = "_chunked_divergence_loss"  # the caller of its distillation kernel
