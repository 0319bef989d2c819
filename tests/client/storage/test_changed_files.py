"""A cache notices when a file that its input read has changed."""

import os
import sqlite3
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import cv2
import numpy as np
import pytest

import feedline as fl
from feedline import Dataset
from support.compare import debugging, plain
from support.service import Calls

COUNT = 4


class Pictures:
    """A folder of pictures of one pixel each, and a cache beside them."""

    def __init__(self, folder):
        self.folder, self.cache = folder, folder / "cache"
        self.paths = [str(folder / f"{n}.pgm") for n in range(COUNT)]
        for n in range(COUNT):
            self.write(n, n)

    def write(self, n, value, time=1):
        Path(self.paths[n]).write_bytes(b"P5 1 1 255\n" + bytes([value]))
        os.utime(self.paths[n], (time, time))

    def chunk_stores(self):
        return len(os.listdir(self.cache))


@pytest.fixture
def pictures(tmp_path):
    return Pictures(tmp_path)


def natively(path):
    return int(cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)[0, 0])


def by_number(folder):
    return lambda n: Path(f"{folder}/{n}.pgm").read_bytes()[-1]


def in_a_thread(folder):
    def read(n):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(by_number(folder), n).result()

    return read


class Listed:
    def __init__(self, paths):
        self.samples = [(path, "label") for path in paths]

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return natively(self.samples[index][0])


class Numbered(fl.Source):
    def __init__(self, folder):
        self.folder = folder

    def __len__(self):
        return COUNT

    def read(self, indices):
        return list(map(by_number(self.folder), indices))


def from_a_manifest(pictures):
    if not (manifest := pictures.folder / "manifest.txt").exists():
        manifest.write_text("\n".join(pictures.paths))
    return fl.read_text(manifest).map(natively)


def numbers():
    return Dataset.range(COUNT)


def generated(folder):
    return Dataset.from_generator(lambda: map(by_number(folder), range(COUNT)))


def joined(folder):
    return numbers().map(lambda n: f"{folder}/{n}.pgm")


def nested(folder):
    return numbers().flat_map(lambda n: Dataset.from_sequence([f"{folder}/{n}.pgm"]).map(natively))


READERS = {
    "listed paths": lambda p: Dataset.from_sequence(p.paths).map(natively),
    "Path objects": lambda p: Dataset.from_sequence(list(map(Path, p.paths))).map(natively),
    "a column of paths": lambda p: Dataset.from_tensor_slices({"path": p.paths}).map(
        lambda e: natively(e["path"])
    ),
    "batches of paths": lambda p: (
        Dataset.from_sequence(p.paths)
        .batch(2)
        .map(lambda some: np.array(list(map(natively, some))))
        .unbatch()
    ),
    "paths from a file": from_a_manifest,
    "paths from a function": lambda p: joined(p.folder).map(natively),
    "opened by a function": lambda p: numbers().map(by_number(p.folder)),
    "opened in a thread": lambda p: numbers().map(in_a_thread(p.folder)),
    "in an earlier stage": lambda p: numbers().map(by_number(p.folder)).filter(lambda _: True).map(int),
    "in an inner dataset": lambda p: nested(p.folder),
    "by a generator": lambda p: generated(p.folder),
    "by a dataset object": lambda p: Dataset.from_sequence(Listed(p.paths)),
    "by a source": lambda p: Dataset.from_source(Numbered(p.folder)),
}


@pytest.mark.parametrize("name", READERS)
def test_it_is_hit_until_a_file_changes(mode, pictures, name):
    def read():
        return plain(READERS[name](pictures).cache(pictures.cache)), pictures.chunk_stores()

    assert read() == ([0, 1, 2, 3], 1)
    pictures.write(2, 99)  # With the same size and time, only a cache that is hit gives the old value.
    assert read() == ([0, 1, 2, 3], 1)
    pictures.write(2, 20, time=2)
    assert read() == read() == ([0, 1, 20, 3], 2)


def test_a_size_counts_and_the_warning_names_the_file(debug, pictures, caplog):
    cached = numbers().map(by_number(pictures.folder)).snapshot(pictures.cache)
    list(cached)
    Path(pictures.paths[1]).write_bytes(b"\7")
    os.utime(pictures.paths[1], (1, 1))
    assert plain(cached) == [0, 7, 2, 3]
    assert f"{pictures.paths[1]} has changed" in caplog.text


def test_a_partly_filled_cache_is_not_continued_from_older_files(mode, pictures):
    cached = numbers().map(by_number(pictures.folder)).cache(pictures.cache)
    with debugging():
        assert cached.peek(2) == [0, 1]
    fl.enable_debug_mode(mode == "debug")
    pictures.write(0, 10, time=2)
    assert plain(cached) == [10, 1, 2, 3]


def test_a_deleted_file_fails_and_one_that_appears_is_read(mode, pictures):
    cached = numbers().map(by_number(pictures.folder)).ignore_errors().cache(pictures.cache)
    assert plain(cached) == [0, 1, 2, 3]
    os.unlink(pictures.paths[1])
    assert plain(cached) == [0, 2, 3]
    pictures.write(1, 10, time=2)
    assert plain(cached) == [0, 10, 2, 3]


@pytest.mark.parametrize("on_disk", [True, False])
def test_a_cache_depends_on_the_files_behind_one_that_was_filled_before(mode, pictures, on_disk):
    inner = numbers().map(by_number(pictures.folder)).cache(pictures.folder / "inner" if on_disk else "")
    outer = inner.map(abs).cache(pictures.cache)
    assert plain(inner) == plain(outer) == [0, 1, 2, 3]
    pictures.write(3, 30, time=2)
    assert plain(outer) == plain(outer) == [0, 1, 2, 30]
    assert pictures.chunk_stores() == 2


def test_a_cache_in_memory_is_not_shared_with_a_dataset_of_newer_files(daemon, pictures):
    first = READERS["listed paths"](pictures).cache()
    assert plain(first) == [0, 1, 2, 3]
    pictures.write(3, 30, time=2)
    assert plain(READERS["listed paths"](pictures).cache()) == [0, 1, 2, 30]
    assert plain(first) == [0, 1, 2, 3]


def test_relative_paths_are_checked_in_the_present_folder(debug, tmp_path, monkeypatch):
    cached = numbers().map(by_number(".")).cache(tmp_path / "cache")
    for name, value in [("a", 5), ("b", 6)]:
        (tmp_path / name).mkdir()
        Pictures(tmp_path / name).write(0, value, time=value)
    for name, value in [("a", 5), ("b", 6)] * 2:
        monkeypatch.chdir(tmp_path / name)
        assert plain(cached) == [value, 1, 2, 3]
    assert len(os.listdir(tmp_path / "cache")) == 2


def test_databases_and_listed_folders_count(debug, tmp_path):
    (frames := tmp_path / "frames").mkdir()
    os.utime(frames, (1, 1))

    def run(statement):
        with closing(sqlite3.connect(tmp_path / "rows.db", isolation_level=None)) as database:
            return database.execute(statement).fetchone()

    run("create table rows (n)")
    os.utime(tmp_path / "rows.db", (1, 1))
    counts = Dataset.range(1).map(lambda _: (*run("select count(*) from rows"), len(os.listdir(frames))))
    cached = counts.cache(tmp_path / "cache")
    assert plain(cached) == [(0, 0)]
    run("insert into rows values (1)")
    assert plain(cached) == [(1, 0)]
    (frames / "0.png").touch()
    assert plain(cached) == [(1, 1)]


def test_logs_temporary_files_and_later_operators_files_do_not_count(mode, pictures):
    calls, folder = Calls(pictures.folder / "calls.log"), pictures.folder

    def busy(n):
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            Path(scratch, "copy.bin").write_bytes(b"x")
            Path(scratch, "copy.bin").read_bytes()
        Path("/proc/self/stat").read_text()
        os.listdir(folder)
        return n

    dataset = numbers().map(calls.noting()).map(busy).cache(pictures.cache).map(by_number(folder))
    assert plain(dataset) == [0, 1, 2, 3]
    pictures.write(0, 10, time=2)
    assert plain(dataset) == [10, 1, 2, 3]
    assert set(calls.seen().values()) == {1}


@pytest.mark.parametrize(("tail", "chunk_stores"), [(b'{"read": {"cut', 1), (b"damaged\n", 2)])
def test_a_damaged_record_refills_it_but_a_killed_writers_last_line_does_not(
    debug, pictures, tail, chunk_stores
):
    cached = numbers().map(by_number(pictures.folder)).cache(pictures.cache)
    list(cached)
    (record,) = pictures.cache.glob("*/inputs/*.jsonl")
    record.write_bytes(record.read_bytes() + tail)
    assert (plain(cached), pictures.chunk_stores()) == ([0, 1, 2, 3], chunk_stores)
