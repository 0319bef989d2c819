"""How far an epoch has come: all that a resume, or a worker's replacement, needs to go on alike."""

import pickle
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from feedline.torch.loader.generators import Snapshot

#: In a snapshot: the pickled results of some objects' own `state_dict`.
OWN_STATE = "state_dict"
#: In a snapshot, if those have been seen to follow the position in the epoch.
TRACKS_POSITION = "tracks position"
#: In a snapshot, if a short batch has used the dataset up. Its own state may then be that of the next pass.
EXHAUSTED = "exhausted"
OF_ONE_PASS = (TRACKS_POSITION, EXHAUSTED)


@dataclass(frozen=True)
class Position:
    """The state of one copy of the dataset: a worker's, or the trainer's."""

    now: Snapshot = field(default_factory=dict)
    #: The rest is for an IterableDataset, which may have to be read again from the start of its pass.
    start: Snapshot = field(default_factory=dict)
    batches: int = 0
    passes: int = 0
    ended: bool = False
    #: Takes the place of PyTorch's seeding.
    seeded: Snapshot = field(default_factory=dict)

    def after_batch(self, changes: Snapshot, ended: bool) -> "Position":
        now = self.now | changes if changes else self.now
        return Position(now, self.start, self.batches + (not ended), self.passes, ended, self.seeded)

    def next_pass(self) -> "Position":
        now = {name: state for name, state in self.now.items() if name not in OF_ONE_PASS}
        return replace(self, now=now, start=now, batches=0, passes=self.passes + 1, ended=False)


@dataclass(frozen=True)
class SamplerPosition:
    start: Snapshot
    epochs: list[int | None]  # What `set_epoch` had told each sampler.
    reads: int  # Of batches, and one more once it has ended.
    ended: bool
    #: These are None if only reading the sampler again can tell them.
    now: Snapshot | None
    pending: list[Any] | None  # The indices of batches that were read and not delivered.


@dataclass(frozen=True)
class Progress:
    batches: int
    finished: bool
    base_seed: int | None  # None has one drawn.
    shared_seed: int | None  # For a DataPipe.
    workers: int | None  # The `num_workers` that the positions are of.
    next_worker: int
    lightning_epoch: int | None
    #: For a rank that gets another's state: each generator's checksum before the first epoch, and the sampler's
    #: `reads` in the epochs before this one.
    origin: dict[str, int]
    history: list[int]
    sampler: SamplerPosition
    positions: list[Position]
    #: The rest is worked out as a state is loaded.
    trainer: Snapshot = field(default_factory=dict)  # Its global generators.
    is_own: bool = True
    is_migrated: bool = False
    is_over: bool = False
    must_discard: bool = False  # Whether the dataset must be read again up to `batches`.
    misfit: str | None = None  # Why the rest of the epoch cannot be read.

    #: The fields that are saved as they are.
    SAVED: ClassVar = (
        *("batches", "finished", "base_seed", "shared_seed", "workers", "next_worker", "lightning_epoch"),
        *("origin", "history"),
    )


def own_state(objects: dict[int, Any]) -> bytes:
    """Pickle the state of each object that can save and load one, by its number. Empty if none can."""
    states = {}
    for number, each in objects.items():
        if is_stateful(each):
            with suppress(TypeError, NotImplementedError):  # Its method is not the one that torchdata calls.
                states[number] = each.state_dict()
    return pickle.dumps(states) if states else b""


def load_own_state(snapshot: Snapshot, objects: dict[int, Any]) -> None:
    """Give the objects, by their number in `own_state`, the states that the snapshot has for them."""
    states = pickle.loads(snapshot[OWN_STATE]) if snapshot.get(OWN_STATE) else {}
    for number in sorted(states.keys() & objects.keys()):
        if is_stateful(objects[number]):
            objects[number].load_state_dict(states[number])


def is_stateful(value: Any) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")
