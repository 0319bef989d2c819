"""tf.data's file datasets and list_files, beyond what the conformance cases cover."""

import gzip
import random

import fsspec
import numpy as np
import pytest
from test_npy import saved
from test_tfrecord import found, framed, whole_index, write

import feedline as fl
from feedline.io import files
from feedline.readers.finding import find_files
from feedline.readers.tf_datasets import ByteLines, FixedLengthRecords
from support.compare import outcomes


def test_lines_equal_a_plain_parse_at_every_split_size(debug, tmp_path):
    rng = random.Random(0)
    for number in range(150):
        data = bytes(rng.choices(b"a\xff\r\n", k=rng.randint(0, 15)))
        *lines, last = data.replace(b"\r", b"").split(b"\n")
        source = ByteLines(find_files(write(tmp_path / f"{number}", data), "test"), number % 8 + 1)
        dataset = fl.Dataset.from_source(source)
        assert list(dataset) == lines + [last] * bool(last)
        assert whole_index(dataset) == outcomes(iter(dataset))


def test_fixed_records_equal_a_plain_parse_at_every_block_size(debug, tmp_path, monkeypatch):
    rng = random.Random(0)
    for number in range(150):
        data = rng.randbytes(rng.randint(0, 25))
        length, header, footer, block = (
            rng.randint(1, 5),
            rng.randint(0, 5),
            rng.randint(0, 5),
            number % 12 + 1,
        )
        body = data[header : len(data) - footer]
        records = [body[at : at + length] for at in range(0, len(body), length)]
        expected = (
            [None] if len(data) < header + footer else [p if len(p) == length else None for p in records]
        )
        monkeypatch.setattr(files, "BLOCK_BYTES", block)
        for path in (
            write(tmp_path / f"{number}", data),
            write(tmp_path / f"{number}.gz", gzip.compress(data)),
        ):
            source = FixedLengthRecords(find_files(path, "test"), length, header, footer, block)
            dataset = fl.Dataset.from_source(source)
            assert found(dataset) == expected
            assert whole_index(dataset) == outcomes(iter(dataset))


def test_names_in_any_form_and_parallel_reads(mode, tmp_path):
    names = [
        str(write(tmp_path / n, data)) for n, data in [("a.gz", b"1\n2\n3"), ("b*", b"4"), ("c", b"5\n6")]
    ]
    for given in (names, np.array(names), np.array([names], "S"), fl.Dataset.from_tensor_slices(names)):
        assert b"".join(fl.TextLineDataset(given)) == b"123456"
        assert b"".join(fl.TextLineDataset(given, num_parallel_reads=2)) == b"142356"
    assert len(list(fl.TextLineDataset(names, num_parallel_reads=fl.AUTOTUNE))) == 6
    assert list(fl.TextLineDataset([])) == []


def test_wrong_arguments_are_named(tmp_path):
    path = write(tmp_path / "a", b"")
    for pattern in (tmp_path, tmp_path / "*"):
        with pytest.raises(fl.PipelineError, match="list_files"):
            fl.TFRecordDataset(pattern)
    with pytest.raises(fl.PipelineError, match="num_parallel_reads"):
        fl.TFRecordDataset(path, num_parallel_reads=0)
    with pytest.raises(fl.PipelineError, match="takes paths"):
        fl.TFRecordDataset([3])


def test_the_fingerprint_follows_interleaved_files(tmp_path):
    dataset = fl.TextLineDataset([write(tmp_path / n, b"1") for n in "ab"], num_parallel_reads=2)
    before = dataset.fingerprint()
    write(tmp_path / "b", b"12")
    assert dataset.fingerprint() != before


def test_list_files_shuffles_each_epoch_by_default(mode, tmp_path):
    names = [str(write(tmp_path / f"{n:02}", b"")) for n in range(20)]
    write(tmp_path / "_SUCCESS", b"")
    dataset = fl.Dataset.list_files(tmp_path / "*", seed=1)
    first, second = list(dataset), list(dataset)
    assert sorted(first) == sorted(second) == names != first != second
    assert list(fl.Dataset.list_files(tmp_path / "*", seed=1)) == first
    with pytest.raises(fl.PipelineError, match=r"no file at .*\*\.absent"):
        fl.Dataset.list_files([tmp_path / "*", tmp_path / "*.absent"])


def test_urls(debug):
    memory = fsspec.filesystem("memory")
    memory.pipe({"/fixed/a": b"1234", "/fixed/b": b"56"})
    try:
        names = fl.Dataset.list_files("memory://fixed/*", shuffle=False)
        assert list(fl.FixedLengthRecordDataset(names, 2)) == [b"12", b"34", b"56"]
        memory.pipe({"/fixed/r": framed(b"one", b"two"), "/fixed/z": saved(np.savez, x=[1], y=[2])})
        assert list(fl.TFRecordDataset("memory://fixed/r")) == [b"one", b"two"]
        assert list(fl.read_npy("memory://fixed/z")) == [{"x": 1, "y": 2}]
    finally:
        memory.rm("/fixed", recursive=True)
