"""The private names of other packages that shardloss uses, by whose they are.

tests/test_private.py pins each one. Their imports are local, since most of those packages take
longer to load than all of shardloss.
"""

from shardloss._private import (
    accelerate,
    autograd,
    collectives,
    compiler,
    deepspeed,
    dtensor,
    functorch,
    lightning,
    megatron,
    numba,
    pipelining,
    simulation,
    spmd_types,
    tensors,
    torchtitan,
    trl,
    wrappers,
)

__all__ = [
    "accelerate",
    "autograd",
    "collectives",
    "compiler",
    "deepspeed",
    "dtensor",
    "functorch",
    "lightning",
    "megatron",
    "numba",
    "pipelining",
    "simulation",
    "spmd_types",
    "tensors",
    "torchtitan",
    "trl",
    "wrappers",
]
