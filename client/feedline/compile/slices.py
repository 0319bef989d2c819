"""Refusing `take`, `skip` and `shard` that divide a shuffle whose order changes, since their parts would mix."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

from feedline.checkpoint.outline import settings_of
from feedline_engine.kinds import Elementwise
from feedline_engine.operators.batching import Batch
from feedline_engine.operators.caching import Keeping
from feedline_engine.operators.joining import Zip
from feedline_engine.operators.mapping import MapLists
from feedline_engine.operators.ordering import Repeat, Shuffle, Slice
from feedline_engine.operators.trainers import Distribute, Share
from feedline_engine.operators.tuning import PassThrough, options_of
from feedline_engine.plan import Node, Payload, bind
from feedline_engine.runtime import is_inside_pipeline
from feedline_protocol.errors import PipelineError
from feedline_protocol.locks import Lock

_MOST_REMEMBERED = 256  # slices of one source
_KEEP_ORDER = Elementwise, PassThrough, MapLists, Share


class _Span(NamedTuple):
    """Positions in a shuffled dataset."""

    shuffled: str  # that dataset's operators
    start: int
    stop: float
    step: int

    def is_apart_from(self, other: "_Span") -> bool:
        return self.shuffled == other.shuffled and (self.stop <= other.start or other.stop <= self.start)

    def is_other_shard_than(self, other: "_Span") -> bool:
        alike = self.shuffled == other.shuffled and self.step == other.step
        return alike and (self.start - other.start) % self.step != 0


class _Order(NamedTuple):
    """What decides the order in which a pipeline sees a shuffle."""

    epoch: int
    salts: tuple[int, ...]
    passes: tuple[Hashable, ...]  # the repeats and joins after it, each of which gives it other orders


@dataclass
class _Part:
    """A `take`, `skip` or `shard` of a shuffle."""

    label: str
    #: The orders that the part has been read in. Two are enough, since one of them differs from any other.
    orders: set[_Order] = field(default_factory=set)


_parts: WeakKeyDictionary[Payload, dict[_Span, _Part]] = WeakKeyDictionary()
_lock = Lock(reentrant=True)


def note_slice(node: Node) -> None:
    """Remember a new `take`, `skip` or `shard`, so that the other parts are checked before this one is read."""
    if not is_inside_pipeline() and (span := _span_of(node)[0]):
        with _lock:
            _part_at(span, node)


def check_slices(plan: Node, epoch: int, resumed: bool) -> None:
    """Refuse to read a part of a shuffle in an order that gives it elements of another part.

    A resumed epoch has begun already, so it goes on.
    """
    if is_inside_pipeline():
        return
    found = list(_slices_in(plan, epoch, (), options_of(plan).get("seed")))
    with _lock:
        _check_and_record(found, resumed)


def _check_and_record(found: list[tuple[Node, _Span, _Order]], resumed: bool) -> None:
    for node, span, order in found:
        # Parts that one pipeline reads side by side, in one order, are not a training and a validation set.
        together = [each for _, each, its in found if its == order or each.is_other_shard_than(span)]
        own = _part_at(span, node)
        for other_span, other in _parts_of(node).items():
            if not resumed and _would_mix(together, order, own, other_span, other):
                raise PipelineError(
                    f"{own.label} and {other.label} divide one shuffle, whose order changes with each epoch and "
                    "pass, so each would get elements of the other. Use `train, val = dataset.split([0.9, 0.1])`, "
                    "whose parts stay apart. Or give the shuffle a seed and reshuffle_each_iteration=False, and "
                    "shuffle the training part again."
                )
        if len(own.orders) < 2:
            own.orders.add(order)


def _would_mix(together: list[_Span], order: _Order, own: _Part, other_span: _Span, other: _Part) -> bool:
    if all(span.is_apart_from(other_span) for span in together):
        return "repeat" in order.passes or bool((own.orders | other.orders) - {order})
    # Shards may well feed several devices with a new order in each epoch, provided that all see the same.
    if all(span.is_other_shard_than(other_span) for span in together):
        return any((its.salts, its.passes) != (order.salts, order.passes) for its in other.orders)
    return False


def _parts_of(node: Node) -> dict[_Span, _Part]:
    source = next(each.payload for each in node.walk() if each.payload)
    return _parts.setdefault(source, {})


def _part_at(span: _Span, node: Node) -> _Part:
    parts = _parts_of(node)
    if span not in parts and len(parts) == _MOST_REMEMBERED:
        del parts[next(iter(parts))]
    return parts.setdefault(span, _Part(node.label))


def _slices_in(
    node: Node, epoch: int, passes: tuple[Hashable, ...], seed: int | None
) -> Iterator[tuple[Node, _Span, _Order]]:
    if isinstance(node, Slice):
        span, below = _span_of(node)
        if span:
            salts = tuple(each.salt for each in bind(below, seed).walk() if isinstance(each, Shuffle))
            yield node, span, _Order(epoch, salts, passes)
        node = below
    if isinstance(node, Keeping):
        epoch, passes = 0, ()
    elif isinstance(node, Repeat):
        passes += ("once" if node.times == 1 else "repeat",)
    for number, each in enumerate(node.inputs):
        branches = len(node.inputs) > 1 and not isinstance(node, Zip)
        yield from _slices_in(each, epoch, (*passes, number) if branches else passes, seed)


def _span_of(node: Node) -> tuple[_Span | None, Node]:
    """Follow a slice back to the first operator that changes the order. Return its span there, if that reshuffles."""
    start, stop, step = 0, float("inf"), 1
    while True:
        if isinstance(node, Slice):
            start, step = node.start + start * node.step, step * node.step
            stop = min(node.start + stop * node.step, float("inf") if node.stop is None else node.stop)
        elif isinstance(node, Batch):
            start, stop = start * node.size, stop * node.size
            if step > 1:
                step *= node.size
        elif isinstance(node, Distribute) or not isinstance(node, _KEEP_ORDER):
            break
        node = node.input
    # After `distribute` or `repeat`, take and skip count steps, and divide nothing.
    if start >= stop or isinstance(node, Distribute) or not _reshuffles(node):
        return None, node
    kept = (each for each in node.walk() if not each.keeps_positions)  # Maps may differ between the parts.
    return _Span(repr([(each.title, settings_of(each)) for each in kept]), start, stop, step), node


def _reshuffles(node: Node) -> bool:
    if isinstance(node, Keeping | Repeat):
        return False
    return (isinstance(node, Shuffle) and node.reshuffle) or any(map(_reshuffles, node.inputs))
