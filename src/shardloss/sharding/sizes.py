"""min and max for sizes.

Under LocalTensorMode a size is one int a rank, which the builtins cannot compare. But torch 2.11's
Dynamo can trace only the builtins.
"""

import torch


def smaller(a: int, b: int) -> int:
    return min(a, b) if torch.compiler.is_dynamo_compiling() else torch.sym_min(a, b)


def larger(a: int, b: int) -> int:
    return max(a, b) if torch.compiler.is_dynamo_compiling() else torch.sym_max(a, b)
