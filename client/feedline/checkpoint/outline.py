"""The outline of a pipeline: the description in a state, against which a resuming pipeline is checked."""

import sys
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

from feedline import fingerprint
from feedline.sources.memory import Items, Single, Slices
from feedline_engine.operators.caching import is_users_source
from feedline_engine.operators.expanding import Filter, FilterHistory
from feedline_engine.operators.joining import Mix
from feedline_engine.operators.reading import ReadSplits
from feedline_engine.plan import Node, Payload, Seeded
from feedline_engine.resume.tracing import is_transparent
from feedline_protocol.mapped_files import maps_large_file
from feedline_protocol.plain import to_plain

Outline: TypeAlias = dict[str, Any]

PYTHON = "{}.{}".format(*sys.version_info)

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
    if sampled := sampled_fingerprints(node):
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
    return settings | {"sequential": True} if node.sequential else settings


def sampled_fingerprints(node: Node) -> list[str]:
    """Return the sampled fingerprints that may stand for a node's payload: its first and its present one."""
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
