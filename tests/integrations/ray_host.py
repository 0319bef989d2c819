"""Runs a Ray cluster and `feedline serve --ray` on it, for tests that put both in a network namespace.

Arguments: the daemon's address, and the CPUs of each node. A line on stdin removes the last node.
"""

import json
import os
import subprocess
import sys

from ray.cluster_utils import Cluster

address, head_cpus, *others = sys.argv[1:]
SMALL = {"object_store_memory": 200 << 20}
QUICK = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 6,
}
cluster = Cluster()
try:
    cluster.add_node(num_cpus=int(head_cpus), include_dashboard=False, _system_config=QUICK, **SMALL)
    nodes = [cluster.add_node(num_cpus=int(cpus), **SMALL) for cpus in others]
    serve = ["-m", "feedline_server.cli", "serve", "--detach", "--address", address, "--ray", cluster.address]
    subprocess.run([sys.executable, *serve], check=True, stdout=sys.stderr)
    settings = {
        name: value for name, value in os.environ.items() if name.startswith(("RAY_", "HOME", "AWS_EC2"))
    }
    print(json.dumps({"address": cluster.address, "settings": settings}), flush=True)
    for _ in sys.stdin:
        cluster.remove_node(nodes.pop(), allow_graceful=False)
        print("removed", flush=True)
finally:
    cluster.shutdown()
