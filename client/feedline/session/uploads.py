"""Sending a plan's payloads to the daemon: once each, and again only if they have changed."""

import os
import weakref
from dataclasses import dataclass
from typing import Any

from feedline.sources.memory import Factory
from feedline_engine.functions.context import Context
from feedline_engine.functions.reach import Reach
from feedline_engine.plan import Node, Payload
from feedline_engine.process.module_texts import ModuleTexts
from feedline_protocol import payloads
from feedline_protocol.control import Control
from feedline_protocol.errors import PipelineError
from feedline_protocol.locks import Lock
from feedline_protocol.messages import Drop, FetchFile, PickledPayload, Upload, Uploaded
from feedline_protocol.pickling import path_to_unpicklable, same_bytes


@dataclass
class Sent:
    """A payload that the daemon holds for as long as this object lives."""

    control: Control
    payload_id: int
    parts: list[Any]  # The bytes that were sent. Large ones are a mapping of the daemon's file, not a copy.
    frozen: bool  # Whether the payload cannot change.
    shareable: bool = False  # Whether other processes may be given the same one.
    reach: Reach | None = None  # What its functions can reach. This is found when it is first needed.

    def has(self, parts: list[Any]) -> bool:
        return len(self.parts) == len(parts) and all(map(same_bytes, self.parts, parts))

    def __del__(self) -> None:
        self.control.notify(Drop(self.payload_id))


class Uploader:
    def __init__(self, control: Control) -> None:
        self._control = control
        self._latest: weakref.WeakKeyDictionary[Payload, Sent] = weakref.WeakKeyDictionary()
        self._contexts: weakref.WeakKeyDictionary[Payload, Payload] = weakref.WeakKeyDictionary()
        self._bare_contexts: dict[str, Payload] = {}
        self._texts: weakref.WeakKeyDictionary[Payload, Payload] = weakref.WeakKeyDictionary()
        #: Hold this from an upload until the daemon has the request, or another thread could replace a payload.
        self.lock = Lock(reentrant=True)

    def send(self, node: Node) -> Sent:
        """Upload a node's payload, unless the daemon already has it as it is now."""
        assert node.payload
        last = self._latest.get(node.payload)
        if last and last.frozen:
            return last
        parts = _pickled(node)
        if last and last.has(parts):
            return last
        frozen = getattr(node.user, "frozen", False) is True
        # Workers load a shared payload only once, and what a factory made must not reach a later dataset.
        shareable = frozen and not isinstance(node.user, Factory)
        sent = self._latest[node.payload] = self._upload(parts, frozen, shareable)
        return sent

    def send_again(self, earlier: Sent, payload: Payload | None = None) -> Sent:
        """Upload the bytes that `payload` had `earlier`, unless this daemon has them."""
        if earlier.control is self._control:
            return earlier
        last = self._latest.get(payload) if payload else None
        if last and last.has(earlier.parts):
            return last
        sent = self._upload(earlier.parts, earlier.frozen, earlier.shareable)
        if payload and not last:
            self._latest[payload] = sent
        return sent

    def send_context(self, context: Context, owner: Payload | None) -> Sent:
        """Upload a context. One with variables is kept for as long as `owner`, a function of its pipeline."""
        if context.variables and owner:
            payload = self._contexts.setdefault(owner, Payload(None))
        else:  # Most pipelines have one of a few such contexts, which need not be sent for each.
            payload = self._bare_contexts.setdefault(repr(context), Payload(None))
        payload.value = context
        try:
            return self.send(Node(payload=payload))
        finally:
            payload.value = None

    def send_texts(self, texts: ModuleTexts, owner: Payload) -> Sent:
        """Upload the modules' texts. They are kept for as long as any `owner`, a function that needs them."""
        payload = next((each for each in self._texts.values() if each.value is texts), Payload(texts))
        self._texts[owner] = payload
        return self.send(Node(payload=payload))

    def receive(self, payload_id: int, pickled: PickledPayload) -> Payload:
        """Load a published payload. Jobs then use the daemon's copy of it."""
        parts = self._mapped(payload_id, pickled) if pickled.spans else [pickled.data]
        sent = Sent(self._control, payload_id, parts, frozen=True)
        payload = Payload(payloads.unpickle(parts))
        self._latest[payload] = sent
        return payload

    def _upload(self, parts: list[Any], frozen: bool, shareable: bool) -> Sent:
        """If it is `shareable`, use an equal payload that the daemon has, so that all ranks hold one copy."""
        payload, descriptor = payloads.pack(parts)
        if descriptor is None:
            reply = self._control.ask(Upload(payload, b""), Uploaded)
            return Sent(self._control, reply.payload, [payload.data], frozen)
        try:
            digest = payloads.sampled_digest(parts) if shareable else b""
            reply = self._control.ask(Upload(payload, digest), Uploaded, descriptor)
            if reply.earlier and not all(map(same_bytes, self._mapped(reply.payload, payload), parts)):
                self._control.notify(Drop(reply.payload))
                reply = self._control.ask(Upload(payload, b""), Uploaded, descriptor)
            if reply.earlier:  # A fresh mapping has no pages that count as this process's memory.
                kept = self._mapped(reply.payload, payload)
            else:
                kept = payloads.map_parts(payload, descriptor)
        finally:
            os.close(descriptor)
        return Sent(self._control, reply.payload, kept, frozen, shareable)

    def _mapped(self, payload_id: int, payload: PickledPayload) -> list[Any]:
        _, descriptor = self._control.ask_for_file(FetchFile(payload_id))
        try:
            return payloads.map_parts(payload, descriptor)
        finally:
            os.close(descriptor)


def _pickled(node: Node) -> list[memoryview]:
    try:
        return payloads.pickle_parts(node.user)
    except Exception as error:
        path = path_to_unpicklable(node.user)
        held = f", because it holds `{path}`" if path else ""
        raise PipelineError(
            f"{node.label} cannot be sent to the workers{held}: {error}. Open files, locks and connections "
            "inside the function, or in the function given to Dataset.from_factory."
        ) from error
