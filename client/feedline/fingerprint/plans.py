"""The fingerprint of a plan: its operators, less everything that only changes how they run."""

import weakref
from typing import Any

from feedline.fingerprint.values import Digester, hook_of
from feedline_engine.operators.tuning import Prefetch, WithOptions, options_of
from feedline_engine.plan import HasPlan, Node, Seeded
from feedline_engine.source import Source
from feedline_protocol.errors import PipelineError

#: The digests of live sources that never change, by their id and `drawn`.
_remembered: dict[tuple[int, bool], bytes] = {}


class _Refused(PipelineError):
    pass


def fingerprint(plan: Node, *, drawn: bool = False) -> str:
    """Return 32 hex digits that are equal in any process for the same unbound plan, functions and data.

    With `drawn`, the seeds that were drawn for operators without one count too.
    """
    return PlanDigester(drawn).fingerprint(plan)


class PlanDigester(Digester):
    def __init__(self, drawn: bool, remembers: bool = True) -> None:
        super().__init__()
        self._drawn = drawn
        self._remembers = remembers
        self._saw_files = False

    def fingerprint(self, plan: Node) -> str:
        return self.plan(plan)[-16:].hex()

    def plan(self, plan: Node) -> bytes:
        digests: dict[Node, bytes] = {}
        for node in plan.walk():
            if isinstance(node, Prefetch | WithOptions):
                digests[node] = digests[node.input]
            elif node not in digests:
                digests[node] = self._node(node, [digests[each] for each in node.inputs])
        options = options_of(plan)
        seed, seed_globals = options.get("seed"), bool(options.get("seed_globals"))
        last_resort = None
        if self._drawn and seed_globals and seed is None:
            last_resort = [node.drawn for node in plan.walk() if isinstance(node, WithOptions)]
        return self.join("plan", digests[plan], seed, seed_globals, last_resort)

    def _node(self, node: Node, inputs: list[bytes]) -> bytes:
        settings = dict(sorted(node.settings().items()))
        if not self._drawn or (isinstance(node, Seeded) and node.seed is not None):
            settings.pop("drawn", None)
        if node.payload_is_derived:
            del settings["payload"]
        if getattr(node, "parallel_calls", None) == 1 and node.calls_user:  # Such a function may keep state.
            settings["sequential"] = True
        try:
            return self.join(node.stored_name, inputs, settings)
        except _Refused:
            raise
        except Exception as error:
            why = "its objects are nested too deeply" if isinstance(error, RecursionError) else error
            raise _Refused(
                f"{node.label} cannot be fingerprinted: {why}. Make such objects inside the function, or give "
                "the class that holds them a __fingerprint__ method that returns what its output depends on."
            ) from error

    def compound(self, value: Any) -> bytes:
        kind = type(value)
        if issubclass(kind, Node):
            return self.plan(value)
        if issubclass(kind, HasPlan):
            return self.join("dataset", value._plan, getattr(value, "class_names", None))
        if issubclass(kind, Source):
            if hook_of(value) and not getattr(value, "fingerprint_is_fixed", False):
                self._saw_files = True
            elif value.frozen and self._remembers:
                return self._frozen(value)
        return super().compound(value)

    def _frozen(self, source: Source) -> bytes:
        key = id(source), self._drawn
        if (digest := _remembered.get(key)) is None:
            # A digester of its own, so that the result does not depend on where the source was met.
            apart = PlanDigester(self._drawn, remembers=False)
            digest = apart.digest(source)
            self.variables |= apart.variables
            if not apart._saw_files and not apart.variables:
                weakref.finalize(source, _remembered.pop, key, None)
                _remembered[key] = digest
        return digest
