"""The `Backend` and the `TokenBackend` in Triton, for CUDA and ROCm."""

from shardloss.kernels.triton_backend.merge import compare, normalize, pair_norms
from shardloss.kernels.triton_backend.messages import read_headers, write_message
from shardloss.kernels.triton_backend.rows import row_dots, row_sums
from shardloss.kernels.triton_backend.stored import (
    divergence_grad,
    divergence_terms,
    logit_grad,
    row_stats,
    row_top,
)
from shardloss.kernels.triton_backend.tokens import softmax_factors, validate_targets, weighted_sum

__all__ = [
    "compare",
    "divergence_grad",
    "divergence_terms",
    "logit_grad",
    "normalize",
    "pair_norms",
    "read_headers",
    "row_dots",
    "row_stats",
    "row_sums",
    "row_top",
    "softmax_factors",
    "validate_targets",
    "weighted_sum",
    "write_message",
]
