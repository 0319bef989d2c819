"""read_tfrecord, against a plain sequential parse."""

import bz2
import gzip
import lzma
import random
import shutil
import struct
import subprocess
import sys
import tracemalloc
import zlib

import pytest

import feedline as fl
from feedline.readers.finding import find_files
from feedline.readers.tfrecord import TFRecords
from support.compare import outcomes
from support.tfrecords import checked, framed
from support.zstd import zstd


def plain_parse(data):
    """The records, with None for a bad one."""
    records = []
    while data:
        length = int.from_bytes(data[:8], "little")
        if checked(data[:8]) != data[:12] or len(data) < length + 16:
            return [*records, None]
        record = data[12 : 12 + length]
        records.append(record if checked(record) == data[12 : 16 + length] else None)
        data = data[16 + length :]
    return records


def found(dataset):
    return [None if kind == "error" else value for kind, value in outcomes(iter(dataset))]


def write(path, data):
    path.write_bytes(data)
    return path


def split_every(size, path):
    return fl.Dataset.from_source(TFRecords(find_files(path, "test"), size))


def whole_index(dataset):
    return [
        outcome
        for pair in zip(
            outcomes(iter(dataset.shard(2, 0))), [*outcomes(iter(dataset.shard(2, 1))), None], strict=False
        )
        for outcome in pair
        if outcome
    ]


RECORDS = [b"one", b"", framed(b"a file", b"in a record", b""), b"\0" * 20, b"last\0"]


def test_every_split_size_equals_a_plain_parse_in_any_order_of_splits(tmp_path):
    path = write(tmp_path / "a", framed(*RECORDS))
    for size in range(1, path.stat().st_size + 2):
        source = TFRecords(find_files(path, "test"), size)
        splits = [list(source.read_split(n)) for n in reversed(range(source.split_count()))]
        assert [record for split in reversed(splits) for _, run in split for record in run] == RECORDS


def test_long_and_short_records_in_order_and_by_the_index(mode, tmp_path):
    rng = random.Random(0)
    records = [rng.randbytes(rng.choice([0, 30, 200, 9000, 150_000]) if n < 60 else 50) for n in range(6000)]
    dataset = split_every(300_000, write(tmp_path / "a", framed(*records)))
    assert list(dataset) == records
    assert len(dataset) == 6000
    assert list(dataset.shard(7, 3)) == records[3::7]
    assert sorted(dataset.shuffle()) == sorted(records)
    assert "index" in dataset.shuffle().explain()


def test_damaged_files_equal_a_plain_parse_with_and_without_the_index(debug, tmp_path):
    rng, intact = random.Random(0), framed(*RECORDS)
    cut = [intact[:length] for length in range(60)]
    flipped = [bytearray(intact) for _ in range(100)]
    for data in flipped:
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    for number, data in enumerate(map(bytes, cut + flipped)):
        dataset = split_every(rng.choice([5, 16, 50, 1000]), write(tmp_path / f"{number}", data))
        assert found(dataset) == plain_parse(data)
        assert whole_index(dataset) == outcomes(iter(dataset))
        assert found(fl.read_tfrecord(write(tmp_path / f"{number}.gz", gzip.compress(data)))) == plain_parse(
            data
        )


@pytest.mark.parametrize(
    ("suffix", "module"), [("gz", gzip), ("zlib", zlib), ("bz2", bz2), ("xz", lzma), ("zst", zstd)]
)
def test_compressed_files(mode, tmp_path, suffix, module):
    data = module.compress(framed(*RECORDS))
    assert list(fl.read_tfrecord(write(tmp_path / f"a.{suffix}", data))) == RECORDS


@pytest.mark.parametrize("module", [gzip, zlib])
def test_compression_is_told_by_the_content(debug, tmp_path, module):
    (tmp_path / "a.tfrecord").write_bytes(module.compress(framed(b"abc")))
    # This length's bytes are gzip's magic number.
    (tmp_path / "b.tfrecord").write_bytes(framed(long := bytes(0x088B1F)))
    assert list(fl.read_tfrecord(tmp_path)) == [b"abc", long]
    assert list(fl.read_tfrecord(f"zip://*::{shutil.make_archive(tmp_path, 'zip', tmp_path)}")) == [
        b"abc",
        long,
    ]


def test_a_cut_archive_gives_its_good_records_and_later_files(mode, tmp_path):
    records = [b"%d" % n for n in range(5000)]
    write(tmp_path / "a.gz", gzip.compress(framed(*records))[:-500])
    write(tmp_path / "b", framed(b"end"))
    *good, failure, last = found(fl.read_tfrecord(tmp_path))
    assert (good, failure, last) == (records[: len(good)], None, b"end")
    assert len(good) > 4500


def test_a_bad_record_names_its_place_and_costs_no_other(mode, tmp_path):
    path = write(tmp_path / "a", framed(b"one", b"two", b"three").replace(b"two", b"twx"))
    for dataset in (fl.read_tfrecord(path), fl.read_tfrecord(path).shuffle()):
        iterator = iter(dataset.ignore_errors())
        assert sorted(iterator) == [b"one", b"three"]
        (lost,) = iterator.stats()["skipped"]
        assert f"{path}, byte 19" in lost


@pytest.mark.parametrize(
    ("length", "words"), [(1 << 60, "over the limit"), (1 << 29, "ends inside a record")]
)
def test_a_huge_length_takes_no_memory(debug, tmp_path, length, words):
    dataset = fl.read_tfrecord(write(tmp_path / "a", checked(struct.pack("<Q", length)) + b"short"))
    tracemalloc.start()
    try:
        for reading in (dataset, dataset.shuffle()):
            with pytest.raises(fl.ElementError, match=words):
                list(reading)
        assert tracemalloc.get_traced_memory()[1] < 1 << 24
    finally:
        tracemalloc.stop()


def test_one_file_feeds_all_workers(daemon, gate, tmp_path):
    records = [b"%d" % n for n in range(5000)]
    dataset = split_every(1000, write(tmp_path / "a", framed(*records))).map(bytes.decode)
    iterator = iter(dataset.map(gate.pause_at("0", "1")))
    gate.wait_for_holder(besides=[gate.wait_for_holder()])
    gate.open()
    assert list(iterator) == list(map(bytes.decode, records))


def test_the_next_epoch_reads_a_changed_file(mode, tmp_path):
    dataset = split_every(30, write(tmp_path / "a", framed(*RECORDS)))
    assert list(dataset) == RECORDS
    write(tmp_path / "a", framed(*RECORDS[:0:-1]))
    assert list(dataset) == RECORDS[:0:-1]


@pytest.mark.parametrize(
    "source",
    [
        "read_tfrecord: '*.tfrecord'",
        "TFRecordDataset: {filenames: [a.tfrecord], num_parallel_reads: auto}",
        "TFRecordDataset: {filenames: {pipeline: [list_files: '*.tfrecord']}}",
    ],
)
def test_a_pipeline_file_finds_files_beside_it(debug, tmp_path, source):
    write(tmp_path / "a.tfrecord", framed(*RECORDS))
    assert list(fl.from_yaml(write(tmp_path / "p.yaml", f"pipeline:\n  - {source}\n".encode()))) == RECORDS


def test_importing_feedline_imports_no_extra():
    code = "import sys, feedline; assert not {'google.protobuf', 'google_crc32c'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
