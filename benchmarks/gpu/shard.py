"""Has one process do all the work of a class shard: its messages, their checks and their merge.

Its group is torch's fake one, of a single rank, so a collective is at most a copy on the device.
"""

import functools

import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardloss as sl
from shardloss.sharding import vocab
from shardloss.sharding.collectives import Axis


def vocab_of(case):
    return sl.Vocab(case.classes, _group()) if case.shard else None


@functools.cache
def _group():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    # shardloss itself sends nothing to a group of one.
    vocab.axes_of_group = lambda group: (Axis(group.group_name, 1, (0,)),)
    return dist.group.WORLD
