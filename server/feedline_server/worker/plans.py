"""The plans and payloads that a worker has loaded, and the trainer's environment that each runs in."""

import importlib
import os
import sys
import traceback
from dataclasses import replace
from typing import Any

from feedline_engine.call_seeds import caller_for
from feedline_engine.functions.context import Context, apply_settings
from feedline_engine.kinds import Parallel
from feedline_engine.operators.caching import Keeping
from feedline_engine.operators.trainers import Share
from feedline_engine.operators.tuning import options_of, runtime_for
from feedline_engine.plan import Node, Payload
from feedline_engine.plan_codec import decode_plan, payload_ids
from feedline_engine.runtime import Runtime
from feedline_protocol import payloads
from feedline_protocol.errors import PipelineError
from feedline_protocol.messages import Environment, Forget, Load, PickledPayload
from feedline_server.timeouts import Timeouts
from feedline_server.worker.storage import Storage
from feedline_server.worker.threads import ThreadedEvaluator


class Surroundings:
    def __init__(self) -> None:
        self._environment: Environment | None = None
        self._variables: dict[str, str] = {}
        self._encoded: dict[bytes, bytes] = {}  # The same, as os.environ keeps them.

    def adopt(self, environment: Environment) -> None:
        self._environment = environment
        sys.path[:] = [*environment.path, *(entry for entry in sys.path if entry not in environment.path)]
        importlib.invalidate_caches()

    @property
    def has_other_ranks(self) -> bool:
        return self._environment is not None and self._environment.world_size != 1

    def enter(self, context: Context | None) -> None:
        """Undo what an earlier job's functions have changed. A job without users' code has no `context`."""
        assert self._environment
        self._set_variables(self._environment.variables | (context.ranks.variables if context else {}))
        try:
            os.chdir(self._environment.folder)
        except OSError as error:
            if context:
                raise PipelineError(
                    f"the workers cannot enter the trainer's working folder, {self._environment.folder}: "
                    f"{error.strerror}. A relative path would mean another file there. Give them that folder at "
                    "the same path, or start the trainer in one that they have."
                ) from None
        if context:
            context.enter()

    def _set_variables(self, wanted: dict[str, str]) -> None:
        # Ranks take turns task by task, and reading every variable through os.environ would be too slow for that.
        encoded = vars(os.environ)["_data"]
        present = self._variables if encoded == self._encoded else os.environ.copy()
        for name in present.keys() - wanted.keys():
            del os.environ[name]
        os.environ.update(wanted.items() - present.items())
        self._variables, self._encoded = wanted, encoded.copy()


class Plans:
    def __init__(self, storage: Storage, surroundings: Surroundings) -> None:
        self._storage, self._surroundings = storage, surroundings
        self._contexts: dict[int, int | None] = {}  # each job's parcel
        self._entered: int | None = None  # the job whose surroundings these are
        self._skeletons: dict[int, Node] = {}
        self._evaluators: dict[int, ThreadedEvaluator] = {}
        self.timeouts: dict[int, Timeouts] = {}
        self.kinds: dict[int, frozenset[int]] = {}  # equal for the epochs of one pipeline
        self.common_to_ranks: dict[int, dict[int, Node]] = {}
        self._pickled: dict[int, PickledPayload] = {}
        self._payloads: dict[int, Payload] = {}  # they outlive jobs, so each is unpickled once

    def add(self, load: Load) -> None:
        plan = self._skeletons[load.job] = decode_plan(load.plan)
        self.timeouts[load.job] = Timeouts.of(options_of(plan))
        self.kinds[load.job] = frozenset(payload_ids(load.plan))
        self._contexts[load.job] = load.context
        self.common_to_ranks[load.job] = _common_to_ranks(plan) if self._surroundings.has_other_ranks else {}
        self._pickled |= load.payloads

    def is_loaded(self, job: int) -> bool:
        return job in self._evaluators

    def evaluator(self, job: int) -> ThreadedEvaluator:
        """Get ready for a task of `job`."""
        if job != self._entered:
            self._entered = None
            self._surroundings.enter(self._context(job))
        if job not in self._evaluators:
            self._evaluators[job] = ThreadedEvaluator(self._runtime(job), self._storage)
        self._entered = job
        return self._evaluators[job]

    def forget(self, message: Forget) -> None:
        for job in message.jobs:
            del self._skeletons[job], self.timeouts[job], self.kinds[job], self._contexts[job]
            del self.common_to_ranks[job]
            if evaluator := self._evaluators.pop(job, None):
                evaluator.close()
        for number in message.files:
            self._pickled.pop(number, None)
            self._payloads.pop(number, None)

    def _context(self, job: int) -> Context | None:
        if (number := self._contexts[job]) is None:
            return None
        if number not in self._payloads:
            self._payloads[number] = Payload(payloads.unpickle(self._parts(number)))
        return self._payloads[number].value  # type: ignore[no-any-return]

    def _runtime(self, job: int) -> Runtime:
        plan = self._attach(self._skeletons[job])
        runtime = runtime_for(plan)
        if context := self._context(job):
            apply_settings(context.settings)  # Again, since loading the functions has imported modules.
            runtime.caller = caller_for(plan, context)
        return runtime

    def _parts(self, number: int) -> list[Any]:
        payload = self._pickled[number]
        return self._storage.payload_parts(number, payload) if payload.spans else [payload.data]

    def _attach(self, node: Node) -> Node:
        """Replace each payload's number by its value."""
        inputs, payload = tuple(map(self._attach, node.inputs)), None
        if node.payload and isinstance(node, Parallel) and node.sequential:
            payload = self._load(node)  # a function's state starts anew in each job, on whichever worker
        elif node.payload:
            if node.user not in self._payloads:
                self._payloads[node.user] = self._load(node)
            payload = self._payloads[node.user]
        return replace(node, inputs=inputs, payload=payload)

    def _load(self, node: Node) -> Payload:
        parts = self._parts(node.user)
        try:
            return Payload(payloads.unpickle(parts))
        except (Exception, SystemExit) as error:
            raise PipelineError(
                f"a worker cannot load {node.label}: {error!r}. It must be able to import each module that the "
                "function comes from, and to unpickle what it captures. Make handles inside the function, or in "
                f"the function given to Dataset.from_factory.\n\n{traceback.format_exc()}"
            ) from None


def _common_to_ranks(plan: Node) -> dict[int, Node]:
    """For each stage whose results other processes may read, the operator through which they do."""
    found: dict[int, Node] = {}
    for node in reversed(list(plan.walk())):
        if isinstance(node, Share) or (isinstance(node, Keeping) and node.title != "save"):
            found |= dict.fromkeys((each.id for each in node.walk()), node)
    return found
