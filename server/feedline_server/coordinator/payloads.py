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
        self.caches = Caches()  # each lives as long as a parcel of a dataset that uses it
        self.file_count = 0
        self._holds: Counter[int] = Counter()
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

    @property
    def nbytes(self) -> int:
        return sum(len(payload.data) + file_size(payload) for payload in self.by_id.values())

    def add(self, number: int, payload: PickledPayload, digest: bytes) -> int:
        """Return `number`, or instead that of an earlier parcel with the same digest."""
        earlier = self._by_digest.get(digest)
        if earlier is not None and self.by_id[earlier].spans == payload.spans:
            return earlier
        if digest and earlier is None:
            self._by_digest[digest], self._digests[number] = number, digest
        self.by_id[number] = payload
        self.file_count += bool(payload.spans)
        return number

    def hold(self, numbers: Iterable[int]) -> None:
        self._holds.update(numbers)

    def release(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._holds[number] -= 1
            if not self._holds[number]:
                self._discard(number)

    def _discard(self, number: int) -> None:
        del self._holds[number]
        self.caches.release(number)
        if number in self._digests:
            del self._by_digest[self._digests.pop(number)]
        if self.by_id.pop(number).spans:
            self.file_count -= 1
            self._emit(CloseFile(number))
        for worker in self._pools.workers.values():
            if number in worker.payloads:
                worker.payloads.remove(number)
                self._emit(Send(worker.routing_id, Forget(files=(number,))))
