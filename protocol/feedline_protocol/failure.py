"""Represents a failed element as a value, so that it keeps its place in the stream."""

import contextlib
import errno
import pickle
import traceback
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from feedline_protocol import pickling
from feedline_protocol.errors import ElementError

# sys.exit() in a function fails its element rather than its worker.
ELEMENT_ERRORS = (Exception, SystemExit)
_DECODERS = ("PIL", "gzip", "bz2", "imageio", "tifffile")
_MOST_CHARACTERS, _MOST_CAUSE_BYTES = 1 << 16, 1 << 24
_MAX_CAUSES = 8  # A chain of causes may be a loop.
_OWN_FOLDERS = tuple(str(Path(__file__).parents[1] / f"feedline_{name}") for name in ("engine", "protocol"))


@dataclass(frozen=True, slots=True)
class Failure:
    operator: str
    element: str
    reason: str
    traceback: str = ""
    cause: BaseException | None = None
    #: Whether the fault may be transient or local to this machine, so that another rank may not meet it.
    transient: bool = False

    @classmethod
    def of(cls, error: BaseException, operator: str, element: str) -> "Failure":
        # Printing a huge argument would take seconds and gigabytes, only for its middle to be left out.
        if is_huge := any(map(_is_huge, error.args)):
            error.args = tuple(_ends_of(each) if _is_huge(each) else each for each in error.args)
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename.startswith(_OWN_FOLDERS):
            frames = frames.tb_next
        trace = "".join(traceback.format_exception(type(error), error, frames)) if frames else ""
        reason = type(error).__name__
        with contextlib.suppress(Exception):  # The exception's `__str__` is the user's code too.
            reason += f": {error}"
        cause = None if is_huge else error
        return cls(operator, element, shortened(reason), shortened(trace), cause, is_transient(error))

    @property
    def summary(self) -> str:
        return f"{self.operator} failed on {self.element}: {self.reason}"

    def error(self) -> ElementError:
        error = ElementError(f"{self.summary}\n\n{self.traceback}".rstrip())
        error.__cause__ = self.cause
        return error

    def __reduce__(self) -> tuple[Any, ...]:
        cause = pickled_cause(self.cause)
        return _revive, (self.operator, self.element, self.reason, self.traceback, cause, self.transient)


class Disagreement(BaseException):
    """A transient fault that would shift later elements on this rank only. It ends the iteration.

    It is not an Exception, so that no handler takes it for one element's failure.
    """

    def __init__(self, failure: Failure) -> None:
        why = "This ends the iteration, as the ranks would otherwise disagree on the order. Resume once it is fixed."
        self.failure = replace(failure, reason=f"{failure.reason} ({why})")


def shortened(text: str) -> str:
    """Return an error's text, less its middle if it is too long to send or to read."""
    half, extra = _MOST_CHARACTERS // 2, len(text) - _MOST_CHARACTERS
    return text if extra <= 0 else f"{text[:half]} [{extra:,} characters left out] {text[-half:]}"


def _is_huge(argument: object) -> bool:
    return isinstance(argument, str | bytes | bytearray) and len(argument) > _MOST_CAUSE_BYTES


def _ends_of(text: str | bytes | bytearray) -> str:
    kept = (
        _MOST_CHARACTERS // 16
    )  # A byte may print as four characters, and the result must not be shortened again.
    return f"{text[:kept]!s} [{len(text) - 2 * kept:,} characters left out] {text[-kept:]!s}"


def pickled_cause(error: BaseException | None) -> bytes:
    """Return an exception's pickle, or nothing if it has none or a huge one. Its text is then enough."""
    with contextlib.suppress(Exception):
        if len(pickled := pickling.dumps(error)) <= _MOST_CAUSE_BYTES:
            return pickled
    return b""


def _revive(operator: str, element: str, reason: str, trace: str, pickled: bytes, transient: bool) -> Failure:
    cause = None
    with contextlib.suppress(Exception):
        cause = pickle.loads(pickled)
    return Failure(operator, element, reason, trace, cause, transient)


def users_frames(stack: list[traceback.FrameSummary]) -> list[traceback.FrameSummary]:
    """Return the frames that follow Feedline's last one in a stack."""
    own = [n for n, frame in enumerate(stack) if frame.filename.startswith(_OWN_FOLDERS)]
    if not own:
        return stack
    return stack[own[-1] + 1 :] or stack[-1:]


def is_transient(error: BaseException) -> bool:
    """Whether an error may be transient: a timeout or an I/O error, even if a library has wrapped it."""
    for _ in range(_MAX_CAUSES):
        if _is_io_error(error):
            return True
        if error.__cause__ is None:
            break
        error = error.__cause__
    return False


def _is_io_error(error: BaseException) -> bool:
    """Rule out the OSErrors that decoders raise for bad content, which have no errno, or EINVAL from a seek."""
    if isinstance(error, TimeoutError | ConnectionError | MemoryError):
        return True
    if not isinstance(error, OSError):
        return False
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    module = str(frames[-1].f_globals.get("__name__")) if frames else ""
    return error.errno not in (None, errno.EINVAL) or module.partition(".")[0] not in _DECODERS


def first_failure(values: Any) -> Failure | None:
    if Failure in set(map(type, values)):  # This test is faster than the search, and failures are rare.
        return next(value for value in values if type(value) is Failure)
    return None


#: After a resume, this takes the place of a buffered element that a changed filter rejects, until a Sweep drops it.
DROPPED = Failure(
    "filter", "an element from before the checkpoint", "the filter has changed, and now rejects it"
)


def is_dropped(value: Any) -> bool:
    return type(value) is Failure and value.reason == DROPPED.reason
