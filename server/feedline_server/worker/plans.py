"""The plans and payloads that a worker has loaded, and the trainer's environment that each runs in."""

import importlib
import os
import sys
import traceback
from dataclasses import dataclass, replace
from typing import Any

from feedline_engine.call_seeds import caller_for
from feedline_engine.functions.context import Context, apply_settings
from feedline_engine.kinds import Parallel
from feedline_engine.operators.caching import Keeping
from feedline_engine.operators.trainers import Share
from feedline_engine.operators.tuning import options_of, runtime_for
from feedline_engine.plan import Node, Payload
from feedline_engine.plan_codec import decode_plan, payload_ids
from feedline_engine.process.module_texts import import_from
from feedline_engine.runtime import Runtime
from feedline_protocol import payloads
from feedline_protocol.errors import PipelineError
from feedline_protocol.messages import Environment, Forget, Load, PickledPayload
from feedline_server.commands import CallLimits
from feedline_server.worker.storage import Storage
from feedline_server.worker.threads import ThreadedEvaluator


class TrainerEnvironment:
    """Gives this process the trainer's import path, working folder, variables and context."""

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


@dataclass
class LoadedJob:
    skeleton: Node
    context_id: int | None
    texts_id: int | None
    call_limits: CallLimits
    pipeline: frozenset[int]  # its payload ids, which are the same in each epoch
    common_to_ranks: dict[int, Node]
    evaluator: ThreadedEvaluator | None = None  # made at its first task, as that unpickles the user's code


class Plans:
    def __init__(self, storage: Storage) -> None:
        self._storage, self.environment = storage, TrainerEnvironment()
        self.jobs: dict[int, LoadedJob] = {}
        self._entered: LoadedJob | None = None  # the job whose context the process is in
        self._pickled: dict[int, PickledPayload] = {}
        self._payloads: dict[int, Payload] = {}  # These outlive jobs, so each is unpickled once.

    def add(self, load: Load) -> None:
        plan = decode_plan(load.plan)
        limits, pipeline = CallLimits.of(options_of(plan)), frozenset(payload_ids(load.plan))
        common = _common_to_ranks(plan) if self.environment.has_other_ranks else {}
        self.jobs[load.job] = LoadedJob(plan, load.context, load.module_texts, limits, pipeline, common)
        self._pickled |= load.payloads

    def enter(self, job: LoadedJob) -> ThreadedEvaluator:
        """Get ready for a task of `job`, and return its evaluator."""
        if job is not self._entered:
            self._entered = None
            if texts := self._value(job.texts_id):
                import_from(texts)
            self.environment.enter(self._value(job.context_id))
        job.evaluator = job.evaluator or ThreadedEvaluator(self._runtime(job), self._storage)
        self._entered = job
        return job.evaluator

    def forget(self, message: Forget) -> None:
        for job in map(self.jobs.pop, message.jobs):
            if job.evaluator:
                job.evaluator.close()
                job.evaluator = None  # `_entered` may still refer to the job.
        for payload_id in message.files:
            self._pickled.pop(payload_id, None)
            self._payloads.pop(payload_id, None)

    def _value(self, payload_id: int | None) -> Any:
        if payload_id is None:
            return None
        if payload_id not in self._payloads:
            self._payloads[payload_id] = Payload(payloads.unpickle(self._parts(payload_id)))
        return self._payloads[payload_id].value

    def _runtime(self, job: LoadedJob) -> Runtime:
        plan = self._attach(job.skeleton)
        runtime = runtime_for(plan)
        if context := self._value(job.context_id):
            apply_settings(context.settings)  # Again, since loading the functions has imported modules.
            runtime.caller = caller_for(plan, context)
        return runtime

    def _parts(self, payload_id: int) -> list[Any]:
        payload = self._pickled[payload_id]
        return self._storage.payload_parts(payload_id, payload) if payload.spans else [payload.data]

    def _attach(self, node: Node) -> Node:
        """Replace each payload's id by its value."""
        inputs, payload = tuple(map(self._attach, node.inputs)), None
        if node.payload and isinstance(node, Parallel) and node.sequential:
            payload = self._load(node)  # A function's state starts anew in each job, on whichever worker.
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
        if isinstance(node, Share) or (isinstance(node, Keeping) and not getattr(node, "is_save", False)):
            found |= dict.fromkeys((each.id for each in node.walk()), node)
    return found
