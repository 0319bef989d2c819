"""Finding this process's rank, the number of ranks, and the launch that started them."""

import os
import sys
from typing import Any

from feedline_engine.functions.ranks import jax_group
from feedline_protocol.errors import PipelineError

# The variables for the rank and the size. A launcher comes before those that it may run inside, whose variables its
# processes inherit: torchrun, then Open MPI, then MVAPICH, then Hydra (MPICH and Intel MPI), and then
# Horovod, LSF's jsrun and Flux. Slurm is the last.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("HOROVOD_RANK", "HOROVOD_SIZE"),
    ("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"),
    ("FLUX_TASK_RANK", "FLUX_JOB_SIZE"),
)
# At these values or above, these variables show that the process is one of several, but not of how many. Lower values
# mean nothing: Hugging Face's launchers write LOCAL_RANK=-1 for none, and a shell that Slurm started may have rank 0.
_LAUNCHER_HINTS = {"LOCAL_RANK": 0, "PMIX_RANK": 1, "PMI_ID": 1, "PALS_RANKID": 1}
# These variables are the same for all ranks of a launch.
_LAUNCH_NAMES = (
    *("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"),
    *("PMIX_NAMESPACE", "SLURM_JOB_ID", "SLURM_STEP_ID"),
)
# Slurm's step numbers from this one on mean a batch script or salloc's shell.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
_ADVICE = "Set both, start the process group before reading, or pass rank= and world_size= to distribute."


def detect(only_size: bool = False) -> tuple[int, int]:
    """Return the rank and the number of ranks. With `only_size`, a rank that is not known yet is given as 0."""
    return _from_framework() or _from_launcher(only_size)


def in_group(group: Any) -> tuple[int, int, int]:
    """Return this process's rank in a torch process group, the group's size, and the number of all ranks."""
    torch = torch_distributed()
    try:
        group = group.get_group() if hasattr(group, "mesh_dim_names") else group
    except RuntimeError as error:
        raise PipelineError(
            f'distribute needs one dimension of the mesh, such as mesh["dp"]: {error}'
        ) from None
    if not torch or not isinstance(group, torch.ProcessGroup):
        raise PipelineError(
            "distribute's group must be a torch process group that this process belongs to, or a DeviceMesh of "
            f"one dimension, not {group!r:.80}. Give each rank its own data-parallel group."
        )
    return torch.get_rank(group), torch.get_world_size(group), torch.get_world_size()


def torch_distributed() -> Any:
    """Return `torch.distributed` if this process is in a process group, or else None."""
    torch = sys.modules.get("torch.distributed")
    return torch if torch and torch.is_available() and torch.is_initialized() else None


def launch() -> str:
    """Return text that tells this launch from others. All processes without a launcher get the same."""
    return " ".join(os.environ.get(name, "") for name in _LAUNCH_NAMES)


def _from_framework() -> tuple[int, int] | None:
    if torch := torch_distributed():
        return torch.get_rank(), torch.get_world_size()
    return jax_group()


def _from_launcher(only_size: bool) -> tuple[int, int]:
    pairs = [pair for pair in (*_LAUNCHERS, *_slurm_step()) if any(map(os.environ.get, pair))]
    if not pairs:
        for name, least in _LAUNCHER_HINTS.items():
            if (value := _number(name)) is not None and value >= least:
                raise PipelineError(f"distribute found {name} but neither RANK nor WORLD_SIZE. {_ADVICE}")
        return 0, 1
    rank_name, size_name = pairs[0]
    rank, size = _number(rank_name), _number(size_name)
    # A job script often exports half of a pair, which an outer launcher that agrees with it completes.
    for names in pairs:
        its_rank, its_size = map(_number, names)
        agrees = rank in (None, its_rank) and size in (None, its_size)
        if agrees and its_rank is not None and its_size is not None:
            return _checked(names[0], its_rank, names[1], its_size)
    if size_name == "WORLD_SIZE" and size is not None:
        if (rank := _lightning_rank(size)) is not None:
            return _checked("LOCAL_RANK", rank, size_name, size)
        if only_size and size > 0 and (os.environ.get("LOCAL_RANK") or os.environ.get("NODE_RANK")):
            return 0, size
    found, missing = (size_name, rank_name) if rank is None else (rank_name, size_name)
    raise PipelineError(f"distribute found {found}={os.environ[found]} but no {missing}. {_ADVICE}")


def _slurm_step() -> list[tuple[str, str]]:
    """Return Slurm's pair of variables if `srun` started this process. A batch script is always one process."""
    step, size = _number("SLURM_STEP_ID"), _number("SLURM_STEP_NUM_TASKS")
    if step is not None and step >= _FIRST_SPECIAL_STEP:
        return []
    if size is not None:
        has_inner_launcher = any(os.environ.get(size_name) for _, size_name in _LAUNCHERS)
        if size > 1 and os.environ.get("SLURM_PTY_PORT") and os.isatty(0) and not has_inner_launcher:
            raise PipelineError(
                f"distribute runs in the terminal of `srun --pty` with {size} tasks, and cannot tell whether the "
                "others run this program. Use --ntasks=1, or pass rank= and world_size= to distribute."
            )
        return [("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")]
    in_job = os.environ.get("SLURM_JOB_ID") or not os.environ.get("SLURM_NTASKS")
    if step is None and in_job and not _number("SLURM_PROCID"):
        return []
    return [("SLURM_PROCID", "SLURM_NTASKS")]


def _lightning_rank(size: int) -> int | None:
    """Lightning's launcher sets no RANK, nor the ranks on a node. Return the rank if only one is possible."""
    local, node = _number("LOCAL_RANK"), _number("NODE_RANK")
    if local is None or node is None or min(local, node) < 0:
        return None
    node_sizes = (each for each in range(local + 1, size // (node + 1) + 1) if size % each == 0)
    ranks = {node * node_size + local for node_size in node_sizes}
    return ranks.pop() if len(ranks) == 1 else None


def _checked(rank_name: str, rank: int, size_name: str, size: int) -> tuple[int, int]:
    if not 0 <= rank < size:
        raise PipelineError(
            f"distribute found {rank_name}={rank} and {size_name}={size}. A rank must be from 0 to the size less 1."
        )
    return rank, size


def _number(name: str) -> int | None:
    text = os.environ.get(name)
    try:
        return int(text) if text else None
    except ValueError:
        raise PipelineError(f"distribute needs a whole number in {name}, not {text!r:.80}.") from None
