"""Which memory is pinned, and for how long. CUDA is a mock, and the blocks are real."""

import os
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch

import feedline as fl
from feedline.session import leases
from feedline_server.memory.budget import Memory
from support.service import wait_until

frames = fl.Dataset.range(12).map(lambda n: np.full((2, 1 << 15), n, np.int32))


class Cuda:
    def __init__(self):
        self.pinned, self.sources, self.registered = {}, [], 0

    def cudaHostRegister(self, address, size, flags):
        self.pinned[address] = size
        self.registered += 1
        return 0

    def cudaHostUnregister(self, address):
        del self.pinned[address]

    def holds(self, address):
        return any(0 <= address - start < size for start, size in list(self.pinned.items()))


@pytest.fixture
def cuda(daemon, monkeypatch):
    cuda = Cuda()

    def copy(tensor, *_, **__):
        cuda.sources.append(cuda.holds(tensor.data_ptr()))
        return MagicMock(values=tensor.numpy().copy())

    for name in ("Stream", "Event", "stream", "current_stream", "device"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    monkeypatch.setattr(torch.cuda, "cudart", lambda: cuda)
    monkeypatch.setattr(torch.Tensor, "to", copy)
    monkeypatch.setattr("feedline.devices.names.torch_device", lambda name: torch.device("cuda", 0))
    yield cuda
    monkeypatch.setattr(leases, "IDLE_SECONDS", 0)
    wait_until(lambda: not cuda.pinned)


def test_only_guarded_copies_read_pinned_memory(cuda):
    for epoch in range(3):
        placed, plain = frames.prefetch_to_device("cuda").iterator(epoch), frames.iterator(epoch)
        for n, (copy, frame) in enumerate(zip(placed, plain, strict=True)):
            assert (copy.values == n).all() and not cuda.holds(frame.ctypes.data)
    assert cuda.sources == [True] * 36 and cuda.registered < 36


def test_a_block_stays_pinned_while_its_copy_runs(cuda, monkeypatch):
    torch.cuda.Event().query.return_value = False
    with frames.prefetch_to_device("cuda").iterator(0) as iterator:
        next(iterator)
        before, sweeps, sweep = dict(cuda.pinned), [], leases.Pins.unpin_idle
        monkeypatch.setattr(leases, "IDLE_SECONDS", 0)
        monkeypatch.setattr(leases.Pins, "unpin_idle", lambda *given: sweeps.append(sweep(*given)))
        wait_until(lambda: len(sweeps) > 2)
        assert before and cuda.pinned == before


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_block_that_a_fork_retires_is_unpinned_at_once(cuda):
    with frames.take(1).prefetch_to_device("cuda").iterator(0) as iterator:
        torch.cuda.Event().query.return_value = False
        next(iterator)
        if not (child := os.fork()):
            os._exit(0)
        os.waitpid(child, 0)
        assert cuda.pinned
    wait_until(lambda: not cuda.pinned, leases.IDLE_SECONDS / 2)


def test_the_daemon_destroys_a_block_only_once_it_is_unpinned():
    memory = Memory(1 << 20, iter(range(10, 99)).__next__, lambda command: None)
    pinned, other = (memory.provide(1, None, 1 << 19, 0) for _ in range(2))
    memory.note_pinned(1, pinned.id, True)
    for block in (pinned, other):
        memory.blocks.free(block, 0.0)
    memory.provide(2, None, 1 << 20, 0)
    memory.trim(60.0, True)
    assert pinned.id in memory.blocks.by_id and other.id not in memory.blocks.by_id
    with pytest.raises(fl.FeedlineError, match="not this client's"):
        memory.note_pinned(2, pinned.id, False)
    memory.note_pinned(1, pinned.id, False)
    memory.trim(60.0, True)
    assert pinned.id not in memory.blocks.by_id
