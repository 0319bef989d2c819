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

import numpy as np
import torch

from feedline.devices.copiers import as_tensor, map_arrays
from feedline.session.leases import mapping_at
from feedline_protocol.elements import tensors
from feedline_protocol.shm.mapping import Mapping

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device


class CudaCopier:
    def __init__(self, device: Any) -> None:
        self._device, self._stream, self._pins = device, torch.cuda.Stream(device), True
        #: Each copy's event, with the element that keeps its block from being filled again, and what it reads.
        self._running: deque[tuple[Any, Any]] = deque()
        weakref.finalize(self, _wait_for, self._running, os.getpid())  # an iterator may be dropped unclosed

    def begin(self, element: Any) -> Callable[[], Any]:
        self._release_ended()
        ended = torch.cuda.Event()
        sources: list[Any] = []
        copies: list[Any] = []
        with torch.cuda.stream(self._stream):
            try:
                placed = map_arrays(partial(self._place, sources, copies), element)
            finally:  # earlier leaves are on their way even if a later one fails
                ended.record(self._stream)
                self._running.append((ended, (element, sources)))
        return partial(self._hand_over, placed, copies, ended)

    def _place(self, sources: list[Any], copies: list[Any], leaf: Any) -> Any:
        if not tensors.is_any_tensor(leaf := as_tensor(leaf)):
            return leaf
        sources.append(self._pinned(leaf))
        copies.append(sources[-1].to(self._device, non_blocking=True))
        return copies[-1]

    def _pinned(self, tensor: Any) -> Any:
        """What is not in a block stays pageable, and CUDA has read that by the time `to` returns."""
        mapping = mapping_at(tensor.data_ptr()) if self._pins else None
        if not mapping or not (pinned := mapping.pinned(self._pin)):
            return tensor
        array, name = tensors.to_array(tensor)
        offset = tensor.data_ptr() - mapping.address
        return tensors.from_array(
            np.ndarray(array.shape, array.dtype, pinned.array(), offset, array.strides), name
        )

    def _pin(self, mapping: Mapping) -> bool:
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
            mapping.before_unmap = partial(
                _unpin, runtime, torch.cuda.device(self._device), mapping.address, os.getpid()
            )
        return not code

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


def _unpin(
    runtime: Any, on_device: Any, address: int, owner: int, exiting: Callable[[], bool] = sys.is_finalizing
) -> None:
    if not exiting() and os.getpid() == owner:
        with on_device:  # in another thread, this would make a context on device 0
            runtime.cudaHostUnregister(address)
