"""Rewrites of a plan. None changes its output. Each has tf.data's name for the same thing."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeGuard

from feedline_engine.operators.batching import Batch, Lists
from feedline_engine.operators.expanding import Filter
from feedline_engine.operators.mapping import Map, RandomMap
from feedline_engine.operators.ordering import Slice
from feedline_engine.operators.tuning import Materialize, options_of
from feedline_engine.plan import Node

PREFIX = "experimental_optimization."
# The planner fuses a map with the next operator by itself, so turning one of these off adds a stage.
_FUSIONS: dict[str, Callable[[Node], bool]] = {
    "map_fusion": lambda node: isinstance(node, Map),
    "map_and_batch_fusion": lambda node: isinstance(node, Batch) and not isinstance(node, Lists),
    "map_and_filter_fusion": lambda node: isinstance(node, Filter),
}
REWRITES = (*_FUSIONS, "map_vectorization", "noop_elimination")
#: tf.data's rewrites that have nothing to do here.
IGNORED_REWRITES = (
    *("filter_fusion", "filter_parallelization", "hoist_random_uniform", "inject_prefetch"),
    *("latency_all_edges", "map_parallelization", "parallel_batch", "seq_interleave_prefetch"),
    "shuffle_and_repeat_fusion",
)


class Rewriter:
    """Applies the rewrites that a plan's options leave on."""

    def __init__(self, plan: Node) -> None:
        options = options_of(plan)
        default = options.get(PREFIX + "apply_default_optimizations", True)
        self._on = {name for name in REWRITES if options.get(PREFIX + name, default)}
        #: The labels of the operators that each rewrite was applied to.
        self.applied: dict[str, list[str]] = {}

    def rewrite(self, node: Node) -> Node:
        """Rewrite a node whose inputs have been rewritten."""
        does_nothing = isinstance(node, Slice) and (node.start, node.stop, node.step) == (0, None, 1)
        if does_nothing and self._applies("noop_elimination", node):
            return node.input
        if _has_fast_path(node) and self._applies("map_vectorization", node):
            node = replace(node, vectorized=True)
        if _is_image_function(node) and node.parallel_calls is None:
            node = replace(node, takes_many=True)
        follows_map = node.inputs and isinstance(node.input, Map) and not node.input.sequential
        if follows_map and not node.sequential:
            for name, fuses in _FUSIONS.items():
                if fuses(node) and not self._applies(name, node):
                    return replace(node, inputs=(Materialize(inputs=node.inputs, title=node.input.title),))
            if isinstance(node, Batch) and node.stacks and _is_image_function(node.input):
                return replace(node, inputs=(replace(node.input, feeds_batch=True),))
        return node

    def _applies(self, name: str, node: Node) -> bool:
        if name in self._on:
            self.applied.setdefault(name, []).append(node.short_label)
        return name in self._on


def _is_image_function(node: Node) -> TypeGuard[Map]:
    if type(node) not in (Map, RandomMap):
        return False
    fn, signature = node.user
    is_ours = type(fn).__module__.startswith("feedline.vision")
    return is_ours and hasattr(fn, "into_batch") and signature is None


def _has_fast_path(node: Node) -> TypeGuard[Map | Filter]:
    """Whether a node calls a function of `fl.ops` that can take a whole batch."""
    if not isinstance(node, Map | Filter) or isinstance(node, RandomMap):
        return False
    fn, signature = node.user if isinstance(node, Map) else (node.user, None)
    return type(fn).__module__.startswith("feedline.ops") and hasattr(fn, "batched") and signature is None
