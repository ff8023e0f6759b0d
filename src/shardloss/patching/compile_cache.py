"""Keeps graphs with a patched loss apart in torch.compile's disk cache.

The cache's key is made from a graph in which a loss is still one call. So it is the same with and
without the patch, and on every rank, though the compiled code holds a rank's offsets and groups.
"""

import torch
from torch.distributed.tensor import DTensor

from shardloss import _private
from shardloss._version import __version__
from shardloss.sharding import dtensors

_MARK = "|shardloss "


def separate_from_other_graphs(dtensor: DTensor) -> None:
    """If a graph is being captured, add what its key lacks, until that one compilation ends.

    This runs at the loss, not in `patch`, which may come before there are ranks. Other graphs keep
    their keys, and a tag of the user's own stays.
    """
    # Where Dynamo steps through the loss itself, the graph already shows all of this.
    if torch.compiler.is_dynamo_compiling() or not _private.compiler.dynamo_is_capturing():
        return
    mesh, config = dtensor.device_mesh, torch.compiler.config
    groups = dtensors.axes_of(mesh, [True] * mesh.ndim)
    tag = f"{_MARK}{__version__} at {mesh.get_coordinate()} in {groups}"
    if tag not in config.cache_key_tag:
        config.cache_key_tag += tag
    _private.compiler.after_each_compilation(_remove_tags)


def _remove_tags(_: object) -> None:
    config = torch.compiler.config
    if _MARK in config.cache_key_tag:
        config.cache_key_tag = config.cache_key_tag.partition(_MARK)[0]
