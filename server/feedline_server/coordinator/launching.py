"""A worker's environment variables, and which of them count only when its process starts."""

import re
from collections.abc import Mapping

from feedline_protocol.messages import python_version
from feedline_server.commands import Launch

#: In a launch's variables: the version of Python that its worker must run.
VERSION_VARIABLE = "FEEDLINE_PYTHON"

_SINGLE_THREADED = ("OMP", "OPENBLAS", "MKL", "NUMEXPR", "RAYON")
_ALWAYS = {
    **{f"{library}_NUM_THREADS": "1" for library in _SINGLE_THREADED},
    "OMP_PROC_BIND": "false",  # Otherwise OpenMP would bind every worker to the same first core.
    "OPENCV_FOR_THREADS_NUM": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "",
    "JAX_PLATFORMS": "cpu",
}
# Only a service's own process may speak to systemd, and the others bind threads to cores.
_NEVER = ("NOTIFY_SOCKET", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_UNLESS_SET = {
    "PYTHONHASHSEED": "0",  # so that sets have one order in all workers
    # glibc would give each large array fresh pages, and fault them in again for every element.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
    # A large copy is nearly always into a batch, which this core will not read again: bypass the cache.
    "GLIBC_TUNABLES": f"glibc.cpu.x86_non_temporal_threshold={256 << 10}",
}
#: The variables that count only as a process starts. The others can be set later, for each job.
_READ_AT_START = re.compile(r"HOME|TZ|(PYTHON|LANG|(LD|DYLD|MALLOC|GLIBC|NPY|OMP|OPENBLAS|MKL|LC)_).*")


def worker_variables(variables: Mapping[str, str], overrides: Mapping[str, str]) -> dict[str, str]:
    inherited = {name: value for name, value in variables.items() if name not in _NEVER}
    return {**_UNLESS_SET, **inherited, **_ALWAYS, **overrides}


def launch_for(python: str, variables: Mapping[str, str], version: str | None = None) -> Launch:
    early = (item for item in variables.items() if _READ_AT_START.fullmatch(item[0]))
    return Launch(python, (*sorted(early), (VERSION_VARIABLE, version or python_version())))
