"""One process and no loader: each workload's bare cost on one core."""

import numpy as np

import workloads as w


def photos():
    paths, out = w.photo_paths(), np.empty((64, w.SIDE, w.SIDE, 3), np.uint8)
    for start in range(0, len(paths) - 64, 64):
        for n in range(64):
            out[n] = w.photo(paths[start + n])
        yield out


def frames():
    ring = np.ones((4, 64, 3, w.SIDE, w.SIDE), np.float32)
    while True:
        for out in ring:
            for n in range(64):
                out[n] = w.frame(n)
            yield out


def rows():
    features, labels = w.table()
    while True:
        order = np.random.default_rng().permutation(len(labels))
        for start in range(0, len(order), 256):
            chosen = order[start : start + 256]
            yield features.take(chosen, axis=0), labels.take(chosen)


def tiny():
    for start in range(0, 10**9, 256):
        yield np.array(list(map(w.tiny, range(start, start + 256))))


def text():
    kept = []
    while True:
        with open(w.corpus()) as lines:
            for line in lines:
                if w.long_enough(line := line.rstrip("\n")):
                    kept.append(w.tokenize(line))
                if len(kept) == 64:
                    yield w.pad(kept)
                    kept = []
