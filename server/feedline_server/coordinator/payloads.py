"""The payloads that clients have uploaded, kept while a client, a job or a published pipeline needs them."""

from collections import Counter
from collections.abc import Callable, Iterable

from feedline_protocol.messages import Forget, PickledPayload
from feedline_protocol.payloads import file_size
from feedline_server.commands import CloseFile, Command, Send
from feedline_server.coordinator.pools import Pools
from feedline_server.planner.caches import Caches


class PayloadStore:
    def __init__(self, pools: Pools, emit: Callable[[Command], None]) -> None:
        self._pools, self._emit = pools, emit
        self.by_id: dict[int, PickledPayload] = {}
        self.caches = Caches()  # Each lives as long as a payload of a dataset that uses it.
        self.file_count = 0
        self._holds: Counter[int] = Counter()
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

    @property
    def nbytes(self) -> int:
        return sum(len(payload.data) + file_size(payload) for payload in self.by_id.values())

    def add(self, payload_id: int, payload: PickledPayload, digest: bytes) -> int:
        """Keep the payload and return its id, or return the id of an earlier one with the same digest."""
        earlier = self._by_digest.get(digest)
        if earlier is not None and self.by_id[earlier].spans == payload.spans:
            return earlier
        if digest and earlier is None:
            self._by_digest[digest], self._digests[payload_id] = payload_id, digest
        self.by_id[payload_id] = payload
        self.file_count += bool(payload.spans)
        return payload_id

    def hold(self, ids: Iterable[int]) -> None:
        self._holds.update(ids)

    def release(self, ids: Iterable[int]) -> None:
        for payload_id in ids:
            self._holds[payload_id] -= 1
            if not self._holds[payload_id]:
                self._discard(payload_id)

    def _discard(self, payload_id: int) -> None:
        del self._holds[payload_id]
        self.caches.release(payload_id)
        if payload_id in self._digests:
            del self._by_digest[self._digests.pop(payload_id)]
        if self.by_id.pop(payload_id).spans:
            self.file_count -= 1
            self._emit(CloseFile(payload_id))
        for worker in self._pools.workers.values():
            if payload_id in worker.payloads:
                worker.payloads.remove(payload_id)
                self._emit(Send(worker.routing_id, Forget(files=(payload_id,))))
