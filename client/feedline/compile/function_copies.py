"""Copies of users' functions for this process to call, as each worker has its own.

A call may change its function: it may count, or open a file that cannot be pickled. Later epochs must not see that.
"""

import pickle
from dataclasses import replace

from feedline_engine.kinds import Parallel
from feedline_engine.operators.reading import Read
from feedline_engine.plan import Node, Payload
from feedline_protocol.pickling import dumps

_SHARED_FROM = 1 << 20  # An array of this many bytes is not copied for a trial.


def with_fresh_state(node: Node) -> Node:
    """Let a function that keeps state start anew, as it does in each of a daemon's jobs."""
    return _copied(node, shares_arrays=False) if keeps_state(node) else node


def for_trial(node: Node) -> Node:
    """Let a function or a dataset object be tried on a few inputs, and stay as it was."""
    is_object = isinstance(node, Read) and node.foreign and not node.user.frozen
    return _copied(node, shares_arrays=not keeps_state(node)) if node.calls_user or is_object else node


def keeps_state(node: Node) -> bool:
    return isinstance(node, Parallel) and node.sequential


def _copied(node: Node, shares_arrays: bool) -> Node:
    shared: list[pickle.PickleBuffer] = []

    def is_copied(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _SHARED_FROM:
            return True
        shared.append(buffer)
        return False

    try:
        copy = pickle.loads(dumps(node.user, is_copied if shares_arrays else None), buffers=shared)
    except Exception:  # The original can still be called here, and a daemon's job will say what is wrong.
        return node
    return replace(node, payload=Payload(copy))
