"""Workers that die, hang, leak or cannot start, and values that cannot travel."""

import ctypes
import mmap
import os
import re
import signal
import sys
import threading
import time
from functools import partial

import numpy as np
import pytest

import feedline as fl
from feedline import Dataset
from support.compare import in_debug_mode, on_daemon, plain
from support.service import run_trainer, wait_until


def killing(folder, times, how=signal.SIGKILL):
    """Return a function that kills the first `times` workers that call it."""
    trainer = os.getpid()

    def kill():
        if os.getpid() != trainer and len(os.listdir(folder)) < times:
            (folder / str(os.getpid())).touch()
            os.kill(os.getpid(), how)

    return kill


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_three_kills_on_one_element_change_nothing_and_are_logged(daemon, tmp_path, caplog, how):
    kill = killing(tmp_path, 3, how)
    dataset = Dataset.range(20).map(lambda n: (n == 7 and kill()) or n).shuffle(4, seed=0).batch(3)
    assert on_daemon(dataset) == in_debug_mode(dataset)
    assert len(victims := os.listdir(tmp_path)) == 3
    with open(daemon.address + ".log") as log:
        for text in (log.read(), caplog.text):
            assert all(f"Worker {pid} was killed by {how.name}" in text for pid in victims)


def test_a_kill_halfway_through_writing_a_large_batch_changes_nothing(daemon, tmp_path):
    kill = killing(tmp_path, 2)

    def image(n):
        # Rows are stacked in shared memory as they are made. Those of a doomed worker are wrong.
        doomed = 16 <= n < 32 and len(os.listdir(tmp_path)) < 2
        if n == 28:
            kill()
        time.sleep(0.004)
        return np.full(1 << 18, 255 if doomed else n, np.uint8)

    for number, batch in enumerate(Dataset.range(48).map(image).batch(16).iterator(0)):
        assert (batch == np.arange(16 * number, 16 * number + 16)[:, None]).all()
    assert (number, len(os.listdir(tmp_path))) == (2, 2)


def segfault():
    ctypes.string_at(0)


def abort():
    os.abort()


def leave():
    os._exit(3)


class Records:
    def __init__(self, read):
        self.read = read

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.read(index)


def waiting(fn):
    return lambda n: time.sleep(0.002) or fn(n)


EIGHT = Dataset.range(8)
CRASHES = {
    "map": (lambda fn: EIGHT.map(fn), leave, "code 3"),
    "filter": (lambda fn: EIGHT.filter(lambda n: fn(n) >= 0), abort, "SIGABRT"),
    "source": (lambda fn: Dataset.from_sequence(Records(fn)), segfault, "SIGSEGV"),
    "inner": (lambda fn: Dataset.range(1).flat_map(lambda _: Dataset.range(8).map(fn)), segfault, "SIGSEGV"),
    "collate": (lambda fn: EIGHT.batch(1, collate_fn=lambda rows: fn(rows[0])), abort, "SIGABRT"),
    "threads": (lambda fn: EIGHT.map(waiting(fn), fl.AUTOTUNE), segfault, "SIGSEGV"),
    "generator": (lambda fn: Dataset.from_generator(lambda: map(fn, range(8))), segfault, "SIGSEGV"),
}


@pytest.mark.parametrize("place", CRASHES)
def test_a_crash_fails_one_element_and_shows_the_users_stack(daemon, place):
    make, crash, cause = CRASHES[place]
    with make(lambda n: crash() if n == 5 else n).iterator(0) as iterator:
        assert [next(iterator) for _ in range(5)] == [0, 1, 2, 3, 4]
        with pytest.raises(fl.ElementError, match=rf"(?s) 5\b.*{cause}.* in {crash.__name__}") as caught:
            next(iterator)
        assert list(iterator) == ([] if place == "generator" else [6, 7])
    assert not re.search("feedline_(server|protocol)", str(caught.value))


def test_ignore_errors_skips_only_the_element_that_crashes(daemon):
    dataset = Dataset.range(100).map(lambda n: segfault() if n == 50 else n).ignore_errors().batch(99)
    with dataset.iterator(0) as iterator:
        assert plain(iterator) == [[n for n in range(100) if n != 50]]
        assert len(iterator.stats()["skipped"]) == 1


def test_a_hang_is_named_in_a_warning_and_may_still_end(daemon, gate, caplog):
    dataset = EIGHT.map(gate.pause_at(5)).with_options(fl.Options(hang_warning=0.3))
    received = []
    reader = threading.Thread(target=lambda: received.extend(dataset.iterator(0)))
    reader.start()
    wait_until(lambda: re.search(r"(?s)map\(pause\).*index 5.*fcntl.flock.*element_timeout=", caplog.text))
    gate.open()
    reader.join()
    assert received == list(range(8))


def warnings_of_calls(caplog):
    """On a busy machine a new worker is also warned of as it loads, wherever in Feedline it then is."""
    return "\n".join(text for text in caplog.messages if not text.startswith("A worker has been loading"))


def test_a_hang_in_a_thread_shows_only_the_users_frames(daemon, caplog):
    dataset = Dataset.range(300).map(waiting(lambda n: sleep_on() if n == 250 else n), fl.AUTOTUNE)
    options = fl.Options(element_timeout=0.8, hang_warning=0.3)
    assert len(list(dataset.ignore_errors().with_options(options).iterator(0))) == 299
    assert re.search(r"index 250 for .* here:\n +File .*test_worker_faults", caplog.text)
    assert "threading.py" not in warnings_of_calls(caplog)


def sleep_on():
    time.sleep(600)


def backtrack():
    re.match("(a+)+$", "a" * 64 + "b")


def hold_the_interpreter():
    libc = ctypes.PyDLL(None)
    mutex = ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)


@pytest.mark.parametrize("hang", [sleep_on, backtrack, hold_the_interpreter])
def test_a_hang_past_the_timeout_fails_its_element(daemon, caplog, hang):
    dataset = EIGHT.map(lambda n: hang() if n == 5 else n, name="parse")
    with dataset.with_options(fl.Options(element_timeout=0.6, hang_warning=0.3)).iterator(0) as iterator:
        assert [next(iterator) for _ in range(5)] == [0, 1, 2, 3, 4]
        with pytest.raises(fl.ElementError, match=rf"(?s)'parse'.*index 5.*=0.6.*{hang.__name__}") as caught:
            next(iterator)
        assert list(iterator) == [6, 7]
    assert ("has been running on" in str(caught.value)) == (hang is not hold_the_interpreter)
    assert "timed out, past element_timeout=0.6. Its task will run again." in caplog.text
    for noise in ("with_options", "feedline_server", "feedline_protocol", "element_timeout=seconds"):
        assert noise not in f"{caught.value}{warnings_of_calls(caplog)}"


class SlowToLoad:
    def __reduce__(self):
        return time.sleep, (1.5,)


def test_a_slow_batch_and_a_slow_load_are_not_timed_out(daemon, caplog):
    slow = SlowToLoad()
    dataset = Dataset.range(30).map(lambda n: slow or time.sleep(0.05) or n).batch(30)
    assert plain(dataset.with_options(fl.Options(element_timeout=0.8)).iterator(0)) == [list(range(30))]
    assert not caplog.text


def test_a_slow_import_inside_a_call_is_not_timed_out(daemon, tmp_path, caplog):
    (tmp_path / "sluggish.py").write_text("import time\ntime.sleep(1.5)\nANSWER = 42")

    def answer(_):
        sys.path.append(str(tmp_path))
        return __import__("sluggish").ANSWER

    assert Dataset.range(1).map(answer).with_options(fl.Options(element_timeout=0.8)).peek() == [42]
    assert not caplog.text


def keep(megabytes):
    kept = vars(sys).setdefault("kept_by_a_test", [])
    kept.append(mmap.mmap(-1, megabytes << 20, mmap.MAP_PRIVATE | mmap.MAP_POPULATE))


def test_a_leak_replaces_its_worker_but_a_model_does_not(start_daemon, caplog):
    daemon = start_daemon(workers=1, memory=64 << 20)

    def with_model(n):
        if n == 30:
            keep(160)
        time.sleep(0.005)
        return os.getpid()

    assert set(Dataset.range(80).map(with_model).iterator(0)) == daemon.worker_pids()
    assert not caplog.text
    rows = plain(Dataset.range(90).map(lambda n: keep(4) or time.sleep(0.01) or (n, os.getpid())).iterator(0))
    assert [n for n, _ in rows] == list(range(90))
    assert f"Worker {rows[0][1]} has grown" in caplog.text
    assert rows[-1][1] != rows[0][1]


def test_a_leaking_worker_with_an_endless_cursor_is_replaced_too(start_daemon):
    start_daemon(workers=1, memory=64 << 20)
    endless = Dataset.from_generator(lambda: iter(range(1 << 60)))
    with endless.map(lambda n: keep(8) or time.sleep(0.005) or (n, os.getpid())).iterator(0) as iterator:
        rows = [next(iterator) for _ in range(120)]
    assert [n for n, _ in rows] == list(range(120))
    assert rows[-1][1] != rows[0][1]


def test_workers_that_cannot_start_say_why_and_are_not_restarted(start_daemon, tmp_path):
    daemon = start_daemon()
    starts = tmp_path / "starts"
    (tmp_path / "zmq.py").write_text(f"open({str(starts)!r}, 'a').write('x')\nraise ImportError('broken')")
    options = fl.Options(worker_env={"PYTHONPATH": str(tmp_path)})
    with pytest.raises(fl.DaemonError, match=r"(?s)as it started.*ImportError: broken"):
        EIGHT.with_options(options).peek()
    wait_until(lambda: not daemon.worker_pids())
    assert len(starts.read_text()) <= 2


def test_the_variable_that_cannot_travel_is_named(daemon):
    guard, settings = threading.Lock(), {"reader": Records(threading.Lock())}
    for dataset, path in [
        (EIGHT.map(lambda _: guard), "guard"),
        (EIGHT.filter(lambda _: settings), "settings['reader'].read"),
        (EIGHT.map(partial(lambda _, lock: lock, lock=guard)), "lock"),
        (Dataset.from_sequence(Records(guard)), "Records.read"),
    ]:
        with pytest.raises(fl.PipelineError, match=rf"holds `{re.escape(path)}`.*from_factory"):
            iter(dataset)


class Brittle:
    def __init__(self, text):
        self.text = text

    def __reduce__(self):
        return int, (self.text,)


class TwoPartError(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def test_a_capture_that_cannot_be_unpickled_is_an_error(daemon):
    brittle = Brittle("no number")
    with pytest.raises(fl.PipelineError, match=r"map\(<lambda>\).*no number.*from_factory"):
        EIGHT.map(lambda _: brittle).peek()


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        (lambda: None, threading.Lock, r"map\(<lambda>\).*index 5.*lock"),
        (lambda: None, lambda: TwoPartError(1, 2), r"index 5.*'TwoPartError'.*not unpickled"),
        (lambda: Brittle("1"), lambda: Brittle("no number"), "no number"),
    ],
)
def test_a_result_that_cannot_travel_fails_only_its_element(daemon, good, bad, message):
    dataset = EIGHT.map(lambda n: (n, bad() if n == 5 else good(), n)).prefetch(2)
    with dataset.iterator(0) as iterator:
        assert [next(iterator)[0] for _ in range(5)] == [0, 1, 2, 3, 4]
        with pytest.raises(fl.ElementError, match=f"{message}.*from_factory"):
            next(iterator)
        assert [row[::2] for row in iterator] == [(6, 6), (7, 7)]


def test_an_exception_that_cannot_be_unpickled_keeps_its_text(daemon):
    def fail(_):
        raise TwoPartError("this", "that")

    with pytest.raises(fl.ElementError, match=r"index 0.*TwoPartError: this and that"):
        EIGHT.map(fail).peek()


def test_a_trainer_that_has_used_opencv_torch_and_threads_does_not_hang(start_daemon):
    pytest.importorskip("cv2")
    pytest.importorskip("torch")
    start_daemon(workers=1)
    script = """
        import threading, cv2, torch
        def work(n):
            blurred = cv2.GaussianBlur(np.full((512, 512), n, np.float32), (5, 5), 0)
            return round(float((torch.from_numpy(blurred) @ torch.ones(512, 512)).mean()) / 512)
        cv2.setNumThreads(4), torch.set_num_threads(4), work(1)
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        print(*fl.Dataset.range(4).map(work).iterator(0))
    """
    assert run_trainer(script) == "0 1 2 3\n"
