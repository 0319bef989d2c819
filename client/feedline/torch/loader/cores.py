"""How many cores are this rank's."""

import os
import re
from contextlib import suppress

import torch

from feedline.preparing import ranks
from feedline_protocol.cgroups import cpu_quota
from feedline_protocol.errors import PipelineError

# Slurm writes "4(x2),3" for two nodes of four tasks and one of three.
_RANKS_ON_NODE = (
    *("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"),
    "SLURM_STEP_TASKS_PER_NODE",
)


def share_of_cores() -> int:
    """The job's cores on this machine, divided among its ranks here."""
    own = launchers = os.sched_getaffinity(0)
    with suppress(OSError):  # A launcher may have bound each rank to a part of its own cores already.
        launchers = own | os.sched_getaffinity(os.getppid())
    cores = min(len(launchers), cpu_quota() or len(launchers))
    return max(1, min(len(own), cores // _ranks_on_node()))


def _ranks_on_node() -> int:
    for name in _RANKS_ON_NODE:
        if found := re.match(r"[1-9]\d*", os.environ.get(name, "")):
            return int(found[0])
    with suppress(PipelineError):  # Lightning's launcher says only how many ranks there are in all.
        _, size = ranks.detect(only_size=True)
        return min(size, torch.cuda.device_count() or size)
    return 1
