"""Threads for functions that mostly wait, where `num_parallel_calls=AUTOTUNE` allows them.

Each worker chooses its own number of threads, so that a choice takes effect within a task.
"""

import resource
import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from time import perf_counter, process_time
from typing import Any, NamedTuple

from feedline_engine.evaluator import Evaluator, Store
from feedline_engine.kinds import Elementwise
from feedline_engine.plan import AUTOTUNE
from feedline_engine.runtime import Runtime
from feedline_protocol.failure import ELEMENT_ERRORS
from feedline_protocol.refs import Applied, Grouped, Merged, Refs, Zipped

MOST_THREADS = 256

_GROWTH = 4
_WAITING = 0.4  # A function waits if its process computes for less than this share of the time.
_COMPUTING = 0.5  # It computes if one thread alone would be busy for more than this share.
_SHORTEST_WAIT = 0.0005
_ROUND_SECONDS, _MOST_IN_A_ROW = 0.1, 4


class Usage(NamedTuple):
    seconds: float
    cpu_seconds: float
    sleeps: float  # These are voluntary context switches. A busy machine stretches the time, but adds none.


def next_threads(threads: int, calls: int, usage: Usage, seconds_alone: float) -> int:
    """Return the threads to use after so many calls. `seconds_alone` is how long the quickest of these calls took."""
    sleeps_in_each = usage.sleeps >= calls and usage.seconds * threads > _SHORTEST_WAIT * calls
    if sleeps_in_each and usage.cpu_seconds < _WAITING * usage.seconds:
        return min(MOST_THREADS, _GROWTH * threads) if calls >= threads else threads
    if threads > 1 and usage.cpu_seconds / calls > _COMPUTING * seconds_alone:
        return max(1, threads // _GROWTH)
    return threads


def calls_in_a_row(threads: int, seconds_each: float) -> int:
    """Return how many calls each thread makes before all are joined, which takes long when they are many."""
    if threads < MOST_THREADS:
        return 1
    return max(1, min(_MOST_IN_A_ROW, int(_ROUND_SECONDS / max(seconds_each, _SHORTEST_WAIT))))


class ThreadPool:
    # With ThreadPoolExecutor, 256 threads that wait 20 ms a call made 4 to 23% fewer calls, each with 50% more CPU.

    def __init__(self) -> None:
        self._work: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        #: Each call that has ended puts its error here, or None.
        self._errors: SimpleQueue[BaseException | None] = SimpleQueue()
        self._size = 0

    def run(self, work: Callable[[], None], threads: int) -> None:
        """Call `work` so many times at once. When all have ended, raise what the first to fail raised."""
        self._grow(threads)
        for _ in range(threads):
            self._work.put(work)
        for error in [self._errors.get() for _ in range(threads)]:
            if error is not None:
                raise error

    def close(self) -> None:
        for _ in range(self._size):
            self._work.put(None)
        self._size = 0

    def _grow(self, size: int) -> None:
        while self._size < size:
            try:
                threading.Thread(target=self._serve, name="feedline-pool", daemon=True).start()
            except RuntimeError:  # The limit on processes counts threads. Fewer can do the same work.
                if not self._size:
                    raise
                return
            self._size += 1

    def _serve(self) -> None:
        while work := self._work.get():
            try:
                work()
                self._errors.put(None)
            except BaseException as error:
                self._errors.put(error)
            del work  # An idle thread must hold nothing that the work made.


class ThreadedEvaluator(Evaluator):
    def __init__(self, runtime: Runtime, store: Store) -> None:
        super().__init__(runtime, store)
        self.threads: dict[int, int] = {}  # by node
        self._in_a_row: dict[int, int] = {}
        self._thread_pool = ThreadPool()

    def close(self) -> None:
        self._thread_pool.close()

    def min_inputs(self, refs: Refs) -> int:
        """Return how many of these references keep all threads busy."""
        if self.threads and isinstance(refs, Applied):
            calls = self.threads.get(refs.node, 1) * self._in_a_row.get(refs.node, 1)
            return max(calls, self.min_inputs(refs.input))
        if self.threads and isinstance(refs, Grouped):
            return max(1, self.min_inputs(refs.members) * len(refs) // len(refs.members))
        if self.threads and isinstance(refs, Zipped | Merged):
            return max(map(self.min_inputs, refs.parts if isinstance(refs, Zipped) else refs.parts.values()))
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
