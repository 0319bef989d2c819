"""Drawing elements by weight."""

from collections.abc import Iterator
from dataclasses import field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline_protocol.evaluator import read_in_order
from feedline_protocol.hashing import Indices, Pass, mix, mix_all, mix_any
from feedline_protocol.plan import DERIVED, Seeded, operator
from feedline_protocol.refs import Refs, Relabelled
from feedline_protocol.runtime import Item, Runtime
from feedline_protocol.sketch import private_copy


@operator
class Sample(Seeded):
    """The payload has a weight for each input element."""

    samples: int
    replacement: bool
    #: The weights again, for the coordinator, where it must do the drawing.
    table: bytes = field(default=b"", metadata=DERIVED)

    @cached_property
    def _weights(self) -> NDArray[np.float64]:
        return np.frombuffer(self.table) if self.table else self.user

    @cached_property
    def _edges(self) -> NDArray[np.float64]:
        edges = np.cumsum(self._weights)
        return edges / edges[-1]  # type: ignore[no-any-return]

    @cached_property
    def _last_ranking(self) -> dict[int, Indices]:
        return {}

    def draws(self, positions: Indices, reading: Pass) -> Indices:
        salts = mix_any(self.salt, reading.order)
        if self.replacement:
            return np.searchsorted(self._edges, _uniform(salts, positions), "right")
        drawn, salts = np.empty_like(positions), np.full(len(positions), salts, np.uint64)
        for salt in np.unique(salts).tolist():
            drawn[salts == salt] = self._ranking(salt)[positions[salts == salt]]
        return drawn

    def _ranking(self, salt: int) -> Indices:
        """Each element waits an exponential time at the rate of its weight, and the first to come win."""
        if salt not in self._last_ranking:
            self._last_ranking.clear()
            with np.errstate(divide="ignore", invalid="ignore"):
                times = -np.log1p(-_uniform(salt, np.arange(len(self._weights)))) / self._weights
            self._last_ranking[salt] = np.argsort(times, kind="stable")[: self.samples]
        return self._last_ranking[salt]

    def iterate(self, runtime: Runtime, reading: Pass) -> Iterator[Item]:
        if self.indexed:
            yield from read_in_order(self, runtime, reading)
            return
        items = list(self.input.iterate(runtime, reading))
        for position, drawn in enumerate(self.draws(np.arange(self.samples), reading).tolist()):
            item = items[drawn]
            yield Item(private_copy(item.value), mix(reading.keys, position), item.source, item.record)

    def count(self) -> int:
        return self.samples

    def can_locate(self) -> bool:
        return True

    def locate(self, positions: Indices, reading: Pass) -> Refs:
        drawn = self.input.locate(self.draws(positions, reading), reading)
        return Relabelled(drawn, mix_all(reading.keys, positions))


def _uniform(salt: Any, numbers: Indices) -> NDArray[np.float64]:
    return (mix_all(salt, numbers) >> 11) * 2.0**-53
