"""Whole shuffles whose order or state has changed since a release. Run this with that release to write its fixture."""

import json
import sys
from itertools import islice
from pathlib import Path

import feedline as fl

STORED = Path(__file__).parent / "stored" / "shuffles"


class Shards(fl.SplitSource):
    shuffle_buffer = 12

    def split_count(self):
        return 11

    def read_split(self, split):
        numbers = list(range(9 * split, 9 * split + 9))
        yield numbers, numbers


PIPELINES = {
    "streamed": lambda: fl.Dataset.from_source(Shards()).map(abs).shuffle(seed=1).repeat(2),
    "filtered": lambda: fl.Dataset.range(60).filter(bool).shuffle(seed=1),
    "fixed": lambda: fl.Dataset.from_source(Shards()).shuffle(seed=1, reshuffle_each_iteration=False),
}

if __name__ == "__main__":
    fl.enable_debug_mode()
    found = {}
    for name, make in PIPELINES.items():
        iterator = make().iterator(0)
        first = list(map(int, islice(iterator, 30)))
        found[name] = {"first": first, "state": iterator.state_dict(), "rest": list(map(int, iterator))}
    STORED.mkdir(exist_ok=True)
    (STORED / f"{sys.argv[1]}.json").write_text(json.dumps(found) + "\n")
