"""Daemons that are killed, restarted, or short of memory, descriptors or disk."""

import importlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from itertools import islice

import numpy as np
import psutil
import pytest

import feedline as fl
from feedline import Dataset
from feedline.session import addresses
from feedline_engine.process import machine
from feedline_server import settings
from support.service import is_gone, run_trainer, start_trainer, stop_daemon_at, wait_until

IMPATIENT = fl.Options(reconnect=0)
MIB = 1 << 20


def end_daemon(address, number=signal.SIGKILL):
    status = fl.connect(address).status()
    os.kill(status["pid"], number)
    wait_until(lambda: all(is_gone(entry["pid"]) for entry in [status, *status["workers"]]))
    with suppress(psutil.NoSuchProcess):  # it may be reaped at any moment
        wait_until(lambda: psutil.Process(status["pid"]).num_threads() < 2)


@contextmanager
def restarting(address, caplog, number=signal.SIGKILL):
    """End the daemon, and start another only once a reader is waiting for it."""
    end_daemon(address, number)
    caplog.clear()

    def start():
        wait_until(lambda: "Waiting up to" in caplog.text)
        addresses.start_daemon(address, workers=1)

    starter = threading.Thread(target=start)
    starter.start()
    try:
        yield
    finally:
        starter.join()
    assert "Waiting up to" in caplog.text


def numbers(batches):
    return [batch[:, -1].tolist() for batch in batches]


def in_debug_mode(dataset, epoch=0):
    fl.enable_debug_mode()
    try:
        return numbers(dataset.iterator(epoch))
    finally:
        fl.enable_debug_mode(False)


def shuffled():
    kept = Dataset.range(300).filter(lambda n: n % 3).shuffle(20, seed=1)
    return kept.map(lambda n: np.full(5000, n)).batch(4)


@pytest.fixture
def named(address, monkeypatch):
    addresses.start_daemon(address, workers=1)
    monkeypatch.setenv("FEEDLINE_ADDRESS", address)
    return address


@pytest.fixture
def unnamed(address, monkeypatch):
    monkeypatch.delenv("FEEDLINE_ADDRESS")
    monkeypatch.setenv("XDG_RUNTIME_DIR", os.path.dirname(address))
    yield
    stop_daemon_at(addresses.user_address())
    stop_daemon_at(addresses.automatic_address())


def test_a_state_outlives_its_daemon_and_a_new_one_needs_no_clean_up(named):
    dataset = shuffled().prefetch(2).with_options(IMPATIENT)
    iterator = dataset.iterator(0)
    kept = list(islice(iterator, 5))
    end_daemon(named)
    with pytest.raises(fl.DaemonError, match="lost the daemon"):
        kept.extend(iterator)
    state = json.loads(json.dumps(iterator.state_dict()))
    addresses.start_daemon(named, workers=1)
    # The first iterator is still open, and its socket now reaches the new daemon.
    assert numbers([*kept, *dataset.iterator(state=state)]) == in_debug_mode(dataset)


def test_iterators_go_on_through_a_restart_within_and_between_epochs(named, caplog):
    fl.connect().publish("numbers", shuffled())
    sources = [shuffled(), shuffled().share("one"), shuffled().share("one"), fl.connect().dataset("numbers")]
    sources.append(shuffled().distribute(1, 2))
    datasets = [source.prefetch(2) for source in sources]
    iterators = [iter(dataset) for dataset in datasets]
    kept = [list(islice(iterator, 5)) for iterator in iterators]
    with restarting(named, caplog, signal.SIGTERM):
        for batches, iterator in zip(kept, iterators, strict=True):
            batches += islice(iterator, 10)
    states = [iterator.state_dict() for iterator in iterators]
    for dataset, batches, iterator, state in zip(datasets, kept, iterators, states, strict=True):
        expected = in_debug_mode(dataset)
        assert numbers([*batches, *iterator]) == expected
        assert numbers(dataset.iterator(state=state)) == expected[15:]
    with restarting(named, caplog):
        second_epochs = [numbers(dataset) for dataset in datasets]
    assert second_epochs == [in_debug_mode(dataset, 1) for dataset in datasets]


def test_a_users_daemon_is_waited_for_and_none_starts_in_its_place(unnamed, caplog):
    addresses.start_daemon(addresses.user_address(), workers=1)
    dataset = shuffled().prefetch(2)
    iterator = dataset.iterator(0)
    first = next(iterator)
    with restarting(addresses.user_address(), caplog):
        assert numbers([first, *iterator]) == in_debug_mode(dataset)
    assert not os.path.exists(addresses.automatic_address() + ".lock")


def test_a_daemon_that_started_by_itself_starts_again_unseen(unnamed, caplog):
    fl.connect().publish("numbers", shuffled().prefetch(2))
    datasets = [shuffled().prefetch(2), fl.connect().dataset("numbers")]
    iterators = [dataset.iterator(0) for dataset in reversed(datasets)]
    firsts = list(map(next, iterators))
    end_daemon(addresses.automatic_address())
    for first, iterator in zip(firsts, iterators, strict=True):
        assert numbers([first, *iterator]) == in_debug_mode(datasets[0])
    assert not caplog.text


def test_an_epoch_keeps_what_it_saw_at_its_start_through_a_restart(unnamed, tmp_path, monkeypatch):
    (tmp_path / "restart_settings.py").write_text("SIZE = 1")
    monkeypatch.syspath_prepend(tmp_path)
    settings = importlib.import_module("restart_settings")
    monkeypatch.setenv("STAGE", "1")
    small, large, rows = [1], np.ones(MIB, np.uint8), np.ones((20, MIB // 8))
    began_in, numbers = os.getcwd(), Dataset.range(20)
    datasets = [
        numbers.map(lambda _: small[0]),
        numbers.map(lambda _: large[0]),
        numbers.map(lambda _: settings.SIZE),
        numbers.map(lambda _: int(os.environ["STAGE"])),
        numbers.map(lambda _: int(os.getcwd() == began_in)),
        Dataset.from_factory(lambda: small * 20),
        Dataset.from_tensor_slices(rows).map(lambda row: row[0]),
    ]
    iterators = [dataset.prefetch(1).iterator(0) for dataset in datasets]
    firsts = list(map(next, iterators))
    small[0] = large[0] = rows[:] = settings.SIZE = 2
    monkeypatch.setenv("STAGE", "2")
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        end_daemon(addresses.automatic_address())
        firsts += [element for iterator in iterators for element in islice(iterator, 5)]
    assert firsts == [1] * 77
    assert [list(iterator) for iterator in iterators] == [[1] * 9] * 7
    assert [dataset.peek() for dataset in datasets[:5]] == [[2], [2], [2], [2], [0]]


def end_workers(address):
    workers = [worker["pid"] for worker in fl.connect(address).status()["workers"]]
    for pid in workers:
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: all(map(is_gone, workers)))


@pytest.mark.parametrize("end", [end_workers, end_daemon])
def test_workers_that_start_after_an_edit_run_the_trainers_code(unnamed, tmp_path, monkeypatch, end):
    name = f"edited_before_{end.__name__}"
    (file := tmp_path / f"{name}.py").write_text("def label(_): return 'old'")
    (tmp_path / "p.yaml").write_text(f"pipeline: [range: 20, map: '{name}:label', prefetch: 1]")
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module(name)
    datasets = [Dataset.range(20).map(module.label).prefetch(1), fl.from_yaml(tmp_path / "p.yaml")]
    iterators = [dataset.iterator(0) for dataset in datasets]
    assert list(map(next, iterators)) == ["old", "old"]
    file.write_text("def label(_): return 'newer'")
    end(addresses.automatic_address())
    assert list(map(list, iterators)) == [["old"] * 19] * 2
    assert list(map(list, datasets)) == [["old"] * 20] * 2
    assert Dataset.range(1).map(importlib.reload(module).label).peek() == ["newer"]
    assert fl.from_yaml(tmp_path / "p.yaml").peek() == ["newer"]


def test_an_epoch_keeps_what_it_saw_at_its_start_through_a_skip(daemon):
    scale = 1
    iterator = iter(Dataset.range(100).map(lambda _: scale).prefetch(1))
    scale = 2
    assert iterator.skip(50) == 50
    assert list(iterator) == [1] * 50


def test_an_address_at_which_no_daemon_was_seen_fails_at_once(address, monkeypatch, caplog):
    monkeypatch.setenv("FEEDLINE_ADDRESS", address)
    with pytest.raises(fl.DaemonError, match=r"^no daemon answers at"):
        iter(shuffled())
    assert not caplog.text


def test_waiting_ends_with_the_time_or_a_close_and_needs_a_state(named, caplog):
    endless = Dataset.range(10**9).map(abs).prefetch(1)
    brief = endless.with_options(fl.Options(reconnect=0.2))
    timed, closed = brief.iterator(0), endless.iterator(0)
    unordered = endless.map(abs, 2, deterministic=False).prefetch(1).iterator(0)
    end_daemon(named)
    for read in (lambda: list(timed), lambda: iter(brief)):
        with pytest.raises(fl.DaemonError, match=r"no daemon came back within reconnect=0\.2 s"):
            read()
    assert timed.state_dict()["epoch"] == 0
    with pytest.raises(fl.DaemonError, match=r"lost the daemon.*deterministic=False.*Start the epoch again"):
        list(unordered)
    caplog.clear()
    closer = threading.Thread(target=lambda: wait_until(lambda: "Waiting" in caplog.text) and closed.close())
    closer.start()
    assert list(closed) in ([], [0])
    closer.join()


def test_a_second_serve_is_refused_and_sigterm_is_a_clean_stop(address, gate, monkeypatch):
    monkeypatch.setenv("FEEDLINE_ADDRESS", address)
    command = [sys.executable, "-m", "feedline_server.cli", "serve", "--workers", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as first:
        try:
            assert "Serving" in first.stdout.readline()
            iterator = Dataset.range(3).map(gate.pause_at(0)).with_options(IMPATIENT).iterator(0)
            busy = gate.wait_for_holder()
            second = subprocess.run(command, capture_output=True, text=True, timeout=60)
            assert second.returncode and "already running" in second.stderr
            assert fl.connect().status()["pid"] == first.pid
        finally:
            first.terminate()
        assert "Traceback" not in first.stdout.read()
    assert first.returncode == 0 and is_gone(busy)
    assert os.listdir(os.path.dirname(address)) == ["daemon.sock.lock"]
    with pytest.raises(fl.DaemonError, match="lost the daemon"):
        next(iterator)


def test_eight_processes_that_start_at_once_get_one_daemon(unnamed):
    script = """
        import multiprocessing
        context = multiprocessing.get_context("fork")
        together = context.Barrier(8, timeout=50)

        def read():
            together.wait()
            assert list(fl.Dataset.range(3).iterator(0)) == [0, 1, 2]
            os.write(1, b"%d " % fl.connect().status()["pid"])
            together.wait()

        for process in [context.Process(target=read) for _ in range(8)]:
            process.start()
    """
    pids = run_trainer(script).split()
    assert len(pids) == 8 and len(set(pids)) == 1


def test_a_trainers_death_is_seen_though_its_forked_child_lives(named):
    script = """
        iterator = iter(fl.Dataset.range(10**6).map(lambda n: np.full(100_000, n)))
        kept = [next(iterator) for _ in range(3)]
        if os.fork() == 0:
            print("forked")
            input()
            print(*(batch.max() for batch in kept))
            os._exit(0)
        os.wait()
    """
    with start_trainer(script) as trainer:
        assert trainer.stdout.readline() == "forked\n"
        trainer.kill()
        wait_until(lambda: not (status := fl.connect().status())["jobs"] and not status["memory"]["used"])
        assert numbers(shuffled()) == in_debug_mode(shuffled())
        assert trainer.communicate("\n")[0] == "0 1 2\n"


def test_an_element_over_the_budget_gives_both_sizes_and_others_go_on(start_daemon):
    start_daemon(workers=1, memory=4 * MIB)
    other = shuffled().iterator(0)
    first = next(other)
    with pytest.raises(fl.DaemonError, match=r"needs 8,000,\d+ bytes.* budget is 4,194,304"):
        list(Dataset.range(2).map(lambda n: np.zeros(10**6)))
    assert numbers([first, *other]) == in_debug_mode(shuffled())


def test_256_descriptors_are_enough_for_deep_read_ahead_and_kept_batches(address):
    script = """
        import resource
        from feedline.session import addresses
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        addresses.start_daemon(os.environ["FEEDLINE_ADDRESS"], workers=2)
        dataset = fl.Dataset.range(8).map(lambda n: np.full(10_000, n)).prefetch(1)
        files = [open(os.devnull) for _ in range(250 - len(os.listdir("/dev/fd")))]
        try:
            dataset.iterator(0)
        except fl.DaemonError as error:
            print(error)
        files.clear()

        iterators = [dataset.iterator(epoch) for epoch in range(48)]
        kept = list(zip(*iterators, strict=True))
        assert [{batch[-1] for batch in step} for step in kept] == [{n} for n in range(8)]

        dataset = fl.Dataset.range(12).map(lambda n: np.full(140_000, n)).prefetch(32)
        steps = zip(*[dataset.iterator(epoch) for epoch in range(44)], strict=True)
        assert [{batch[-1] for batch in step} for step in steps] == [{n} for n in range(12)]
    """
    assert "all 256 of its file descriptors" in run_trainer(
        script, env=os.environ | {"FEEDLINE_ADDRESS": address}
    )


def test_a_file_size_limit_is_named_and_fails_only_what_is_over_it(address):
    script = """
        import resource
        from feedline.session import addresses
        resource.setrlimit(resource.RLIMIT_FSIZE, (4 << 20, 4 << 20))
        addresses.start_daemon(os.environ["FEEDLINE_ADDRESS"], workers=1)
        small = fl.Dataset.range(9).map(lambda n: np.full(10, n)).filter(np.any)
        large = fl.Dataset.range(1).map(lambda n: np.ones(10**6))
        for dataset in (large, large.filter(np.any)):
            try:
                list(dataset.iterator(0))
            except fl.DaemonError as error:
                print(error)
            assert len(list(small.iterator(0))) == 8
    """
    errors = run_trainer(script, env=os.environ | {"FEEDLINE_ADDRESS": address}).splitlines()
    assert len(errors) == 2
    assert all("a file of 8," in error and "ulimit -f" in error for error in errors)


def test_a_small_dev_shm_is_no_matter_and_a_full_disk_ends_no_cache(address, tmp_path):
    if (
        not shutil.which("unshare")
        or subprocess.run(["unshare", "-m", "true"], capture_output=True).returncode
    ):
        pytest.skip("a private mount namespace needs root")
    script = """
        import subprocess
        from feedline.session import addresses
        disk = os.environ["XDG_CACHE_HOME"]
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "none", "/dev/shm"], check=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "none", disk], check=True)
        addresses.start_daemon(os.environ["FEEDLINE_ADDRESS"], workers=1, memory=48 << 20)
        rows = fl.Dataset.range(48).map(lambda n: np.random.default_rng(n).integers(256, size=1 << 20, dtype="u1"))
        assert [batch.nbytes for batch in rows.batch(24).iterator(0)] == [24 << 20] * 2
        cached = rows.take(12).cache(disk + "/cache")
        for dataset in (cached, cached, rows.cache(), rows.filter(len).shuffle()):
            try:
                print(len(list(dataset.map(len).iterator(0))))
            except fl.FeedlineError as error:
                print(repr(str(error)))
        subprocess.run(["mount", "-o", "remount,size=64m", disk], check=True)
        for epoch in range(2):
            assert np.array_equal(list(cached.iterator(epoch)), list(rows.take(12).iterator(0)))
    """
    environment = os.environ | {"FEEDLINE_ADDRESS": address, "XDG_CACHE_HOME": str(tmp_path)}
    private = ["unshare", "--mount", "--propagation", "private"]
    *filling, spilling = run_trainer(script, prefix=private, env=environment).splitlines()
    assert filling == ["12", "12", "48"]
    assert "more bytes between stages" in spilling and "No space left" in spilling


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step", {"job/memory.max": 256 * MIB, "job/step/memory.max": "max", "job/cpu.max": "5 10"}),
        (
            "4:memory:/job\n1:cpu,cpuacct:/job",
            {
                "memory/job/memory.limit_in_bytes": 256 * MIB,
                "cpu,cpuacct/cpu.cfs_quota_us": -1,
                "cpu,cpuacct/cpu.cfs_period_us": 10,
                "cpu,cpuacct/job/cpu.cfs_quota_us": 5,
                "cpu,cpuacct/job/cpu.cfs_period_us": 10,
            },
        ),
    ],
    ids=["version 2", "version 1"],
)
def test_the_defaults_fit_a_tight_cgroup(tmp_path, monkeypatch, membership, files):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    defaults = settings.Settings("unused")
    assert (defaults.memory_budget(), defaults.worker_count()) == (64 * MIB, 1)
