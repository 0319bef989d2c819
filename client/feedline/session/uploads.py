"""Sending a plan's payloads to the daemon: once each, and again only if they have changed."""

import os
import threading
import weakref
from dataclasses import dataclass
from typing import Any

from feedline.sources.memory import Factory, Items
from feedline_engine.functions.context import FSSPEC_SETTINGS, Context, changed_settings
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
class _Upload:
    """A payload that the daemon holds for as long as this object lives."""

    control: Control
    payload_id: int
    parts: list[Any] | None  # The bytes that were sent, or None if the payload cannot change.
    reach: Reach | None = None  # What its functions can reach. This is found when it is first needed.

    def __del__(self) -> None:
        self.control.notify(Drop(self.payload_id))


class Uploader:
    def __init__(self, control: Control) -> None:
        self._control = control
        self._uploads: weakref.WeakKeyDictionary[Payload, _Upload] = weakref.WeakKeyDictionary()
        self._contexts: weakref.WeakKeyDictionary[Payload, Payload] = weakref.WeakKeyDictionary()
        self._bare_contexts: dict[str, Payload] = {}
        #: Hold this from an upload until the daemon has the request, or another thread could replace a payload.
        self.lock = threading.RLock()

    def upload_plan(self, plan: Node) -> Skeleton:
        """Upload a plan's payloads, and return the plan with their ids in their place."""
        uploaded: dict[Payload | None, int] = {}  # Two nodes may share a payload.

        def payload_id_of(node: Node) -> int:
            if node.payload not in uploaded:
                uploaded[node.payload] = self.payload_id_of(node)
            return uploaded[node.payload]

        return encode_plan(plan, payload_id_of)

    def upload_context(self, plan: Node) -> tuple[int, Context] | None:
        """Upload what the functions of an uploaded plan see of this process. Return None if it has none."""
        nodes = [node for node in plan.walk() if node.payload and node.runs_user_code]
        if not nodes and FSSPEC_SETTINGS not in changed_settings():  # Readers of URLs need those too.
            return None
        items = [node for node in plan.walk() if nodes and node.payload and isinstance(node.user, Items)]
        reaches = []
        for node in nodes + items:
            assert node.payload
            upload = self._uploads[node.payload]
            upload.reach = upload.reach or Reach([node.user])
            reaches.append(upload.reach)
        context = Context.take(reaches, hidden=options_of(plan).get("worker_env", {}))
        if context.variables and nodes and nodes[-1].payload:
            payload = self._contexts.setdefault(nodes[-1].payload, Payload(None))
        else:  # Most pipelines have one of a few such contexts, which need not be sent for each.
            payload = self._bare_contexts.setdefault(repr(context), Payload(None))
        payload.value = context
        try:
            return self.payload_id_of(Node(payload=payload)), context
        finally:
            payload.value = None

    def receive(self, payload_id: int, pickled: PickledPayload) -> Payload:
        """Load a published payload. Jobs then use the daemon's copy of it."""
        parts = self._mapped(payload_id, pickled) if pickled.spans else [pickled.data]
        upload = _Upload(self._control, payload_id, None)
        payload = Payload(payloads.unpickle(parts))
        self._uploads[payload] = upload
        return payload

    def payload_id_of(self, node: Node) -> int:
        """Upload a node's payload, unless the daemon already has it as it is now."""
        assert node.payload
        last = self._uploads.get(node.payload)
        if last and (last.parts is None or getattr(node.user, "unchanged", False) is True):
            return last.payload_id
        try:
            parts = payloads.pickle_parts(node.user)
        except Exception as error:
            path = path_to_unpicklable(node.user)
            held = f", because it holds `{path}`" if path else ""
            raise PipelineError(
                f"{node.label} cannot be sent to the workers{held}: {error}. Open files, locks and connections "
                "inside the function, or in the function given to Dataset.from_factory."
            ) from error
        if last and last.parts and len(last.parts) == len(parts) and all(map(same_bytes, last.parts, parts)):
            return last.payload_id
        payload, descriptor = payloads.pack(parts)
        frozen = getattr(node.user, "frozen", False) is True
        # Workers load a shared payload only once, and what a factory made must not reach a later dataset.
        is_shareable = frozen and descriptor is not None and not isinstance(node.user, Factory)
        try:
            payload_id = self._upload(payload, descriptor, parts if is_shareable else None)
            sent: list[Any] | None = None
            if not frozen:
                sent = [payload.data] if descriptor is None else payloads.map_parts(payload, descriptor)
        finally:
            if descriptor is not None:
                os.close(descriptor)
        self._uploads[node.payload] = _Upload(self._control, payload_id, sent)
        return payload_id

    def _upload(self, payload: PickledPayload, descriptor: int | None, parts: list[memoryview] | None) -> int:
        """Given its `parts`, use an equal payload if the daemon has one, so that all ranks hold one copy."""
        digest = payloads.sampled_digest(parts) if parts else b""
        reply = self._control.ask(Upload(payload, digest), Uploaded, descriptor)
        if parts and reply.earlier and not all(map(same_bytes, self._mapped(reply.payload, payload), parts)):
            self._control.notify(Drop(reply.payload))
            return self._upload(payload, descriptor, None)
        return reply.payload

    def _mapped(self, payload_id: int, payload: PickledPayload) -> list[Any]:
        _, descriptor = self._control.ask_for_file(FetchFile(payload_id))
        try:
            return payloads.map_parts(payload, descriptor)
        finally:
            os.close(descriptor)
