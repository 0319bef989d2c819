"""read_text, and what all file readers share: finding, compression, indexes and shuffles."""

import bz2
import gzip
import lzma
import os
import zlib
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline.readers.finding import find_files
from feedline.readers.text import TextLines
from support.compare import in_debug_mode, on_daemon, outcomes
from support.zstd import zstd

LINES = ["größe\u2028one", "", "two\x0c\x85", "  ", "last"]
NUMBERS = [str(n) for n in range(30_000)]


def write(path, data):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def split_every(size, path):
    return fl.Dataset.from_source(TextLines(find_files(path, "test"), "utf-8", size))


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("ended", [True, False])
def test_files_as_people_save_them(mode, tmp_path, mark, ending, ended):
    path = write(tmp_path / "a.txt", mark + ending.join(LINES) + ending * ended)
    assert list(fl.read_text(path)) == LINES
    assert sorted(fl.read_text(path).shuffle()) == sorted(LINES)


def test_every_split_size_and_the_index_equal_a_plain_parse(debug, tmp_path):
    @settings(max_examples=150)
    @given(st.text("a\n\r€", max_size=30), st.booleans(), st.integers(1, 12))
    def check(text, marked, size):
        lines = (
            text.replace("\r", "\n")
            if "\n" not in text and "\r" in "\ufeff" * marked + text.rstrip("\r")
            else text
        )
        expected = lines.replace("\r\n", "\n").removesuffix("\n").split("\n") if text else []
        dataset = split_every(size, write(tmp_path / "a.txt", "\ufeff" * marked + text))
        assert list(dataset) == expected
        assert list(dataset.shard(2, 1)) == expected[1::2]
        assert len(dataset) == len(expected)

    check()


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [("gz", gzip.compress), ("bz2", bz2.compress), ("xz", lzma.compress), ("zst", zstd.compress)],
)
def test_compressed_files_of_several_members(mode, tmp_path, suffix, compress):
    data = compress(b"one\ntw") + compress(b"o\nthree")
    assert list(fl.read_text(write(tmp_path / f"a.{suffix}", data))) == ["one", "two", "three"]


def test_compression_can_be_stated(debug, tmp_path):
    assert list(fl.read_text(write(tmp_path / "a", zlib.compress(b"one")), compression="zlib")) == ["one"]


def test_folders_globs_and_lists(debug, tmp_path):
    for name in ("b.txt", "a[1].txt", "sub/c.txt", ".hidden", "_SUCCESS"):
        write(tmp_path / name, name)
    write(tmp_path / "empty.txt", "")
    assert list(fl.read_text(tmp_path)) == ["a[1].txt", "b.txt", "sub/c.txt"]
    assert list(fl.read_text(f"{tmp_path}/*.txt")) == ["a[1].txt", "b.txt"]
    assert list(fl.read_text([tmp_path / "b.txt", tmp_path / "a[1].txt"])) == ["b.txt", "a[1].txt"]
    with pytest.raises(fl.PipelineError, match=r"found no file at .*\*\.csv"):
        fl.read_text(tmp_path / "*.csv")


def test_other_encodings_work_or_are_named(mode, tmp_path):
    wide = write(tmp_path / "wide.txt", "größe\r\nzwei".encode("utf-16"))
    assert list(fl.read_text(wide, "utf-16")) == ["größe", "zwei"]
    assert list(fl.read_text(write(tmp_path / "old.txt", b"gr\xf6\xdfe"), "cp1252")) == ["größe"]
    with pytest.raises(fl.PipelineError, match="encoding='utf-16'"):
        fl.read_text(wide)


@pytest.mark.parametrize(
    ("data", "advice"),
    [
        (gzip.compress(b"a\n", mtime=0), "compression='gzip'"),
        (zstd.compress(b"a\n"), "compression='zstd'"),
        (bz2.compress(b"a\n"), "compression='bz2'"),
        (lzma.compress(b"a\n"), "compression='xz'"),
        (b"PK\3\4\x14\0", "zip archive or a spreadsheet"),
        (b"PAR1\x15\4", "read_parquet"),
    ],
    ids=["gzip", "zstd", "bz2", "xz", "zip", "parquet"],
)
def test_a_file_of_another_kind_is_named(tmp_path, data, advice):
    for read in (fl.read_text, fl.read_csv, fl.read_jsonl):
        with pytest.raises(fl.PipelineError, match=advice):
            read(write(tmp_path / "data", data))


def test_text_may_start_with_the_letters_of_another_kind(debug, tmp_path):
    for start in ("PK", "PAR1", "BZh9"):
        assert list(fl.read_text(write(tmp_path / start, start))) == [start]


def test_a_bad_line_names_its_place_and_costs_no_other(mode, tmp_path):
    dataset = fl.read_text(write(tmp_path / "a.txt", b"one\nt\xffo\nthree\n"))
    for reading in (dataset, dataset.shuffle()):
        (error,) = (text for kind, text in outcomes(iter(reading)) if kind == "error")
        assert f"{tmp_path}/a.txt, line 2 (byte 4)" in error
        assert sorted(reading.ignore_errors()) == ["one", "three"]


def test_a_cut_archive_gives_its_good_lines_and_later_files(mode, tmp_path):
    write(tmp_path / "a.gz", gzip.compress("\n".join(NUMBERS).encode())[:-2000])
    write(tmp_path / "b.txt", "end")
    iterator = iter(fl.read_text(tmp_path).ignore_errors())
    *good, last = iterator
    assert (good, last) == (NUMBERS[: len(good)], "end")
    assert len(good) > 25_000
    (lost,) = iterator.stats()["skipped"]
    assert "a.gz" in lost


def test_one_file_feeds_all_workers(daemon, gate, tmp_path):
    dataset = split_every(1000, write(tmp_path / "a.txt", "\n".join(NUMBERS))).map(gate.pause_at("0", "1"))
    iterator = iter(dataset)
    gate.wait_for_holder(besides=[gate.wait_for_holder()])
    gate.open()
    assert list(iterator) == NUMBERS


def test_an_index_is_made_on_demand_kept_away_from_the_data_and_dropped_on_change(daemon, tmp_path):
    def indexes():
        return set(Path(os.environ["XDG_CACHE_HOME"]).rglob("*.npz"))

    before, path = indexes(), write(tmp_path / "a.txt", "\n".join(NUMBERS))
    dataset = split_every(10_000, path)
    assert [*iter(dataset.skip(1))] == NUMBERS[1:]
    assert indexes() == before
    assert len(dataset) == 30_000
    assert "index" in dataset.shuffle().explain()
    write(path, "x\ny")
    assert (len(dataset), sorted(dataset.shuffle())) == (2, ["x", "y"])
    assert (len(indexes() - before), os.listdir(tmp_path)) == (1, ["a.txt"])


def test_an_index_changes_no_draw(mode, tmp_path):
    path = write(tmp_path / "a.txt", "\n".join(NUMBERS[:100]))
    drawn = fl.read_text(path).random_map(lambda _, rng: rng.random(), seed=0)
    assert list(drawn.shard(3, 1).iterator(0)) == list(drawn.iterator(0))[1::3]


def test_compressed_files_are_mixed_through_a_bounded_buffer(daemon, tmp_path, monkeypatch):
    monkeypatch.setattr(TextLines, "shuffle_buffer", 100)
    for part in range(20):
        write(
            tmp_path / f"{part}.gz", gzip.compress("\n".join(NUMBERS[part * 250 : part * 250 + 250]).encode())
        )
    dataset = fl.read_text(tmp_path).map(int).shuffle(seed=0)
    assert on_daemon(dataset) == in_debug_mode(dataset) != on_daemon(dataset, epoch=1)
    order = list(dataset)
    assert sorted(order) == list(range(5000))
    assert len({n // 250 for n in order[:200]}) == 8
    assert "or 200 records" in dataset.explain()
