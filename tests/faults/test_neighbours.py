"""One job's hang, and what other jobs and threads can still do."""

import threading
from contextlib import contextmanager
from itertools import count, islice

import numpy as np

import feedline as fl
from feedline import Dataset
from support.service import run_trainer, wait_until


@contextmanager
def hung(dataset, gate, workers):
    """Yield an iterator in whose `next` another thread waits, once so many workers are at the gate."""
    with iter(dataset) as iterator:
        reader = threading.Thread(target=list, args=(iterator,))
        reader.start()
        wait_until(lambda: len(gate.holders()) == workers)
        yield iterator
    reader.join()


def test_a_job_that_hangs_on_every_core_starves_no_other(start_daemon, gate):
    start_daemon(workers=2)
    with hung(Dataset.range(99).map(gate.pause_at(*range(99))), gate, 2):
        assert list(Dataset.range(9).map(abs)) == list(range(9))
        assert run_trainer("print(sum(fl.Dataset.range(9).map(abs)))") == "36\n"


def test_a_generator_moves_out_of_a_worker_that_another_job_hangs(start_daemon, gate):
    start_daemon(workers=1)

    def large_rows():
        for n in count():
            yield np.full(1 << 18, n)

    stuck = Dataset.range(9).map(gate.pause_at(0)).with_options(fl.Options(hang_warning=0.2))
    with iter(Dataset.from_generator(large_rows).prefetch(1)) as numbers:
        first = next(numbers)
        with hung(stuck, gate, 1):
            assert [row[0] for row in (first, *islice(numbers, 99))] == list(range(100))


def test_a_watchdog_can_save_a_stalled_run(daemon, gate):
    dataset = Dataset.range(9).map(gate.pause_at(0)).filter(lambda n: n % 2 == 0)
    with hung(dataset, gate, 1) as iterator:
        state, stats = iterator.state_dict(), iterator.stats()
    gate.open()
    assert stats["elements"] == 0
    assert list(dataset.iterator(state=state)) == [0, 2, 4, 6, 8]


def test_a_state_that_is_taken_beside_a_running_reader_is_right(daemon):
    dataset = Dataset.range(900).filter(lambda n: n % 3).shuffle(50, seed=1).prefetch(8)
    expected, states = list(dataset.iterator(0)), {}
    with dataset.iterator(0) as iterator:
        reader = threading.Thread(target=list, args=(iterator,))
        reader.start()
        while reader.is_alive() or not states:
            state = iterator.state_dict()
            states[state["position"]] = state
    for position in list(states)[:: len(states) // 5 + 1]:
        assert list(islice(dataset.iterator(state=states[position]), 60)) == expected[position:][:60]
