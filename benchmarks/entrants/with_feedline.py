"""Feedline as a new user writes it: nothing is tuned by hand."""

from pathlib import Path

import feedline as fl
import workloads as w


def photos():
    return fl.Dataset.from_sequence(w.photo_paths()).shuffle(seed=0).map(w.photo).batch(64)


def vision():
    files = fl.Dataset.from_sequence(w.photo_paths()).shuffle(seed=0)
    jpegs = files.map(lambda path: Path(path).read_bytes())
    return jpegs.random_map(fl.vision.random_resized_crop(w.SIDE, flip=True)).batch(64)


def frames():
    return fl.Dataset.range(10**6).map(w.frame).batch(64)


def rows():
    return fl.Dataset.from_tensor_slices(w.table()).shuffle(seed=0).batch(256)


def tiny():
    return fl.Dataset.from_sequence(range(10**8)).map(w.tiny).batch(256)


def fetch():
    return fl.Dataset.range(10**7).map(w.fetch, num_parallel_calls=fl.AUTOTUNE).batch(64)
