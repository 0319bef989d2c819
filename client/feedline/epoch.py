"""One epoch of a dataset: the plan that it runs, and all that its state needs. It may outlive several jobs."""

import json
import logging
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from feedline import variable
from feedline.checkpoints import seeds, states
from feedline.checkpoints.outline import PYTHON, Fitter, outline, settings_of
from feedline.debug import LocalJob, runs_in_place
from feedline.feed import Feed
from feedline.file_order import follow_files
from feedline.lineage import Lineage
from feedline.preparing import prepare
from feedline.session.connection import connection_to
from feedline.session.job import RemoteJob
from feedline.sharing import seated
from feedline.sources.memory import Owned
from feedline_protocol.courses import News
from feedline_protocol.errors import PipelineError
from feedline_protocol.messages import Join
from feedline_protocol.operators.caching import Shelve
from feedline_protocol.operators.expanding import Generate
from feedline_protocol.operators.trainers import Distribute, Share, distribution_of
from feedline_protocol.operators.tuning import options_of
from feedline_protocol.overtaking import first_relaxed, overtaking
from feedline_protocol.plain import from_plain, to_plain
from feedline_protocol.plan import Node, Payload, transform
from feedline_protocol.resuming import Journal
from feedline_protocol.resuming.regrouping import regroup
from feedline_protocol.resuming.tracing import is_transparent
from feedline_protocol.runtime import is_inside_pipeline
from feedline_protocol.source import MapAll

# A dataset that is read only once should not cost more calls than it needs, if its reader is quick to finish.
_FIRST_RUN_ON_SECONDS = 0.02


@dataclass(frozen=True)
class Origin:
    """What an epoch needs of its Dataset."""

    plan: Node
    lineages: tuple[Lineage, ...]
    address: str | None
    map_all: MapAll


class Epoch:
    def __init__(
        self,
        origin: Origin,
        number: int,
        counted: bool,
        state: dict[str, Any] | None = None,
        strict: bool = True,
    ) -> None:
        """`counted` says that the next epoch is likely to follow. `state` must have been checked."""
        self.number, self._origin, self._counted = number, origin, counted
        # A window's elements are here already.
        sources = (node for node in origin.plan.walk() if not node.inputs)
        is_window = all(isinstance(node.user, Owned) for node in sources)
        self._in_place = runs_in_place() or is_window
        self._variables, self._options = variable.snapshot(), options_of(origin.plan)
        self.start, self.over, self._opened = 0, False, False
        self._marks: dict[str, Any] = {}
        plan = transform(origin.plan, follow_files)
        try:
            if state:
                self._refuse_stateless(plan)
                plan = self._fitted(plan, state, strict)
            self._source_plan = plan = seeds.with_drawn(plan, _merged_drawn(origin.lineages))
            self.plan = self._prepared(plan)
            if state:
                self._restore(state)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            if not state or isinstance(error, PipelineError):
                raise
            raise states.damaged(repr(error)) from error
        self.plan = transform(self.plan, partial(seated, origin.lineages[0].seat))
        self._journal = None if overtaking(self.plan) else Journal(self.plan, number, self.start, self._marks)
        if not is_inside_pipeline() and not is_window:
            self._description  # noqa: B018  (now, before any function has run and changed)

    def open(self, position: int) -> Feed:
        """Start a job at `position`, which is the start or, after an earlier job, what that has delivered."""
        if self.over:
            return LocalJob(self.plan, self.number, None)
        if self._journal and self._opened:  # the new job will bring the news from here on again
            self._marks = self._journal.marks(position)
            self._journal = Journal(self.plan, self.number, position, self._marks)
        self._opened = True
        if self._in_place:
            return LocalJob(self.plan, self.number, self._journal.rest if self._journal else self.plan)
        connection = connection_to(self._origin.address)
        return RemoteJob(connection, self.plan, self.number, position, self._marks, self._run_on())

    def hear(self, news: News, position: int) -> None:
        if self._journal:
            self._journal.add(news, position)

    def state(self, position: int) -> dict[str, Any]:
        self._refuse_stateless(self._origin.plan)
        assert self._journal
        marks = self._journal.marks(position)
        state: dict[str, Any] = {"feedline_state": states.VERSION, "epoch": self.number, "position": position}
        state |= {"over": self.over or self._journal.is_over(position), "marks": marks}
        if distribute := distribution_of(self.plan):
            ranks = {"grouping": _grouping(self.plan), "regrouped": distribute.regrouped}
            state["ranks"] = ranks | {"progress": self._journal.progress(position)}
        state.update(json.loads(self._description))
        return state

    @cached_property
    def _description(self) -> str:
        """As JSON, so that each state gets a copy of its own."""
        plan = self._source_plan
        distribute, variables = distribution_of(plan), {}
        for name, value in self._variables.items():
            try:
                variables[name] = to_plain(value)
            except TypeError:
                variables[name] = {"unsaved": type(value).__name__}
        return json.dumps(
            {
                "pipeline": outline(distribute.input if distribute else plan),
                "options": _seed_options(self._options),
                "python": PYTHON,
                "salts": seeds.salts_of(self.plan),
                "drawn": [f"{drawn:x}" for drawn in seeds.loose_drawn(plan)],
                "variables": variables,
            }
        )

    def _refuse_stateless(self, plan: Node) -> None:
        if relaxed := first_relaxed(plan, self._options):
            raise PipelineError(
                f"{relaxed.label} has deterministic=False, and an unordered pipeline has no state. Remove that setting."
            )
        if not self._options.get("deterministic", True):
            raise PipelineError("an unordered pipeline has no state. Remove Options(deterministic=False).")
        for node in plan.walk():
            if isinstance(node, Share) and node.mode == "split":
                raise PipelineError(
                    f"{node.label} splits by timing, so it has no state. Use distribute instead."
                )

    def _fitted(self, plan: Node, state: dict[str, Any], strict: bool) -> Node:
        distribute = distribution_of(plan)
        if bool(distribute) != ("ranks" in state):
            which = "this one has distribute, and that had none" if distribute else "that had distribute"
            raise PipelineError(f"the state is of another pipeline: {which}. Start the epoch anew.")
        if (options := _seed_options(self._options)) != state["options"]:
            raise PipelineError(
                f"the state is of another pipeline: it had the options {state['options']}, not {options}."
            )
        fitter = Fitter(strict, state["python"] == PYTHON)
        head = distribute.input if distribute else plan
        fitted = fitter.fit(head, state["pipeline"])
        loose = list(zip(seeds.loose_drawn(plan), (int(text, 16) for text in state["drawn"]), strict=False))
        for lineage in self._origin.lineages:
            lineage.drawn |= fitter.drawn | {own: saved for own, saved in loose if own and saved}
        for name, plain in state["variables"].items():
            if isinstance(plain, dict) and "unsaved" in plain:
                logging.getLogger("feedline").warning(
                    "The state could not hold the %s of Variable(%r), so it has its present value.",
                    plain["unsaved"],
                    name,
                )
            else:
                self._variables[name] = from_plain(plain)
        return _with_head(plan, fitted) if distribute else fitted

    def _prepared(self, plan: Node) -> Node:
        lineage = self._origin.lineages[0]
        if not _equal(lineage.variables.value, self._variables):
            lineage.variables = Payload(self._variables)
        return prepare(plan, self._origin.map_all, lineage.variables, None if self._in_place else self._join)

    def _join(self, node: Node, signature: str, own_seeds: tuple[Any, ...]) -> tuple[Any, ...]:
        assert isinstance(node, Share)
        connection = connection_to(self._origin.address)
        request = Join(node.group, signature, own_seeds, connection.shipper.parcel_of(node))
        return connection.control.ask(request, Join).seeds

    def _restore(self, state: dict[str, Any]) -> None:
        self.plan = seeds.with_salts(self.plan, state["salts"])
        self.start, self.over, self._marks = state["position"], state["over"], state["marks"]
        if not (ranks := state.get("ranks")):
            return
        changed = ranks["grouping"] != _grouping(self.plan)
        if changed or ranks["regrouped"]:
            self.plan = transform(
                self.plan,
                lambda node: replace(node, regrouped=True) if isinstance(node, Distribute) else node,
            )
        if changed:
            self.start, self._marks = 0, regroup(self.plan, self._marks, ranks["progress"])

    def _run_on(self) -> float | None:
        """Generators may be live, a cache on disk changes the plan, and some readers must not claim ahead."""
        for node in self.plan.walk():
            claims = isinstance(node, Share) and (node.mode == "split" or node.consumers)
            if claims or isinstance(node, Generate) or (isinstance(node, Shelve) and not node.whole):
                return None
        if not self._counted:
            return None
        return 0.0 if self._origin.lineages[0].started else _FIRST_RUN_ON_SECONDS


def _merged_drawn(lineages: tuple[Lineage, ...]) -> dict[int, int]:
    return {own: saved for lineage in lineages for own, saved in lineage.drawn.items()}


def _seed_options(options: dict[str, Any]) -> dict[str, Any]:
    return {
        name: options[name]
        for name in ("seed", "seed_globals")
        if options.get(name) is not None and options[name] is not False
    }


def _grouping(plan: Node) -> list[Any]:
    """The operators from the root to `distribute`. While they stay the same, positions mean the same."""
    if isinstance(plan, Distribute):
        return [["Distribute", plan.parts, plan.remainder]]
    own = [] if is_transparent(plan) else [[type(plan).__name__, settings_of(plan)]]
    return own + _grouping(plan.input)


def _with_head(plan: Node, head: Node) -> Node:
    return replace(plan, inputs=(head if isinstance(plan, Distribute) else _with_head(plan.input, head),))


def _equal(one: dict[str, Any], other: dict[str, Any]) -> bool:
    try:
        return bool(to_plain(one) == to_plain(other))
    except TypeError:
        return False
