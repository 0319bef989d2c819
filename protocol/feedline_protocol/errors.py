"""The errors that users see."""


class FeedlineError(Exception):
    """The base of every error that Feedline raises."""


class PipelineError(FeedlineError, ValueError):
    """The pipeline, or the file that describes it, is wrong."""


class ElementError(FeedlineError):
    """One element failed. The iterator that raised this can go on with the next."""


class DaemonError(FeedlineError):
    """The daemon is absent, lost, incompatible or out of memory."""


class DaemonGone(DaemonError):
    """No daemon is at the address, though one may come."""


class ProtocolError(DaemonError):
    """A peer sent something that the protocol does not allow."""
