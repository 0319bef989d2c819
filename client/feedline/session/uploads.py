"""Sending a plan's payloads to the daemon: once each, and again only if they have changed."""

import os
import threading
import weakref
from dataclasses import dataclass
from typing import Any

from feedline.sources.memory import Factory, Items
from feedline_engine.functions.context import Context
from feedline_engine.functions.reach import Reach
from feedline_engine.operators.tuning import options_of
from feedline_engine.plan import Node, Payload
from feedline_engine.plan_codec import encode_plan
from feedline_protocol import payloads
from feedline_protocol.control import Control
from feedline_protocol.errors import PipelineError
from feedline_protocol.messages import Drop, FetchFile, PickledPayload, Skeleton, Upload, Uploaded
from feedline_protocol.pickling import path_to_unpicklable, same_bytes


@dataclass
class _Shipment:
    control: Control
    number: int
    parts: list[Any] | None  # what was sent, or None if it cannot change
    reach: Reach | None = None  # a walk of it, once that is needed

    def __del__(self) -> None:
        self.control.notify(Drop(self.number))


class Shipper:
    def __init__(self, control: Control) -> None:
        self._control = control
        self._shipments: weakref.WeakKeyDictionary[Payload, _Shipment] = weakref.WeakKeyDictionary()
        self._contexts: weakref.WeakKeyDictionary[Payload, Payload] = weakref.WeakKeyDictionary()
        self._bare_contexts: dict[str, Payload] = {}
        #: Hold this from shipping until the daemon has the request: another thread's may replace a parcel.
        self.lock = threading.RLock()

    def ship(self, plan: Node) -> Skeleton:
        shipped: dict[Payload | None, int] = {}  # a plan may use one payload twice

        def payload_id_of(node: Node) -> int:
            if node.payload not in shipped:
                shipped[node.payload] = self.payload_id_of(node)
            return shipped[node.payload]

        return encode_plan(plan, payload_id_of)

    def ship_context(self, plan: Node) -> tuple[int, Context] | None:
        """Send what the functions of a plan that has been shipped see of this process, if it has any."""
        nodes = [node for node in plan.walk() if node.payload and node.runs_user_code]
        if not nodes:
            return None
        reaches = []
        for node in (
            *nodes,
            *(each for each in plan.walk() if each.payload and isinstance(each.user, Items)),
        ):
            assert node.payload
            shipment = self._shipments[node.payload]
            shipment.reach = shipment.reach or Reach([node.user])
            reaches.append(shipment.reach)
        context = Context.take(reaches, hidden=options_of(plan).get("worker_env", {}))
        assert nodes[-1].payload
        if context.variables:
            payload = self._contexts.setdefault(nodes[-1].payload, Payload(None))
        else:  # Most pipelines have one of a few such contexts, which need not be sent for each.
            payload = self._bare_contexts.setdefault(repr(context), Payload(None))
        payload.value = context
        try:
            return self.payload_id_of(Node(payload=payload)), context
        finally:
            payload.value = None

    def receive(self, number: int, pickled: PickledPayload) -> Payload:
        """Load a published payload. Jobs then use the daemon's copy of it."""
        parts = self._mapped(number, pickled) if pickled.spans else [pickled.data]
        shipment = _Shipment(self._control, number, None)
        payload = Payload(payloads.unpickle(parts))
        self._shipments[payload] = shipment
        return payload

    def payload_id_of(self, node: Node) -> int:
        assert node.payload
        last = self._shipments.get(node.payload)
        if last and (last.parts is None or getattr(node.user, "unchanged", False) is True):
            return last.number
        try:
            parts = payloads.pickle_parts(node.user)
        except Exception as error:
            held = f", because it holds `{path}`" if (path := path_to_unpicklable(node.user)) else ""
            raise PipelineError(
                f"{node.label} cannot be sent to the workers{held}: {error}. Open files, locks and connections "
                "inside the function, or in the function given to Dataset.from_factory."
            ) from error
        if last and last.parts and len(last.parts) == len(parts) and all(map(same_bytes, last.parts, parts)):
            return last.number
        payload, descriptor = payloads.pack(parts)
        frozen = getattr(node.user, "frozen", False) is True
        # Workers load a parcel once for all who hold it, and what a factory made must not reach a later dataset.
        common = frozen and descriptor is not None and not isinstance(node.user, Factory)
        try:
            number = self._upload(payload, descriptor, parts if common else None)
            sent: list[Any] | None = None
            if not frozen:
                sent = [payload.data] if descriptor is None else payloads.map_parts(payload, descriptor)
        finally:
            if descriptor is not None:
                os.close(descriptor)
        self._shipments[node.payload] = _Shipment(self._control, number, sent)
        return number

    def _upload(self, payload: PickledPayload, descriptor: int | None, parts: list[memoryview] | None) -> int:
        """Given its `parts`, use an equal parcel if the daemon has one, so that all ranks hold one copy."""
        digest = payloads.sampled_digest(parts) if parts else b""
        reply = self._control.ask(Upload(payload, digest), Uploaded, descriptor)
        if parts and reply.earlier and not all(map(same_bytes, self._mapped(reply.payload, payload), parts)):
            self._control.notify(Drop(reply.payload))
            return self._upload(payload, descriptor, None)
        return reply.payload

    def _mapped(self, number: int, payload: PickledPayload) -> list[Any]:
        _, descriptor = self._control.ask_for_file(FetchFile(number))
        try:
            return payloads.map_parts(payload, descriptor)
        finally:
            os.close(descriptor)
