"""What all file readers share: finding files, compression, encodings and web servers."""

import bz2
import gzip
import lzma
import os
import random
import subprocess
import tarfile
import threading
import zlib
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import numpy as np
import pytest

import feedline as fl
from feedline.io.braces import expand_braces
from feedline.readers import in_workers, lines
from feedline.readers.finding import find_files
from feedline.sources.file_names import FileNames
from support.zstd import zstd


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def kept_and_lost(dataset):
    iterator = iter(dataset.ignore_errors())
    return list(iterator), iterator.stats()["skipped"]


class ByQuery(SimpleHTTPRequestHandler):
    def translate_path(self, path):
        return super().translate_path(path.replace("/get?name=", "/").replace("/get", "/nothing"))

    def log_message(self, *_):
        pass


@pytest.fixture
def web(tmp_path):
    pytest.importorskip("aiohttp")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(ByQuery, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_backups_and_sidecars_in_a_folder_are_not_data(debug, tmp_path):
    names = ["a.jsonl", "a.jsonl.bak", "b.jsonl-00000-of-00001", "_temporary/c.jsonl"]
    folder = write(tmp_path / "set [1]", {name: b'{"n": %d}' % n for n, name in enumerate(names)})
    assert list(fl.read_jsonl(folder)) == [{"n": 0}, {"n": 2}]


ROW = b'{"n": 1}\n'


@pytest.mark.parametrize(
    "other", ["b.json", "b.json.gz", "part-00001", "b.parquet", "b.jsonl.part", "sub/b.txt"]
)
def test_a_file_that_may_be_data_is_named(tmp_path, other):
    with pytest.raises(fl.PipelineError, match=f"found {tmp_path}/{other} beside .jsonl"):
        fl.read_jsonl(write(tmp_path, {"a.jsonl.gz": gzip.compress(ROW), other: ROW}))


@pytest.mark.parametrize("pattern", ["", "*", "**"])
@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "part-0"])
def test_documents_and_leftovers_are_not_data(debug, tmp_path, pattern, name):
    others = [
        "README.md",
        "readme.txt",
        "LICENSE",
        "dataset_info.json",
        "SHA256SUMS",
        f"{name}.bak",
        "index.html",
    ]
    write(tmp_path, {name: ROW} | dict.fromkeys(others, b"words"))
    assert list(fl.read_jsonl(tmp_path / pattern)) == [{"n": 1}]
    assert list(fl.read_text(tmp_path / pattern)) == ['{"n": 1}']
    assert list(fl.read_text([tmp_path / "README.md", tmp_path / "LICEN*"])) == ["words"] * 2


def test_other_formats_and_descriptions_beside_the_data_are_left(debug, tmp_path):
    others = ["a.parquet", "a_stats.json", "make.py", "images/1.jpg"]
    assert list(fl.read_jsonl(write(tmp_path, {"a.jsonl": ROW} | dict.fromkeys(others, b"?")))) == [{"n": 1}]


READERS = [
    *(fl.read_text, fl.read_csv, fl.read_jsonl, fl.read_parquet, fl.read_arrow),
    *(fl.read_npy, fl.read_tfrecord, fl.read_webdataset, fl.read_files),
]


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize("shuffled", [False, True])
def test_a_git_lfs_pointer_is_named(debug, tmp_path, read, shuffled):
    write(tmp_path, {"a": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"})
    with pytest.raises(fl.FeedlineError, match="git lfs pull"):
        next(iter(read(tmp_path).shuffle() if shuffled else read(tmp_path)))


@pytest.mark.parametrize("read", [*READERS, fl.read_image_folder, fl.Dataset.list_files, fl.TextLineDataset])
def test_every_reader_expands_braces(tmp_path, read):
    with pytest.raises(fl.PipelineError, match=f"{tmp_path}/s-08"):
        read(tmp_path / "s-{08..10}")


def test_braces_keep_their_order_unless_they_are_part_of_a_name(debug, tmp_path):
    write(tmp_path, {"9": b"nine", "10": b"ten", "{a,b}/x": b"x"})
    assert list(fl.read_text([tmp_path / "{9..10}", tmp_path / "{a,b}/*"])) == ["nine", "ten", "x"]


def test_random_braces_equal_a_shells():
    rng = random.Random(0)
    tokens = ["a", "-", "{1..3}", "{08..10}", "{x,yy}", "{,z}", "{q}"]
    patterns = ["p" + "".join(rng.choices(tokens, k=4)) for _ in range(100)]
    said = subprocess.check_output(["bash", "-c", "".join(f"echo {each};" for each in patterns)], text=True)
    assert [" ".join(expand_braces(each, "test")) for each in patterns] == said.splitlines()


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_tar_is_never_read_as_text(debug, tmp_path, format):
    with tarfile.open(write(tmp_path, {"a.txt": b"one"}) / "b.tgz", "w:gz", format=format) as tar:
        tar.add(tmp_path / "a.txt")
    kept, (lost,) = kept_and_lost(fl.read_text(tmp_path))
    assert kept == ["one"] and "b.tgz" in lost and "is a tar archive" in lost


def test_zstd_with_a_long_window(debug, tmp_path):
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    assert list(fl.read_text(write(tmp_path, {"a.zst": packer.compress(b"one") + packer.flush()}))) == ["one"]


def test_many_files_are_looked_at_and_indexed_in_the_workers(daemon, tmp_path, monkeypatch):
    write(tmp_path, {f"{n:03}": b"%d\n" % n * (1 + 200_000 * (n == 7)) for n in range(600)})
    for name in ("_WORTH_WORKERS", "_LONG_ENOUGH_TO_TELL", "_TASK_SECONDS"):
        monkeypatch.setattr(in_workers, name, 0)
    assert set(in_workers.map_files(lambda _: os.getpid(), range(600))[100:]).isdisjoint([os.getpid()])
    dataset = fl.read_text(tmp_path)
    assert (len(dataset), list(dataset.skip(200_007))) == (200_600, list(map(str, range(7, 600))))


def test_a_bad_header_that_a_worker_finds_is_refused_here(daemon, tmp_path, monkeypatch):
    for number in range(100):
        np.save(tmp_path / f"{number:03}.npy", [number])
    (tmp_path / "090.npy").write_text("not an array")
    for name in ("_WORTH_WORKERS", "_LONG_ENOUGH_TO_TELL", "_TASK_SECONDS"):
        monkeypatch.setattr(in_workers, name, 0)
    with pytest.raises(fl.PipelineError, match=r"^read_npy cannot read .*090\.npy: it starts with"):
        fl.read_npy(tmp_path)


def test_a_glob_below_brackets_and_an_escaped_file_url(debug, tmp_path):
    folder = write(tmp_path / "set [1]", {"a/a.txt": b"one", "__MACOSX/a.txt": b"junk"})
    for path in (folder / "*/*.txt", folder.as_uri()):
        assert list(fl.read_text(path)) == ["one"]


@pytest.mark.parametrize(
    ("suffix", "compress"), [("bz2", bz2.compress), ("xz", lzma.compress), ("zlib", zlib.compress)]
)
def test_a_later_member_is_read_or_reported(debug, tmp_path, suffix, compress):
    long = compress(b"two\n" * 50_000)
    write(tmp_path, {f"a.{suffix}": compress(b"one\n") + bytes(4) + long + b"?" + compress(b"three")[1:]})
    kept, (lost,) = kept_and_lost(fl.read_text(tmp_path))
    assert kept == ["one", *["two"] * 50_000]
    assert f"a.{suffix}" in lost


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_file_that_cannot_be_cut_into_lines_costs_no_other(debug, tmp_path, monkeypatch, shuffled):
    monkeypatch.setattr(lines, "LONGEST_LINE", 10)
    long = b"one\n" + b"x" * (lines.BLOCK_BYTES + 20)
    dataset = fl.read_text(write(tmp_path, {"a": long, "b": "c\nd\n".encode("utf-16"), "c": b"two"}))
    kept, lost = kept_and_lost(dataset.shuffle() if shuffled else dataset)
    assert (sorted(kept), len(lost)) == (["one", "two"], 2)
    assert "over the limit" in str(lost)
    assert "encoding='utf-16'" in str(lost)


def test_a_bad_line_in_utf16_costs_no_other(debug, tmp_path):
    write(tmp_path, {"a": "\ufeffone\n\ud800x\ntwo".encode("utf-16-le", "surrogatepass")})
    kept, lost = kept_and_lost(fl.read_text(tmp_path, "utf-16-le"))
    assert (kept, len(lost)) == (["one", "two"], 1)


def test_a_cache_of_listed_files_follows_them(debug, tmp_path):
    names = fl.Dataset.from_source(FileNames([str(tmp_path / "a")]))
    dataset = names.flat_map(fl.read_text).cache(str(tmp_path / "cache"))
    for text in ("one", "three"):
        write(tmp_path, {"a": text.encode()})
        assert list(dataset) == [text]


def test_files_in_memory_reach_the_workers(mode, tmp_path):
    url = f"memory://{tmp_path.name}/a.txt"
    with fsspec.open(url, "wb") as file:
        file.write(b"one\ntwo")
    assert list(fl.read_text(url)) == ["one", "two"]


def test_urls_that_differ_only_in_their_queries(debug, tmp_path, web):
    write(tmp_path, {"1": b"a,b\n1,2\n", "2": b"b,a\n4,3\n"})
    urls = [f"{web}/get?name={n}" for n in (1, 2)]
    assert list(fl.read_csv(urls)) == [{"a": 1, "b": 2}, {"a": 3, "b": 4}]
    assert len({fl.read_text(url).fingerprint() for url in urls}) == 2
    assert list(fl.Dataset.list_files(urls, shuffle=False)) == urls
    assert list(fl.TextLineDataset(urls, num_parallel_reads=2)) == [b"a,b", b"b,a", b"1,2", b"4,3"]


def test_a_folder_on_a_web_server_is_not_read_as_its_listing(debug, tmp_path, web):
    write(tmp_path, {"set/a.txt": b"one", "set/sub/b.txt": b"two"})
    assert list(fl.read_text(f"{web}/set")) == ["one", "two"]


def test_a_cache_follows_the_files_that_list_files_names(mode, tmp_path):
    for text in ("old", "newer"):
        (tmp_path / "a.txt").write_text(text)
        names = fl.Dataset.list_files(tmp_path / "*.txt")
        assert list(names.flat_map(fl.read_text).cache(tmp_path / "cache")) == [text]


class Fractions(lines.Lines):
    def decode_span(self, data, file, position):
        return 12 // int(data)


def test_a_format_of_lines_needs_one_method(debug, tmp_path):
    dataset = fl.Dataset.from_source(Fractions(find_files(write(tmp_path, {"a": b"1\n0\n3"}), "test")))
    for reading in (dataset, dataset.shuffle()):
        kept, (lost,) = kept_and_lost(reading)
        assert sorted(kept) == [4, 12] and "line 2" in lost
