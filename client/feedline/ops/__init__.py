"""Array functions for pipelines, with TensorFlow's names. Each call makes a function for `map` or `filter`."""

from feedline.ops.binary import (
    add,
    divide,
    equal,
    floormod,
    greater,
    greater_equal,
    less,
    less_equal,
    multiply,
    not_equal,
    subtract,
)
from feedline.ops.creation import fill, one_hot, random_standard_normal
from feedline.ops.indexing import identity, select, strided_slice
from feedline.ops.numeric import add_n, cast, prod, sqrt
from feedline.ops.shaping import concat, reshape, shape, tile

__all__ = [
    "add",
    "add_n",
    "cast",
    "concat",
    "divide",
    "equal",
    "fill",
    "floormod",
    "greater",
    "greater_equal",
    "identity",
    "less",
    "less_equal",
    "multiply",
    "not_equal",
    "one_hot",
    "prod",
    "random_standard_normal",
    "reshape",
    "select",
    "shape",
    "sqrt",
    "strided_slice",
    "subtract",
    "tile",
]
