"""Parses tf.train.Example and SequenceExample, with message classes that are built at run time."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.checks import require
from feedline_protocol.elements.collate import objects

# Each field is (name, type, repeated), and is numbered from 1. A map is stored as repeated entries.
_MESSAGES = {
    "BytesList": [("value", "bytes", True)],
    "FloatList": [("value", "float", True)],
    "Int64List": [("value", "int64", True)],
    "Feature": [
        ("bytes", "BytesList", False),
        ("float32", "FloatList", False),
        ("int64", "Int64List", False),
    ],
    "NamedFeature": [("name", "string", False), ("value", "Feature", False)],
    "Features": [("entries", "NamedFeature", True)],
    "Steps": [("features", "Feature", True)],
    "NamedSteps": [("name", "string", False), ("value", "Steps", False)],
    "FeatureLists": [("entries", "NamedSteps", True)],
    "Example": [("features", "Features", False)],
    "SequenceExample": [("context", "Features", False), ("lists", "FeatureLists", False)],
}


def parse_example(record: bytes) -> dict[str, NDArray[Any]]:
    """Parse a `tf.train.Example` into a dict of flat arrays, sorted by name. Needs the `tfrecord` extra.

    The arrays are `int64`, `float32`, or `object` holding `bytes`. There is no feature spec: a feature that
    the record lacks is absent, a single value has length 1, and one with no list is an empty `object` array.

    Args:
        record: One serialized record, so map this function before `batch`.
    """
    return _features(_parse("Example", record).features)


def parse_sequence_example(record: bytes) -> tuple[dict[str, NDArray[Any]], dict[str, list[NDArray[Any]]]]:
    """Parse a `tf.train.SequenceExample` into `(context, feature_lists)`. Needs the `tfrecord` extra.

    The context is a dict as `parse_example` gives it. Each feature list is a list with an array for each step.

    Args:
        record: One serialized record, so map this function before `batch`.
    """
    message = _parse("SequenceExample", record)
    lists = {name: list(map(_array, steps.features)) for name, steps in _by_name(message.lists)}
    return _features(message.context), lists


def _by_name(mapping: Any) -> list[tuple[str, Any]]:
    # Writers store a map in any order, which must not change an element's structure.
    return sorted({entry.name: entry.value for entry in mapping.entries}.items())


def _features(features: Any) -> dict[str, NDArray[Any]]:
    return {name: _array(feature) for name, feature in _by_name(features)}


def _array(feature: Any) -> NDArray[Any]:
    kind = feature.WhichOneof("kind") or "bytes"
    values = getattr(feature, kind).value
    if kind == "bytes":
        return objects(values[:])
    return np.array(values, kind)


def _parse(kind: str, record: bytes) -> Any:
    if not isinstance(record, bytes | bytearray | memoryview):
        raise TypeError(
            f"a tf.train.{kind} is parsed from one record's bytes, not from {type(record).__name__}. "
            "Map the parser before batch()."
        )
    classes, decode_error = _protobuf()
    try:
        return classes[kind].FromString(bytes(record))
    except decode_error:
        raise ValueError(
            f"the record of {len(record):,} bytes that starts {bytes(record[:16])!r} is not a "
            f"tf.train.{kind}. Check what the file holds."
        ) from None


@cache
def _protobuf() -> tuple[dict[str, Any], type[Exception]]:
    require("tfrecord", "google")  # Looking for a submodule imports its package, so that must exist.
    require("tfrecord", "google.protobuf")
    from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="example.proto", package="feedline", syntax="proto3")
    for name, fields in _MESSAGES.items():
        described = file.message_type.add(name=name)
        if name == "Feature":
            described.oneof_decl.add(name="kind")
        for number, (field_name, kind, repeated) in enumerate(fields, 1):
            field = described.field.add(name=field_name, number=number)
            field.label = field.LABEL_REPEATED if repeated else field.LABEL_OPTIONAL
            if kind in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".feedline.{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
            if name == "Feature":
                field.oneof_index = 0
    pool = descriptor_pool.DescriptorPool()  # A private pool cannot clash with TensorFlow's messages.
    pool.Add(file)
    classes = {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"feedline.{name}"))
        for name in _MESSAGES
    }
    return classes, message.DecodeError
