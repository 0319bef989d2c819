"""Exact comparison of what datasets yield."""

import json
from contextlib import contextmanager
from itertools import islice

import numpy as np

import feedline as fl


def exact(value):
    """A form of `value` that is equal only for the same types, dtypes, shapes and bytes."""
    if isinstance(value, fl.Dataset):
        return "dataset", outcomes(iter(value))
    if isinstance(value, tuple | list):
        return type(value).__name__, [exact(part) for part in value]
    if isinstance(value, fl.Ragged):
        return "ragged", exact(value.values), exact(value.row_splits)
    if isinstance(value, dict):
        return "dict", [(key, exact(part)) for key, part in value.items()]
    if isinstance(value, np.ndarray | np.generic):
        content = [exact(item) for item in value.flat] if value.dtype == object else value.tobytes()
        return type(value).__name__, value.dtype.name, value.shape, content
    return type(value).__name__, value


def outcomes(iterator, limit=None):
    """The elements in exact form, with each error's first line in its place."""

    def each():
        while True:
            try:
                yield exact(next(iterator))
            except fl.ElementError as error:
                yield "error", str(error).splitlines()[0]
            except StopIteration:
                return

    return list(islice(each(), limit))


@contextmanager
def debugging(enabled=True):
    fl.enable_debug_mode(enabled)
    try:
        yield
    finally:
        fl.enable_debug_mode(False)


def in_debug_mode(dataset, epoch=0, limit=None):
    with debugging():
        return outcomes(dataset.iterator(epoch), limit)


def on_daemon(dataset, epoch=0, limit=None):
    with dataset.iterator(epoch) as iterator:
        return outcomes(iterator, limit)


def through_json(state):
    return json.loads(json.dumps(state, allow_nan=False))


def read_in_legs(dataset, legs, epoch=0):
    """Read each leg's count of elements, in debug mode and on the daemon in turn, from the last leg's state."""
    found, state = [], None
    for number, count in enumerate(legs):
        with debugging(number % 2 == 1), dataset.iterator(epoch, state) as iterator:
            found += outcomes(iterator, count)
            state = through_json(iterator.state_dict())
    return found


def plain(dataset):
    """The elements, with arrays as lists."""
    return [plain_value(element) for element in dataset]


def plain_value(value):
    if isinstance(value, tuple):
        return tuple(map(plain_value, value))
    if isinstance(value, dict):
        return {key: plain_value(part) for key, part in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value
