"""Describing this process, so that workers can run its functions as it would."""

import json
import os
import re
import sys
from functools import lru_cache

from feedline import ranks
from feedline_engine.functions.context import Context
from feedline_engine.functions.ranks import RANK_VARIABLE
from feedline_engine.operators.trainers import distribution_of
from feedline_engine.operators.tuning import options_of
from feedline_engine.plan import Node
from feedline_engine.process.modules import imported_sources
from feedline_protocol.errors import PipelineError
from feedline_protocol.messages import Cluster, Environment

# These variables differ between ranks, terminals or moments. Leaving them out lets the ranks of a run share workers.
# Each job's context carries the variables that give its rank.
_PER_PROCESS = re.compile(
    rf"{RANK_VARIABLE.pattern}|(TORCHELASTIC|PMIX?|SSH|TMUX)(_(?!SIZE).*)?|OMPI_(?!COMM_WORLD_(LOCAL_)?SIZE).*"
    r"|SLURM_(TASK_PID|GTIDS|(CPU|MEM)_BIND.*|STEP_GPUS|GPUS_ON_NODE)|SLURMD_TRES_BIND|GPU_DEVICE_ORDINAL"
    r"|(CUDA|HIP|ROCR|TPU)_VISIBLE_(DEVICES|CHIPS)|ZE_AFFINITY_MASK|JAX_(PROCESS_ID|LOCAL_DEVICE_IDS)"
    r"|ALPS_APP_PE|CROSS_RANK|PRTE_.*"
    r"|OMP_(PLACES|PROC_BIND)|GOMP_CPU_AFFINITY|KMP_AFFINITY|_*KMP_REGISTERED_LIB_\d+"
    r"|_|HOSTNAME|OLDPWD|SHLVL|WINDOWID|COLUMNS|LINES|PYTEST_CURRENT_TEST|FEEDLINE_ADDRESS"
)


_is_per_process = lru_cache(4096)(_PER_PROCESS.fullmatch)


def import_path() -> tuple[str, ...]:
    folder = _working_folder()
    return tuple(os.path.normpath(os.path.join(folder, entry)) for entry in sys.path)


def current_environment(plan: Node, context: Context | None = None) -> Environment:
    """Describe where the functions of a prepared plan are to run."""
    options = options_of(plan)
    executor = options.get("executor")
    variables = {name: value for name, value in os.environ.items() if not _is_per_process(name)}
    rank, world_size = _rank(plan)
    return Environment(
        sys.executable,
        import_path(),
        _working_folder(),
        variables,
        options.get("worker_env", {}),
        imported_sources(),
        executor=executor,
        cluster=_known_cluster() if executor == "ray" else None,
        rank=rank,
        world_size=world_size,
        values=context.checksums() if context else {},
    )


def _rank(plan: Node) -> tuple[int, int]:
    try:
        rank, world_size = ranks.detect()
        if world_size > 1:
            return rank, world_size
    except PipelineError:  # Only `distribute` depends on a launcher's variables being complete.
        named = os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or ""
        if named.isdecimal():
            return int(named), 0
    given = distribution_of(plan)
    return (given.rank or 0, given.world_size or 1) if given else (0, 1)


def _working_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise PipelineError(
            "this process's working folder has been deleted, so workers cannot enter it. Change to one that exists."
        ) from None


def _known_cluster() -> Cluster | None:
    if (ray := sys.modules.get("ray")) and ray.is_initialized():
        context = ray.get_runtime_context()
        return Cluster(context.gcs_address, json.dumps(dict(context.runtime_env), sort_keys=True))
    address = os.environ.get("RAY_ADDRESS")
    return Cluster(address) if address else None
