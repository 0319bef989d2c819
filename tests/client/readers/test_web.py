"""Files on a web server: how much is fetched, what `cache_dir` keeps, and the server's faults."""

import gzip
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate

import fsspec.config
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.http import HTTPFileSystem
from pyarrow import feather
from test_webdataset import archive

import feedline as fl
from feedline.io import downloads, retries
from support.compare import outcomes
from support.tfrecords import framed
from support.web import Site

ROWS = 3000
TEXTS = [random.Random(n).randbytes(500).hex() for n in range(ROWS)]
TABLE = pa.table({"n": range(ROWS), "text": TEXTS})
TAR = archive([(f"{n}.txt", text.encode()) for n, text in enumerate(TEXTS)])
NUMBERS = np.random.default_rng(0).random((ROWS, 100))
FILES = {
    "a.txt": (fl.read_text, lambda path: path.write_text("\n".join(text * 12 for text in TEXTS))),
    "a.csv": (
        fl.read_csv,
        lambda path: path.write_text("\n".join(["text", *(f"x{text}" for text in TEXTS)])),
    ),
    "a.jsonl": (
        fl.read_jsonl,
        lambda path: path.write_text("".join(f'{{"a": "{text}"}}\n' for text in TEXTS)),
    ),
    "a.parquet": (fl.read_parquet, lambda path: pq.write_table(TABLE, path, row_group_size=500)),
    "a.feather": (fl.read_arrow, lambda path: feather.write_feather(TABLE, path, chunksize=500)),
    "a.tar": (fl.read_webdataset, lambda path: path.write_bytes(TAR)),
    "a.tar.gz": (fl.read_webdataset, lambda path: path.write_bytes(gzip.compress(TAR, 1))),
    "a.tfrecord": (
        fl.read_tfrecord,
        lambda path: path.write_bytes(framed(*map(str.encode, TEXTS))),
    ),
    "a.npz": (fl.read_npy, lambda path: np.savez(path, x=NUMBERS, y=NUMBERS)),
}


@pytest.fixture
def site(tmp_path):
    with Site(tmp_path) as site:
        yield site


def count(dataset):
    return sum(dataset.batch(500, collate_fn=len).iterator(0))


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("name", FILES)
def test_an_epoch_fetches_each_byte_once_and_none_with_a_cache(daemon, tmp_path, site, name, ranges):
    read, write = FILES[name]
    write(tmp_path / name)
    site.ranges, size = ranges, (tmp_path / name).stat().st_size
    assert count(read(f"{site.url}/{name}")) == ROWS
    assert size * 0.99 < sum(site.sent) < size * 1.05
    site.sent.clear()
    for _ in range(2):
        assert count(read(f"{site.url}/{name}", cache_dir=tmp_path / "kept")) == ROWS
        assert sum(site.sent) == size


def test_the_files_of_a_folder_are_kept(debug, tmp_path, site):
    (tmp_path / "top/cat").mkdir(parents=True)
    (tmp_path / "top/cat/1.jpg").write_bytes(b"one")
    for _ in range(2):
        assert list(fl.read_image_folder(f"{site.url}/top", cache_dir=tmp_path / "kept")) == [(b"one", 0)]
    assert site.sent == [3]


def test_readers_that_start_together_share_one_copy(daemon, tmp_path, site):
    FILES["a.txt"][1](path := tmp_path / "a.txt")
    with ThreadPoolExecutor(3) as pool:
        counts = pool.map(
            lambda _: count(fl.read_text(f"{site.url}/a.txt", cache_dir=tmp_path / "kept")), "abc"
        )
    assert (list(counts), sum(site.sent)) == ([ROWS] * 3, path.stat().st_size)


def test_a_small_cache_keeps_what_fits_and_makes_room_for_a_new_dataset(debug, tmp_path, site):
    def kept():
        return sum(path.stat().st_size for path in (tmp_path / "kept").rglob("*-[0-9]*") if path.is_file())

    for group in "ab":
        for n in range(10):
            (tmp_path / f"{group}{n}").write_bytes(b"x" * 100_000)
        dataset = fl.read_files(
            f"{site.url}/{group}{{0..9}}", cache_dir=tmp_path / "kept", cache_size="550kB"
        )
        for fetched in (1_000_000, 500_000, 500_000):
            site.sent.clear()
            assert (count(dataset), sum(site.sent), kept()) == (10, fetched, 500_020)


def test_a_cache_never_gives_stale_or_damaged_bytes(debug, tmp_path, site):
    def read():
        return list(fl.read_text(f"{site.url}/a.txt", cache_dir=tmp_path / "kept"))

    for text in ("old", "new"):
        (tmp_path / "a.txt").write_text(text)
        os.utime(tmp_path / "a.txt", ns=(0, ord(text[0])))
        assert read() == [text]
    for block in (tmp_path / "kept" / downloads.SUBFOLDER).glob("*-0"):
        block.write_bytes(b"bad" + block.read_bytes()[3:])
    assert read() == ["new"]


def test_mistakes_in_the_caches_arguments(tmp_path):
    for arguments, message in (
        ({"cache_size": 9}, "Give that too"),
        ({"cache_dir": tmp_path, "cache_size": "big"}, "a size"),
    ):
        with pytest.raises(fl.PipelineError, match=message):
            fl.read_text(__file__, **arguments)


def test_a_file_that_is_replaced_during_a_read_is_an_error(mode, tmp_path, site):
    (path := tmp_path / "a.txt").write_bytes(b"old\n" * 500_000)
    dataset = fl.read_text(f"{site.url}/a.txt").batch(10_000, collate_fn=lambda lines: "".join(set(lines)))
    site.faults += [None, None, lambda _: path.write_bytes(b"new\n" * 500_000)]
    *lines, (_, error) = outcomes(iter(dataset))
    assert set(lines) <= {("str", "old")} and "has changed" in error


def test_a_body_that_is_cut_is_fetched_again(mode, tmp_path, site):
    (tmp_path / "a.txt").write_text("\n".join(TEXTS[:200]))
    dataset = fl.read_text(f"{site.url}/a.txt")
    site.faults += ["cut", None, "cut"]
    assert (list(dataset), site.faults) == (TEXTS[:200], [])


def test_retry_after_is_honoured(debug, tmp_path, site, monkeypatch):
    (tmp_path / "a.txt").write_text("one")
    dataset, pauses = fl.read_text(f"{site.url}/a.txt"), []
    monkeypatch.setattr(retries, "FIRST_PAUSE", 0)
    reader, sleep = threading.get_ident(), time.sleep  # Other threads must still sleep.
    monkeypatch.setattr(
        time, "sleep", lambda s: (pauses.append if threading.get_ident() == reader else sleep)(s)
    )
    site.faults += [
        (429, {"Retry-After": "30"}),
        (503, {"Retry-After": formatdate(time.time() + 90, usegmt=True)}),
    ]
    assert list(dataset) == ["one"] and pauses == [30, pytest.approx(90, abs=10)]
    site.faults.append((429, {"Retry-After": "86400"}))
    assert "asks for a pause of 86,400 s" in outcomes(iter(dataset))[0][1]


def test_a_signed_url_is_sent_as_given_also_after_a_redirect(debug, tmp_path, site):
    (tmp_path / "y=1 é.txt").write_text("one")
    target = "/y%3D1%20%c3%a9.txt?type=text%2Fplain&Signature=a~b%7E{1,2}"
    site.faults.append((302, {"Location": target}))
    assert list(fl.read_text(site.url + target)) == ["one"]
    assert {path for _, path in site.requests} == {target}
    assert list(fl.read_text(f"{site.url}/y=1 é.txt")) == ["one"]


@pytest.mark.skipif("http" not in HTTPFileSystem.protocol, reason="this fsspec has no configuration for HTTP")
def test_fsspecs_configuration_reaches_the_workers(daemon, tmp_path, site, monkeypatch):
    (tmp_path / "a.txt").write_text("one")
    monkeypatch.setitem(fsspec.config.conf, "http", {"headers": {"X-Team": "vision"}})
    site.faults += [lambda request: None if request.headers["X-Team"] == "vision" else (403, {})] * 99
    url = f"{site.url}/a.txt"
    assert list(fl.read_text(url)) == list(fl.Dataset.from_sequence([url]).flat_map(fl.read_text)) == ["one"]


def test_an_index_page_is_never_data(debug, tmp_path, site):
    (tmp_path / "set").mkdir()
    (tmp_path / "set/a.txt").write_text("one")
    links = ["?C=N;O=D", "../", "/", "#top", "mailto:a@b", "./a.txt", "a.txt", "index.html", "http://other/x"]
    page = "<html>" + "".join(f'<a href="{link}">x</a>' for link in links)
    (tmp_path / "set/index.html").write_text(page)
    assert list(fl.read_text(f"{site.url}/set/")) == ["one"]
    (tmp_path / "login.txt").write_text(page)
    with pytest.raises(fl.PipelineError, match="is a web page"):
        fl.read_text(f"{site.url}/login.txt")


def test_a_file_that_is_stored_with_content_encoding(debug, tmp_path, site):
    (tmp_path / "a.txt").write_text("one\ntwo")
    site.always_gzip = True
    assert list(fl.read_text(f"{site.url}/a.txt")) == ["one", "two"]
