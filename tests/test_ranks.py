"""The pool of ranks that the other tests run on."""

import torch
import torch.distributed as dist

from tests.support.ranks import mesh


def test_every_group_has_one_worker(ranks):
    """If torch made its groups another way, the only other sign would be a rare crash."""

    def run():
        for group in (dist.group.WORLD, *mesh(2, 2).get_all_groups()):
            assert group._get_backend(torch.device("cpu")).options._threads == 1

    ranks.run(run)
