"""URLs, on fsspec's in-memory store. The S3 cases are in s3_cases.py."""

import io
import os
import random
import subprocess
import sys
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import feedline as fl
from feedline.io import retries
from feedline.readers.finding import find_files
from support.compare import outcomes

TESTS = Path(__file__).parents[2]


class Watched(MemoryFileSystem):
    """Notes its ranges, and raises the faults that it is given."""

    protocol = "watched"

    @classmethod
    def _strip_protocol(cls, path):
        return "/" + path.removeprefix("watched://").rpartition("@")[2].strip("/")

    def cat_file(self, path, start=None, end=None):
        self.ranges.append((start, end))
        if self.faults:
            raise self.faults.pop()
        return super().cat_file(path, start, end)


@pytest.fixture
def store(debug, monkeypatch):
    fsspec.register_implementation("watched", Watched, clobber=True)
    monkeypatch.setattr(retries, "FIRST_PAUSE", 0)
    Watched.store, Watched.pseudo_dirs, Watched.ranges, Watched.faults = {}, [""], [], []
    Watched.clear_instance_cache()
    return Watched()


def test_files_folders_and_globs(store):
    for name in ("b.txt", "a[1].txt", "sub/c.txt", "sub/d.csv", ".x.txt", ".git/y.txt", "_SUCCESS"):
        store.pipe(f"/data/{name}", name.encode())
    for pattern, expected in {
        "": ["a[1].txt", "b.txt", "sub/c.txt", "sub/d.csv"],
        "*.txt": ["a[1].txt", "b.txt"],
        "**/*.txt": ["a[1].txt", "b.txt", "sub/c.txt"],
        "s?b": ["sub/c.txt", "sub/d.csv"],
        "*/c.txt": ["sub/c.txt"],
        "a[1].txt": ["a[1].txt"],
        ".x.txt": [".x.txt"],
    }.items():
        url = f"watched://data/{pattern}"
        assert list(fl.read_text(url)) == expected
        assert [file.path for file in find_files(url, "test")] == [f"watched://data/{n}" for n in expected]
    with pytest.raises(fl.PipelineError, match="found no file at watched://none"):
        fl.read_text("watched://user:hunter2@none")
    with pytest.raises(fl.PipelineError, match="nosuchscheme"):
        fl.read_text("nosuchscheme://a")


def test_reading_ahead_grows_and_a_small_range_stays_small(store):
    store.pipe("/a", data := random.Random(0).randbytes(1 << 20) * 60)
    (file,) = find_files("watched://a", "test")
    with file.open_raw() as stream:
        assert isinstance(stream, io.BufferedReader)
        assert b"".join(iter(lambda: stream.read(5000), b"")) == data
        assert len(store.ranges) < 25 and sum(end - start for start, end in store.ranges) == len(data)
        for start, size in ((7, 10), (9_000_000, 3_000_001), (len(data) - 5, 10)):
            store.ranges.clear()
            stream.seek(start)
            assert stream.read(size) == data[start : start + size]
            assert sum(end - start for start, end in store.ranges) <= size + (1 << 16)


def test_only_transient_faults_are_retried_and_no_credential_shows(store):
    store.pipe("/a", b"one")
    dataset = fl.read_text("watched://user:hunter2@a", storage_options={"secret": "swordfish"})
    assert dataset.fingerprint() == fl.read_text("watched://a").fingerprint()
    store.faults += [ConnectionResetError(), TimeoutError()]
    assert list(dataset) == ["one"]
    for kind, requests in ((ConnectionResetError, retries.ATTEMPTS), (PermissionError, 1)):
        store.ranges.clear()
        store.faults[:] = [kind("swordfish at watched://user:hunter2@a")] * 100
        with pytest.raises(fl.ElementError, match="watched://a") as caught:
            list(dataset)
        assert len(store.ranges) == requests
        shown = f"{caught.value} {caught.value.__cause__} {dataset!r} {dataset.explain()}"
        assert "swordfish" not in shown and "hunter2" not in shown


def test_a_retry_leaves_the_global_generator_alone(store):
    store.pipe("/a", b"one")
    (file,) = find_files("watched://a", "test")
    store.faults.append(TimeoutError())
    before = random.getstate()
    assert (list(file.blocks()), random.getstate()) == ([b"one"], before)


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(ModuleNotFoundError, match=r'pip install "\.\[s3\]"'):
        fl.read_text("s3://bucket/a.txt")


def test_importing_feedline_leaves_fsspec_alone():
    subprocess.run(
        [sys.executable, "-c", "import feedline, sys; assert 'fsspec' not in sys.modules"], check=True
    )


def test_s3():
    """An S3 client's defaults contact outside addresses, so these run where there is only loopback."""
    wrapper = TESTS.parent / "benchmarks" / "loopback-only"
    probe = subprocess.run([wrapper, "true"], capture_output=True, text=True)
    if probe.returncode:
        pytest.skip(f"cannot make a network namespace: {probe.stderr.strip()}")
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.upper().startswith(("AWS_", "BOTO_", "FSSPEC_")) and not name.upper().endswith("_PROXY")
    }
    command = [
        wrapper,
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--timeout",
        "60",
        Path(__file__).with_name("s3_cases.py"),
    ]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout + result.stderr


def test_a_file_that_is_replaced_during_a_read_is_an_error(store, monkeypatch):
    store.pipe("/a", b"old\n" * 100_000)
    dataset, fetch = fl.read_text("watched://a"), Watched.cat_file

    def replacing(self, path, start=None, end=None):
        if start:
            self.pipe("/a", b"new\n" * 100_000)
        return fetch(self, path, start, end)

    monkeypatch.setattr(Watched, "cat_file", replacing)
    *lines, (_, error) = outcomes(iter(dataset))
    assert set(lines) <= {("str", "old")} and "has changed" in error


def test_fsspecs_own_cache_in_a_chain(mode, tmp_path):
    (tmp_path / "a.txt").write_text("one\ntwo")
    options = {"simplecache": {"cache_storage": str(tmp_path / "cache")}}
    assert list(fl.read_text(f"simplecache::file://{tmp_path}/a.txt", storage_options=options)) == [
        "one",
        "two",
    ]
