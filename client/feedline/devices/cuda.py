"""Copies to a CUDA device, straight from the shared blocks and beside the trainer's own work."""

import os
import sys
import warnings
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from feedline.devices.copiers import as_tensor, map_arrays
from feedline.session.loans import mapping_at
from feedline_protocol import tensors
from feedline_protocol.layout.mapping import Mapping

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device


class CudaCopier:
    def __init__(self, device: Any) -> None:
        self._device, self._stream, self._pins = device, torch.cuda.Stream(device), True
        #: Each copy's event, and the element that keeps its block from being filled again.
        self._running: deque[tuple[Any, Any]] = deque()
        weakref.finalize(self, _wait_for, self._running, os.getpid())  # an iterator may be dropped unclosed

    def begin(self, element: Any) -> Callable[[], Any]:
        self._release_ended()
        ended = torch.cuda.Event()
        copies: list[Any] = []
        with torch.cuda.stream(self._stream):
            try:
                placed = map_arrays(partial(self._place, copies), element)
            finally:  # earlier leaves are on their way even if a later one fails
                ended.record(self._stream)
                self._running.append((ended, element))
        return partial(self._hand_over, placed, copies, ended)

    def _place(self, copies: list[Any], leaf: Any) -> Any:
        if not tensors.is_tensor(leaf := as_tensor(leaf)):
            return leaf
        # What is not in a block is pageable, and CUDA has read that by the time `to` returns.
        if self._pins and (mapping := mapping_at(leaf.data_ptr())) and not mapping.before_unmap:
            self._pin(mapping)
        copies.append(leaf.to(self._device, non_blocking=True))
        return copies[-1]

    def _pin(self, mapping: Mapping) -> None:
        runtime = torch.cuda.cudart()
        if code := int(runtime.cudaHostRegister(mapping.address, mapping.size, _PORTABLE)):
            self._pins = False
            with suppress(RuntimeError):  # torch would report the failure at the next kernel, so run one
                torch.ones(1, device=self._device)
            warnings.warn(
                f"prefetch_to_device cannot pin {mapping.size:,} bytes of shared memory (CUDA error {code}), "
                "so its copies are slower. Check `ulimit -l`.",
                stacklevel=2,
            )
        else:
            mapping.before_unmap = partial(_unpin, self._device, mapping.address, os.getpid())

    def _hand_over(self, placed: Any, copies: list[Any], ended: Any) -> Any:
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(ended)
        for copy in copies:  # or the side stream could reuse their memory under the trainer's kernels
            copy.record_stream(stream)
        self._release_ended()
        return placed

    def _release_ended(self) -> None:
        while self._running and self._running[0][0].query():
            self._running.popleft()

    def wait(self) -> None:
        _wait_for(self._running, os.getpid())


def _wait_for(running: deque[tuple[Any, Any]], owner: int) -> None:
    while running and os.getpid() == owner:  # a forked child must not call CUDA
        running[0][0].synchronize()
        running.popleft()


def _unpin(device: Any, address: int, owner: int, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
    if not exiting() and os.getpid() == owner:
        with torch.cuda.device(device):  # in another thread, this would make a context on device 0
            torch.cuda.cudart().cudaHostUnregister(address)
