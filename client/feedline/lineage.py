"""What the datasets that come from one source have in common."""

import secrets
from dataclasses import dataclass, field

from feedline_protocol.plan import Payload


@dataclass(eq=False)
class Lineage:
    started: int = 0  # how many epochs they have read, in this process
    #: Seeds that were drawn here, and those of a restored state that take their place.
    drawn: dict[int, int] = field(default_factory=dict)
    #: The latest values of the Variables. One payload, so that they are sent again only when they change.
    variables: Payload = field(default_factory=lambda: Payload({}))
    seat: int = field(default_factory=lambda: secrets.randbits(63))  # among the readers of a share
    awaited_address: str | None = None  # with `reconnect`
