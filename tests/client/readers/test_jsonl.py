"""read_jsonl."""

import gzip
import json
import random
import re

import numpy as np
import pytest

import feedline as fl
from feedline.readers.finding import find_files
from feedline.readers.tables import json_array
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


def test_a_document_that_is_one_object_is_refused(tmp_path):
    with pytest.raises(fl.PipelineError, match="one JSON document"):
        fl.read_jsonl(write(tmp_path / "a.json", json.dumps({"data": ROWS}, indent=2)))


@pytest.mark.parametrize("indent", [None, 2])
def test_an_array_of_objects(mode, tmp_path, indent):
    text = json.dumps(ROWS, indent=indent)
    write(tmp_path / "0.json", "[]")
    write(tmp_path / "1.json", "\ufeff" + text.replace("\n", "\r\n"))
    write(tmp_path / "2.json", "\n".join(LINES))
    dataset = fl.read_jsonl(tmp_path)
    assert (list(dataset), len(dataset), list(dataset.shard(2, 1))) == (ROWS * 2, 6, (ROWS * 2)[1::2])
    assert list(fl.read_jsonl(write(tmp_path / "3.json.gz", gzip.compress(text.encode())))) == ROWS
    *rows, (_, error) = outcomes(iter(fl.read_jsonl(write(tmp_path / "4.json", text[:-10]))))
    assert rows == list(map(exact, ROWS[:2])) and "ends before its JSON array does" in error


def test_random_arrays_equal_the_json_module_in_blocks_of_any_size(debug, tmp_path, monkeypatch):
    rng = random.Random(0)

    def value(depth):
        if depth and rng.random() < 0.6:
            return rng.choice([list, lambda items: {value(0): item for item in items}])(
                value(depth - 1) for _ in "ab"
            )
        return "".join(rng.choices('\\"[]{},\né', k=rng.randrange(5)))

    for number in range(150):
        rows = [{value(0): value(2)} for _ in range(rng.randrange(4))]
        data = json.dumps(rows, indent=rng.choice([None, 0, 1]), ensure_ascii=rng.random() < 0.5).encode()
        size = rng.randrange(1, 9)
        lines = b"".join(json_array.as_lines(data[at : at + size] for at in range(0, len(data), size)))
        assert len(lines) == len(data) and [json.loads(n) for n in lines.split(b"\n") if n.strip()] == rows
        dataset = split_every(size, write(tmp_path / f"{number}.json", data))
        assert (list(dataset), list(dataset.shard(2, 0))) == (rows, rows[::2])


@pytest.mark.parametrize("empty", ["[]", "null"])
def test_an_empty_or_null_list_batches_as_an_empty_one(mode, tmp_path, empty):
    rows = [empty, "[[1, 2.5]]", empty, empty]
    dataset = fl.read_jsonl(write(tmp_path / "a.jsonl", "".join(f'{{"b": {row}}}\n' for row in rows)))
    batches = list(dataset.padded_batch(2, padded_shapes={"b": [None, 2]}))
    assert (batches[0]["b"].tolist(), batches[1]["b"].shape) == ([[[0, 0]], [[1, 2.5]]], (2, 0, 2))
    (batch,) = dataset.ragged_batch(4)
    assert batch["b"].to_list() == [[], [[1, 2.5]], [], []]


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
        indexed = repr(outcomes(iter(split_every(5, path).shard(2, 0))))
        # Only the index knows where an array stops short.
        assert re.sub(r", line \d+ \(byte \d+\)(?=: ValueError: the file ends)", "", indexed) == repr(
            expected[::2]
        )
