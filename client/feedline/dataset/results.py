"""Methods that read a dataset through, or make tf.data's older kinds of iterator."""

from collections.abc import Callable
from copy import deepcopy
from itertools import islice
from typing import Any

from feedline import checks
from feedline.dataset.base import DatasetBase
from feedline.iteration.iterator import Iterator
from feedline_protocol.errors import PipelineError


class ResultMethods(DatasetBase):
    def reduce(
        self, initial_state: Any, reduce_func: Callable[[Any, Any], Any], name: str | None = None
    ) -> Any:
        """Fold the next epoch into one value, in this process."""
        checks.function(reduce_func, "reduce_func")
        state = deepcopy(initial_state)
        with self.iterator() as iterator:
            for element in iterator:
                state = reduce_func(state, element)
        return state

    def get_single_element(self, name: str | None = None) -> Any:
        with self.iterator() as iterator:
            found = list(islice(iterator, 2))
        if len(found) != 1:
            raise PipelineError(
                f"get_single_element needs one element, but {self!r} has {'more' if found else 'none'}."
            )
        return found[0]

    def make_one_shot_iterator(self) -> Iterator:
        return self.iterator()

    def make_initializable_iterator(self, shared_name: str | None = None) -> Iterator:
        """Return an iterator that starts an epoch each time its `initializer` is called."""
        return Iterator(self)
