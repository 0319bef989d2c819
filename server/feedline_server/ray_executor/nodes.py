"""The cluster's nodes, and which of them gets the next actor."""

import os
import threading
from collections import Counter
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from feedline_server.ray_executor.actor import Actor
from feedline_server.ray_executor.logs import LogMonitor
from feedline_server.ray_executor.variables import for_actors, read_at_start


class Nodes:
    """Actors reserve no CPUs: a pool would take them all, and leave trainers and other pools waiting for ever."""

    def __init__(self) -> None:
        self._cpus: dict[str, int] = {}
        self._actors: Counter[str] = Counter()
        self._monitors: dict[str, Any] = {}
        self._lock = threading.Lock()
        #: The variables that the trainer's `runtime_env` sets in every actor.
        self.set_by_ray = frozenset(ray.get_runtime_context().runtime_env.get("env_vars", ()))
        early = read_at_start(for_actors(os.environ, self.set_by_ray))
        self._actor_class = ray.remote(num_cpus=0, runtime_env={"env_vars": early})(Actor)
        self._monitor_class = ray.remote(num_cpus=0)(LogMonitor)

    def count_cpus(self) -> int:
        cpus = {node["NodeID"]: int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]}
        self._cpus = {node: count for node, count in cpus.items() if count}
        return sum(cpus.values())

    def start_actor(self) -> tuple[str, Any, Any]:
        """Start an actor where most CPUs are spare. Return its node, itself and the node's witness."""
        self.count_cpus()
        with self._lock:
            cpus = self._cpus
            node = max(cpus, key=lambda node: cpus[node] - self._actors[node])
            self._actors[node] += 1
            there = NodeAffinitySchedulingStrategy(node, soft=False)
            if node not in self._monitors:
                self._monitors[node] = self._monitor_class.options(scheduling_strategy=there).remote()
            return node, self._actor_class.options(scheduling_strategy=there).remote(), self._monitors[node]

    def leave(self, node: str, dead_monitor: Any) -> None:
        with self._lock:
            self._actors[node] -= 1
            if dead_monitor is not None and self._monitors.get(node) is dead_monitor:
                del self._monitors[node]
