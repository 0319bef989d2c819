"""A thread of the Ray driver that acts as one worker: it passes messages between the coordinator and an actor."""

import codecs
import os
import signal
import threading
import traceback
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError, RuntimeEnvSetupError

from feedline_engine.process.crashes import LOST_WITH_NODE
from feedline_protocol import codec
from feedline_protocol import messages as m
from feedline_protocol.control import Control
from feedline_server.ray_executor.actor import FATAL, Answer, digests_of
from feedline_server.ray_executor.cluster import Nodes, StoredObjects, StoredPayload
from feedline_server.ray_executor.logs import NOTICES, STDERR, STDOUT, STREAMS
from feedline_server.ray_executor.variables import for_actors
from feedline_server.worker.storage import NoRoom, Storage

_POLL_SECONDS = 0.25  # between readings of a busy actor's log
_MODULES_ADVICE = (
    "On Ray, each node needs your modules: at the same path as here, installed, or sent with "
    "ray.init(runtime_env={'working_dir': ...})."
)


class WorkerProxy(threading.Thread):
    def __init__(self, number: int, control: Control, nodes: Nodes, objects: StoredObjects) -> None:
        super().__init__(daemon=True)
        self._number, self._control, self._nodes, self._objects = number, control, nodes, objects
        self._node, self._actor, self._monitor = nodes.start_actor()
        self._inbox: SimpleQueue[m.Message] = SimpleQueue()
        self._storage = Storage(self)
        self._to_upload: dict[int, m.PickledPayload] = {}  # large payloads that the actor has yet to be given
        self._payloads: dict[int, StoredPayload] = {}
        self._offsets = [0] * len(STREAMS)  # how much of this task's log has been passed on
        self._notices = bytearray()
        self._decoders = {n: codecs.getincrementaldecoder("utf-8")("replace") for n in (STDOUT, STDERR)}
        self._pid: int | None = None
        self._status = -int(signal.SIGKILL)  # This stands unless its log tells of another end.
        self._mismatch: m.Refused | None = None

    def forward(self, message: m.Message) -> None:
        """Take a message from the coordinator. The driver's main thread calls this."""
        if isinstance(message, m.ShowStack):
            self._monitor.ask_for_stack.remote(self._pid)
            return
        if isinstance(message, m.StopActor):
            ray.kill(self._actor)
        self._inbox.put(message)

    def ask_for_file(self, message: m.Message) -> tuple[m.File, int]:
        return self._control.ask_for_file(m.Relayed(self._number, message))

    def run(self) -> None:
        try:
            self._serve()
        except RayError as error:
            broken = isinstance(error, RayTaskError | RuntimeEnvSetupError)
            if broken or getattr(error, "actor_init_failed", False):
                self._status = 1
                self._notify(
                    m.Printed(STDERR, f"{error}\nEach Ray node needs this Python and this Feedline.\n")
                )
        except Exception:
            self._status = 1
            self._notify(m.Printed(STDERR, traceback.format_exc()))
        try:
            self._shut_down()
        except BaseException:  # Otherwise the coordinator would wait for this worker for ever.
            traceback.print_exc()
            os._exit(1)

    def _serve(self) -> None:
        pid, folder = ray.get(self._actor.start.remote())
        ray.get(self._monitor.watch.remote(self._number, folder))
        self._pid = pid
        self._notify(m.Hello(pid))
        self._notify(m.Ready())
        unsent: list[bytes] = []
        while not isinstance(message := self._inbox.get(), m.StopActor):
            if isinstance(message, m.Adopt):
                whole = message.environment
                variables = for_actors(whole.variables, self._nodes.set_by_ray) | whole.overrides
                message = replace(message, environment=replace(whole, variables=variables))
            unsent.append(codec.encode(message))
            if isinstance(message, m.Task):
                self._notify(self._run_task(message, unsent))
            elif isinstance(message, m.Load):  # It is sent with the task that follows.
                self._to_upload |= {each: large for each, large in message.payloads.items() if large.spans}
            elif isinstance(message, m.Forget):
                self._storage.forget(message.files)
                for payload_id in message.files:
                    self._payloads.pop(payload_id, None)
                    self._to_upload.pop(payload_id, None)
                if self._inbox.empty():
                    self._call(unsent, {}, {})

    def _run_task(self, task: m.Task, messages: list[bytes]) -> m.Message:
        segments = self._objects.segments_for(task.refs)
        try:
            if lost := tuple(address for address, reference in segments.items() if reference is None):
                messages.pop()
                return m.Abandoned(None, lost)
            try:
                payloads = self._upload_payloads()
            except NoRoom:
                messages.pop()
                raise
            answer, written = self._call(messages, payloads, segments)
            outcome = self._checked(codec.decode(answer.message), answer.digests)
            if isinstance(outcome, m.Done) and answer.wrote and task.action == m.Action.DELIVER:
                _, block = self._storage.reserve_block(outcome.size, task.block)
                block[: outcome.size] = ray.get(written)
            elif isinstance(outcome, m.Done) and answer.wrote:
                outcome.segment = self._objects.add_segment(written, self._node)
            return outcome
        except NoRoom as refusal:
            return refusal.outcome()

    def _upload_payloads(self) -> dict[int, Any]:
        if not self._to_upload:
            return {}
        self._notify(m.Alive(loading=True))
        for payload_id, payload in self._to_upload.items():
            read = partial(self._storage.payload_parts, payload_id, payload)
            self._payloads[payload_id] = self._objects.payload(payload_id, read)
        self._notify(m.Alive())
        new, self._to_upload = self._to_upload, {}
        return {payload_id: self._payloads[payload_id].reference for payload_id in new}

    def _call(
        self, messages: list[bytes], payloads: dict[int, Any], segments: dict[int, Any]
    ) -> tuple[Answer, Any]:
        answered, written = self._actor.run.options(num_returns=2).remote(messages.copy(), payloads, segments)
        messages.clear()
        while not ray.wait([answered], timeout=_POLL_SECONDS)[0]:
            self._relay_log(ray.get(self._monitor.read.remote(self._number, self._offsets, False)))
        answer: Answer = ray.get(answered)
        self._relay_log([data[offset:] for data, offset in zip(answer.log, self._offsets, strict=True)])
        self._offsets = [0] * len(STREAMS)
        return answer, written

    def _checked(self, outcome: m.Message, digests: dict[str, bytes]) -> m.Message:
        """Refuse the work of a node whose modules differ from this machine's, and add to what a failure says."""
        for path, digest in digests_of(digests).items():
            if digest != digests[path]:
                text = f"{path} differs between this machine and the Ray node {self._node}. {_MODULES_ADVICE}"
                self._mismatch = m.Refused("PipelineError", text)
        if self._mismatch:
            return m.Abandoned(self._mismatch)
        if isinstance(outcome, m.Abandoned):
            if outcome.lost:
                outcome.lost = self._objects.lost_with(outcome.lost)
            elif outcome.fault and "ModuleNotFoundError" in outcome.fault.text:
                outcome.fault.text += f"\n{_MODULES_ADVICE}"
        return outcome

    def _relay_log(self, written: list[bytes]) -> None:
        self._offsets = [offset + len(data) for offset, data in zip(self._offsets, written, strict=True)]
        self._notices += written[NOTICES]
        while framed := codec.take_frame(self._notices):
            if isinstance(framed[0], m.Exited):
                self._status = framed[0].status
            else:
                self._notify(framed[0])
        for stream, decoder in self._decoders.items():
            if text := decoder.decode(written[stream]):
                self._notify(m.Printed(stream, text))
        for name, number in FATAL.items():
            if f"Fatal Python error: {name}".encode() in written[STDERR]:
                self._status = -int(number)

    def _shut_down(self) -> None:
        dead_monitor = None
        try:
            self._relay_log(ray.get(self._monitor.read.remote(self._number, self._offsets, True)))
        except RayTaskError:
            pass  # The actor never started, so it has no log.
        except RayError:
            dead_monitor = self._monitor
            if self._pid is not None:
                self._status = LOST_WITH_NODE
        with suppress(RayError):
            ray.kill(self._actor)
        self._nodes.leave(self._node, dead_monitor)
        self._payloads.clear()
        self._notify(m.Exited(self._status))

    def _notify(self, message: m.Message) -> None:
        self._control.notify(m.Relayed(self._number, message))
