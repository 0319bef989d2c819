"""Grain, with a worker process on each core where that is faster than its threads."""

import grain
from absl import flags

import workloads as w

flags.FLAGS.mark_as_parsed()
SERIAL = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)


def in_processes(dataset):
    return dataset.mp_prefetch(grain.MultiprocessingOptions(w.CORES, per_worker_buffer_size=4))


def photos():
    paths = grain.MapDataset.source(w.photo_paths()).shuffle(seed=0)
    return in_processes(paths.map(w.photo).batch(64).to_iter_dataset(SERIAL))


def frames():
    return in_processes(grain.MapDataset.range(10**6).map(w.frame).batch(64).to_iter_dataset(SERIAL))


def rows():
    features, labels = w.table()
    order = grain.MapDataset.range(len(labels)).shuffle(seed=0)
    return order.map(lambda n: (features[n], labels[n])).batch(256).to_iter_dataset(SERIAL)


def tiny():
    return grain.MapDataset.range(10**8).map(w.tiny).batch(256).to_iter_dataset(SERIAL)


def text():
    with open(w.corpus()) as file:
        lines = grain.MapDataset.source(file.read().splitlines())
    tokens = lines.filter(w.long_enough).map(w.tokenize).to_iter_dataset(SERIAL)
    return tokens.batch(64, batch_fn=w.pad)


def fetch():
    return grain.MapDataset.range(10**7).map(w.fetch).to_iter_dataset().batch(64)
