"""A user's module. Its code is part of stored cache keys, so it never changes."""

import functools
import os
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import user_settings

OFFSET = 100
TABLE = np.arange(8) ** 2
Pair = namedtuple("Pair", "left right")


@dataclass
class Box:
    label: str
    corners: tuple


class Scaler:
    BIAS = 1

    def __init__(self, factor):
        self.factor = factor

    def __call__(self, n):
        return int(n) * self.factor + self.BIAS


@functools.cache
def vocabulary():
    return {letter: number for number, letter in enumerate("abcdefgh")}


def shifted(n):
    return int(n) * user_settings.SCALE + OFFSET + int(TABLE[n % 8])


def encoded(line):
    return [vocabulary()[letter] for letter in line]


def is_odd(n):
    return n % 2 == user_settings.NAMES["odd"]


def jittered(n, rng):
    return int(n), int(rng.integers(1000))


def with_maker(n):
    return int(n), os.getpid()


def document(n):
    tokens = np.arange(1, n % 4 + 2)
    return {"input_ids": tokens, "labels": tokens + 10}


def boxed(n):
    return Box(f"box {n}", (int(n), int(n) + 1))


def paired(n):
    return Pair(int(n), str(n))


def read_name(path):
    with open(path) as file:
        return file.readline().strip()
