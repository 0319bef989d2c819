"""tf.data's older way to describe elements: dtypes and shapes apart, in place of one spec."""

from typing import Any

from feedline_protocol.elements.padding import for_each_leaf
from feedline_protocol.elements.specs import ANYTHING, DatasetSpec, TensorSpec, same_layout
from feedline_protocol.elements.structure import leaves, map_leaves, zip_leaves
from feedline_protocol.errors import PipelineError


class HasSpec:
    """tf.data's older views of `element_spec`, which Dataset and Iterator both offer."""

    @property
    def element_spec(self) -> Any:
        raise NotImplementedError

    @property
    def output_types(self) -> Any:
        """The elements' structure, with a dtype for each leaf."""
        return map_leaves(lambda spec: getattr(spec, "dtype", spec), self.element_spec)

    @property
    def output_shapes(self) -> Any:
        """The elements' structure, with a shape for each leaf. None stands for a dimension that varies."""
        return map_leaves(lambda spec: getattr(spec, "shape", ()), self.element_spec)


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
    """Refuse a dataset whose spec, `found`, does not fit an iterator's `spec`."""

    def allowed(pair: list[Any], _: str) -> bool:
        return not isinstance(pair[0], TensorSpec) or pair[0].allows(pair[1].shape)

    if ANYTHING in (spec, found):
        return
    if not same_layout(spec, found) or not all(leaves(zip_leaves(allowed, [spec, found]))):
        raise PipelineError(f"this iterator is for elements like {spec}, but the dataset's are {found}.")
