"""A worker's environment variables, and which of them count only when its process starts."""

from collections.abc import Mapping

from feedline_protocol.messages import python_version
from feedline_server.commands import Launch

#: In a launch's variables: the version of Python that its worker must run.
VERSION_VARIABLE = "FEEDLINE_PYTHON"

_ALWAYS = {
    **dict.fromkeys(
        (
            "OMP_NUM_THREADS",
            "OPENBLAS_NUM_THREADS",
            "MKL_NUM_THREADS",
            "NUMEXPR_NUM_THREADS",
            "OPENCV_FOR_THREADS_NUM",
            "RAYON_NUM_THREADS",
            "VECLIB_MAXIMUM_THREADS",
        ),
        "1",
    ),
    "CUDA_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "",
    "JAX_PLATFORMS": "cpu",
}
_UNLESS_SET = {
    "PYTHONHASHSEED": "0",  # so that sets have one order in all workers
    # glibc would give each large array fresh pages, and fault them in again for every element.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
    # A large copy is nearly always into a batch, which this core will not read again: bypass the cache.
    "GLIBC_TUNABLES": f"glibc.cpu.x86_non_temporal_threshold={256 << 10}",
}
_READ_AT_START = (
    "PYTHON",
    "LD_",
    "DYLD_",
    "MALLOC_",
    "GLIBC_",
    "NPY_",
    "OMP_",
    "OPENBLAS_",
    "MKL_",
    "LC_",
    "LANG",
)


def worker_variables(variables: Mapping[str, str], overrides: Mapping[str, str]) -> dict[str, str]:
    # Only a service's own process may speak to systemd.
    inherited = {name: value for name, value in variables.items() if name != "NOTIFY_SOCKET"}
    return {**_UNLESS_SET, **inherited, **_ALWAYS, **overrides}


def launch_for(python: str, variables: Mapping[str, str], version: str | None = None) -> Launch:
    early = (
        item for item in variables.items() if item[0].startswith(_READ_AT_START) or item[0] in ("HOME", "TZ")
    )
    return Launch(python, (*sorted(early), (VERSION_VARIABLE, version or python_version())))
