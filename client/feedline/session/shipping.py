"""Sending a plan's payloads to the daemon: once each, and again only if they have changed."""

import os
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.sources.memory import Factory
from feedline_protocol.errors import PipelineError
from feedline_protocol.pickling import path_to_unpicklable
from feedline_protocol.plan import Node, Payload
from feedline_protocol.transport import parcels
from feedline_protocol.transport.control import Control
from feedline_protocol.transport.messages import Drop, FetchFile, Parcel, Upload, Uploaded
from feedline_protocol.transport.plan_codec import Skeleton, encode_plan

_COMPARED_AT_ONCE = 1 << 20


@dataclass
class _Shipment:
    control: Control
    number: int
    parts: list[Any] | None  # what was sent, or None if it cannot change

    def __del__(self) -> None:
        self.control.notify(Drop(self.number))


class Shipper:
    def __init__(self, control: Control) -> None:
        self._control = control
        self._shipments: weakref.WeakKeyDictionary[Payload, _Shipment] = weakref.WeakKeyDictionary()

    def ship(self, plan: Node) -> Skeleton:
        shipped: dict[Payload | None, int] = {}  # a plan may use one payload twice

        def parcel_of(node: Node) -> int:
            if node.payload not in shipped:
                shipped[node.payload] = self.parcel_of(node)
            return shipped[node.payload]

        return encode_plan(plan, parcel_of)

    def receive(self, number: int, parcel: Parcel) -> Payload:
        """Load a published payload. Jobs then use the daemon's copy of it."""
        parts = self._mapped(number, parcel) if parcel.spans else [parcel.data]
        shipment = _Shipment(self._control, number, None)
        payload = Payload(parcels.unpickle(parts))
        self._shipments[payload] = shipment
        return payload

    def parcel_of(self, node: Node) -> int:
        assert node.payload
        last = self._shipments.get(node.payload)
        if last and (last.parts is None or getattr(node.user, "unchanged", False) is True):
            return last.number
        try:
            parts = parcels.pickle_parts(node.user)
        except Exception as error:
            held = f", because it holds `{path}`" if (path := path_to_unpicklable(node.user)) else ""
            raise PipelineError(
                f"{node.label} cannot be sent to the workers{held}: {error}. Open files, locks and connections "
                "inside the function, or in the function given to Dataset.from_factory."
            ) from error
        if last and last.parts and len(last.parts) == len(parts) and all(map(_same, last.parts, parts)):
            return last.number
        parcel, descriptor = parcels.pack(parts)
        frozen = getattr(node.user, "frozen", False) is True
        # Workers load a parcel once for all who hold it, and what a factory made must not reach a later dataset.
        common = frozen and descriptor is not None and not isinstance(node.user, Factory)
        try:
            number = self._upload(parcel, descriptor, parts if common else None)
            sent: list[Any] | None = None
            if not frozen:
                sent = [parcel.data] if descriptor is None else parcels.map_parts(parcel, descriptor)
        finally:
            if descriptor is not None:
                os.close(descriptor)
        self._shipments[node.payload] = _Shipment(self._control, number, sent)
        return number

    def _upload(self, parcel: Parcel, descriptor: int | None, parts: list[memoryview] | None) -> int:
        """Given its `parts`, use an equal parcel if the daemon has one, so that all ranks hold one copy."""
        digest = parcels.sampled_digest(parts) if parts else b""
        reply = self._control.ask(Upload(parcel, digest), Uploaded, descriptor)
        if parts and reply.earlier and not all(map(_same, self._mapped(reply.parcel, parcel), parts)):
            self._control.notify(Drop(reply.parcel))
            return self._upload(parcel, descriptor, None)
        return reply.parcel

    def _mapped(self, number: int, parcel: Parcel) -> list[Any]:
        _, descriptor = self._control.ask_for_file(FetchFile(number))
        try:
            return parcels.map_parts(parcel, descriptor)
        finally:
            os.close(descriptor)


def _same(sent: Any, current: memoryview) -> bool:
    old, new = np.frombuffer(sent, np.uint8), np.frombuffer(current, np.uint8)
    return len(old) == len(new) and all(
        np.array_equal(old[start : start + _COMPARED_AT_ONCE], new[start : start + _COMPARED_AT_ONCE])
        for start in range(0, len(old), _COMPARED_AT_ONCE)
    )
