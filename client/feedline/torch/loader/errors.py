"""A batch's error, which is both an ElementError and of the class that PyTorch would raise."""

import copyreg
import pickle
import traceback
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from feedline_protocol.errors import ElementError
from feedline_protocol.failure import pickled_cause, shortened

_FIELDS_OF_OS_ERRORS = ("errno", "strerror", "filename")


class PackedError(NamedTuple):
    """An exception, in a form that another process can always load."""

    kind: type[BaseException]
    text: str
    place: int  # Which sample of its batch raised it.
    pickled: bytes = b""

    def unpack(self, where: str) -> ElementError:
        return loader_error(self.kind, f"{where}: {self.text}", _unpickled(self.pickled))


def pack_error(error: BaseException, place: int) -> bytes:
    text = "".join([*traceback.format_exception_only(error), "\n", *traceback.format_exception(error)])
    return pickle.dumps(
        PackedError(_importable(type(error)), shortened(text.rstrip()), place, pickled_cause(error))
    )


def loader_error(kind: type[BaseException], message: str, cause: BaseException | None = None) -> ElementError:
    """Make an ElementError that is also of class `kind`, and has the attributes of its `cause`."""
    try:
        # A StopIteration would end the trainer's loop as if the epoch were over.
        is_safe = issubclass(kind, Exception) and not issubclass(kind, StopIteration)
        base: Any = kind if is_safe else RuntimeError
        error: ElementError = _joined_class(base)(message)
    except TypeError:  # Not every class can be joined, or made from a message.
        error = _joined_class(RuntimeError)(message)
    vars(error).update(getattr(cause, "__dict__", {}))
    if isinstance(cause, OSError):
        for name in _FIELDS_OF_OS_ERRORS:
            setattr(error, name, getattr(cause, name))
    if isinstance(error, SyntaxError):  # The traceback of one, such as xml's ParseError, shows only `msg`.
        error.msg = message
    BaseException.__setattr__(error, "__cause__", cause)
    return error


class _JoinedClass(type):
    """Lets a joined class be pickled, as PyTorch's ExceptionWrapper does, though it cannot be imported."""


@cache
def _joined_class(kind: Any) -> Any:
    def reduce(error: BaseException) -> tuple[Any, ...]:
        return _unpickle_error, (_importable(kind), str(error), _pickled(error.__cause__))

    members = {"__init__": Exception.__init__, "__str__": Exception.__str__, "__reduce__": reduce}
    bases = (kind,) if issubclass(kind, ElementError) else (ElementError, kind)
    return _JoinedClass(f"ElementError[{kind.__name__}]", bases, members | {"__module__": "feedline"})


copyreg.pickle(_JoinedClass, lambda joined: (_joined_class, (_importable(joined.__bases__[-1]),)))


def _unpickle_error(kind: type[BaseException], message: str, cause: bytes) -> ElementError:
    return loader_error(kind, message, _unpickled(cause))


def _importable(kind: type[BaseException]) -> type[BaseException]:
    return next(base for base in kind.__mro__ if issubclass(base, BaseException) and _pickled(base))


def _pickled(value: Any) -> bytes:
    with suppress(Exception):
        return pickle.dumps(value)
    return b""


def _unpickled(cause: bytes) -> Any:
    with suppress(Exception):  # The message says enough if the exception cannot be loaded.
        return pickle.loads(cause)
