"""Building the plans of `Dataset.split`.

Users store results that rely on the parts that a seed gives, so those parts must never change.
"""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from numbers import Integral, Real
from typing import Any

import numpy as np

from feedline_engine.operators.caching import Keeping
from feedline_engine.operators.expanding import Filter
from feedline_engine.operators.joining import Mix
from feedline_engine.operators.ordering import FixedShuffle, Reordering, Repeat, Shuffle, Slice
from feedline_engine.plan import INFINITE, Node, Seeded, transform
from feedline_protocol.elements.tensors import is_tensor
from feedline_protocol.errors import PipelineError
from feedline_protocol.hashing import mix

_HASHES = 1 << 64
_ROUNDING = 1e-6  # Fractions may miss a sum of 1 by this much.


def checked_sizes(sizes: Any) -> list[int] | list[float]:
    """Return whole numbers if `sizes` are counts, and floats if they are fractions."""
    given: list[Any] = list(sizes) if np.iterable(sizes) and not isinstance(sizes, dict) else []
    if not given or not all(isinstance(size, Real) and float(size) >= 0 for size in given):
        raise PipelineError(
            f"split's sizes must be a list of fractions or of counts, such as [0.9, 0.1], not {sizes!r:.80}."
        )
    if all(isinstance(size, Integral) for size in given):
        return list(map(int, given))
    if abs(math.fsum(given) - 1) > _ROUNDING:
        raise PipelineError(
            f"split's fractions must add up to 1, but {given!r:.80} make {math.fsum(given):g}."
        )
    return list(map(float, given))


def position_bounds(sizes: Sequence[float], total: int) -> list[tuple[int, int]]:
    """Return the start and stop of each part among `total` elements."""
    if total < 0:
        why = "is endless" if total == INFINITE else "has a length that only reading it can tell"
        raise PipelineError(
            f"split cannot divide this dataset by position: it {why}. Split before the operator that makes it "
            "so, or give key= a function that returns each element's id."
        )
    if not isinstance(sizes[0], int):
        return _scaled(sizes, total)
    if sum(sizes) != total:
        raise PipelineError(
            f"split's counts must add up to the dataset's {total:,} elements, but {sizes!r:.80} make {sum(sizes):,}."
        )
    return list(pairwise([0, *accumulate(map(int, sizes))]))


def hash_bounds(sizes: Sequence[float]) -> list[tuple[int, int]]:
    """Return the start and stop of each part among the hashes."""
    if isinstance(sizes[0], int) and sum(sizes) != 1:
        raise PipelineError(f"with key=, split takes fractions, not the counts {sizes!r:.80}.")
    return _scaled(sizes, _HASHES)


def _scaled(fractions: Sequence[float], total: int) -> list[tuple[int, int]]:
    sums = list(accumulate(fractions))
    return list(pairwise([0, *(round(each / sums[-1] * total) for each in sums)]))


def key_seed(plan: Node, seed: int) -> int:
    """Change the seed for each earlier split by key. With the same seed, all hashes would lie in that part's range."""
    for node in plan.walk():
        if isinstance(node, Filter) and getattr(node.user, "func", None) is has_key_in:
            seed = mix(seed, 1)
    return seed


def has_key_in(key: Callable[..., Any], seed: int, start: int, stop: int, *element: Any) -> bool:
    """Whether the hash of the element's key is from `start` to before `stop`."""
    digest = hashlib.blake2b(_encoded(key(*element)), digest_size=8, salt=seed.to_bytes(8, "little")).digest()
    return start <= int.from_bytes(digest, "little") < stop


def _encoded(key: Any) -> bytes:
    """Encode a key so that equal keys give equal bytes, whichever type a reader has given them."""
    if isinstance(key, np.ndarray | np.generic) or is_tensor(key):
        key = key.tolist()
    if isinstance(key, str):
        key = key.encode(errors="surrogatepass")
    if isinstance(key, bytes):
        return b"s%d:%s" % (len(key), key)
    if isinstance(key, int) or (isinstance(key, float) and key.is_integer()):
        return b"i%d:" % int(key)
    if isinstance(key, float):
        return b"f%s:" % key.hex().encode()
    if isinstance(key, tuple | list):
        return b"l%d:%s" % (len(key), b"".join(map(_encoded, key)))
    raise TypeError(f"split's key must return text, bytes, a number or a tuple of them, not {key!r:.80}")


def part(order: Node, total: int, number: int, start: int, stop: int, plan: Node) -> Node:
    """Return the positions from `start` to before `stop` of `plan`, permuted by the FixedShuffle `order`."""
    permuted = replace(order, inputs=(plan,), length=total)  # type: ignore[call-arg]
    return Slice(inputs=(permuted,), title=f"part {number}", site=order.site, start=start, stop=stop)


def with_part(plan: Node, seed: int, choose: Callable[[Node], Node]) -> Node:
    """Return `plan` with only the elements that `choose` keeps, which it picks from an order that never changes.

    `choose` is applied before the plan's last shuffles and maps, so that those still vary from epoch to epoch.
    """
    if type(plan) is Shuffle or plan.keeps_positions:
        return replace(plan, inputs=(with_part(plan.input, seed, choose),))
    varying = _varying_in(plan)
    for node in varying:
        if not isinstance(node, Shuffle):
            raise PipelineError(
                f"split cannot keep its parts apart after {node.label}, which repeats elements or draws them anew. "
                "Split before it, or give key= a function that returns each element's id."
            )
    chosen = choose(_in_fixed_order(plan, seed))
    # The earlier shuffles now have a fixed order, so a copy of the last one reshuffles the part.
    return replace(varying[-1], inputs=(chosen,)) if varying else chosen


def _varying_in(plan: Node) -> list[Node]:
    """Return the operators that put an element at more than one position, in one epoch or over several."""
    found = [node for each in plan.inputs for node in _varying_in(each)]
    if isinstance(plan, Keeping):
        return [node for node in found if not isinstance(node, Shuffle)]
    varies = (
        (isinstance(plan, Shuffle) and plan.reshuffle)
        or (isinstance(plan, Repeat) and plan.times != 1)
        or (isinstance(plan, Mix) and plan.rerandomize)
        or (isinstance(plan, Reordering) and (plan.repeats_elements or isinstance(plan, Seeded)))
    )
    return [*found, plan] if varies else found


def _in_fixed_order(plan: Node, seed: int) -> Node:
    """Give the plan's shuffles one order for all epochs and processes."""
    numbers: dict[int, int] = {}

    def fix_unseeded(node: Node) -> Node:
        if type(node) is not Shuffle or node.seed is not None:
            return node
        # Two branches of one shuffle have drawn the same number, and must keep seeing one order.
        order_seed = mix(seed, numbers.setdefault(node.drawn, len(numbers)))
        fields = {name: getattr(node, name) for name in ("inputs", "title", "name", "site", "buffer_size")}
        return FixedShuffle(order_seed=order_seed, **fields)

    def fix_seeded(node: Node) -> Node:
        if isinstance(node, Keeping):  # A cache holds one order already, and its fingerprint must not change.
            return node
        node = replace(node, inputs=tuple(map(fix_seeded, node.inputs)))
        return replace(node, reshuffle=False) if isinstance(node, Shuffle) else node

    return fix_seeded(transform(plan, fix_unseeded))
