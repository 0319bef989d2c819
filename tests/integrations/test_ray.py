"""Ray as the executor. Ray and the daemon have only loopback; the tests reach them by the daemon's socket file."""

import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import feedline as fl
from conformance.run import check, load_cases
from feedline import Dataset
from support.compare import in_debug_mode, on_daemon, outcomes
from support.service import is_gone, start_trainer, stop_daemon_at, wait_until

LOOPBACK_ONLY = str(Path(__file__).parents[2] / "benchmarks" / "loopback-only")


class Host:
    def __init__(self, process):
        self._process = process
        self.about = json.loads(next(line for line in process.stdout if line.startswith("{")))

    def lose_node(self):
        print(file=self._process.stdin, flush=True)
        assert "removed\n" in self._process.stdout


@contextmanager
def hosting(*cpus):
    folder = tempfile.mkdtemp(prefix="feedline-")
    address = os.path.join(folder, "daemon.sock")
    command = [LOOPBACK_ONLY, sys.executable, str(Path(__file__).with_name("ray_host.py")), address]
    with (
        subprocess.Popen(
            [*command, *map(str, cpus)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"RAY_TMPDIR": folder},
        ) as process,
        pytest.MonkeyPatch.context() as patch,
    ):
        host = Host(process)
        for name, value in {**host.about["settings"], "FEEDLINE_ADDRESS": address}.items():
            patch.setenv(name, value)
        try:
            yield host
        finally:
            stop_daemon_at(address)
    log = Path(address + ".log").read_text()
    shutil.rmtree(folder)
    assert "Traceback" not in log, log


@pytest.fixture(scope="module")
def host(private_folders):
    with hosting(2) as host:
        yield host


def status():
    return fl.connect().status()


def wide(n):
    """Large enough for Ray to keep its segment on the node that made it."""
    return np.full(1 << 15, n)


def place(_):
    ray = sys.modules.get("ray")
    return str(ray and ray.is_initialized() and ray.get_runtime_context().get_actor_id())


def staged(count=60):
    return Dataset.range(count).map(wide).filter(lambda x: x[0] % 3).shuffle(16, seed=1)


@pytest.mark.parametrize("case", load_cases(), ids=lambda case: case["id"])
@pytest.mark.filterwarnings("ignore:batch's `deterministic`")
def test_gives_what_tf_data_gives(case, host):
    check(case, fl)


PIPELINES = {
    "filter and shuffle": lambda: staged().batch(7),
    "cache": lambda: staged().cache().repeat(2).batch(5),
    "scan": lambda: staged().scan(0, lambda total, x: (total + x[0], x + total)),
    "random": lambda: staged().random_map(lambda x, rng: x + rng.random(), seed=2).batch(4),
    "interleave": lambda: Dataset.range(9).interleave(lambda n: Dataset.range(n * 50), 3).batch(64),
    "buckets": lambda: Dataset.range(99).map(np.arange).bucket_by_sequence_length(len, [20, 50], [8, 4, 2]),
    "large input": lambda: Dataset.from_tensor_slices(np.arange(1 << 20).reshape(64, -1)).batch(9),
    "errors": lambda: staged().map(lambda x: 1 // int(x[0] % 5)),
    "distribute": lambda: staged().batch(4).distribute(rank=1, world_size=2),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_stages_give_what_debug_mode_gives(name, host):
    dataset = PIPELINES[name]()
    for epoch in range(2):
        assert on_daemon(dataset, epoch) == in_debug_mode(dataset, epoch)


def test_rows_lie_in_the_object_store_until_they_are_not_needed(host):
    with staged().prefetch(1).iterator(0) as iterator:  # or read-ahead could finish the epoch
        next(iterator)
        now = status()
        assert sum(pool["rows"] for pool in now["ray"]) > 0
        assert now["memory"]["rows"] == now["memory"]["spilled"] == 0
    wait_until(lambda: not any(pool["rows"] for pool in status()["ray"]))


def test_a_cache_is_not_shared_between_executors(host):
    places = Dataset.range(4).map(place).cache()
    assert all(len(actor) == 32 for actor in places.iterator(0))
    assert set(places.with_options(fl.Options(executor="local")).iterator(0)) == {"None"}


def test_actors_get_worker_env_but_not_the_trainers_secrets(host, monkeypatch):
    for name, value in {"SOME_TOKEN": "secret", "LC_TIME": "C"}.items():
        monkeypatch.setenv(name, value)
    seen = Dataset.range(1).map(lambda _: list(map(os.environ.get, ("SOME_TOKEN", "LC_TIME", "GIVEN"))))
    assert list(seen.with_options(fl.Options(worker_env={"GIVEN": "1"}))) == [[None, "C", "1"]]


def test_prints_and_tracebacks_reach_the_trainer(host, capsys):
    def speak(n):
        print("saw", n)
        return 1 // int(n)

    with pytest.raises(fl.ElementError, match=r"(?s)in speak.*ZeroDivisionError"):
        list(Dataset.range(1).map(speak).iterator(0))
    assert "saw 0\n" in capsys.readouterr().out


@pytest.mark.parametrize("victim", ["actor", "driver"])
def test_a_kill_changes_nothing(victim, host, gate):
    pause = gate.pause_at(13)
    # The gate is after a stage, so rows are stored and in use when the kill comes.
    dataset = staged(20).batch(20).map(lambda batch: batch + pause(13)).concatenate(staged().batch(20))
    with dataset.iterator(0) as iterator:
        actor = gate.wait_for_holder()
        # Earlier tests had other environments, whose pools each have a driver too.
        victims = [actor] if victim == "actor" else [pool["driver"] for pool in status()["ray"]]
        for pid in victims:
            os.kill(pid, signal.SIGKILL)
        wait_until(lambda: all(map(is_gone, victims)))
        gate.open()
        seen = outcomes(iterator)
    wait_until(lambda: is_gone(actor))
    assert seen == in_debug_mode(dataset)


def test_an_element_that_crashes_actors_is_named(host):
    def crash(n):
        return ctypes.string_at(0) if n == 2 else int(n)

    with Dataset.range(4).map(crash).iterator(0) as iterator:
        assert [next(iterator), next(iterator)] == [0, 1]
        with pytest.raises(fl.ElementError, match=r"(?s)SIGSEGV.*in crash"):
            next(iterator)
        assert list(iterator) == [3]


def test_a_call_times_out(host):
    slow = Dataset.range(1).map(lambda n: time.sleep(60)).with_options(fl.Options(element_timeout=0.5))
    with pytest.raises(fl.ElementError, match="element_timeout"):
        list(slow.iterator(0))


def test_a_module_that_a_node_lacks_is_a_clear_error(host):
    class Elsewhere:
        def __call__(self, n):
            return n

        def __reduce__(self):
            return __import__, ("only_on_the_trainer",)

    with pytest.raises(fl.PipelineError, match="each node needs your modules"):
        list(Dataset.range(1).map(Elsewhere()).iterator(0))


@pytest.mark.parametrize(("given", "advice"), [("local", "HOST:PORT"), ("127.0.0.1:1", "starts none")])
def test_an_address_with_no_ray_is_a_clear_error(given, advice, host, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", given)
    with pytest.raises(fl.DaemonError, match=f"(?s)cannot use the Ray at {given}.*{advice}"):
        list(Dataset.range(1).with_options(fl.Options(executor="ray")))


def test_the_trainers_own_ray_is_used_and_none_is_started(address, tmp_path):
    (tmp_path / "sent.txt").write_text("sent")
    script = f"""
        import ray
        from feedline.session.addresses import start_daemon
        start_daemon({address!r}, workers=1)
        def look(_):
            arrived = any(os.path.exists(f"{{entry}}/sent.txt") for entry in sys.path)
            return os.environ["MARK"], os.environ["TZ"], arrived
        dataset = fl.Dataset.range(1).map(look)
        dataset = dataset.with_options(fl.Options(executor="ray", worker_env={{"MARK": "set"}}))
        try:
            list(dataset)
        except fl.PipelineError as error:
            print("starts none" in str(error), ray.is_initialized())
        os.environ["TZ"] = "UTC"
        sent = {{"working_dir": {str(tmp_path)!r}, "env_vars": {{"MARK": "overridden", "TZ": "GMT"}}}}
        ray.init("local", num_cpus=2, include_dashboard=False, runtime_env=sent)
        print(*next(iter(dataset)), len(fl.connect().status()["ray"]))
    """
    with tempfile.TemporaryDirectory(prefix="feedline-") as folder:
        variables = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
        variables |= {"FEEDLINE_ADDRESS": address, "RAY_TMPDIR": folder}
        with start_trainer(script, [LOOPBACK_ONLY], env=variables) as trainer:
            out, err = trainer.communicate(timeout=100)
    assert out.splitlines() == ["True False", "set GMT True 1"], err


def test_a_lost_node_changes_nothing(private_folders, caplog):
    cached = Dataset.range(120).map(wide).cache()
    dataset = cached.filter(lambda x: x[0] % 7).shuffle(50, seed=3).batch(2).prefetch(1)
    expected = [in_debug_mode(dataset, epoch) for epoch in range(2)]
    # The head has no CPU, and the first actors go to the largest node, which is the one that is lost.
    with hosting(0, 1, 2) as host:
        # All three must be ready, or the first to start could make every row on the node that stays.
        assert list(Dataset.range(1).iterator(0)) == [0]
        wait_until(lambda: [worker["state"] for worker in status()["workers"]] == ["idle"] * 3, 60)
        with dataset.iterator(0) as iterator:
            seen = outcomes(iterator, 5)
            host.lose_node()
            seen += outcomes(iterator)
        assert all(type(worker["pid"]) is int for worker in status()["workers"])  # while Ray replaces two
        assert [seen, on_daemon(dataset, 1)] == expected
        assert "Rows between stages were lost" in caplog.text
