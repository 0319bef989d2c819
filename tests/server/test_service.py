"""The daemon and its workers, as processes."""

import os
import signal
import socket
import struct
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import feedline as fl
from feedline import Dataset
from feedline_protocol import codec
from feedline_protocol.messages import Hello
from support.compare import plain
from support.service import is_gone, run_trainer, start_trainer, wait_until

ENDLESS = """
    iterator = iter(fl.Dataset.range(10**9).map(lambda n: np.full(100_000, n)).batch(4))
    kept = next(iterator)
    print("started")
"""


@pytest.mark.parametrize("calls", [None, 1])
def test_a_killed_worker_is_replaced_and_its_task_run_again(start_daemon, gate, calls):
    daemon = start_daemon()
    iterator = iter(Dataset.range(100).map(gate.pause_at(50), calls).batch(4))
    received = [next(iterator)]  # later batches may share a task with the element that is held
    reader = threading.Thread(target=lambda: received.extend(iterator))
    reader.start()
    victim = gate.wait_for_holder()
    os.kill(victim, signal.SIGKILL)
    gate.wait_for_holder(besides=[victim])
    gate.open()
    reader.join()
    assert np.concatenate(received).tolist() == list(range(100))
    assert len(daemon.worker_pids() - {victim}) == 2


def test_workers_stay_warm_and_build_a_factory_once(start_daemon):
    daemon = start_daemon()
    before = daemon.worker_pids()
    dataset = Dataset.from_factory(lambda: [(os.getpid(), time.monotonic_ns())] * 500)
    made = {element for _ in range(3) for element in dataset}
    assert {pid for pid, _ in made} <= before == daemon.worker_pids()
    assert len(made) <= 2


def test_one_call_at_a_time_sees_every_input_in_order(daemon):
    seen = []

    def remember(n):
        seen.append(n)
        return len(seen), os.getpid()

    counts, pids = zip(
        *Dataset.range(500).map(abs).map(remember, num_parallel_calls=1).repeat(2), strict=True
    )
    assert counts == tuple(range(1, 1001))
    assert len(set(pids)) == 1


def test_a_number_limits_the_calls_at_once(start_daemon, gate):
    daemon = start_daemon(workers=4)
    wait_until(lambda: all(worker["state"] == "idle" for worker in daemon.status()["workers"]))
    iterator = iter(Dataset.range(8).map(gate.pause_at(*range(8)), num_parallel_calls=2))
    wait_until(lambda: len(gate.holders()) == 2)
    assert [worker["state"] for worker in daemon.status()["workers"]].count("busy") == 2
    gate.open()
    assert list(iterator) == list(range(8))


def test_autotune_gives_threads_only_to_functions_that_wait(daemon):
    def threads(fn, calls):
        return set(Dataset.range(200).map(lambda _: fn() or (os.getpid(), threading.get_ident()), calls))

    assert len(threads(lambda: time.sleep(0.003), fl.AUTOTUNE)) > 4
    assert len(threads(lambda: time.sleep(0.001), None)) <= 2


def test_an_unordered_map_delivers_finished_work_first(daemon, gate):
    iterator = iter(Dataset.range(50).map(gate.pause_at(0), deterministic=False))
    early = [next(iterator) for _ in range(49)]
    gate.open()
    assert (sorted(early), list(iterator)) == (list(range(1, 50)), [0])


def test_a_stopped_trainer_holds_up_no_other_and_a_dead_one_is_freed(start_daemon):
    daemon = start_daemon(memory=64 << 20)
    with start_trainer(ENDLESS + "    input()") as trainer:
        assert trainer.stdout.readline() == "started\n"
        trainer.send_signal(signal.SIGSTOP)
        assert plain(Dataset.range(1000).batch(500).map(np.sum)) == [124750, 374750]
        assert daemon.status()["memory"]["used"] > 0
        trainer.kill()
    wait_until(lambda: not daemon.status()["jobs"] and daemon.status()["memory"]["used"] == 0)


def test_an_abandoned_iterator_ends_its_job_and_its_stuck_task(start_daemon, gate):
    daemon = start_daemon(workers=1)
    iterator = iter(Dataset.range(5).map(gate.pause_at(0)))
    gate.wait_for_holder()
    del iterator
    assert daemon.status()["jobs"] == []
    assert list(Dataset.range(2)) == [0, 1]


def test_ctrl_c_ends_a_waiting_trainer_and_no_worker(start_daemon):
    daemon = start_daemon()
    script = """
        import threading
        next(iter(fl.Dataset.range(1).map(lambda _: print("waiting") or threading.Event().wait())))
    """
    with start_trainer(script, start_new_session=True) as trainer:
        assert trainer.stdout.readline() == "waiting\n"
        os.killpg(trainer.pid, signal.SIGINT)
        assert trainer.communicate()[1].endswith("KeyboardInterrupt\n")
    assert list(Dataset.range(2)) == [0, 1]
    assert not is_gone(daemon.pid)


def test_a_killed_daemon_is_an_error_and_takes_its_workers_along(start_daemon):
    daemon = start_daemon()
    iterator = iter(
        Dataset.range(10**9).map(lambda n: np.full(100_000, n)).batch(4).with_options(fl.Options(reconnect=0))
    )
    kept, workers = next(iterator), daemon.worker_pids()
    os.kill(daemon.pid, signal.SIGKILL)
    with pytest.raises(fl.DaemonError, match="lost the daemon"):
        for _ in iterator:
            pass
    iterator.close()
    assert kept[:, -1].tolist() == [0, 1, 2, 3]
    wait_until(lambda: all(map(is_gone, workers)))


def test_one_daemon_starts_by_itself_for_all_ranks_and_ends_after_them(monkeypatch):
    monkeypatch.delenv("FEEDLINE_ADDRESS")
    script = """
        assert list(fl.Dataset.range(3).map(lambda n: n * 2)) == [0, 2, 4]
        status = fl.connect().status()
        print(status["pid"], *(worker["pid"] for worker in status["workers"]))
        input()
    """
    trainers = [start_trainer(script, env=os.environ | {"RANK": str(rank)}) for rank in range(3)]
    (pids,) = {trainer.stdout.readline() for trainer in trainers}
    for trainer in trainers:
        assert trainer.communicate("\n") == ("", "")
    wait_until(lambda: all(is_gone(int(pid)) for pid in pids.split()))


def test_workers_run_in_the_trainers_environment_without_gpus(start_daemon, tmp_path):
    start_daemon()
    script = """
        import transforms
        dataset = fl.Dataset.range(1).map(transforms.describe)
        print(*dataset, *dataset.with_options(fl.Options(worker_env={"CUDA_VISIBLE_DEVICES": "1"})))
    """
    module = "import os\ndef describe(_): return '{}', os.environ['MARK'], os.environ['CUDA_VISIBLE_DEVICES']"
    for project, version in [("a", "first"), ("b", "other"), ("a", "edited")]:
        (tmp_path / project).mkdir(exist_ok=True)
        (tmp_path / project / "transforms.py").write_text(module.format(version))
        out = run_trainer(script, cwd=tmp_path / project, env=os.environ | {"MARK": project})
        assert out == f"{(version, project, '')} {(version, project, '1')}\n"


def test_a_module_that_only_workers_import_is_never_stale(start_daemon, tmp_path):
    start_daemon()
    for version in (1, 22):
        (tmp_path / "late.py").write_text(f"VERSION = {version}")
        script = "print(*set(fl.Dataset.range(50).map(lambda _: __import__('late').VERSION)))"
        assert run_trainer(script, cwd=tmp_path) == f"{version}\n"


def test_what_functions_print_reaches_the_trainer(daemon, capsys):
    list(Dataset.range(1).map(lambda n: print("größe", n) or os.write(2, b"from C\n")))
    assert capsys.readouterr() == ("größe 0\n", "from C\n")


def test_a_published_pipeline_is_read_and_chained_by_others(daemon):
    dataset = Dataset.from_tensor_slices(np.arange(100_000)).map(lambda n: n + 1)
    dataset.class_names = ["cat"]
    fl.connect().publish("numbers", dataset)
    del dataset
    script = "ds = fl.connect().dataset('numbers').take(3).batch(3); print(ds.class_names, *ds)"
    assert run_trainer(script) == "['cat'] [1 2 3]\n"
    with pytest.raises(fl.PipelineError, match=r"no pipeline named 'number'.*'numbers'"):
        fl.connect().dataset("number")


def test_another_protocol_version_is_refused_clearly(daemon):
    framed = bytearray(codec.frame(Hello(1), 1))
    framed[8:10] = struct.pack("<H", 999)
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(daemon.address)
        link.sendall(framed)
        reply, _ = codec.take_frame(bytearray(link.recv(4096)))
    assert "speaks protocol version 999, and this side version 5" in reply.text
    assert daemon.status()["pid"] == daemon.pid


def test_stats_name_the_slow_operator(daemon):
    iterator = iter(Dataset.range(20).map(abs).map(lambda _: time.sleep(0.01), name="slow").batch(2))
    assert len(list(iterator)) == 10
    stats = iterator.stats()
    assert (stats["bottleneck"], stats["elements"], stats["skipped"]) == ("slow", 10, [])


def test_a_scripts_memoised_functions_travel_and_its_classes_come_home_unchanged(daemon):
    script = """
        import functools

        @functools.cache
        def factorial(n):
            return n * factorial(n - 1) if n else 1

        class Sample:
            def __init__(self, n):
                self.n = n

            @functools.cached_property
            def scaled(self):
                return self.n * SCALE

        SCALE = 1
        samples = list(fl.Dataset.range(4).map(factorial).map(Sample))
        SCALE = 10
        print(*(sample.scaled for sample in samples))
    """
    assert run_trainer(script) == "10 10 20 60\n"


def test_a_spawned_trainers_script_needs_no_import(daemon, tmp_path):
    script = tmp_path / "spawning.py"
    script.write_text(
        "import multiprocessing, feedline as fl\n"
        "def double(x): return 2 * x\n"
        "def train(): print(*fl.Dataset.range(3).map(double).cache().filter(bool).distribute(0, 1))\n"
        "if __name__ == '__main__':\n"
        "    child = multiprocessing.get_context('spawn').Process(target=train)\n"
        "    child.start()\n"
        "    child.join()\n"
    )
    assert subprocess.check_output([sys.executable, script], text=True, timeout=60) == "2 4\n"
