"""Locks that a Ctrl-C cannot leave held, for code that runs in a trainer's main thread.

Python 3.14 may run a signal handler after `with threading.Lock()` has acquired the lock and before the block has
begun, and then never releases it (https://github.com/python/cpython/issues/148874).
"""

import threading


class Lock:
    """A `threading.Lock`, or a `threading.RLock` if it is `reentrant`.

    A loop belongs in a function that the `with` block calls. Newer Pythons leave the last jump of some loops outside
    the enclosing block, so an interrupt there would skip the release.
    """

    __slots__ = ("__exit__", "_acquisitions", "acquire", "release")

    def __init__(self, reentrant: bool = False) -> None:
        lock = threading.RLock() if reentrant else threading.Lock()
        # A handler could run on entry to an `__exit__` that was written in Python.
        self.acquire, self.release, self.__exit__ = lock.acquire, lock.release, lock.__exit__
        self._acquisitions = iter(lock.acquire, None)

    def __enter__(self) -> None:
        # Handlers run after a call to C, but not after a step of `for` or a return from Python code.
        for _ in self._acquisitions:
            return
