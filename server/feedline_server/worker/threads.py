"""Threads for functions that mostly wait, where `num_parallel_calls=AUTOTUNE` allows them."""

import resource
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from time import perf_counter, process_time
from typing import Any

from feedline_protocol.evaluator import Evaluator, Store
from feedline_protocol.failure import ELEMENT_ERRORS
from feedline_protocol.kinds import Elementwise
from feedline_protocol.plan import AUTOTUNE
from feedline_protocol.refs import Applied, Grouped, Merged, Refs, Zipped
from feedline_protocol.runtime import Runtime

_MOST_THREADS = 256
_WAITING = 0.4  # a function waits if the process computes for less than this part of its time
_SHORTEST_WAIT = 0.0005


class ThreadedEvaluator(Evaluator):
    def __init__(self, runtime: Runtime, store: Store) -> None:
        super().__init__(runtime, store)
        self._threads: dict[int, int] = {}  # by node
        self._pool = ThreadPoolExecutor(_MOST_THREADS)  # it starts threads as they are needed

    def close(self) -> None:
        self._pool.shutdown(wait=False)

    def appetite(self, refs: Refs) -> int:
        if self._threads and isinstance(refs, Applied):
            return max(self._threads.get(refs.node, 1), self.appetite(refs.input))
        if self._threads and isinstance(refs, Grouped):
            return max(1, self.appetite(refs.members) * len(refs) // len(refs.members))
        if self._threads and isinstance(refs, Zipped | Merged):
            return max(map(self.appetite, refs.parts if isinstance(refs, Zipped) else refs.parts.values()))
        return 1

    def call_all(
        self, node: Elementwise, fn: Callable[[Any], Any], inputs: list[Any], refs: Refs
    ) -> list[Any]:
        if node.parallel_calls != AUTOTUNE or self.runtime.careful:
            return super().call_all(node, fn, inputs, refs)
        threads = self._threads.get(node.id, 1)
        wall, cpu, sleeps = _clocks()
        if threads == 1:
            results = super().call_all(node, fn, inputs, refs)
        else:
            results = self._call_in_threads(node, fn, inputs, refs, threads)
        wall, cpu, sleeps = (now - before for now, before in zip(_clocks(), (wall, cpu, sleeps), strict=True))
        # A busy machine also stretches the wall time, but not by voluntary sleeps.
        waits = (
            cpu < _WAITING * wall and sleeps >= len(inputs) and wall * threads > _SHORTEST_WAIT * len(inputs)
        )
        if waits and len(inputs) >= threads:
            self._threads[node.id] = min(_MOST_THREADS, 4 * threads)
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

        for future in [self._pool.submit(work) for _ in range(min(threads, len(inputs)))]:
            future.result()
        for row, error in errors.items():
            results[row] = self.recover(node, refs, row, error, partial(fn, inputs[row]))
        return results


def _clocks() -> tuple[float, float, float]:
    return perf_counter(), process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
