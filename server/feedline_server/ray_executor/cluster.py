"""The Ray driver's view of its cluster: the nodes that run its actors, and what it keeps in the object store."""

import os
import secrets
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from feedline_protocol.refs import Refs, Stored
from feedline_protocol.shm.segments import MEMORY_HEAP, address_of
from feedline_protocol.shm.writing import Buffer
from feedline_server.ray_executor.actor import Actor
from feedline_server.ray_executor.logs import LogMonitor
from feedline_server.ray_executor.variables import for_actors, read_at_start


class Nodes:
    """Places actors. They reserve no CPUs, or a pool would take all and leave trainers and other pools waiting."""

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
        """Start an actor where most CPUs are spare. Return its node, itself and the node's log monitor."""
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


class _Segment(NamedTuple):
    reference: Any
    node: str


class StoredPayload:
    def __init__(self, parts: list[Buffer]) -> None:
        self.reference = ray.put(parts)


class StoredObjects:
    """The segments and payloads in Ray's object store. Each lives for as long as its reference here."""

    def __init__(self) -> None:
        self._segments: dict[int, _Segment] = {}
        # A driver that replaces another must not give out its addresses again.
        self._offsets = count(secrets.randbits(60))
        self._payloads: WeakValueDictionary[int, StoredPayload] = WeakValueDictionary()
        self._uploading = threading.Lock()

    def add_segment(self, reference: Any, node: str) -> int:
        address = address_of(MEMORY_HEAP, next(self._offsets))
        self._segments[address] = _Segment(reference, node)
        return address

    def drop_segments(self, addresses: Iterable[int]) -> None:
        for address in addresses:
            self._segments.pop(address, None)

    def segments_for(self, refs: Refs) -> dict[int, Any]:
        """Return Ray's reference to each segment that `refs` name, or None where there is none any more."""
        found = {address: self._segments.get(address) for address in _addresses(refs)}
        return {address: segment and segment.reference for address, segment in found.items()}

    def lost_with(self, addresses: Iterable[int]) -> tuple[int, ...]:
        """Return these segments, and the others that their nodes made."""
        segments, lost = self._segments.copy(), set(addresses)
        nodes = {segments[address].node for address in lost & segments.keys()}
        return tuple(lost | {address for address, segment in segments.items() if segment.node in nodes})

    def payload(self, payload_id: int, read: Callable[[], list[Buffer]]) -> StoredPayload:
        """Put a payload in the store. One copy serves all actors, and is dropped with the last that holds it."""
        with self._uploading:
            if (payload := self._payloads.get(payload_id)) is None:
                payload = self._payloads[payload_id] = StoredPayload(read())
            return payload


def _addresses(part: Any) -> Iterator[int]:
    if isinstance(part, Stored):
        addresses = part.addresses if part.bounds is None else part.addresses[np.diff(part.bounds) > 0]
        yield from np.unique(addresses).tolist()
    elif isinstance(part, Refs):
        yield from _addresses(part.wire_fields())
    elif isinstance(part, tuple | list | dict):
        for inner in part.values() if isinstance(part, dict) else part:
            yield from _addresses(inner)
