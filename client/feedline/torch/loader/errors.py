"""A batch's error, which is both an ElementError and of the class that PyTorch would raise."""

import copyreg
import pickle
import traceback
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from feedline_protocol.errors import ElementError

_FIELDS_OF_OS_ERRORS = ("errno", "strerror", "filename")


class Raised(NamedTuple):
    """An exception, in a form that another process can load."""

    kind: type[BaseException]
    text: str
    pickled: bytes = b""
    place: int = -1  # The sample's, in its batch.

    @classmethod
    def of(cls, error: BaseException, place: int) -> "Raised":
        text = "".join([*traceback.format_exception_only(error), "\n", *traceback.format_exception(error)])
        return cls(_importable(type(error)), text.rstrip(), _pickled(error), place)

    def error(self, where: str) -> ElementError:
        cause = None
        with suppress(Exception):  # The text says enough if the exception cannot travel.
            cause = pickle.loads(self.pickled)
        return loader_error(self.kind, f"{where}: {self.text}", cause)


def loader_error(kind: type[BaseException], message: str, cause: BaseException | None = None) -> ElementError:
    """Make an error of class `kind` too, with the attributes of its `cause`."""
    try:
        # A StopIteration would end the trainer's loop as if the epoch were over.
        is_safe = issubclass(kind, Exception) and not issubclass(kind, StopIteration)
        base: Any = kind if is_safe else RuntimeError
        error: ElementError = _joined_class(base)(message)
    except TypeError:  # Not every class can be joined, or made from a message.
        error = _joined_class(RuntimeError)(message)
    vars(error).update(getattr(cause, "__dict__", {}))
    for name in _FIELDS_OF_OS_ERRORS if isinstance(cause, OSError) else ():
        setattr(error, name, getattr(cause, name))
    BaseException.__setattr__(error, "__cause__", cause)
    return error


class _Joined(type):
    """These classes have no name to import. PyTorch's ExceptionWrapper pickles an error's class by itself."""


@cache
def _joined_class(kind: Any) -> Any:
    def reduce(error: BaseException) -> tuple[Any, ...]:
        return _revived, (Raised(_importable(kind), "", _pickled(error.__cause__)), str(error))

    members = {"__init__": Exception.__init__, "__str__": Exception.__str__, "__reduce__": reduce}
    bases = (kind,) if issubclass(kind, ElementError) else (ElementError, kind)
    return _Joined(f"ElementError[{kind.__name__}]", bases, members | {"__module__": "feedline"})


copyreg.pickle(_Joined, lambda joined: (_joined_class, (_importable(joined.__bases__[-1]),)))


def _revived(raised: Raised, message: str) -> ElementError:
    error = raised.error("")
    error.args = (message,)
    return error


def _importable(kind: type[BaseException]) -> type[BaseException]:
    return next(base for base in kind.__mro__ if issubclass(base, BaseException) and _pickled(base))


def _pickled(value: Any) -> bytes:
    try:
        return pickle.dumps(value)
    except Exception:
        return b""
