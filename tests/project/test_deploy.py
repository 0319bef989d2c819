"""The files in deploy/, the readiness notice, and a daemon and a trainer in containers of their own."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

import feedline as fl
from feedline_server.daemon.metrics import StatusCollector
from support.service import is_gone, run_trainer, start_trainer, wait_until

DEPLOY = Path(__file__).parents[2] / "deploy"
FEEDLINE = [sys.executable, "-m", "feedline_server.cli"]


def validate(program, *arguments, **variables):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")
    done = subprocess.run(
        [program, *arguments], cwd=DEPLOY, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_the_systemd_unit(tmp_path):
    command = tmp_path / ".local/share/feedline/venv/bin/feedline"
    command.parent.mkdir(parents=True)
    command.touch(0o755)
    done = validate("systemd-analyze", "--user", "verify", "./feedline.service", HOME=str(tmp_path))
    assert "feedline.service" not in done.stderr  # a wrong setting is only a warning


def test_the_compose_file(tmp_path):
    done = validate("docker-compose", "config", "--format", "json", IMAGES=str(tmp_path))
    services = json.loads(done.stdout)["services"]
    assert sorted(services) == ["daemon", "trainer-1", "trainer-2"]
    for service in services.values():
        assert service["volumes"] == services["daemon"]["volumes"]
        assert Path(service["build"]["context"], service["build"]["dockerfile"]).is_file()
        assert not {"shm_size", "ipc", "pid"} & service.keys()


@pytest.mark.parametrize(
    "command",
    [
        "kubernetes-validate --strict kubernetes.yaml",
        "shellcheck train.sbatch",
        "promtool check rules alerts.yaml",
        "promtool test rules alerts-test.yaml",
    ],
)
def test_validators_accept(command):
    validate(*command.split())


def test_alerts_name_only_metrics_that_exist(daemon):
    served = {
        metric.name + ("_total" if metric.type == "counter" else "")
        for metric in StatusCollector(daemon.status).collect()
    }
    named = set(re.findall(r"feedline_\w+", (DEPLOY / "alerts.yaml").read_text()))
    assert named and named <= served


def test_the_slurm_script_gives_the_trainer_a_daemon_and_removes_it(tmp_path):
    programs = {
        "scontrol": "echo first; echo second",
        "srun": 'shift 3; exec "$@"',
        "feedline": f'exec "{sys.executable}" -m feedline_server.cli "$@"',
        "torchrun": f'cd "{tmp_path}"; printf "%s\\n" "$@" >arguments; feedline status --json >status; exit 7',
    }
    for name, text in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    job = {"JOB_ID": "12", "JOB_NODELIST": "nodes", "JOB_NUM_NODES": "2", "CPUS_PER_TASK": "2"}
    variables = {f"SLURM_{name}": value for name, value in job.items()}
    variables["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    done = subprocess.run(["bash", DEPLOY / "train.sbatch", "train.py", "a b"], env=os.environ | variables)
    assert done.returncode == 7
    assert (tmp_path / "arguments").read_text().splitlines()[-3:] == ["first:20012", "train.py", "a b"]
    status = json.loads((tmp_path / "status").read_text())
    assert not Path(status["address"]).parent.exists()
    wait_until(lambda: is_gone(status["pid"]))


@contextmanager
def serving(address, *arguments, prefix=(), **options):
    command = [*prefix, *FEEDLINE, "serve", "--address", address, "--workers", "1", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as daemon:
        try:
            yield daemon
        finally:
            daemon.kill()


@pytest.fixture
def manager():
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
        link.settimeout(30)
        yield link


def test_readiness_is_noticed_once_the_files_are_published(manager, address, tmp_path, gate, monkeypatch):
    manager.bind(address + ".notify")
    monkeypatch.setenv("NOTIFY_SOCKET", address + ".notify")
    (tmp_path / "slow.py").write_text(
        "import fcntl, os\n"
        "assert 'NOTIFY_SOCKET' not in os.environ\n"
        f"open(f'{gate.folder}/holder-{{os.getpid()}}', 'w')\n"
        f"fcntl.flock(open('{gate.folder}/lock'), fcntl.LOCK_SH)\n"
        "def notice(n): return os.environ.get('NOTIFY_SOCKET')\n"
    )
    (tmp_path / "seen.yaml").write_text("pipeline: [{range: 1}, {map: 'slow:notice'}]")
    with serving(address, tmp_path / "seen.yaml") as daemon:
        gate.wait_for_holder()
        assert fl.connect(address).status()["pipelines"] == []
        manager.setblocking(False)
        with pytest.raises(BlockingIOError):
            manager.recv(64)
        manager.settimeout(30)
        gate.open()
        assert manager.recv(64) == b"READY=1"
        assert fl.connect(address).status()["pipelines"] == ["seen"]
        monkeypatch.setenv("FEEDLINE_ADDRESS", address)
        assert list(fl.Dataset.range(1).map(lambda _: os.environ.get("NOTIFY_SOCKET"))) == [None]
        daemon.terminate()
        assert daemon.wait() == 0


@pytest.mark.skipif(sys.platform != "linux", reason="abstract sockets are Linux's")
def test_a_wrong_file_gives_no_notice_and_an_abstract_socket_does(manager, address, tmp_path, monkeypatch):
    manager.bind("\0" + address)
    monkeypatch.setenv("NOTIFY_SOCKET", "@" + address)
    with serving(address, tmp_path / "absent.yaml") as daemon:
        assert daemon.wait() != 0
    with serving(address) as daemon:
        assert manager.recv(64) == b"READY=1"
        daemon.terminate()
        assert daemon.wait() == 0
    manager.setblocking(False)
    with pytest.raises(BlockingIOError):
        manager.recv(64)


UNSHARE = ["unshare", "--mount", "--pid", "--net", "--ipc", "--fork", "--kill-child", "--mount-proc"]
# Its home, working folder and temporary files are its own, and so is the path of its interpreter.
ENTER = """
mount -t tmpfs -o size=4k none /dev/shm
mount -t tmpfs none "$HOME"
mkdir "$HOME/$0"
cd "$HOME/$0"
ln -s "$(dirname "$(dirname "$1")")" python
python=$PWD/python/bin/$(basename "$1")
shift
exec "$python" "$@"
"""


class Pod:
    """Starts each process as process 1 of its own namespaces. Of what they write, they share the socket's folder."""

    def __init__(self, folder):
        self.address, home = f"{folder}/socket/daemon.sock", f"{folder}/home"
        os.mkdir(home)
        own = dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME", "XDG_RUNTIME_DIR"), home)
        self.variables = os.environ | own | {"FEEDLINE_ADDRESS": self.address}

    def container(self, name):
        return {"prefix": [*UNSHARE, "sh", "-ec", ENTER, name], "env": self.variables}

    def run(self, script):
        return run_trainer(script, **self.container("trainer"))


@contextmanager
def running_pod():
    if os.getuid() or not shutil.which("unshare"):
        pytest.skip("namespaces need root and unshare")
    if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("this system does not allow new namespaces")
    with tempfile.TemporaryDirectory(prefix="feedline-") as folder:
        pod = Pod(folder)
        with serving(pod.address, **pod.container("daemon")) as pod.outer:
            assert pod.outer.stdout.readline().startswith("Serving at")
            (pod.daemon,) = psutil.Process(pod.outer.pid).children()
            yield pod
        wait_until(lambda: is_gone(pod.daemon.pid))


@pytest.fixture(scope="module")
def pod():
    with running_pod() as pod:
        yield pod


def test_batches_cross_containers_without_dev_shm_or_the_trainers_interpreter(pod):
    pod.run("""
        def load(n):
            assert not os.path.exists(python) and not os.path.exists(folder)
            return np.full(1 << 20, n, np.uint8)

        python, folder = sys.executable, os.getcwd()
        os.chdir("/")
        with fl.Dataset.range(32).map(load).batch(4).iterator(0) as batches:
            first = next(batches)
            status = fl.connect().status()
            rows = np.concatenate([first, *batches])
        assert rows.shape == (32, 1 << 20) and (rows == np.arange(32, dtype=np.uint8)[:, None]).all()
        assert os.getpid() == status["pid"] == status["jobs"][0]["client_pid"] == 1
        assert not os.listdir("/dev/shm")
    """)


def test_what_the_daemons_container_lacks_is_named(pod):
    data, folder, module, *versions = pod.run("""
        def fail(dataset):
            try:
                list(dataset)
            except fl.FeedlineError as error:
                print(repr(str(error)))

        with open("lines.txt", "w") as lines, open("augment.py", "w") as code:
            lines.write("one")
            code.write("def same(x): return x")
        import augment

        fail(fl.read_text("lines.txt"))
        fail(fl.Dataset.range(1).map(str))
        os.chdir("/")
        fail(fl.Dataset.range(1).map(augment.same))
        sys.dont_write_bytecode, sys.implementation.cache_tag = True, "cpython-399"
        fail(fl.Dataset.range(1))
        sys.executable = os.path.realpath(sys.executable)
        fail(fl.Dataset.range(1))
    """).splitlines()
    assert "trainer/lines.txt" in data
    assert "cannot enter the trainer" in folder and "home/trainer" in folder
    assert "No module named" in module and "augment" in module
    assert re.search(r"runs cpython-399.*does not exist.*from one image", versions[0])
    assert re.search(rf"runs cpython-399.* is {sys.implementation.cache_tag}, and", versions[1])


def test_as_process_1_it_replaces_workers_reaps_orphans_and_ends_on_sigterm():
    script = """
        import subprocess

        def crash_once(n):
            if n == 2 and not os.path.exists(mark := os.path.expanduser("~/crashed")):
                subprocess.Popen(["sleep", "600"])
                open(mark, "w").close()
                os.kill(os.getpid(), 9)
            return n

        os.chdir("/")
        print([int(n) for n in fl.Dataset.range(4).map(crash_once).iterator(0)])
        sys.stdin.read()
    """
    with running_pod() as pod, start_trainer(script, **pod.container("trainer")) as trainer:
        assert trainer.stdout.readline() == "[0, 1, 2, 3]\n"
        assert fl.connect(pod.address).status()["totals"]["worker_deaths"] == 1
        wait_until(lambda: len(pod.daemon.children()) == 1)
        pod.daemon.send_signal(signal.SIGTERM)
        assert pod.outer.wait() == 0
        assert not os.path.exists(pod.address)
