"""read_jsonl."""

import json
import random

import numpy as np
import pytest

import feedline as fl
from feedline.io.listing import find_files
from feedline.readers.tables.jsonl import JsonLines
from support.compare import exact, outcomes, plain

ROWS = [
    {"id": 2**53 + 1, "text": "null", "late": None},
    {"id": None, "text": "größe\u2028", "late": 1, "more": {"tags": ["a", {"b": None}]}},
    {"id": 2**70, "text": "", "late": "x"},
]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


def write(path, data):
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def split_every(size, path):
    return fl.Dataset.from_source(JsonLines(find_files(path, "test"), split_bytes=size))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\n\n \r\n"])
def test_files_as_people_save_them(mode, tmp_path, encoding, ending):
    dataset = fl.read_jsonl(
        write(tmp_path / "a.jsonl", ending.join(LINES).encode(encoding)), encoding=encoding
    )
    assert exact(list(dataset)) == exact(ROWS)
    assert sorted(map(repr, dataset.shuffle())) == sorted(map(repr, ROWS))


def test_every_split_size_and_the_index_equal_a_plain_parse(debug, tmp_path):
    path = write(tmp_path / "a.jsonl", "\n\n".join(LINES))
    for size in range(1, path.stat().st_size + 1):
        assert list(split_every(size, path)) == ROWS
    assert (len(fl.read_jsonl(path)), list(fl.read_jsonl(path).shard(2, 1))) == (3, ROWS[1:2])


def test_lists_of_numbers_are_arrays_where_that_loses_nothing(mode, tmp_path):
    line = json.dumps({"a": [1, 2], "b": [[1, 0.5], [2, 3]], "c": [2**53 + 1, 0.5], "d": [1, None]})
    path = write(tmp_path / "a.jsonl", f"{line}\n{line}")
    assert exact(fl.read_jsonl(path).peek()[0]) == exact(
        {"a": np.array([1, 2]), "b": np.array([[1, 0.5], [2, 3]]), "c": [2**53 + 1, 0.5], "d": [1, None]}
    )
    assert plain(fl.read_jsonl(path, ["a"]).batch(2)) == [{"a": [[1, 2], [1, 2]]}]


def test_columns(debug, tmp_path):
    path = write(tmp_path / "a.jsonl", "\n".join(LINES))
    assert list(fl.read_jsonl(path, ["more"])) == [{"more": row.get("more")} for row in ROWS]
    with pytest.raises(fl.PipelineError, match="Did you mean 'text'"):
        fl.read_jsonl(path, ["txt"])


def test_a_json_document_is_refused(tmp_path):
    for indent in (None, 2):
        with pytest.raises(fl.PipelineError, match="one JSON document"):
            fl.read_jsonl(write(tmp_path / "a.json", json.dumps(ROWS, indent=indent)))


def test_bad_lines_fail_alone(mode, tmp_path):
    deep = [b'{"a":' + b"[" * n + b"]" * n + b"}" for n in (64, 100_000)]
    bad = [b'{"a": 1', b'{"a": "\xff"}', b"3", b"{}{}", *deep]
    dataset = fl.read_jsonl(write(tmp_path / "a.jsonl", b"\n".join([b'{"a": 1}', *bad, b'{"a": 2}'])))
    errors = [text for kind, text in outcomes(iter(dataset)) if kind == "error"]
    for error, line in zip(errors, range(2, 8), strict=True):
        assert f"a.jsonl, line {line} " in error
    assert all("64 levels" in error for error in errors[-2:])
    assert sorted(row["a"] for row in dataset.shuffle().ignore_errors()) == [1, 2]


def test_noise_reads_alike_in_any_split_and_by_the_index(debug, tmp_path):
    rng = random.Random(0)
    tokens = [b'{"a":[1,2]}', b"{}", b"\n", b"\n", b"\r", b" ", b"\x0c", b"[", b'"', b"\xff", b"\0"]
    for number in range(150):
        path = write(tmp_path / f"{number}.jsonl", b"".join(rng.choices(tokens, k=12)))
        expected = outcomes(iter(split_every(1000, path)))
        assert outcomes(iter(split_every(rng.randrange(1, 9), path))) == expected
        assert outcomes(iter(split_every(5, path).shard(2, 0))) == expected[::2]
