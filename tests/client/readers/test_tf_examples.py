"""parse_example and parse_sequence_example, against what TensorFlow recorded."""

import json
import random
from contextlib import suppress
from pathlib import Path

import pytest

import feedline as fl
from conformance.run import encode

FILES = Path(__file__).parents[2] / "conformance" / "files"
DTYPES = {"int64_list": "int64", "float_list": "float32", "bytes_list": "string", None: "string"}


def recorded(name):
    return json.loads((FILES / f"{name}.json").read_text())["records"]


def expected(feature):
    return {"dtype": DTYPES[feature["kind"]], "shape": [len(feature["values"])], "values": feature["values"]}


def assert_same(arrays, features):
    assert list(arrays) == sorted(features)
    assert [encode(array, "-" * 9) for array in arrays.values()] == [expected(features[n]) for n in arrays]


def test_examples(mode):
    parsed = fl.read_tfrecord(FILES / "examples.tfrecord").map(fl.parse_example)
    for arrays, record in zip(parsed, recorded("examples"), strict=True):
        assert_same(arrays, record["features"])


def test_sequence_examples(mode):
    parsed = fl.read_tfrecord(FILES / "sequence_examples.tfrecord").map(fl.parse_sequence_example)
    for (context, lists), record in zip(parsed, recorded("sequence_examples"), strict=True):
        assert_same(context, record["context"])
        assert {name: [encode(step, "-" * 9) for step in steps] for name, steps in lists.items()} == {
            name: list(map(expected, steps)) for name, steps in record["feature_lists"].items()
        }


def test_unpacked_numbers_and_a_repeated_name():
    def entry(number):
        return b"\x0a\x0b\x0a\x01n\x12\x06\x1a\x04\x08" + bytes([number]) + b"\x08\x07"

    assert fl.parse_example(b"\x0a\x1a" + entry(1) + entry(2))["n"].tolist() == [2, 7]


def test_other_input_is_named():
    with pytest.raises(ValueError, match=r"starts b'\\xff\\xd8' is not a tf.train.Example"):
        fl.parse_example(b"\xff\xd8")
    with pytest.raises(TypeError, match="before batch"):
        fl.parse_example([b""])


def test_damaged_records_parse_or_are_refused(debug):
    rng, records = random.Random(0), list(fl.read_tfrecord(FILES / "*examples.tfrecord"))
    for _ in range(3000):
        data = bytearray(rng.choice(records))
        at = rng.randint(0, len(data))
        data[at : at + rng.randint(0, 2)] = rng.randbytes(rng.randint(0, 2))
        for parse in (fl.parse_example, fl.parse_sequence_example):
            with suppress(ValueError):
                parse(data)
