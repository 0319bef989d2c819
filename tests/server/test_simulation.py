"""The coordinator under a thousand random schedules. A failure names the seed that repeats it."""

from collections import Counter

import pytest

from feedline_server.coordinator.scheduler import Scheduler
from feedline_server.memory.blocks import Blocks
from feedline_server.planner.expansion import ExpandingStage
from support.simulation import simulate

SCHEDULES, PARTS = 1000, 2
RARE = (
    "handed back",
    "refused memory",
    "spilled",
    "offer taken",
    "offer passed over",
    "death in a task",
    "cursor replayed",
    "closed early",
    "trainer died",
    "evicted",
    "next epoch adopted",
)


@pytest.mark.parametrize("part", range(PARTS))
def test_the_invariants_hold_in_every_schedule(part):
    seen = simulate(range(part, SCHEDULES, PARTS))
    assert [name for name in RARE if not seen[name]] == []


def test_a_seed_repeats_its_schedule():
    assert simulate(range(20)) == simulate(range(20)) != Counter()


@pytest.mark.parametrize(
    ("owner", "method"),
    [(Blocks, "drop_owner"), (ExpandingStage, "worker_lost"), (Scheduler, "wake_by_id")],
)
def test_a_planted_bug_is_caught_and_its_seed_named(monkeypatch, owner, method):
    monkeypatch.setattr(owner, method, lambda *_: None)
    with pytest.raises(AssertionError, match=r"simulate\(\[\d+\]\)"):
        simulate(range(SCHEDULES // PARTS))
