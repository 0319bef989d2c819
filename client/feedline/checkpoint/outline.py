"""The outline of a pipeline that a state holds, and the check that a pipeline fits an outline."""

import sys
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

from feedline import fingerprint
from feedline.checkpoint import seeds
from feedline.sources.memory import Items, Single, Slices
from feedline_engine.operators.caching import is_users_source
from feedline_engine.operators.expanding import Filter, FilterHistory
from feedline_engine.operators.joining import InStreams, Mix
from feedline_engine.operators.reading import Read, ReadSplits
from feedline_engine.plan import Node, Payload, Seeded
from feedline_engine.resume.tracing import is_replayed, is_transparent
from feedline_protocol.errors import PipelineError
from feedline_protocol.mapped_files import maps_large_file
from feedline_protocol.plain import to_plain

Outline: TypeAlias = dict[str, Any]

PYTHON = "{}.{}".format(*sys.version_info)
_NOT_STRICT = "Pass strict=False to go on with the new filter."
_EDITS = {
    None: FilterHistory(0),
    "changed": FilterHistory.CHANGED_BEFORE,
    "added": FilterHistory.CHANGED_BEFORE | FilterHistory.ADDED,
}

# An object may change as it is used, so its sampled fingerprint at its first iteration stands for it too.
_first_sampled: WeakKeyDictionary[Payload, str] = WeakKeyDictionary()
# Reading all of a source's data takes time, so a source that promises not to change is read once.
_frozen_digests: WeakKeyDictionary[Payload, tuple[str, str]] = WeakKeyDictionary()


def outline(node: Node, sources: list[tuple[Node, Outline]] | None = None) -> Outline:
    """Describe a plan. Each source that holds data is added to `sources`, with its part of the result."""
    while is_transparent(node):
        node = node.input
    found: Outline = {"op": node.stored_name, "title": node.title, "settings": settings_of(node)}
    if node.name:
        found["name"] = node.name
    if isinstance(node, Seeded) and node.drawn:
        found["drawn"] = f"{node.drawn:x}"
    if sampled := _sampled_fingerprints(node):
        found["content"] = sampled
        holds_data = is_users_source(node) or type(node.user) in (Items, Single, Slices)
        if sources is not None and holds_data and not maps_large_file(node.user):
            sources.append((node, found))
    if isinstance(node, Filter) and node.has_changed:
        found["edit"] = "added" if FilterHistory.ADDED in node.history else "changed"
    if isinstance(node, Mix):
        found["weights"] = list(node.weights)
    if node.inputs and not isinstance(node, ReadSplits):
        found["inputs"] = [outline(each, sources) for each in node.inputs]
    return found


def settings_of(node: Node) -> dict[str, Any]:
    """Return, as JSON values, the settings that must be equal for a state to resume."""
    values = node.settings(resuming=True)
    settings = {name: list(each) if type(each) is tuple else to_plain(each) for name, each in values.items()}
    return settings | {"sequential": True} if getattr(node, "sequential", False) else settings


def _sampled_fingerprints(node: Node) -> list[str]:
    if node.payload is None or node.payload_is_derived:
        return []
    now = fingerprint.sampled_fingerprint(node.user)
    if getattr(node.user, "frozen", False) is True:  # Only its files can change, and that must show.
        return [now]
    return sorted({_first_sampled.setdefault(node.payload, now), now})


def data_digests(node: Node, reread: bool = False) -> tuple[str, str]:
    """Return a source's sampled fingerprint and the digest of all its data, both as they are at one moment."""
    assert node.payload
    sampled, known = fingerprint.sampled_fingerprint(node.user), _frozen_digests.get(node.payload)
    if reread or not known or known[0] != sampled:
        known = sampled, fingerprint.content_digest(node.user)
        if node.user.frozen is True:
            _frozen_digests[node.payload] = known
    return known


@dataclass
class Fitter:
    """Adapts a plan to go on as a state's pipeline would have, or says why it cannot."""

    strict: bool
    same_python: bool
    #: Whether a Variable now has another value, which any filter may read.
    variables_differ: bool = False
    #: For each seed that was drawn in this process, the one that the state has in its place.
    drawn: dict[int, int] = field(default_factory=dict)

    def fit(self, node: Node, saved: Outline, replayed_by: Node | None = None) -> Node:
        """`replayed_by` is a later operator, if any, that resumes by reading its input from the start."""
        if is_transparent(node):
            return replace(node, inputs=(self.fit(node.input, saved, replayed_by),))
        if type(node) is Filter and not self.strict and not node.sequential:
            if self._is_added(node, saved):
                history = FilterHistory.ADDED | FilterHistory.ADDED_NOW
                return replace(
                    node,
                    inputs=(self.fit(node.input, saved, replayed_by),),
                    has_changed=True,
                    history=history,
                )
            if saved["op"] == node.stored_name and (self.variables_differ or self._differs(node, saved)):
                node, saved = replace(node, history=FilterHistory.CHANGED_NOW), saved | {"content": None}
        self._compare(node, saved)
        if isinstance(node, Filter):
            history = node.history | _EDITS[saved.get("edit")]
            node = replace(node, has_changed=bool(history), history=history)
        if isinstance(node, Seeded) and node.drawn and "drawn" in saved:
            self.drawn[node.drawn] = seeds.parsed(saved["drawn"])
        if isinstance(node, ReadSplits):
            return node
        if isinstance(node, Mix):
            return self._fit_mixture(node, saved, replayed_by)
        saved_inputs = saved.get("inputs", ())
        if len(node.inputs) != len(saved_inputs):
            raise mismatch(f"{node.label} has {len(node.inputs)} inputs, and had {len(saved_inputs)}")
        replayer = (
            node if node.inputs and is_replayed(node) and not isinstance(node, InStreams) else replayed_by
        )
        pairs = zip(node.inputs, saved_inputs, strict=True)
        return replace(node, inputs=tuple(self.fit(each, was, replayer) for each, was in pairs))

    def _is_added(self, node: Node, saved: Outline) -> bool:
        """Whether a filter is one more than the state has here, and is not the first of those."""
        spare, below, was = 0, node, saved
        while type(below) is Filter or is_transparent(below):
            spare, below = spare + (type(below) is Filter), below.input
        while was["op"] == Filter.stored_name:
            spare, was = spare - 1, was["inputs"][0]
        return spare > 0 and (was is saved or self._differs(node, saved))

    def _compare(self, node: Node, saved: Outline) -> None:
        if saved["op"] != node.stored_name:
            how = f"this one has {node.label} where that had {saved['title']}"
            raise mismatch(how, _NOT_STRICT) if isinstance(node, Filter) else mismatch(how)
        settings = settings_of(node)
        for name in {**saved["settings"], **settings}:
            if (was := saved["settings"].get(name)) != (now := settings.get(name)):
                raise mismatch(f"{node.label} has {name}={now!r:.80}, and had {was!r:.80}")
        if self._differs(node, saved):
            is_source = isinstance(node, Read | ReadSplits)
            if isinstance(node, Filter):
                raise mismatch(f"the function or values of {node.label} have changed", _NOT_STRICT)
            raise mismatch(
                f"the {'files or data' if is_source else 'function or values'} of {node.label} have changed",
                "If the change leaves the number and order of elements as they were, delete that operator's "
                '"content" in state["pipeline"]. Otherwise undo it, or start the epoch anew.',
            )

    def _differs(self, node: Node, saved: Outline) -> bool:
        if not saved.get("content"):
            return False
        holds_code = not isinstance(node, Read | ReadSplits) or getattr(node, "foreign", False)
        comparable = self.same_python or not holds_code  # Bytecode differs between versions of Python.
        if comparable and set(saved["content"]).isdisjoint(_sampled_fingerprints(node)):
            return True
        if "data" not in saved:
            return False
        # An object that had visibly changed in use when the state was taken is judged by its `content` alone.
        sampled, whole = data_digests(node, reread=True)
        return bool(sampled == saved["data"][0] and whole != saved["data"][1])

    def _fit_mixture(self, node: Mix, saved: Outline, replayed_by: Node | None) -> Node:
        """The state's inputs keep their places, whatever their weights are now. New ones come after them."""
        inputs, weights = (
            (*node.inputs, *node.zero_weighted),
            [*node.weights, *[0.0] * len(node.zero_weighted)],
        )
        order = self._saved_order(node, inputs, saved["inputs"])
        order += [number for number in range(len(node.inputs)) if number not in order]
        weights = [weights[number] for number in order]
        if weights != saved["weights"] and self.strict:
            how = f"{node.label} has the weights {weights}, and had {saved['weights']}"
            raise mismatch(how, "Pass strict=False to go on with the new ones.")
        if weights != saved["weights"] and replayed_by:
            how = f"{node.label} has changed, but {replayed_by.label} resumes by reading it again from its start"
            raise mismatch(how, "Move that operator before the mixture.")
        pairs = zip_longest([inputs[number] for number in order], saved["inputs"])
        fitted = tuple(self.fit(each, was, replayed_by) if was else each for each, was in pairs)
        return replace(node, inputs=fitted, weights=tuple(weights), zero_weighted=())

    def _saved_order(self, node: Mix, inputs: tuple[Node, ...], saved: list[Outline]) -> list[int]:
        """Find each of a state's inputs among a mixture's: by name if all have their own, and else by place."""
        names, wanted = [_name_of(outline(each)) for each in inputs], list(map(_name_of, saved))
        if len(set(wanted)) == len(wanted) and all(name and names.count(name) == 1 for name in wanted):
            return [names.index(name) for name in wanted]
        if not self.strict and (lost := [name for name in wanted if name and name not in names]):
            advice = "To stop reading one, keep it and give it a weight of 0."
            raise mismatch(f"{node.label} has no dataset named {lost[0]!r}", advice)
        if len(inputs) < len(wanted):
            raise mismatch(f"{node.label} has {len(inputs)} datasets, and had {len(wanted)}")
        return list(range(len(wanted)))


def _name_of(described: Outline) -> str | None:
    """Return the name of a dataset's first source, or else of the first operator after it that has one."""
    return next(filter(None, map(_name_of, described.get("inputs", ()))), None) or described.get("name")


def mismatch(how: str, advice: str = "Undo the change, or start the epoch anew.") -> PipelineError:
    return PipelineError(f"the state is of another pipeline: {how}. {advice}")
