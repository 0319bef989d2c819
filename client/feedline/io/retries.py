"""Decides which failed requests are worth another attempt, and how long to wait before it."""

import errno
import random
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any

ATTEMPTS = 7
FIRST_PAUSE = 0.1  # seconds; each later one is twice as long
LONGEST_PAUSE = 600  # seconds that a server may ask for with Retry-After

_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_TRANSIENT_ERRNOS = (errno.EAGAIN, errno.EBUSY, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH)
# Errors are matched by name, because each store's client is an optional library with classes of its own.
_TRANSIENT_CLASSES = re.compile("Connection|Timeout|IncompleteRead|ClientPayloadError|HTTPClientError")
_PERMANENT_CLASSES = re.compile("SSL|Certificate")
_MOST_CAUSES = 8


def attempts() -> Any:
    """Return tenacity's iterator of attempts, which raises the last error if all of them fail."""
    from tenacity import Retrying, retry_if_exception, stop_after_attempt

    retry, stop = retry_if_exception(_is_transient), stop_after_attempt(ATTEMPTS)
    return Retrying(retry=retry, stop=stop, wait=_pause, reraise=True)


def is_not_found(error: BaseException) -> bool:
    """Whether a file is really missing. fsspec's HTTP client raises FileNotFoundError for every failure."""
    causes = causes_of(error)
    return (
        isinstance(error, FileNotFoundError)
        and _status(causes[-1]) in (None, 404, 410)
        and not _is_transient(error)
        and not _has_class(causes, _PERMANENT_CLASSES)
    )


def advice_for(error: BaseException) -> str:
    """Say what the user can do about the error that ended the attempts."""
    if (asked := _retry_after(error)) > LONGEST_PAUSE:
        return f"The server asks for a pause of {asked:,.0f} s, over the limit of {LONGEST_PAUSE}. Try later."
    if _is_transient(error):
        return f"Gave up after {ATTEMPTS} attempts: check the network and the store."
    return "Check the URL, the credentials and storage_options."


def causes_of(error: BaseException) -> list[BaseException]:
    """Return an error and the chain of its causes."""
    causes = [error]
    while causes[-1].__cause__ is not None and len(causes) < _MOST_CAUSES:
        causes.append(causes[-1].__cause__)
    return causes


def _status(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    if isinstance(response, Mapping):
        if response.get("Error", {}).get("Code") == "RequestTimeout":  # S3 sends a timeout with status 400.
            return 408
        found = [response.get("ResponseMetadata", {}).get("HTTPStatusCode")]
    else:
        found = [
            getattr(owner, name, None) for owner in (error, response) for name in ("status", "status_code")
        ]
        found.append(vars(error).get("code"))
    return next((status for status in found if isinstance(status, int)), None)


def _has_class(causes: list[BaseException], names: re.Pattern[str]) -> bool:
    return any(names.search(kind.__name__) for cause in causes for kind in type(cause).__mro__)


def _pause(state: Any) -> float:
    # tenacity's own jitter draws from the global generator, which a user's function may have seeded.
    backoff = FIRST_PAUSE * 2 ** (state.attempt_number - 1) * random.SystemRandom().uniform(0.5, 1)
    return float(backoff + _retry_after(state.outcome.exception()))


def _retry_after(error: BaseException) -> float:
    """Return the seconds for which the server has asked to be left alone."""
    for cause in causes_of(error):
        response = getattr(cause, "response", None)
        if isinstance(response, Mapping):
            headers = response.get("ResponseMetadata", {}).get("HTTPHeaders")
        else:
            headers = getattr(cause, "headers", None) or getattr(response, "headers", None)
        if isinstance(headers, Mapping) and (asked := str(headers.get("retry-after", "")).strip()):
            return float(asked) if asked.isdecimal() else max(0, (parse_time(asked) or 0) - time.time())
    return 0


def _is_transient(error: BaseException) -> bool:
    causes = causes_of(error)
    if _has_class(causes, _PERMANENT_CLASSES) or _retry_after(error) > LONGEST_PAUSE:
        return False
    return _has_class(causes, _TRANSIENT_CLASSES) or any(
        _status(cause) in _TRANSIENT_STATUSES or getattr(cause, "errno", None) in _TRANSIENT_ERRNOS
        for cause in causes
    )


def parse_time(text: str) -> float | None:
    """Return the Unix time that a number, an ISO date or an HTTP date stands for."""
    from email.utils import parsedate_to_datetime  # It is slow to import.

    for parse in (float, datetime.fromisoformat, parsedate_to_datetime):
        with suppress(ValueError, OverflowError):
            found: Any = parse(text)
            return float(found.timestamp() if isinstance(found, datetime) else found)
    return None
