"""Ctrl-C inside `next` loses no element."""

import signal
import sys
import threading
import traceback
from contextlib import contextmanager

import numpy as np
import pytest

import feedline as fl
from feedline import Dataset
from support.compare import plain_value


@contextmanager
def interrupts(seconds):
    """Raise KeyboardInterrupt in this thread again and again, whenever it is inside a `next`."""
    armed, done, main = [True], threading.Event(), threading.get_ident()

    def interrupt(_, frame):
        names = [each.f_code.co_name for each, _ in traceback.walk_stack(frame)]
        if armed and "__next__" in names and "__del__" not in names:
            armed.clear()
            raise KeyboardInterrupt

    def send():
        while not done.wait(seconds):
            signal.pthread_kill(main, signal.SIGUSR1)

    handler, interval = signal.signal(signal.SIGUSR1, interrupt), sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    sender = threading.Thread(target=send)
    sender.start()
    try:
        yield armed
    finally:
        done.set()
        sender.join()
        sys.setswitchinterval(interval)
        signal.signal(signal.SIGUSR1, handler)


def read_through_interrupts(iterator, times):
    received, struck = [], 0
    with interrupts(0.0003) as armed:
        while True:
            before = len(received)
            try:
                for element in iterator:
                    received.append(element)
                    if not armed and struck < times and len(received) > before + 3:
                        armed.append(True)
                return received, struck
            except KeyboardInterrupt:
                struck += 1


class Counting:
    calls = 0

    def __call__(self, n):
        self.calls += 1
        return n, self.calls


PIPELINES = {
    "indexed": lambda: Dataset.range(3000).shuffle(seed=0).batch(4),
    "filtered": lambda: Dataset.range(3000).filter(lambda n: n % 3).shuffle(20, seed=0).batch(4),
    "in blocks": lambda: Dataset.range(150).map(lambda n: np.full(40_000, n, np.uint8)),
    "stateful": lambda: Dataset.range(300).map(Counting(), num_parallel_calls=1),
    "to a device": lambda: Dataset.range(1000).batch(4).prefetch_to_device("cpu"),
    "to torch": lambda: Dataset.range(1000).batch(4).to_torch(),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_reading_on_gives_every_element_once(mode, name):
    def summary(elements):
        return [int(each[-1]) if name == "in blocks" else plain_value(each) for each in elements]

    expected = summary(PIPELINES[name]())
    received, struck = read_through_interrupts(iter(PIPELINES[name]()), 10)
    assert struck
    assert summary(received) == expected


def test_a_state_after_an_interrupt_counts_only_what_was_received(mode):
    dataset = PIPELINES["filtered"]()
    expected = list(map(plain_value, dataset.iterator(0)))
    for _ in range(5):
        received = []
        with dataset.iterator(0) as iterator:
            with interrupts(0.001) as armed, pytest.raises(KeyboardInterrupt):
                while True:
                    armed[:] = [True]  # Python drops an exception that strikes in a finaliser.
                    for batch in iterator:
                        received.append(batch)
            rest = dataset.iterator(state=iterator.state_dict())
        assert list(map(plain_value, [*received, *rest])) == expected


def test_an_interrupted_wait_leaves_the_job_running(daemon, gate):
    """An unordered pipeline could not be resumed in another job."""
    unordered = Dataset.range(9).map(gate.pause_at(0), fl.AUTOTUNE, deterministic=False).batch(9)
    with iter(unordered) as iterator:
        gate.wait_for_holder()
        with interrupts(0.05), pytest.raises(KeyboardInterrupt):
            next(iterator)
        gate.open()
        assert sorted(next(iterator)) == list(range(9))


@pytest.mark.parametrize("ordered", [True, False])
def test_an_interrupted_function_is_called_again_or_the_loss_is_an_error(debug, tmp_path, ordered):
    def once(n):
        if n == 2 and not (tmp_path / "struck").exists():
            (tmp_path / "struck").touch()
            raise KeyboardInterrupt
        return n

    iterator = iter(Dataset.range(5).map(once, fl.AUTOTUNE, deterministic=ordered))
    assert [next(iterator), next(iterator)] == [0, 1]
    with pytest.raises(KeyboardInterrupt):
        next(iterator)
    if ordered:
        assert list(iterator) == [2, 3, 4]
    else:
        with pytest.raises(fl.PipelineError, match=r"Ctrl-C.*deterministic=False"):
            next(iterator)
