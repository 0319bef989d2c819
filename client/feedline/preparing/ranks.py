"""Finding this process's rank and the number of ranks."""

import os
import sys

from feedline_protocol.errors import PipelineError

# The first of each pair gives the rank, and the first of the rest that is set gives the size.
_LAUNCHERS = (("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"))
_ADVICE = "Set both, or pass rank= and world_size= to distribute."


def detect() -> tuple[int, int]:
    return _of_framework() or _of_launcher() or (0, 1)


def _of_framework() -> tuple[int, int] | None:
    torch, jax = sys.modules.get("torch.distributed"), sys.modules.get("jax")
    if torch and torch.is_available() and torch.is_initialized():
        return torch.get_rank(), torch.get_world_size()
    if jax and jax.distributed.is_initialized():
        return jax.process_index(), jax.process_count()
    return None


def _of_launcher() -> tuple[int, int] | None:
    for rank_name, *size_names in _LAUNCHERS:
        size_name = next((name for name in size_names if os.environ.get(name)), size_names[-1])
        rank, size = _number(rank_name), _number(size_name)
        if rank is None and size is None:
            continue
        if rank is None or size is None:
            found, missing = (size_name, rank_name) if rank is None else (rank_name, size_name)
            raise PipelineError(f"distribute found {found}={os.environ[found]} but no {missing}. {_ADVICE}")
        if not 0 <= rank < size:
            raise PipelineError(
                f"distribute found {rank_name}={rank} and {size_name}={size}. A rank must be from 0 to the size less 1."
            )
        return rank, size
    if _number("LOCAL_RANK") not in (None, -1):  # Hugging Face's launchers write -1 for none
        raise PipelineError(f"distribute found LOCAL_RANK but neither RANK nor WORLD_SIZE. {_ADVICE}")
    return None


def _number(name: str) -> int | None:
    text = os.environ.get(name)
    try:
        return int(text) if text else None
    except ValueError:
        raise PipelineError(f"distribute needs a whole number in {name}, not {text!r:.80}.") from None
