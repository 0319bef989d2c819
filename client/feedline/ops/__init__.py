"""Array functions for pipelines, with TensorFlow's names. Each call makes a function for `map` or `filter`."""

from feedline.ops.arithmetic import (
    add,
    add_n,
    cast,
    divide,
    equal,
    floormod,
    greater,
    greater_equal,
    less,
    less_equal,
    multiply,
    not_equal,
    prod,
    sqrt,
    subtract,
)
from feedline.ops.creation import fill, one_hot, random_standard_normal
from feedline.ops.sequences import unpad
from feedline.ops.shaping import concat, identity, reshape, select, shape, strided_slice, tile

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
    "unpad",
]
