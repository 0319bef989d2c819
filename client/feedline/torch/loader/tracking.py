"""Following an epoch, so that the loader can give its state, also after the iterator is gone."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from feedline.torch.loader.progress import Position, Progress
from feedline.torch.loader.reporting import Tally
from feedline.torch.loader.sampling import Sampling


@dataclass
class Tracker:
    tally: Tally
    sampling: Sampling
    seeds: tuple[int, int | None]
    origin: dict[str, int]
    history: list[int]
    #: Gives the indices of undelivered batches, each copy of the dataset's position, and the next worker.
    parts: Callable[[], tuple[list[Any], list[Position], int]]

    def progress(self, exact: bool = False) -> Progress:
        """Unless it must be `exact`, this leaves out a batch that Lightning has taken and not trained on."""
        tally = self.tally
        if not exact and not tally.finished and tally.before_last and tally.unused and tally.unused():
            return tally.before_last  # type: ignore[no-any-return]
        pending, positions, next_worker = self.parts()
        return Progress(
            *(tally.batches, tally.finished, *self.seeds, tally.workers, next_worker, tally.lightning_epoch),
            *(self.origin, self.history, self.sampling.position(pending), positions),
        )
