"""A DataLoader survives its workers, and names the sample that it cannot make."""

import ctypes
import errno
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from xml.etree.ElementTree import ParseError

import pytest
import torch
from torch.utils import data

import feedline as fl
from support.loader_cases import QUIET, Made, Noise, Resumable, Sharded, augment, exact, read, seed_all
from support.service import is_gone, start_trainer, wait_until

pytestmark = QUIET


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("dataset", [Made, Sharded, Resumable])
def test_killed_workers_change_no_bit(dataset, persistent):
    def run(kind):
        seed_all(0)
        noise, found = Noise(), []
        made = dataset(22, lambda n: (augment(n), noise(n), torch.full((9000,), n)))
        loader = kind(made, 2, num_workers=2, persistent_workers=persistent, worker_init_fn=torch.manual_seed)
        for _ in range(2):
            for step, batch in enumerate(iterator := iter(loader)):
                found.append(exact(batch))
                if kind is fl.torch.DataLoader and step % 3 == 0:
                    iterator._workers[step % 2].kill()
        return found

    assert run(fl.torch.DataLoader) == run(data.DataLoader)


def test_a_worker_that_is_killed_within_a_batch_is_replaced(gate, caplog):
    iterator = iter(fl.torch.DataLoader(Made(4, gate.pause_at(3)), 2, num_workers=1))
    os.kill(gate.wait_for_holder(), signal.SIGKILL)
    gate.open()
    assert [batch.tolist() for batch in iterator] == [[0, 1], [2, 3]]
    assert "killed by SIGKILL" in caplog.text and "dataset[3]" in caplog.text


def crash_at_3(index):
    return ctypes.string_at(0) if index == 3 else index


def test_a_crash_names_its_sample_and_the_epoch_goes_on():
    iterator = iter(fl.torch.DataLoader(Made(8, crash_at_3), 2, num_workers=2))
    assert next(iterator).tolist() == [0, 1]
    with pytest.raises(RuntimeError, match=r"batch 1 \(indices \[2, 3\]\), at dataset\[3\]") as caught:
        next(iterator)
    caught.match(
        r"DataLoader worker \(pid \d+\) is killed by signal: Segmentation fault\. 3 workers in a row"
    )
    caught.match(r"(?s)SIGSEGV.*crash_at_3")
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    assert issubclass(pickle.loads(pickle.dumps(caught.type)), RuntimeError)
    assert [batch.tolist() for batch in iterator] == [[4, 5], [6, 7]]


def test_a_crash_ends_that_copy_of_an_iterable_dataset():
    class Stream(data.IterableDataset):
        def __iter__(self):
            return map(crash_at_3, range(data.get_worker_info().id, 8, 2))

    iterator = iter(fl.torch.DataLoader(Stream(), None, num_workers=2))
    assert read(iterator, 3) == read([0, 1, 2])
    with pytest.raises(fl.ElementError, match=r"worker 1.*sample 1 of its iterator"):
        next(iterator)
    assert list(iterator) == [4, 6]


def test_a_worker_that_cannot_start_is_an_error():
    with pytest.raises(RuntimeError, match="exited unexpectedly with exit code 7"):
        next(iter(fl.torch.DataLoader(Made(4), num_workers=1, worker_init_fn=lambda _: os._exit(7))))
    with pytest.raises(ZeroDivisionError):
        next(iter(fl.torch.DataLoader(Sharded(4), num_workers=1, worker_init_fn=lambda number: 1 / number)))


def hang_at_3(index):
    time.sleep(600 if index == 3 else 0)
    return index


def test_a_hang_names_its_sample_in_a_warning_and_then_in_an_error(caplog):
    loader = fl.torch.DataLoader(Made(6, hang_at_3), 2, num_workers=1, timeout=1)
    loader.options = fl.Options(hang_warning=0.1)
    iterator = iter(loader)
    assert next(iterator).tolist() == [0, 1]
    with pytest.raises(RuntimeError, match=r"(?s)dataset\[3\].*timed out after 1 seconds.*hang_at_3"):
        next(iterator)
    assert "has been on batch 1 (indices [2, 3]), at dataset[3]" in caplog.text
    assert next(iterator).tolist() == [4, 5]


class BadLabel(Exception):
    def __init__(self, label, why):
        super().__init__(f"{label}: {why}")


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (KeyError("label"), KeyError),
        (BadLabel(3, "unknown"), BadLabel),
        (FileNotFoundError(errno.ENOENT, "gone", "3.jpg"), FileNotFoundError),
        (StopIteration(), RuntimeError),
        (ParseError("unclosed token"), ParseError),
    ],
)
def test_an_error_has_the_datasets_class_names_the_sample_and_can_be_pickled(workers, error, kind):
    def make(index):
        if index == 3:
            raise error
        return index

    iterator = iter(fl.torch.DataLoader(Made(6, make), 2, num_workers=workers))
    assert next(iterator).tolist() == [0, 1]
    with pytest.raises(kind, match=r"batch 1 \(indices \[2, 3\]\), at dataset\[3\]") as caught:
        next(iterator)
    assert "dataset[3]" in "".join(traceback.format_exception_only(caught.value))
    copy = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(copy, kind) and isinstance(copy, fl.ElementError) and str(copy) == str(caught.value)
    assert issubclass(pickle.loads(pickle.dumps(type(caught.value))), kind)
    assert getattr(copy, "filename", None) == getattr(error, "filename", None)
    assert next(iterator).tolist() == [4, 5]
    iterator.close()  # The parameter's traceback keeps it alive.


def test_a_batch_that_cannot_be_pickled_is_an_error():
    with pytest.raises(fl.ElementError, match="pickle"):
        list(fl.torch.DataLoader(Made(2), num_workers=1, collate_fn=lambda rows: (row for row in rows)))


def test_ctrl_c_loses_no_batch(gate):
    iterator = iter(fl.torch.DataLoader(Made(4, gate.pause_at(0)), num_workers=2))
    os.kill(gate.wait_for_holder(), signal.SIGINT)
    main = threading.get_ident()

    def interrupt():
        wait_until(lambda: sys._current_frames()[main].f_code.co_name == "receive")
        signal.pthread_kill(main, signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        next(iterator)
    gate.open()
    assert [batch.item() for batch in iterator] == [0, 1, 2, 3]


def test_workers_end_with_a_trainer_that_is_killed():
    script = """
        iterator = iter(fl.torch.DataLoader(range(99), num_workers=2))
        print(*(worker.pid for worker in iterator._workers))
        sys.stdin.read()
    """
    with start_trainer(script) as trainer:
        pids = list(map(int, trainer.stdout.readline().split()))
        trainer.kill()
        wait_until(lambda: len(pids) == 2 and all(map(is_gone, pids)))
