"""A pipeline as a state describes it, and the check that a pipeline fits such a description."""

import sys
from dataclasses import dataclass, replace
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

from feedline.checkpoint import seeds
from feedline.sources.memory import Items, Single, Slices
from feedline_engine.operators.caching import is_users_source
from feedline_engine.operators.joining import Mix
from feedline_engine.operators.reading import Read, ReadSplits
from feedline_engine.plan import Node, Payload, Seeded
from feedline_engine.resume.tracing import is_replayed, is_transparent
from feedline_protocol.errors import PipelineError
from feedline_protocol.plain import to_plain

Outline: TypeAlias = dict[str, Any]

PYTHON = "{}.{}".format(*sys.version_info)

# An object may change as it is used, so its likeness at its first iteration stands for it too.
_first_sampled: WeakKeyDictionary[Payload, str] = WeakKeyDictionary()


# Reading all of a source's data takes time, so one that promises not to change is read once.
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
        if sources is not None and _holds_data(node):
            sources.append((node, found))
    if isinstance(node, Mix):
        found["weights"] = list(node.weights)
    if node.inputs and not isinstance(node, ReadSplits):
        found["inputs"] = [outline(each, sources) for each in node.inputs]
    return found


def bare(described: Outline) -> Any:
    """An outline, less what may differ between the ranks of one run."""
    return described["op"], described["settings"], list(map(bare, described.get("inputs", ())))


def settings_of(node: Node) -> dict[str, Any]:
    values = node.settings(resuming=True)
    settings = {
        name: list(value) if type(value) is tuple else to_plain(value) for name, value in values.items()
    }
    return settings | {"sequential": True} if getattr(node, "sequential", False) else settings


def _sampled_fingerprints(node: Node) -> list[str]:
    if node.payload is None or node.payload_is_derived:
        return []
    from feedline.fingerprint.sampled import sampled_fingerprint

    now = sampled_fingerprint(node.user)
    if getattr(node.user, "frozen", False) is True:  # only its files can change, and that must show
        return [now]
    return sorted({_first_sampled.setdefault(node.payload, now), now})


def _holds_data(node: Node) -> bool:
    return is_users_source(node) or type(node.user) in (Items, Single, Slices)


def data_digests(node: Node, again: bool = False) -> tuple[str, str]:
    """Return a source's likeness and the digest of all its data, both as they are at one moment."""
    from feedline.fingerprint.sampled import content_digest, sampled_fingerprint

    assert node.payload
    sampled, known = sampled_fingerprint(node.user), _frozen_digests.get(node.payload)
    if again or not known or known[0] != sampled:
        known = sampled, content_digest(node.user)
        if node.user.frozen is True:
            _frozen_digests[node.payload] = known
    return known


def _differs_between_samples(node: Node, saved: Outline) -> bool:
    """An object that had visibly changed in use when the state was taken is judged by its `content` alone."""
    if "data" not in saved:
        return False
    sampled, whole = data_digests(node, again=True)
    return bool(sampled == saved["data"][0] and whole != saved["data"][1])


@dataclass
class Fitter:
    """Makes a plan go on as the pipeline of a state would have, or says why it cannot."""

    strict: bool
    same_python: bool

    def __post_init__(self) -> None:
        #: For each seed that was drawn in this process, the one that the state has in its place.
        self.drawn: dict[int, int] = {}

    def fit(self, node: Node, saved: Outline, replayed_by: Node | None = None) -> Node:
        if is_transparent(node):
            return replace(node, inputs=(self.fit(node.input, saved, replayed_by),))
        self._compare(node, saved)
        if isinstance(node, Seeded) and node.drawn and "drawn" in saved:
            self.drawn[node.drawn] = seeds.parsed(saved["drawn"])
        if isinstance(node, ReadSplits):
            return node
        if isinstance(node, Mix):
            return self._fit_mixture(node, saved, replayed_by)
        if len(node.inputs) != len(saved.get("inputs", ())):
            raise misfit(
                f"{node.label} has {len(node.inputs)} inputs, and had {len(saved.get('inputs', ()))}"
            )
        replayer = node if node.inputs and is_replayed(node) else replayed_by
        pairs = zip(node.inputs, saved.get("inputs", ()), strict=True)
        return replace(node, inputs=tuple(self.fit(each, was, replayer) for each, was in pairs))

    def _compare(self, node: Node, saved: Outline) -> None:
        if saved["op"] != node.stored_name:
            raise misfit(f"this one has {node.label} where that had {saved['title']}")
        settings = settings_of(node)
        for name in {**saved["settings"], **settings}:
            if (was := saved["settings"].get(name)) != (now := settings.get(name)):
                raise misfit(f"{node.label} has {name}={now!r:.80}, and had {was!r:.80}")
        is_source = isinstance(node, Read | ReadSplits)
        holds_code = not is_source or getattr(node, "foreign", False)
        if not saved.get("content"):
            return
        comparable = self.same_python or not holds_code  # Bytecode differs between versions of Python.
        differs = comparable and set(saved["content"]).isdisjoint(_sampled_fingerprints(node))
        if differs or _differs_between_samples(node, saved):
            raise misfit(
                f"the {'files or data' if is_source else 'function or values'} of {node.label} have changed",
                "If the change leaves the number and order of elements as they were, delete that operator's "
                '"content" in state["pipeline"]. Otherwise undo it, or start the epoch anew.',
            )

    def _fit_mixture(self, node: Mix, saved: Outline, replayed_by: Node | None) -> Node:
        """The state's inputs keep their places, whatever their weights are now. New ones come after them."""
        offered = list(
            zip((*node.inputs, *node.resting), (*node.weights, *[0.0] * len(node.resting)), strict=True)
        )
        names = [_name_of(outline(each)) for each, _ in offered]
        wanted = list(map(_name_of, saved["inputs"]))
        by_name = len(set(wanted)) == len(wanted) and all(name and names.count(name) == 1 for name in wanted)
        if not by_name and not self.strict and any(name and name not in names for name in wanted):
            raise misfit(
                f"{node.label} has no dataset named {next(name for name in wanted if name and name not in names)!r}",
                "To stop reading one, keep it and give it a weight of 0.",
            )
        if len(offered) < len(wanted):
            raise misfit(f"{node.label} has {len(offered)} datasets, and had {len(wanted)}")
        chosen = [names.index(name) for name in wanted] if by_name else list(range(len(wanted)))
        order = chosen + [n for n in range(len(node.inputs)) if n not in chosen]
        if [offered[n][1] for n in order] != saved["weights"]:
            if self.strict:
                raise misfit(
                    f"{node.label} has the weights {[offered[n][1] for n in order]}, and had {saved['weights']}",
                    "Pass strict=False to go on with the new ones.",
                )
            if replayed_by:
                raise misfit(
                    f"{node.label} has changed, but {replayed_by.label} resumes by reading it again from its start",
                    "Move that operator before the mixture.",
                )
        pairs = zip(order, [*saved["inputs"], *[None] * len(order)], strict=False)
        inputs = [self.fit(offered[n][0], was, replayed_by) if was else offered[n][0] for n, was in pairs]
        return replace(node, inputs=tuple(inputs), weights=tuple(offered[n][1] for n in order), resting=())


def _name_of(described: Outline) -> str | None:
    """The name of a dataset's first source, or else of the first operator after it that has one."""
    return next(filter(None, map(_name_of, described.get("inputs", ()))), None) or described.get("name")


def misfit(how: str, advice: str = "Undo the change, or start the epoch anew.") -> PipelineError:
    return PipelineError(f"the state is of another pipeline: {how}. {advice}")
