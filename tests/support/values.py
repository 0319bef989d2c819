"""One element of each kind."""

import collections
import dataclasses

import numpy as np

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Box:
    size: int


VALUES = [
    None,
    True,
    2**80,
    -1.5,
    "größe\0\udcff",
    b"\0\0",
    np.float16(2),
    np.zeros((), np.int8),
    np.zeros((0, 3)),
    np.arange(40_000.0).reshape(200, 200).T,
    np.array(["a", "bcd"]),
    np.datetime64("2020-01-02"),
    np.zeros(2, [("a", "i4"), ("b", "f8")]),
    (),
    Point(1, [2.0, {"k": np.ones(3), 7: "seven"}]),
    list(range(500)),
    Box(3),
]
