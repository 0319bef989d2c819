"""Which of a trainer's environment variables go to the cluster. The others may be secrets, and stay here."""

import re
from collections.abc import Collection, Mapping

# These count only as a process starts. Paths among such variables stay the node's own.
_READ_AT_START = re.compile(r"PYTHONHASHSEED|TZ|(MALLOC|GLIBC|NPY|OMP|OPENBLAS|MKL)_.*")
_NEEDED = re.compile(
    r"HOME|PATH|XDG_CACHE_HOME|LANG|LANGUAGE|LC_(ALL|COLLATE|CTYPE|MESSAGES|MONETARY|NUMERIC|TIME)"
    r"|\w+_NUM_THREADS|OPENCV_FOR_THREADS_NUM|VECLIB_MAXIMUM_THREADS|TOKENIZERS_PARALLELISM"
    r"|(CUDA|HIP)_VISIBLE_DEVICES|JAX_PLATFORMS"
    r"|(LOCAL_|GROUP_|ROLE_|NODE_)?(RANK|WORLD_SIZE)|SLURM_(PROCID|LOCALID|NODEID|NTASKS)"
    r"|(OMPI_COMM_WORLD|PMIX?)_(LOCAL_)?(RANK|SIZE)"
)


def read_at_start(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if _READ_AT_START.fullmatch(name)}


def for_actors(variables: Mapping[str, str], set_by_ray: Collection[str]) -> dict[str, str]:
    """Return the variables that make an actor compute as a local worker does, less those of Ray's `runtime_env`."""
    needed = {name: value for name, value in variables.items() if _NEEDED.fullmatch(name)}
    needed |= read_at_start(variables)
    return {name: value for name, value in needed.items() if name not in set_by_ray}
