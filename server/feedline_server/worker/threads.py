"""Threads for functions that mostly wait, where `num_parallel_calls=AUTOTUNE` allows them."""

import resource
import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from time import perf_counter, process_time
from typing import Any

from feedline_engine.evaluator import Evaluator, Store
from feedline_engine.kinds import Elementwise
from feedline_engine.plan import AUTOTUNE
from feedline_engine.runtime import Runtime
from feedline_protocol.failure import ELEMENT_ERRORS
from feedline_protocol.refs import Applied, Grouped, Merged, Refs, Zipped
from feedline_server.autotune.threads import Usage, calls_in_a_row, next_threads

_Order = tuple[Callable[[], None], SimpleQueue[BaseException | None]]


class ThreadPool:
    def __init__(self) -> None:
        self._orders: SimpleQueue[_Order | None] = SimpleQueue()
        self._size = 0

    def run(self, work: Callable[[], None], threads: int) -> None:
        """Call `work` so many times at once. When all have ended, raise what the first to fail raised."""
        self._grow(threads)
        endings: SimpleQueue[BaseException | None] = SimpleQueue()
        for _ in range(threads):
            self._orders.put((work, endings))
        for error in [endings.get() for _ in range(threads)]:
            if error is not None:
                raise error

    def close(self) -> None:
        for _ in range(self._size):
            self._orders.put(None)
        self._size = 0

    def _grow(self, size: int) -> None:
        while self._size < size:
            try:
                threading.Thread(target=self._serve, name="feedline-crew", daemon=True).start()
            except RuntimeError:  # a limit on processes, which counts threads: fewer can do the same work
                if not self._size:
                    raise
                return
            self._size += 1

    def _serve(self) -> None:
        while self._obey(self._orders.get()):
            pass

    @staticmethod
    def _obey(order: _Order | None) -> bool:
        """A call of its own, so that an idle thread holds nothing that the work made."""
        if order is None:
            return False
        work, endings = order
        try:
            work()
        except BaseException as error:
            endings.put(error)
        else:
            endings.put(None)
        return True


class ThreadedEvaluator(Evaluator):
    def __init__(self, runtime: Runtime, store: Store) -> None:
        super().__init__(runtime, store)
        self.threads: dict[int, int] = {}  # by node
        self._in_a_row: dict[int, int] = {}
        self._thread_pool = ThreadPool()

    def close(self) -> None:
        self._thread_pool.close()

    def appetite(self, refs: Refs) -> int:
        if self.threads and isinstance(refs, Applied):
            calls = self.threads.get(refs.node, 1) * self._in_a_row.get(refs.node, 1)
            return max(calls, self.appetite(refs.input))
        if self.threads and isinstance(refs, Grouped):
            return max(1, self.appetite(refs.members) * len(refs) // len(refs.members))
        if self.threads and isinstance(refs, Zipped | Merged):
            return max(map(self.appetite, refs.parts if isinstance(refs, Zipped) else refs.parts.values()))
        return 1

    def call_singly(
        self, node: Elementwise, fn: Callable[[Any], Any], inputs: list[Any], refs: Refs
    ) -> list[Any]:
        """All threads share the generators, so calls that are seeded take turns."""
        if node.parallel_calls == AUTOTUNE and self.runtime.may_loop(node):
            return self.call_all(node, fn, inputs, refs)
        return super().call_all(node, fn, inputs, refs)

    def call_all(
        self, node: Elementwise, fn: Callable[[Any], Any], inputs: list[Any], refs: Refs
    ) -> list[Any]:
        if node.parallel_calls != AUTOTUNE:
            return super().call_all(node, fn, inputs, refs)
        threads, before = self.threads.get(node.id, 1), _usage()
        durations = [0.0]
        if threads == 1:
            results = super().call_all(node, fn, inputs, refs)
        else:
            durations.clear()
            results = self._call_in_threads(node, partial(_timed, fn, durations), inputs, refs, threads)
        used = Usage(*(now - then for now, then in zip(_usage(), before, strict=True)))
        if (chosen := next_threads(threads, len(inputs), used, min(durations))) != threads:
            self.threads[node.id] = chosen
        self._in_a_row[node.id] = calls_in_a_row(chosen, sum(durations) / len(durations))
        return results

    def _call_in_threads(
        self, node: Elementwise, fn: Callable[[Any], Any], inputs: list[Any], refs: Refs, threads: int
    ) -> list[Any]:
        results: list[Any] = [None] * len(inputs)
        errors: dict[int, BaseException] = {}
        rows = iter(range(len(inputs)))

        def work() -> None:
            row = 0
            with self.calling(node, refs, lambda: row):
                for row in rows:
                    try:
                        results[row] = fn(inputs[row])
                    except ELEMENT_ERRORS as error:
                        errors[row] = error

        self._thread_pool.run(work, min(threads, len(inputs)))
        for row, error in errors.items():
            results[row] = self.recover(node, refs, row, error, partial(fn, inputs[row]))
        return results


def _timed(fn: Callable[[Any], Any], durations: list[float], value: Any) -> Any:
    began = perf_counter()
    try:
        return fn(value)
    finally:
        durations.append(perf_counter() - began)


def _usage() -> Usage:
    return Usage(perf_counter(), process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw)
