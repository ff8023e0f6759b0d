"""The command, with faults planted in its workers. Run as a script."""

import os
import pathlib
import signal
import sys
import time

import torch.distributed as dist

from shardloss.audit import cli, ranks
from shardloss.patching import torch_losses

run_trial, exact_loss = ranks.run_trial, torch_losses.exact_loss


def faulty_trial(case, patched, device_type):
    if folder := os.environ.get("WORKERS_WAIT_IN"):
        pathlib.Path(folder, str(os.getpid())).touch()
        time.sleep(600)
    if not patched and case.layout == "batch" and dist.get_rank() == 1:
        if case.reduction == "mean":
            time.sleep(600)
        if case.reduction == "sum":
            os.kill(os.getpid(), signal.SIGKILL)
        return ranks.Outcome("raises", "KeyError: on one rank only")
    return run_trial(case, patched, device_type)


def wrong_for_partial_input(name, call):
    is_partial = call["input"].placements[0].is_partial()
    loss = exact_loss(name, call)
    if is_partial:
        loss.register_hook(lambda grad: grad * dist.get_world_size())
    return loss


if __name__ == "__main__":
    ranks.run_trial, torch_losses.exact_loss = faulty_trial, wrong_for_partial_input
    sys.exit(cli.main(["audit", *sys.argv[1:]]))
