"""Batches lie in shared memory, stay right while they are kept, and fit the budget."""

import os
import time
from contextlib import suppress

import numpy as np
import psutil
import pytest
import torch

import feedline as fl
from feedline import Dataset
from support.service import run_trainer, wait_until

MIB = 1 << 20


def frames(count, size=50_000):
    return Dataset.range(count).map(lambda n: np.full(size, n, np.int32))


def lies_in_shared_memory(array):
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "memfd:feedline" in line]
    return any(int(start, 16) <= array.ctypes.data < int(stop, 16) for start, stop in spans)


def test_batches_are_writable_views_of_reused_blocks(daemon):
    addresses = set()
    for batch in frames(600, 400_000).batch(4).prefetch(8):  # or one slow task would widen the window
        assert lies_in_shared_memory(batch)
        batch -= 1
        addresses.add(batch.ctypes.data)
    assert len(addresses) < 75


def test_a_thousand_kept_batches_stay_intact_under_a_small_budget(start_daemon):
    daemon = start_daemon(memory=64 * MIB)
    processes = [psutil.Process(), psutil.Process(daemon.pid)]
    kept, descriptors = [], []
    for batch in frames(2000).batch(2):
        kept.append(batch)
        if len(kept) % 100 == 0:
            assert daemon.status()["memory"]["used"] <= 64 * MIB
            descriptors.append([process.num_fds() for process in processes])
    assert all((batch == [[2 * n], [2 * n + 1]]).all() for n, batch in enumerate(kept))
    assert len(kept) == 1000
    assert descriptors[-1][0] <= descriptors[0][0]
    assert descriptors[-1][1] < 100


def test_a_slice_or_a_tensor_keeps_its_block(daemon):
    iterator = iter(frames(400).batch(4))
    corner, tensor = next(iterator)[3, -5:], torch.from_numpy(next(iterator))
    assert sum(1 for _ in iterator) == 98
    assert corner.tolist() == [3] * 5
    assert tensor[:, -1].tolist() == [4, 5, 6, 7]


def test_batches_near_the_size_of_the_budget_fit_it_on_many_workers(start_daemon):
    daemon = start_daemon(workers=4, memory=16 * MIB)
    for n, batch in enumerate(frames(100, 250_000).batch(10)):
        assert batch[:, -1].tolist() == list(range(10 * n, 10 * n + 10))
        assert daemon.status()["memory"]["used"] <= 16 * MIB
    with pytest.raises(fl.DaemonError, match=r"needs 20,000,000 bytes.*16,777,216"):
        frames(20, 250_000).batch(20).peek()


def test_arrays_go_to_shared_memory_once(start_daemon):
    daemon = start_daemon()
    table = np.arange(4_000_000).reshape(-1, 100)
    rows = Dataset.from_tensor_slices(table)

    def files():
        for entry in os.scandir(f"/proc/{daemon.pid}/fd"):
            with suppress(FileNotFoundError):  # the last iterator's socket may be closing
                if "feedline-input" in os.readlink(entry):
                    yield entry.stat().st_ino

    seen = set()
    for _ in range(3):
        with iter(rows.shuffle().batch(1000)) as iterator:
            seen.update(files())
            assert sum(int(batch.sum()) for batch in iterator) == table.sum()
    assert len(seen) == 1
    del rows, iterator
    wait_until(lambda: daemon.status()["memory"]["inputs"] == 0)


def test_a_changed_capture_is_seen_in_the_next_epoch(daemon):
    table = np.zeros(100_000)
    dataset = Dataset.range(1).map(lambda _: table[-1])
    assert list(dataset) == [0]
    table[-1] = 7
    assert list(dataset) == [7]


def test_a_forked_child_keeps_its_batch_and_can_read_on_its_own(daemon):
    script = """
        dataset = fl.Dataset.range(300).map(lambda n: np.full(100_000, n)).batch(2)
        iterator = iter(dataset)
        batch = next(iterator)
        finished, finish = os.pipe()
        if not (child := os.fork()):
            os.read(finished, 1)
            print(batch[:, 0].tolist(), len(list(dataset)))
            sys.exit()
        del batch
        assert sum(1 for _ in iterator) == 149
        os.write(finish, b"x")
        os.waitpid(child, 0)
    """
    assert run_trainer(script) == "[0, 1] 150\n"


@pytest.mark.parametrize(
    "large", [range(60_000, 60_060), range(60_000, 1 << 40)], ids=["a burst", "for good"]
)
def test_elements_that_grow_in_mid_epoch_still_fit_the_budget(start_daemon, large):
    start_daemon(memory=32 * MIB)
    dataset = Dataset.counter().map(lambda n: (n, np.ones(MIB if int(n) in large else 1, np.uint8)))
    with iter(dataset) as elements:
        assert [n for _, (n, _) in zip(range(60_200), elements, strict=False)] == list(range(60_200))


def test_a_slow_trainers_batches_are_unpacked_ahead_and_all_given_back(start_daemon):
    daemon = start_daemon()
    iterator = Dataset.range(40).map(lambda n: np.full(100_000, n)).iterator(0)
    inbox = iterator._feed._inbox

    def has_arrived():
        with inbox._lock:
            return inbox.ahead or inbox._frames or inbox._socket.poll(0)

    for expected in range(20):
        wait_until(has_arrived)  # a trainer that has had to wait is not a slow one
        assert (next(iterator) == expected).all()
        time.sleep(0.005)  # the training step
    wait_until(lambda: inbox.ahead)
    assert iterator.state_dict()["position"] == 20
    iterator.close()
    wait_until(lambda: daemon.status()["jobs"] == [])
    wait_until(lambda: not iterator._feed._connection.leases._held)


def test_the_rows_of_a_rare_bucket_do_not_hold_their_neighbours_memory(start_daemon):
    daemon = start_daemon()
    rows = Dataset.range(12_000).map(lambda n: np.full(4000 + (n % 100 == 0), n))
    buckets = rows.bucket_by_sequence_length(len, [4001], [8, 200])
    peak, firsts = 0, []
    for number, batch in enumerate(buckets):
        firsts += batch[:, 0].tolist()
        assert (batch == batch[:, :1]).all()
        if number % 100 == 0:
            peak = max(peak, daemon.status()["memory"]["rows"])
    assert sorted(firsts) == list(range(12_000)) and firsts[-120:] == list(range(0, 12_000, 100))
    assert peak < 150 * MIB  # All the rows take 366 MiB.
