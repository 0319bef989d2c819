"""A thread of the bridge that the coordinator takes for a worker. It passes that worker's messages to an actor."""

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

from feedline_engine.process.crashes import CUT_OFF
from feedline_engine.process.modules import stamp
from feedline_protocol import codec
from feedline_protocol import messages as m
from feedline_protocol.control import Control
from feedline_server.ray_executor.actor import FATAL, Answer, digests_of
from feedline_server.ray_executor.logs import NOTICES, STDERR, STDOUT, STREAMS
from feedline_server.ray_executor.nodes import Nodes
from feedline_server.ray_executor.object_store import Holdings, StoredPayload
from feedline_server.ray_executor.variables import for_actors
from feedline_server.worker.storage import NoRoom, Storage

_LOOK_SECONDS = 0.25  # between readings of a busy actor's journal
_MODULES_ADVICE = (
    "On Ray, each node needs your modules: at the same path as here, installed, or sent with "
    "ray.init(runtime_env={'working_dir': ...})."
)


class WorkerProxy(threading.Thread):
    def __init__(self, number: int, control: Control, nodes: Nodes, holdings: Holdings) -> None:
        super().__init__(daemon=True)
        self._number, self._control, self._nodes, self._holdings = number, control, nodes, holdings
        self._node, self._actor, self._monitor = nodes.start_actor()
        self._inbox: SimpleQueue[m.Message] = SimpleQueue()
        self._storage = Storage(self)
        self._large: dict[int, m.PickledPayload] = {}  # parcels that the actor has yet to be given
        self._payloads: dict[int, StoredPayload] = {}
        self._offsets = [0] * len(STREAMS)  # how much of this task's journal has been passed on
        self._notices = bytearray()
        self._decoders = {n: codecs.getincrementaldecoder("utf-8")("replace") for n in (STDOUT, STDERR)}
        self._pid: int | None = None
        self._status = -int(signal.SIGKILL)  # unless its journal tells of another end
        self._mismatch: m.Refused | None = None

    def take(self, message: m.Message) -> None:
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
                self._say(m.Printed(STDERR, f"{error}\nEach Ray node needs this Python and this Feedline.\n"))
        except Exception:
            self._status = 1
            self._say(m.Printed(STDERR, traceback.format_exc()))
        try:
            self._leave()
        except BaseException:  # the coordinator would wait for this worker for ever
            traceback.print_exc()
            os._exit(1)

    def _serve(self) -> None:
        pid, folder = ray.get(self._actor.start.remote())
        ray.get(self._monitor.watch.remote(self._number, folder))
        self._pid = pid
        self._say(m.Hello(pid))
        self._say(m.Ready())
        unsent: list[bytes] = []
        while not isinstance(message := self._inbox.get(), m.StopActor):
            if isinstance(message, m.Adopt):
                whole = message.environment
                variables = for_actors(whole.variables, self._nodes.set_by_ray) | whole.overrides
                message = replace(message, environment=replace(whole, variables=variables))
            unsent.append(codec.encode(message))
            if isinstance(message, m.Task):
                self._say(self._run_task(message, unsent))
            elif isinstance(message, m.Load):  # it goes with the task that follows
                self._large |= {
                    number: payload for number, payload in message.payloads.items() if payload.spans
                }
            elif isinstance(message, m.Forget):
                self._storage.forget(message.files)
                for number in message.files:
                    self._payloads.pop(number, None)
                    self._large.pop(number, None)
                if self._inbox.empty():
                    self._call(unsent, {}, {})

    def _run_task(self, task: m.Task, messages: list[bytes]) -> m.Message:
        segments = self._holdings.segments_for(task.refs)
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
                outcome.segment = self._holdings.add_segment(written, self._node)
            return outcome
        except NoRoom as refusal:
            return m.Abandoned(m.Refused("DaemonError", str(refusal)) if str(refusal) else None)

    def _upload_payloads(self) -> dict[int, Any]:
        if not self._large:
            return {}
        self._say(m.Alive(loading=True))
        for number, payload in self._large.items():
            self._payloads[number] = self._holdings.payload(
                number, partial(self._storage.payload_parts, number, payload)
            )
        self._say(m.Alive())
        new, self._large = self._large, {}
        return {number: self._payloads[number].reference for number in new}

    def _call(
        self, messages: list[bytes], payloads: dict[int, Any], segments: dict[int, Any]
    ) -> tuple[Answer, Any]:
        answered, written = self._actor.run.options(num_returns=2).remote(messages.copy(), payloads, segments)
        messages.clear()
        while not ray.wait([answered], timeout=_LOOK_SECONDS)[0]:
            self._pass_on(ray.get(self._monitor.read.remote(self._number, self._offsets, False)))
        answer: Answer = ray.get(answered)
        self._pass_on([data[offset:] for data, offset in zip(answer.journal, self._offsets, strict=True)])
        self._offsets = [0] * len(STREAMS)
        return answer, written

    def _checked(self, outcome: m.Message, digests: dict[str, bytes]) -> m.Message:
        """Put what a task says of its node's files in terms of this machine's."""
        for path, digest in digests_of(digests).items():
            if digest != digests[path]:
                text = f"{path} differs between this machine and the Ray node {self._node}. {_MODULES_ADVICE}"
                self._mismatch = m.Refused("PipelineError", text)
        if self._mismatch:
            return m.Abandoned(self._mismatch)
        if isinstance(outcome, m.Done):
            outcome.sources = {path: stamp(path) for path in outcome.sources}
        elif isinstance(outcome, m.Abandoned) and outcome.lost:
            outcome.lost = self._holdings.lost_with(outcome.lost)
        elif (
            isinstance(outcome, m.Abandoned) and outcome.fault and "ModuleNotFoundError" in outcome.fault.text
        ):
            outcome.fault.text += f"\n{_MODULES_ADVICE}"
        return outcome

    def _pass_on(self, written: list[bytes]) -> None:
        self._offsets = [offset + len(data) for offset, data in zip(self._offsets, written, strict=True)]
        self._notices += written[NOTICES]
        while framed := codec.take_frame(self._notices):
            if isinstance(framed[0], m.Exited):
                self._status = framed[0].status
            else:
                self._say(framed[0])
        for stream, decoder in self._decoders.items():
            if text := decoder.decode(written[stream]):
                self._say(m.Printed(stream, text))
        for name, number in FATAL.items():
            if f"Fatal Python error: {name}".encode() in written[STDERR]:
                self._status = -int(number)

    def _leave(self) -> None:
        dead_monitor = None
        try:
            self._pass_on(ray.get(self._monitor.read.remote(self._number, self._offsets, True)))
        except RayTaskError:
            pass  # the actor never started, so it has no journal
        except RayError:
            dead_monitor = self._monitor
            if self._pid is not None:
                self._status = CUT_OFF
        with suppress(RayError):
            ray.kill(self._actor)
        self._nodes.leave(self._node, dead_monitor)
        self._payloads.clear()
        self._say(m.Exited(self._status))

    def _say(self, message: m.Message) -> None:
        self._control.notify(m.Relayed(self._number, message))
