"""Small corpora for the tests of language-model pipelines."""

import gzip
import json

import numpy as np

import feedline as fl


class Shards(fl.SplitSource):
    """The numbers from 0, in splits of these sizes. With `log`, it leaves a file there for each split that is read."""

    def __init__(self, sizes, shuffle_buffer=50, log=None):
        self.firsts, self.shuffle_buffer, self.log = np.cumsum([0, *sizes]).tolist(), shuffle_buffer, log

    def split_count(self):
        return len(self.firsts) - 1

    def split_sizes(self):
        return (1e6 * np.diff(self.firsts)).tolist()

    def read_split(self, split):
        if self.log:
            (self.log / str(split)).touch()
        for start in range(self.firsts[split], self.firsts[split + 1], 7):
            numbers = list(range(start, min(start + 7, self.firsts[split + 1])))
            yield numbers, numbers


def shards(*sizes, name=None, **settings):
    return fl.Dataset.from_source(Shards(sizes, **settings), name=name)


def tokens(number):
    """Return a document in which every token is its number."""
    return np.full(int(number) * 7 % 23 + 1, number, np.int32)


def write_gzipped(folder, sizes, padding=0):
    folder.mkdir(exist_ok=True)
    for shard, size in enumerate(sizes):
        rows = (json.dumps({"id": 1000 * shard + line, "text": "x" * padding}) + "\n" for line in range(size))
        (folder / f"{shard:02}.jsonl.gz").write_bytes(gzip.compress("".join(rows).encode(), 1))
    return folder
