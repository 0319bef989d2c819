"""SPDL's thread pipeline, inside the trainer's process."""

import numpy as np
from spdl.pipeline import PipelineBuilder

import workloads as w


def pipeline(items, fn, size, threads=w.CORES):
    built = (
        PipelineBuilder()
        .add_source(items)
        .pipe(fn, concurrency=threads)
        .aggregate(size)
        .pipe(np.stack, concurrency=w.CORES)
        .add_sink(4)
        .build(num_threads=threads + w.CORES)
    )
    with built.auto_stop():
        yield from built.get_iterator(timeout=60)


def photos():
    return pipeline(w.photo_paths(), w.photo, 64, 2 * w.CORES)


def frames():
    return pipeline(range(10**7), w.frame, 64)


def tiny():
    return pipeline(range(10**8), w.tiny, 256)


def fetch():
    return pipeline(range(10**7), w.fetch, 64, 64)
