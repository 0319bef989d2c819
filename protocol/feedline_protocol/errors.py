"""Feedline's exceptions. The first four are public."""


class FeedlineError(Exception):
    """The base of every error that Feedline raises."""


class PipelineError(FeedlineError, ValueError):
    """The pipeline, one of its arguments, or the file that describes it is wrong. This is also a `ValueError`."""


class ElementError(FeedlineError):
    """One element failed. The iterator raises this in the element's place, and can go on with the next.

    The message names the operator and the record, and shows the worker's traceback. `__cause__` is the original
    exception, if it could be pickled.
    """


class DaemonError(FeedlineError):
    """The daemon is absent, lost, incompatible or out of memory."""


class DaemonGone(DaemonError):
    """No daemon is at the address now. A client may wait for one to start."""


class NoDaemon(DaemonGone):
    """This process has never reached a daemon at the address, so the address may be wrong."""


class ProtocolError(DaemonError):
    """A peer sent something that the protocol does not allow."""
