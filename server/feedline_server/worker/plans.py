"""The plans and payloads that a worker has loaded."""

import traceback
from dataclasses import replace
from typing import Any

from feedline_protocol.errors import PipelineError
from feedline_protocol.kinds import Parallel
from feedline_protocol.operators.tuning import options_of, runtime_for
from feedline_protocol.plan import Node, Payload
from feedline_protocol.transport import parcels
from feedline_protocol.transport.messages import Forget, Load, Parcel
from feedline_protocol.transport.plan_codec import decode_plan, parcels_of
from feedline_server.patience import Patience
from feedline_server.worker.storage import Storage
from feedline_server.worker.threads import ThreadedEvaluator


class Plans:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._skeletons: dict[int, Node] = {}
        self._evaluators: dict[int, ThreadedEvaluator] = {}
        self.patience: dict[int, Patience] = {}
        self.kinds: dict[int, frozenset[int]] = {}  # equal for the epochs of one pipeline
        self._parcels: dict[int, Parcel] = {}
        self._payloads: dict[int, Payload] = {}  # they outlive jobs, so each is unpickled once

    def add(self, load: Load) -> None:
        plan = self._skeletons[load.job] = decode_plan(load.plan)
        self.patience[load.job] = Patience.of(options_of(plan))
        self.kinds[load.job] = frozenset(parcels_of(load.plan))
        self._parcels |= load.parcels

    def is_loaded(self, job: int) -> bool:
        return job in self._evaluators

    def evaluator(self, job: int) -> ThreadedEvaluator:
        if job not in self._evaluators:
            plan = self._attach(self._skeletons[job])
            self._evaluators[job] = ThreadedEvaluator(runtime_for(plan), self._storage)
        return self._evaluators[job]

    def forget(self, message: Forget) -> None:
        for job in message.jobs:
            del self._skeletons[job], self.patience[job], self.kinds[job]
            if evaluator := self._evaluators.pop(job, None):
                evaluator.close()
        for number in message.files:
            self._parcels.pop(number, None)
            self._payloads.pop(number, None)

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
        parcel = self._parcels[node.user]
        parts: list[Any] = self._storage.parcel_parts(node.user, parcel) if parcel.spans else [parcel.data]
        try:
            return Payload(parcels.unpickle(parts))
        except (Exception, SystemExit) as error:
            raise PipelineError(
                f"a worker cannot load {node.label}: {error!r}. It must be able to import each module that the "
                "function comes from, and to unpickle what it captures. Make handles inside the function, or in "
                f"the function given to Dataset.from_factory.\n\n{traceback.format_exc()}"
            ) from None
