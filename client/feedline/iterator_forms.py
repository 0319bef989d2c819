"""Helpers of tf.data's older ways to make an iterator."""

from typing import Any

from feedline_protocol.errors import PipelineError
from feedline_protocol.padding import for_each_leaf
from feedline_protocol.specs import ANYTHING, DatasetSpec, TensorSpec, same_layout
from feedline_protocol.structure import leaves, map_leaves, zip_leaves


class HasSpec:
    @property
    def element_spec(self) -> Any:
        raise NotImplementedError

    @property
    def output_types(self) -> Any:
        return map_leaves(lambda spec: getattr(spec, "dtype", spec), self.element_spec)

    @property
    def output_shapes(self) -> Any:
        return map_leaves(lambda spec: getattr(spec, "shape", ()), self.element_spec)


class Optional:
    """The next element, or nothing at the end."""

    def __init__(self, *value: Any) -> None:
        self._value = value

    def has_value(self) -> bool:
        return bool(self._value)

    def get_value(self) -> Any:
        if not self._value:
            raise PipelineError("this Optional is empty: the iterator had ended. Check has_value() first.")
        return self._value[0]


def spec_from(types: Any, shapes: Any) -> Any:
    """Return a spec, given as itself or as dtypes and shapes."""

    def leaf_spec(dtype: Any, shape: Any) -> Any:
        return dtype if isinstance(dtype, TensorSpec | DatasetSpec) else TensorSpec(shape, dtype)

    try:
        return for_each_leaf(leaf_spec, types, shapes)
    except (TypeError, ValueError) as error:
        raise PipelineError(
            f"cannot make a spec of the types {types!r:.200} and shapes {shapes!r:.200}: {error}"
        ) from None


def check_fits(spec: Any, found: Any) -> None:
    def allowed(pair: list[Any], _: str) -> bool:
        return not isinstance(pair[0], TensorSpec) or pair[0].allows(pair[1].shape)

    if ANYTHING not in (spec, found) and not (
        same_layout(spec, found) and all(leaves(zip_leaves(allowed, [spec, found])))
    ):
        raise PipelineError(f"this iterator is for elements like {spec}, but the dataset's are {found}.")
