"""Ops that keep a part of an element."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from feedline import checks
from feedline.ops.base import Array, ArrayOp, Op, current_sizes, sizes
from feedline.variable import Variable
from feedline_protocol.elements.structure import is_nested, outline
from feedline_protocol.errors import PipelineError

Key: TypeAlias = int | str
Bounds: TypeAlias = int | Variable | Sequence[int | Variable | None]


class Identity(Op):
    name = "identity"

    def __call__(self, *arguments: Any) -> Any:
        return arguments[0] if len(arguments) == 1 else arguments

    batched = __call__


@dataclass(frozen=True, eq=False, repr=False)
class Select(Op):
    name = "select"
    keys: tuple[Key, ...]
    unwrap: bool = False

    def __call__(self, *arguments: Any) -> Any:
        element = arguments[0] if len(arguments) == 1 and is_nested(arguments[0]) else arguments
        values = tuple(self._part(element, key) for key in self.keys)
        if self.unwrap:
            return values[0] if len(values) == 1 else values
        return dict(zip(self.keys, values, strict=True)) if isinstance(element, Mapping) else values

    batched = __call__

    def _part(self, element: Any, key: Key) -> Any:
        if key in getattr(element, "_fields", ()):
            return getattr(element, str(key))
        if key not in (element if isinstance(element, Mapping) else range(-len(element), len(element))):
            raise LookupError(
                f"{self!r}: there is no {key!r} in {outline(element)}. Select only what it has."
            )
        return element[key]


@dataclass(frozen=True, eq=False, repr=False)
class StridedSlice(ArrayOp):
    name = "strided_slice"
    begin: Any
    end: Any
    strides: Any = None
    begin_mask: int = 0
    end_mask: int = 0
    ellipsis_mask: int = 0
    new_axis_mask: int = 0
    shrink_axis_mask: int = 0

    def compute(self, batches: list[Array]) -> Array:
        (batch,) = batches
        begin = current_sizes(self.begin, "ops.strided_slice's begin", open_ended=True)
        end = current_sizes(self.end, "ops.strided_slice's end", open_ended=True)
        strides = current_sizes(self.strides or (1,) * len(begin), "ops.strided_slice's strides")
        _check_bounds(begin, end, strides)
        index = [
            self._index(1 << i, *bounds) for i, bounds in enumerate(zip(begin, end, strides, strict=True))
        ]
        try:
            return batch[(slice(None), *index)]
        except IndexError:
            raise IndexError(
                f"{self!r} reaches outside an element of shape {batch.shape[1:]}. Give at most one entry for "
                "each axis, and shrink only at an index that exists."
            ) from None

    def _index(self, bit: int, begin: int | None, end: int | None, stride: int) -> Any:
        if self.ellipsis_mask & bit:
            return ...
        if self.new_axis_mask & bit:
            return None
        if self.shrink_axis_mask & bit:
            return begin or 0
        return slice(None if self.begin_mask & bit else begin, None if self.end_mask & bit else end, stride)


def _check_bounds(begin: Any, end: Any, strides: Any) -> None:
    if len({len(each) for each in (begin, end, strides) if isinstance(each, tuple)}) > 1:
        raise PipelineError(
            f"ops.strided_slice's begin, end and strides must have one length, not {begin}, {end} and {strides}."
        )
    if isinstance(strides, tuple) and 0 in strides:
        raise PipelineError(f"ops.strided_slice's strides must be above or below 0, not {strides}.")


def identity() -> Identity:
    """Give the element as it is."""
    return Identity()


def select(keys: Key | Sequence[Key], *more: Key, unwrap: bool = False) -> Select:
    """Keep these keys of a dict, or these positions of a tuple, in this order.

    With `unwrap`, give the values alone: one as it is, and several as a tuple.
    """
    given = [*(keys if isinstance(keys, list | tuple) else [keys]), *more]
    if not given:
        raise PipelineError("ops.select's keys are empty. Name at least one to keep.")
    what = "a key of ops.select that is not a string"
    checked = tuple(key if isinstance(key, str) else checks.integer(key, what) for key in given)
    return Select(checked, checks.flag(unwrap, "ops.select's unwrap"))


def strided_slice(
    begin: Bounds,
    end: Bounds,
    strides: Bounds | None = None,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> StridedSlice:
    """Give `element[begin[0]:end[0]:strides[0], ...]`. None is an open end; bit i of a mask acts on entry i."""
    where = "ops.strided_slice's"
    bounds = (
        sizes(begin, f"{where} begin", open_ended=True),
        sizes(end, f"{where} end", open_ended=True),
        None if strides is None else sizes(strides, f"{where} strides"),
    )
    _check_bounds(*bounds)
    masks = {
        "begin_mask": begin_mask,
        "end_mask": end_mask,
        "ellipsis_mask": ellipsis_mask,
        "new_axis_mask": new_axis_mask,
        "shrink_axis_mask": shrink_axis_mask,
    }
    masks = {name: checks.integer(mask, f"{where} {name}", 0) for name, mask in masks.items()}
    if masks["ellipsis_mask"].bit_count() > 1:
        raise PipelineError(f"{where} ellipsis_mask must have at most one bit set, not {ellipsis_mask:#b}.")
    return StridedSlice(*bounds, **masks)
