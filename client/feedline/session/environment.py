"""Describing this process, so that workers can run its functions as it would."""

import json
import os
import re
import sys

from feedline_protocol.stamps import imported_sources
from feedline_protocol.transport.messages import Cluster, Environment

# These differ between ranks, terminals or moments. Leaving them out lets such processes share workers.
_PRIVATE = re.compile(
    r"(LOCAL_|GROUP_|ROLE_|NODE_)?RANK|(TORCHELASTIC|OMPI|PMIX?|SSH|TMUX)(_.*)?"
    r"|SLURM_(PROCID|LOCALID|NODEID|TASK_PID|GTIDS|CPU_BIND.*)|(CUDA|HIP|ROCR)_VISIBLE_DEVICES"
    r"|_|HOSTNAME|OLDPWD|SHLVL|WINDOWID|COLUMNS|LINES|PYTEST_CURRENT_TEST|FEEDLINE_ADDRESS"
)


def import_path() -> tuple[str, ...]:
    return tuple(os.path.abspath(entry) for entry in sys.path)


def current_environment(overrides: dict[str, str], executor: str | None = None) -> Environment:
    variables = {name: value for name, value in os.environ.items() if not _PRIVATE.fullmatch(name)}
    cluster = _known_cluster() if executor == "ray" else None
    return Environment(
        sys.executable,
        import_path(),
        os.getcwd(),
        variables,
        overrides,
        imported_sources(),
        executor=executor,
        cluster=cluster,
    )


def _known_cluster() -> Cluster | None:
    if (ray := sys.modules.get("ray")) and ray.is_initialized():
        context = ray.get_runtime_context()
        return Cluster(context.gcs_address, json.dumps(dict(context.runtime_env), sort_keys=True))
    address = os.environ.get("RAY_ADDRESS")
    return Cluster(address) if address else None
