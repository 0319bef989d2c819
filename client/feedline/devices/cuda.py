"""Copies to a CUDA device, straight from pinned blocks and on a side stream, so that they overlap training."""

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

from feedline.devices.copiers import Copier, as_tensor, map_arrays
from feedline.session.leases import mapping_at
from feedline_protocol.elements import tensors
from feedline_protocol.shm.mapping import Mapping

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device


class CudaCopier(Copier):
    def __init__(self, device: Any) -> None:
        self._device, self._stream, self._can_pin = device, torch.cuda.Stream(device), True
        #: Each running copy's event, with its element and sources, which keep the block leased and pinned.
        self._running: deque[tuple[Any, Any]] = deque()
        weakref.finalize(self, _wait_for, self._running, os.getpid())  # An iterator may be dropped unclosed.

    def begin(self, element: Any) -> Callable[[], Any]:
        self._release_ended()
        ended = torch.cuda.Event()
        sources: list[Any] = []
        copies: list[Any] = []
        with torch.cuda.stream(self._stream):
            try:
                placed = map_arrays(partial(self._copy, sources, copies), element)
            finally:  # Earlier leaves are being copied even if a later one fails.
                ended.record(self._stream)
                self._running.append((ended, (element, sources)))
        return partial(self._hand_over, placed, copies, ended)

    def _copy(self, sources: list[Any], copies: list[Any], leaf: Any) -> Any:
        leaf = as_tensor(leaf)
        if not tensors.is_any_tensor(leaf):
            return leaf
        sources.append(self._pinned(leaf))
        copies.append(sources[-1].to(self._device, non_blocking=True))
        return copies[-1]

    def _pinned(self, tensor: Any) -> Any:
        """Return a tensor at its pinned address. One outside a block stays pageable, and `to` reads it at once."""
        mapping = mapping_at(tensor.data_ptr()) if self._can_pin else None
        if not mapping or not (pinned := mapping.pinned(self._pin)):
            return tensor
        array, name = tensors.to_array(tensor)
        offset = tensor.data_ptr() - mapping.address
        moved = np.ndarray(array.shape, array.dtype, pinned.array(), offset, array.strides)
        return tensors.from_array(moved, name)

    def _pin(self, mapping: Mapping) -> bool:
        runtime = torch.cuda.cudart()
        if code := int(runtime.cudaHostRegister(mapping.address, mapping.size, _PORTABLE)):
            self._can_pin = False
            with suppress(RuntimeError):  # Torch would report the failure at the next kernel, so run one.
                torch.ones(1, device=self._device)
            warnings.warn(
                f"prefetch_to_device cannot pin {mapping.size:,} bytes of shared memory (CUDA error {code}), "
                "so its copies are slower. Check `ulimit -l`.",
                stacklevel=2,
            )
        else:
            on_device = torch.cuda.device(self._device)
            mapping.before_unmap = partial(_unpin, runtime, on_device, mapping.address, os.getpid())
        return not code

    def _hand_over(self, placed: Any, copies: list[Any], ended: Any) -> Any:
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(ended)
        for copy in copies:  # Otherwise the side stream could reuse memory that the trainer's kernels read.
            copy.record_stream(stream)
        self._release_ended()
        return placed

    def _release_ended(self) -> None:
        while self._running and self._running[0][0].query():
            self._running.popleft()

    def wait(self) -> None:
        _wait_for(self._running, os.getpid())


def _wait_for(running: deque[tuple[Any, Any]], owner: int) -> None:
    while running and os.getpid() == owner:  # A forked child must not call CUDA.
        running[0][0].synchronize()
        running.popleft()


def _unpin(
    runtime: Any, on_device: Any, address: int, owner: int, exiting: Callable[[], bool] = sys.is_finalizing
) -> None:
    if not exiting() and os.getpid() == owner:
        with on_device:  # Otherwise another thread would make a context on device 0.
            runtime.cudaHostUnregister(address)
