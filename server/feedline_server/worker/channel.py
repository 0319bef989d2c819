"""What a worker needs of its way to the coordinator: a control socket, or a stand-in for one."""

from typing import Protocol

from feedline_protocol.transport.messages import File, Message


class Notices(Protocol):
    def notify(self, message: Message) -> None: ...


class Requests(Protocol):
    def ask_for_file(self, message: Message) -> tuple[File, int]: ...
